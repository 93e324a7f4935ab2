"""Ranking by several objectives (Deb et al. 2002). Fitness is `[n, m]`, and higher is better."""

from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax


def fronts(fitness: Array) -> Array:
    """Return each member's front `[n]`: 0 if none dominates it, else 1 more than any that does.

    A twin, whose fitness is that of an earlier member, comes after all the others: its front is
    `n` more. In lexicographic order, a member's dominators come before it. So one pass settles
    every front, with no table of all pairs.
    """
    n = len(fitness)
    place = jnp.arange(len(fitness))
    *losses, order = lax.sort((*-fitness.T, place), num_keys=fitness.shape[1])
    is_twin = reduce(jnp.logical_and, (x == jnp.roll(x, 1) for x in losses), place > 0)

    def settle(i: Array, front: Array) -> Array:
        is_no_better = reduce(jnp.logical_and, (x >= x[i] for x in losses[1:]), place > i)
        return jnp.maximum(front, jnp.where(is_no_better & ~is_twin[i], front[i] + 1, 0))

    front = lax.fori_loop(0, n, settle, jnp.zeros(n, jnp.int32))
    return front.at[order].set(jnp.where(is_twin, front - 1 + n, front))


def crowding(fitness: Array, front: Array) -> Array:
    """Return the size `[n]` of the gap that each member fills in its front; infinite at an end."""
    n = len(fitness)

    def along(x: Array) -> Array:
        # Quarters keep the span of any two floats in range.
        group, x, order = lax.sort((front, x / 4, jnp.arange(n)), num_keys=2)
        span = jax.ops.segment_max(x, group, 2 * n) - jax.ops.segment_min(x, group, 2 * n)
        gap = (jnp.roll(x, -1) - jnp.roll(x, 1)) / jnp.where(span > 0, span, 1)[group]
        is_edge = jnp.diff(group, prepend=-1, append=-1) != 0
        return gap.at[order].set(jnp.where(is_edge[:-1] | is_edge[1:], jnp.inf, gap))

    return jax.vmap(along)(fitness.T).sum(axis=0)
