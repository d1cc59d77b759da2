"""Finishes batches on the trainer's device."""
