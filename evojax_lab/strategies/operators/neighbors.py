"""Exact nearest neighbours, in tiles of a fixed size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import promotion

# Differences held at once. Memory stays at this, however many points there are.
_TILE = 2**20


@promotion.relaxed
def novelty(behavior: Array, *, num_neighbors: int, archive: Array | None = None) -> Array:
    """Return each member's mean Euclidean distance `[pop]` to its nearest neighbours.

    Neighbours are the other rows of `behavior` `[pop, b]` and the rows of `archive` `[n, b]`; if
    there are fewer than `num_neighbors`, all of them. A row that is not finite is nobody's
    neighbour, and its own novelty is `-inf`.

    Args:
        behavior: the members' behaviours.
        num_neighbors: how many distances are averaged.
        archive: behaviours from the past, if any.

    >>> el.operators.novelty(jnp.array([[0.0], [1.0], [3.0]]), num_neighbors=1).tolist()
    [1.0, 1.0, 2.0]
    """
    points = jnp.concatenate([behavior] if archive is None else [behavior, archive])
    is_usable = jnp.isfinite(points).all(axis=1)
    k = min(num_neighbors, len(points))
    # If all behaviours are tiny or all are huge, their squares would leave the range of floats.
    sizes = jnp.abs(points[: len(behavior)].astype(jnp.result_type(points, float))).max(axis=1)
    counts = jnp.isfinite(sizes) & (sizes > 0)
    least = sizes.min(where=counts, initial=2.0**100)
    most = sizes.max(where=counts, initial=0)
    unit = jnp.where(
        counts.any(), jnp.select([most < 2**-30, least > 2.0**30], [most, least], 1), 1
    )
    limit = jnp.finfo(sizes.dtype).max
    points = jnp.clip(points / unit, -limit, limit)

    def of_member(i: Array, squared: Array) -> Array:
        is_neighbor = is_usable & (jnp.arange(len(points)) != i)
        nearest = -jax.lax.top_k(jnp.where(is_neighbor, -squared, -jnp.inf), k)[0]
        found = jnp.isfinite(nearest)
        mean = jnp.sum(jnp.sqrt(nearest), where=found) / jnp.maximum(found.sum(), 1)
        return jnp.where(is_usable[i], jnp.minimum(mean * unit, limit), -jnp.inf)

    return _in_tiles(of_member, points[: len(behavior)], points)


def nearest(queries: Array, points: Array) -> Array:
    """Return the index `[n]` of the row of `points` that is nearest to each of `queries`."""
    return _in_tiles(lambda _, squared: jax.lax.top_k(-squared, 1)[1][0], queries, points)


def _in_tiles(fn: Callable[[Array, Array], Array], queries: Array, points: Array) -> Array:
    """Return `fn(i, squared)` for each query, given its squared distances to all the points."""
    columns = points.T  # The long axis goes last, where it vectorises.

    def of_query(i: Array) -> Array:
        # Differences first: expanding the square loses all precision far from the origin.
        terms = (columns - queries[i][:, None]) ** 2
        squared = sum(terms[1:], terms[0]) if len(terms) <= 16 else terms.sum(axis=0)
        return fn(i, jnp.minimum(squared, jnp.finfo(squared.dtype).max))

    num_tiles = -(-len(queries) // max(_TILE // points.size, 1))
    width = -(-len(queries) // num_tiles)
    tiles = jnp.arange(num_tiles * width).reshape(num_tiles, width) % len(queries)
    return jax.lax.map(jax.vmap(of_query), tiles).ravel()[: len(queries)]


def are_equal(a: Array, b: Array) -> Array:
    """Return which rows of `a` equal which of `b`. A CPU reduces the first axis the fastest."""
    return (a.T[:, :, None] == b.T[:, None]).all(axis=0)
