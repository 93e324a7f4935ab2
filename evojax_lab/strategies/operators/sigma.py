"""The step size: its checks, its start and its decay."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.space import Space


def checked_schedule(strategy: Any) -> dict[str, Any]:
    """Return the cleaned `sigma`, `sigma_decay` and `sigma_min` of a strategy."""
    return {
        "sigma": checks.real("sigma", strategy.sigma, above=0, vector=True),
        "sigma_decay": checks.real("sigma_decay", strategy.sigma_decay, above=0, maximum=1),
        "sigma_min": checks.real("sigma_min", strategy.sigma_min, minimum=0),
    }


def initial(sigma: Any, space: Space) -> Array:
    """Return `sigma`, a scalar or `[dim]`, in the genome's dtype."""
    sigma = jnp.asarray(sigma, space.x0.dtype)
    if sigma.shape not in ((), space.x0.shape):
        raise ValueError(
            f"sigma has shape {sigma.shape}, but the genome has {space.x0.shape}. "
            "Give one number, or one for each parameter."
        )
    return sigma


def decayed(strategy: Any, sigma: Array) -> Array:
    """Return the next sigma. Without `sigma_min` it ends at the first sigma's rounding error."""
    floor = jnp.maximum(strategy.sigma_min, strategy.sigma * jnp.finfo(sigma.dtype).eps)
    return jnp.maximum(sigma * strategy.sigma_decay, jnp.minimum(floor, sigma))
