"""Counts, searches and draws that compile to one loop each.

On a CPU, XLA turns a long `sum` into three loops and a `cumsum` into five or more, and it compiles
each on its own. A reduction of several arrays at once stays one loop. Only whole numbers are added
here, so the order makes no difference. Across devices it takes an exchange for each array, so a
plain `sum` or `any` is faster over members.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.core import random

_BLOCK = 16
_ALL_PAIRS = 64  # the longest running total that is not made in blocks


def count(*masks: Array) -> list[Array]:
    """Return how often each of `masks`, which broadcast, holds along the last axis."""
    return _reduce(lax.add, masks)


def span(mask: Array) -> tuple[Array, Array]:
    """Return the start and the end of the columns of `mask` `[m, n]` in which it ever holds."""
    n, mask = mask.shape[1], mask.any(axis=0)
    from_end, end = _reduce(lax.max, [mask * (n - np.arange(n)), mask * (1 + np.arange(n))])
    return n - from_end, end


def look_up(column: Array, *rows: Array) -> list[Array]:
    """Return the entries of a `column` of whole numbers in each of `rows`."""
    places, column = np.arange(len(column)), column.astype(jnp.int32)
    return _reduce(lax.add, [column * (x[..., None] == places) for x in rows])


def running(x: Array, combine: Callable[[Any, Any], Array] = lax.add) -> Array:
    """Return `cumsum` along the last axis, or with `lax.max`, `cummax`; `x` is at least 0."""
    *batch, n = x.shape
    if n <= _ALL_PAIRS:
        return _reduce(combine, [x[..., None, :] * np.tri(n, dtype=bool)])[0]
    blocks = jnp.pad(x, [(0, 0)] * len(batch) + [(0, -n % _BLOCK)]).reshape(*batch, -1, _BLOCK)
    within = running(blocks, combine)
    totals = jnp.pad(within[..., :-1, -1], [(0, 0)] * len(batch) + [(1, 0)])
    before = jnp.broadcast_to(running(totals, combine)[..., None], within.shape)
    return combine(before, within).reshape(*batch, -1)[..., :n]


def first(mask: Array, *columns: Array) -> list[Array]:
    """Return the first place along the last axis where `mask` holds, and each column's entry there.

    Where it never holds, the place is the axis's length, and the entries are 0.
    """
    n = mask.shape[-1]
    places = jnp.where(mask, jnp.arange(n, dtype=jnp.int32), n)
    entries = [jnp.where(mask, x, jnp.zeros((), x.dtype)) for x in columns]

    def earlier(a: list[Array], b: list[Array]) -> list[Array]:
        return [lax.select(a[0] <= b[0], x, y) for x, y in zip(a, b, strict=True)]

    nothing = [np.int32(n), *(np.zeros((), x.dtype) for x in entries)]
    return lax.reduce([places, *entries], nothing, earlier, [mask.ndim - 1])


def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Return `random.uniform`'s draws, made once however many operations read them."""
    draws = random.uniform(key, shape)
    # XLA repeats cheap operations, the cipher among them, in each reader; but not a division.
    return draws / jnp.ceil(draws)


def index(draws: Array, size: Array) -> Array:
    """Turn uniform `draws` into int32 from 0 to `size - 1`, as `random.index` does."""
    return jnp.ceil(draws * size).astype(jnp.int32) - 1


def split_twice(key: Array, first: int, second: int) -> tuple[Array, Array]:
    """Return all but the last of `jax.random.split(key, first)`, and that one's `second` keys."""
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        keys = jax.random.split(key, first)
        return keys[:-1], jax.random.split(keys[-1], second)

    def level(key: Array, _: None) -> tuple[Array, Array]:
        keys = jax.random.split(key, max(first, second))  # A longer split starts with a shorter.
        return keys[first - 1], keys

    _, keys = lax.scan(level, key, length=2)
    return keys[0, : first - 1], keys[1, :second]


def _reduce(combine: Callable[[Any, Any], Array], arrays: Any) -> list[Array]:
    whole = [x.astype(jnp.int32) for x in jnp.broadcast_arrays(*arrays)]
    if len(whole) == 1:  # XLA would drop a second result that nothing reads.
        return [jnp.maximum(*_reduce(combine, whole * 2))]
    zeros, axis = [np.int32(0)] * len(whole), whole[0].ndim - 1
    return lax.reduce(whole, zeros, lambda a, b: list(map(combine, a, b)), [axis])
