"""All that leans on the internals of JAX or XLA. `EVOJAX_LAB_PLAIN=1` turns it off."""
