"""Linear algebra that is safe on every device."""

import jax.numpy as jnp
from jax import Array


def dot(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision, which GPUs and TPUs lower by default."""
    return jnp.matmul(a, b, precision="highest")


def in_units(x: Array, unit: Array | float) -> Array:
    """Return `x / unit`. XLA cannot regroup it with other terms, which might overflow."""
    return jnp.where(unit == 1, x, x / unit)
