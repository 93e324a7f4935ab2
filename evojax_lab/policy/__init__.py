"""A network with what surrounds it: observing, normalising and acting."""
