"""What workers make and trainers receive: batches, with their geometry and masks."""
