"""Which sample stands at each position of an epoch, and that position's random numbers."""
