"""The rows that `tell` is given: those of `ask`, in its order or another, or the user's own.

A strategy draws its rows again, and compares. `tell_as_asked` has no need of any of this.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.accel import rows
from evojax_lab.core import bounds
from evojax_lab.core.bounds import Box

_LONGEST = 1e9  # sigmas; the square of a step that is longer could overflow


def in_order(asked: Array, population: Array, values: Any) -> tuple[Array, Any]:
    """Return the rows and their `values` `[..., pop]` in the order of `asked`.

    A row that `ask` did not give keeps its place. So do all rows that are split over devices.
    """
    if rows.num_shares(population) > 1:
        return population, values
    places, index = _hash(asked), jnp.arange(len(asked))

    def place(row: tuple[Array, Array]) -> Array:
        name, own = row
        cost = jnp.where(places == name, jnp.abs(index - own), len(index))
        return jnp.where(cost.min() < len(index), jnp.argmin(cost), own)

    order = jnp.argsort(lax.map(place, (_hash(population), index), batch_size=1024))
    return population[order], values[..., order]


def unmirrored(drawn: Array, asked: Array, told: Array, mean: Array, box: Box | None) -> Array:
    """Return `told` as the search sees it, whose `drawn` rows were mirrored to give `asked`.

    A search's `mean` may lie beyond a wall. A number that is new goes to the same side.
    """
    is_own = (told == asked) | ~jnp.isfinite(told)
    return jnp.where(is_own, drawn, told if box is None else bounds.unmirror(told, mean, *box))


def shortened(
    drawn: Array,
    z: Array,
    told: Array,
    mean: Array,
    sigma: Array,
    unshape: Callable[[Array], Array] = lambda y: y,
) -> tuple[Array, Array]:
    """Return the rows `told` and their noise, which is `z` for those that were `drawn`.

    Any other is drawn in until its Mahalanobis length is a likely one (Hansen 2011, table 1).
    """
    y, dim = jnp.clip((told - mean) / sigma, -_LONGEST, _LONGEST), len(mean)
    found = unshape(y)
    length = jnp.linalg.norm(found, axis=1, keepdims=True)
    factor = jnp.minimum(1, (math.sqrt(dim) + 2 * dim / (dim + 2)) / length)
    is_own = jnp.all(told == drawn, axis=1, keepdims=True)
    return jnp.where(is_own, drawn, mean + sigma * factor * y), jnp.where(is_own, z, factor * found)


def _hash(x: Array) -> Array:
    words = lax.bitcast_convert_type(x, jnp.uint32).reshape(len(x), -1)
    words = (words ^ (words >> 16)) + jnp.arange(words.shape[1], dtype=jnp.uint32)
    words *= np.uint32(0x9E3779B1)
    return jnp.sum((words ^ (words >> 15)) * np.uint32(0x85EBCA6B), axis=1, dtype=jnp.uint32)
