"""Linear algebra that is safe on every device."""

import jax.numpy as jnp
from jax import Array


def dot(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision, which GPUs and TPUs lower by default."""
    return jnp.matmul(a, b, precision="highest")
