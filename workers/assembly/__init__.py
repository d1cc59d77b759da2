"""Makes shards. `stages.py` shows the way of a sample from top to bottom."""
