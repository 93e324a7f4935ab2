"""Fitness shaping: `fitness [pop] -> weights [pop]` that sum to zero.

Higher fitness gets a higher weight, and equal fitness an equal one. Failed members, whose fitness
is `-inf`, get the lowest.
"""

import jax.numpy as jnp
from jax import Array

from evojax_lab.core import promotion
from evojax_lab.core.constraints import is_feasible
from evojax_lab.strategies.operators.ranks import count_rivals


@promotion.relaxed
def centered_ranks(fitness: Array) -> Array:
    """Return the ranks of `fitness`, scaled to [-0.5, 0.5]; ties share the mean of theirs.

    >>> el.operators.centered_ranks(jnp.array([7.0, -3.0, 0.0])).tolist()
    [0.5, -0.5, 0.0]
    """
    below, above = count_rivals(fitness)
    span = max(2 * (len(fitness) - 1), 1)
    return (below - above).astype(jnp.promote_types(fitness.dtype, "f4")) / span


@promotion.relaxed
def raw(fitness: Array) -> Array:
    """Return the fitness less its mean, a baseline that keeps an offset out of the gradient.

    >>> el.operators.raw(jnp.array([1.0, 5.0])).tolist()
    [-2.0, 2.0]
    """
    deviations, scale = _scaled_deviations(fitness)
    return deviations * scale


@promotion.relaxed
def standardized(fitness: Array) -> Array:
    """Return the fitness with mean 0 and standard deviation 1, or zeros if all are equal.

    >>> el.operators.standardized(jnp.array([1.0, 5.0])).tolist()
    [-1.0, 1.0]
    """
    deviations, _ = _scaled_deviations(fitness)
    spread = jnp.std(deviations)
    return deviations / jnp.where(spread > 0, spread, 1)


def penalized(fitness: Array) -> Array:
    """Return `constraints.ordered` fitness in the same order, but on the scale of the feasible.

    The worst of those gets 0, and the infeasible lie up to their span below it, by rank.
    """
    is_good = is_feasible(fitness)
    is_bad = jnp.isfinite(fitness) & ~is_good
    gains = jnp.where(is_good, fitness - fitness.min(where=is_good, initial=jnp.inf), 0)
    span = jnp.where(gains.max() > 0, gains.max(), 1)
    depth = (count_rivals(fitness)[1] - is_good.sum() + 1) / jnp.maximum(is_bad.sum(), 1)
    near = jnp.where(is_bad, -span * depth.astype(span.dtype), gains)
    return jnp.where(is_bad.any() & jnp.isfinite(fitness), near, fitness)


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
