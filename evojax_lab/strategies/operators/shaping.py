"""Fitness shaping: `fitness [pop] -> weights [pop]` that sum to zero.

Higher fitness gets a higher weight, and equal fitness an equal one. Failed members, whose fitness
is `-inf`, get the lowest.
"""

import jax.numpy as jnp
from jax import Array


def centered_ranks(fitness: Array) -> Array:
    """Return ranks scaled to [-0.5, 0.5]; tied members share the mean of their ranks."""
    n = len(fitness)
    if n <= 512:  # Comparing all pairs beats a sort, to run and to compile.
        below = jnp.sum(fitness[:, None] > fitness, axis=1)
        above = jnp.sum(fitness[:, None] < fitness, axis=1)
    else:
        ordered = jnp.sort(fitness)
        below = jnp.searchsorted(ordered, fitness, side="left")
        above = n - jnp.searchsorted(ordered, fitness, side="right")
    return (below - above).astype(jnp.promote_types(fitness.dtype, "f4")) / max(2 * (n - 1), 1)


def raw(fitness: Array) -> Array:
    """Return the fitness less its mean, a baseline that keeps an offset out of the gradient."""
    deviations, scale = _scaled_deviations(fitness)
    return deviations * scale


def standardized(fitness: Array) -> Array:
    """Return the fitness with mean 0 and standard deviation 1, or zeros if all are equal."""
    deviations, _ = _scaled_deviations(fitness)
    spread = jnp.std(deviations)
    return deviations / jnp.where(spread > 0, spread, 1)


def _scaled_deviations(fitness: Array) -> tuple[Array, Array]:
    """Split `fitness - mean` into numbers near 1, which can be squared, and their scale."""
    is_finite = jnp.isfinite(fitness)
    worst = jnp.min(jnp.where(is_finite, fitness, jnp.inf))
    # Quarters keep the span of any two floats, and its reciprocal, in range.
    gains = jnp.where(is_finite, fitness / 4 - worst / 4, 0)
    span = jnp.where(gains.max() > 0, gains.max(), 1)
    # A failure lies one span below the worst success.
    units = jnp.where(is_finite, gains / span, -1)
    return 4 * (units - units.mean()), span
