"""`convert`: moves an ordinary DataLoader onto the fast path."""
