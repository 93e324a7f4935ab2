"""Plain Python objectives. Workers import `worker`, so nothing here or above may load JAX."""
