"""Flax modules that take one example and return raw outputs."""
