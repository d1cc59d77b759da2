"""The sources: each lists its samples into a table. `prefetch.sources` names the built-in ones."""
