"""Operators on the values of variables: orders of 0 to `size - 1`, integers, and options."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from evojax_lab.core import promotion, random


@promotion.relaxed
def order_crossover(key: Array, mothers: Array, fathers: Array) -> Array:
    """Keep a stretch of the mother, and go on from its end in the father's order (Davis 1985).

    Args:
        key: a random key.
        mothers, fathers: the parents of each child, `[n, size]`; each row is a permutation.

    >>> orders = jnp.array([[0, 1, 2, 3]])
    >>> el.operators.order_crossover(jax.random.key(0), orders, orders).tolist()
    [[0, 1, 2, 3]]
    """
    size = mothers.shape[1]
    place = jnp.arange(size)

    def child(mother: Array, father: Array, first: Array, last: Array) -> Array:
        is_kept = jnp.zeros(size, bool).at[mother].set((first <= place) & (place <= last))
        items = father[(last + 1 + place) % size]
        places = (last + jnp.cumsum(~is_kept[items])) % size
        return mother.at[jnp.where(is_kept[items], size, places)].set(items, mode="drop")

    return jax.vmap(child)(mothers, fathers, *_two_places(key, mothers.shape))


@promotion.relaxed
def inversion(key: Array, orders: Array, *, probability: ArrayLike = 1.0) -> Array:
    """Reverse a stretch of two items or more. In a round trip, that changes only two legs.

    Args:
        key: a random key.
        orders: `[n, size]`.
        probability: the chance that an order changes.

    >>> el.operators.inversion(jax.random.key(0), jnp.array([[0, 1]])).tolist()
    [[1, 0]]
    """
    return _exchanged(key, orders, probability, lambda i, first, last: (first <= i) & (i <= last))


@promotion.relaxed
def swap(key: Array, orders: Array, *, probability: ArrayLike = 1.0) -> Array:
    """Exchange two items. It suits assignments, in which an item's place counts.

    Args:
        key: a random key.
        orders: `[n, size]`.
        probability: the chance that an order changes.

    >>> el.operators.swap(jax.random.key(0), jnp.array([[0, 1]])).tolist()
    [[1, 0]]
    """
    return _exchanged(key, orders, probability, lambda i, first, last: (i == first) | (i == last))


@promotion.relaxed
def creep(
    key: Array,
    integers: Array,
    *,
    lower: ArrayLike,
    upper: ArrayLike,
    sigma: ArrayLike,
    probability: ArrayLike = 1.0,
) -> Array:
    """Step up or down by 1 or more. Lengths are even on a log scale, so 1 is never rare.

    Args:
        key: a random key.
        integers: `[n, k]`.
        lower, upper: their ends, both included. A step from an end leads inwards.
        sigma: the scale of the steps, which are at most `4 * sigma + 2` long.
        probability: the chance that an integer changes.

    >>> bits = jnp.array([[0, 1]])
    >>> el.operators.creep(jax.random.key(0), bits, lower=0, upper=1, sigma=1).tolist()
    [[1, 0]]
    """
    size, side, luck = random.uniform(key, (3, *integers.shape))
    is_up = (integers <= lower) | ((side > 0.5) & (integers < upper))
    room = jnp.where(is_up, upper - integers, integers - lower)
    length = jnp.minimum((4 * sigma + 2) ** size, room).astype(integers.dtype)
    return integers + jnp.where(luck <= probability, jnp.where(is_up, length, -length), 0)


@promotion.relaxed
def random_reset(
    key: Array, indices: Array, *, num_options: ArrayLike, probability: ArrayLike = 1.0
) -> Array:
    """Choose another option, each with the same chance.

    Args:
        key: a random key.
        indices: `[n, k]`, of the options that `k` choices hold.
        num_options: a number, or one for each choice.
        probability: the chance that a choice changes.

    >>> el.operators.random_reset(jax.random.key(0), jnp.array([[0, 1]]), num_options=2).tolist()
    [[1, 0]]
    """
    share, luck = random.uniform(key, (2, *indices.shape))
    others = indices + jnp.ceil(share * (num_options - 1)).astype(indices.dtype)
    return jnp.where(luck <= probability, others % num_options, indices).astype(indices.dtype)


def _two_places(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return a place `[n]` in each row, and a later one if the rows have two."""
    n, size = shape
    one, other = random.index(key, (2, n), jnp.array([[size], [max(size - 1, 1)]]))
    other = (one + 1 + other) % size
    return jnp.minimum(one, other), jnp.maximum(one, other)


def _exchanged(
    key: Array, orders: Array, probability: ArrayLike, moves: Callable[..., Array]
) -> Array:
    """Mirror the places that `moves` picks around the middle of a random stretch."""
    place_key, luck_key = jax.random.split(key)
    first, last = (x[:, None] for x in _two_places(place_key, orders.shape))
    place = jnp.arange(orders.shape[1])
    is_moved = moves(place, first, last) & (random.uniform(luck_key, first.shape) <= probability)
    return jnp.take_along_axis(orders, jnp.where(is_moved, first + last - place, place), axis=1)
