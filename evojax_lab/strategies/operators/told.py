"""The rows that `tell` is given: those of `ask`, in its order or another, or the user's own.

A strategy draws its rows again, and compares. Two programs may round the same draw apart, so
nothing here needs equal bits. `tell_as_asked` needs none of it.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.accel import sharding
from evojax_lab.core import bounds, random
from evojax_lab.core.algebra import dot
from evojax_lab.core.bounds import Bounds

_LONGEST = 1e9  # sigmas; the square of a step that is longer could overflow
_SAME = 1e-5  # sigmas
_WINDOW = 64  # So the time to match rows is linear in their number, but for a sort.
_AXES = 8  # Rows are told apart by this many random projections.


class Samples(NamedTuple):
    """A generation as the search sees it, in the order of `ask`."""

    x: Array  # [pop, dim], before any mirroring
    z: Array  # [pop, dim], their noise
    fitness: Array
    is_own: Array | None = None  # [pop], whether the search drew the row; None if it drew all


def samples(
    drawn: Samples,
    population: Array,
    mean: Array,
    sigma: Array,
    box: Bounds | None,
    unshape: Callable[[Array], Array] = lambda y: y,
) -> Samples:
    """Return what was `drawn`, for a `population` and a fitness that may differ from it.

    A foreign row is drawn in until its Mahalanobis length is a likely one (Hansen 2011).
    """
    asked = bounds.inside(drawn.x, box)
    x, fitness = in_order(asked, population, drawn.fitness)
    x, is_own = unmirrored(drawn.x, asked, x, mean, sigma, box)
    return _mixed(drawn._replace(fitness=fitness), x, is_own, mean, sigma, unshape)


def late(
    again: Samples,
    population: Array,
    mean: Array,
    sigma: Array,
    box: Bounds | None,
    unshape: Callable[[Array], Array],
) -> Samples:
    """Return the samples for rows of earlier generations, whose noise has been drawn `again`.

    Taken where they lie, they would draw the search back. Taken as the same steps from today's
    mean, they would make it overshoot. So a row counts for a point between the two, as long as
    they are near. Otherwise it is foreign.
    """
    near = bounds.inside(again.x, box)
    moved = population if box is None else bounds.unmirror(population, again.x, *box)
    gap = unshape(jnp.clip((moved - again.x) / sigma, -_LONGEST, _LONGEST))
    is_near = jnp.linalg.norm(gap, axis=1) <= _likely(len(mean))
    is_own = (is_near & jnp.isfinite(again.z).all(axis=1))[:, None]
    x, _ = unmirrored(again.x, near, population, mean, sigma, box)
    pull = 0.2 + 0.8 / max(len(mean), 2)
    again = again._replace(x=again.x + pull * (moved - again.x), z=again.z + pull * gap)
    return _mixed(again, x, is_own, mean, sigma, unshape)


def _likely(dim: int) -> float:
    """Return a length that standard normal noise seldom exceeds."""
    return math.sqrt(dim) + 2 * dim / (dim + 2)


def _mixed(
    drawn: Samples,
    x: Array,
    is_own: Array,
    mean: Array,
    sigma: Array,
    unshape: Callable[[Array], Array],
) -> Samples:
    y = jnp.clip((x - mean) / sigma, -_LONGEST, _LONGEST)
    z = unshape(y)
    factor = jnp.minimum(1, _likely(len(mean)) / jnp.linalg.norm(z, axis=1, keepdims=True))
    x = jnp.where(is_own, drawn.x, mean + sigma * factor * y)
    return Samples(x, jnp.where(is_own, drawn.z, factor * z), drawn.fitness, is_own[:, 0])


def in_order(asked: Array, population: Array, fitness: Array) -> tuple[Array, Array]:
    """Return the rows and their fitness, each in the place of the row of `asked` that it is.

    A row and a place match if each is the other's nearest, and the rest fill up in their order.
    Rows that are split over devices stay where they are.
    """
    if sharding.num_shares(population) > 1:
        return population, fitness
    span = jnp.ptp(asked, axis=0)
    index = jnp.arange(len(asked))
    axes = random.normal(random.as_key(np.zeros(2, np.uint32)), (len(span), _AXES), span.dtype)

    def projected(x: Array) -> Array:
        unit = jnp.nan_to_num((x - asked[0]) / jnp.where(span > 0, span, 1))
        return dot(jnp.clip(unit, -_LONGEST, _LONGEST), axes)

    def nearest(points: Array, among: Array) -> Array:
        """Look only at the neighbours along the first axis, among which a twin must be."""
        order = jnp.argsort(among[:, 0])
        width = min(_WINDOW, len(among))
        among = among[order]
        starts = jnp.searchsorted(among[:, 0], points[:, 0]) - width // 2

        def of_one(x: Array, start: Array) -> Array:
            window = lax.dynamic_slice_in_dim(among, start, width)
            return order[start + jnp.argmin(((window - x) ** 2).sum(1))]

        starts = starts.clip(0, len(among) - width)
        return lax.map(lambda x: of_one(*x), (points, starts), batch_size=2**20 // width)

    places = projected(asked)
    given = projected(population)
    row = nearest(places, given)
    place = nearest(given, places)
    is_vacant = place[row] != index
    spare = jnp.argsort(row[place] == index)
    order = jnp.where(is_vacant, spare[jnp.cumsum(is_vacant) - 1], row)
    return population[order], fitness[order]


def unmirrored(
    drawn: Array, asked: Array, x: Array, mean: Array, sigma: Array, box: Bounds | None
) -> tuple[Array, Array]:
    """Return `x` as the search sees it, and which rows `[..., 1]` are those that it drew.

    Its `mean` may lie beyond a wall. A number that is new goes to the same side.
    """
    slack = 2 * jnp.finfo(x.dtype).eps * jnp.abs(drawn) + _SAME * sigma
    is_own = jnp.abs(x - asked) <= slack
    foreign = x
    if box is not None:  # A number outside the box was never mirrored.
        foreign = jnp.where((x < box[0]) | (x > box[1]), x, bounds.unmirror(x, mean, *box))
    x = jnp.where(is_own | ~jnp.isfinite(x), drawn, foreign)
    return x, is_own.all(axis=-1, keepdims=True)
