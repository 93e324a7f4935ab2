"""Novelty as the distance to the nearest neighbours."""

import jax
import jax.numpy as jnp
from jax import Array

# Distances held at once. Memory stays at this, however many points there are.
_TILE = 2**22


def novelty(behavior: Array, *, num_neighbors: int, archive: Array | None = None) -> Array:
    """Return each member's mean Euclidean distance `[pop]` to its nearest neighbours.

    Neighbours are the other rows of `behavior` `[pop, b]` and the rows of `archive` `[n, b]`; if
    there are fewer than `num_neighbors`, all of them. A row that is not finite is nobody's
    neighbour, and its own novelty is `-inf`.
    """
    points = jnp.concatenate([behavior] if archive is None else [behavior, archive])
    is_usable = jnp.isfinite(points).all(axis=1)
    k = min(num_neighbors, len(points))

    def of_member(i: Array) -> Array:
        # Differences first: expanding the square loses all precision far from the origin.
        squared = jnp.sum((points - points[i]) ** 2, axis=1)
        squared = jnp.minimum(squared, jnp.finfo(squared.dtype).max)
        is_neighbor = is_usable & (jnp.arange(len(points)) != i)
        nearest = -jax.lax.top_k(jnp.where(is_neighbor, -squared, -jnp.inf), k)[0]
        found = jnp.isfinite(nearest)
        mean = jnp.sum(jnp.sqrt(nearest), where=found) / jnp.maximum(found.sum(), 1)
        return jnp.where(is_usable[i], mean, -jnp.inf)

    batch_size = min(max(_TILE // points.size, 1), len(behavior))
    return jax.lax.map(of_member, jnp.arange(len(behavior)), batch_size=batch_size)
