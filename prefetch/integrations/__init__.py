"""Other projects' trainers, with their loaders replaced. Each module imports its project, and nothing else does."""
