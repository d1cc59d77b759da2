"""Reads files, and keeps results in the cache."""
