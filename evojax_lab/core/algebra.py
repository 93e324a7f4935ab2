"""Linear algebra at full precision, which GPUs and TPUs lower by default."""

import jax.numpy as jnp
from jax import Array


def dot(a: Array, b: Array) -> Array:
    """Return `a @ b`."""
    return jnp.matmul(a, b, precision="highest")
