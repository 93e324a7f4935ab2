"""Plays many episodes at once: the `rollout` primitive, and its layout on each kind of device."""
