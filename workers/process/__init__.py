"""The programs that run as workers: local, remote, on Ray, and the indexer."""
