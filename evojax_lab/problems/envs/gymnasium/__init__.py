"""Gymnasium's environments, which step on the host. Workers import `worker`, and no Flax."""
