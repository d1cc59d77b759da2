"""Builds the index, and makes a shard from a source and its transforms."""
