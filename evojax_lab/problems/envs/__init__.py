"""Episodes in environments."""
