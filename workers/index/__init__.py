"""The table of a stream's samples, and the record of how it was listed."""
