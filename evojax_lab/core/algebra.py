"""Linear algebra that is safe on every device."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap


def dot(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision, which GPUs and TPUs lower by default."""
    return jnp.matmul(a, b, precision="highest")


def unbatched_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, which under `vmap` on a CPU takes one matrix at a time.

    jaxlib 0.10 hands a batch of LAPACK calls to XLA's threads, and waits on one of them. When every
    thread does so at once, as with a device for each core, they wait for ever.
    """
    return lambda *args: lax.platform_dependent(*args, cpu=sequential_vmap(fn), default=fn)
