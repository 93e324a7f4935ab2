"""The fast paths, and placing work on devices. `EVOJAX_LAB_PLAIN=1` turns the fast paths off."""
