"""What is done once a machine before the first shard: listing, measuring, and choosing cache files."""
