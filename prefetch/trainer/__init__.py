"""The trainer's side: the Loader, and its two ways to get shards."""
