"""Small things that every part needs: the machine's resources, clocks, the terminal, and the user's modules."""
