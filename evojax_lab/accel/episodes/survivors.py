"""Gathers the episodes that are still running into tiles, round after round.

Each gather and scatter is compiled on its own, so the small leaves of a state travel in one table.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.accel import internals

_FIRST_ROUND = 16  # steps; gathering and scattering a tile costs a few
_MAX_PACKED = 64  # numbers in a leaf; a larger one is not worth another copy

Advance = Callable[[Array, list[Array], Array], list[Array]]


def in_tiles(advance: Advance, state: list[Array], width: int, is_cpu: bool) -> list[Array]:
    """Apply `advance(rows, tile, least_steps)` until no row of `state` runs.

    A row is an episode or a group of them. It runs while any of its part of the first leaf is true.
    """
    total = len(state[0])
    table = _Table(state)

    def is_running(packed: list[Array]) -> Array:
        return table.unpacked(packed)[0].reshape(total, -1).any(axis=1)

    def one_round(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        packed, elapsed, _ = loop
        running, count = _listed(is_running(packed), width, is_cpu)
        # Rounds double in length. The last tile has no other to be merged with, so it plays on.
        least_steps = jnp.where(count > width, jnp.maximum(elapsed, _FIRST_ROUND), 2**30)

        def one_tile(i: Array, packed: list[Array]) -> list[Array]:
            rows = lax.dynamic_slice_in_dim(running, i * width, width)
            runs, *carry = table.unpacked([x.at[rows].get(mode="clip") for x in packed])
            runs &= jnp.expand_dims(rows < total, range(1, runs.ndim))
            tile = table.packed(advance(rows, [runs, *carry], least_steps))
            return [x.at[rows].set(new, mode="drop") for x, new in zip(packed, tile, strict=True)]

        num_tiles = lax.div(count + (width - 1), np.int32(width))
        packed = lax.fori_loop(np.int32(0), num_tiles, one_tile, packed)
        return packed, jnp.minimum(elapsed + least_steps, 2**28), count

    def goes_on(loop: tuple[Any, ...]) -> Array:
        # A CPU spares the test, as a round that finds nothing costs it next to nothing.
        return loop[2] > 0 if is_cpu else is_running(loop[0]).any()

    first = table.packed(state), jnp.int32(0), jnp.int32(total)
    return table.unpacked(lax.while_loop(goes_on, one_round, first)[0])


def _listed(is_running: Array, spare: int, is_cpu: bool) -> tuple[Array, Array]:
    """Return the running rows, followed by a row past the end, and how many they are."""
    total = len(is_running)
    if not is_cpu:
        (rows,) = jnp.nonzero(is_running, size=total + spare, fill_value=total)
        return rows.astype(jnp.int32), is_running.sum(dtype=jnp.int32)

    def listed(is_running: Array) -> tuple[Array, Array]:
        def note(i: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            runs = lax.dynamic_index_in_dim(is_running, i, 0, False, allow_negative_indices=False)
            row = lax.select(runs, i.astype(jnp.int32), np.int32(total))
            rows = lax.dynamic_update_index_in_dim(
                found[0], row, found[1], 0, allow_negative_indices=False
            )
            return rows, found[1] + runs.astype(jnp.int32)

        nothing = jnp.full(total + spare, total, jnp.int32), jnp.int32(0)
        return lax.fori_loop(np.int32(0), np.int32(total), note, nothing)

    # One plain loop compiles in a fraction of the time of `nonzero`'s sums and scatter.
    return internals.in_one_kernel(listed, is_running)


class _Table:
    """Packs the small leaves, bit for bit, into one array of words `[rows, words]`."""

    def __init__(self, leaves: list[Array]) -> None:
        self._types = [(x.shape[1:], x.dtype) for x in leaves]
        self._fits = [
            0 < math.prod(shape) <= _MAX_PACKED and (dtype.itemsize == 4 or dtype == np.bool_)
            for shape, dtype in self._types
        ]

    def packed(self, leaves: list[Array]) -> list[Array]:
        words = [to_words(x, 1) for x, fits in zip(leaves, self._fits, strict=True) if fits]
        others = [x for x, fits in zip(leaves, self._fits, strict=True) if not fits]
        return [jnp.concatenate(words, axis=1), *others]

    def unpacked(self, packed: list[Array]) -> list[Array]:
        words = packed[0]
        others = iter(packed[1:])
        leaves = []
        start = 0
        for (shape, dtype), fits in zip(self._types, self._fits, strict=True):
            if fits:
                own = lax.slice_in_dim(words, start, start := start + math.prod(shape), axis=1)
                leaves.append(from_words(own, dtype).reshape(len(words), *shape))
            else:
                leaves.append(next(others))
        return leaves


def to_words(x: Array, num_axes: int) -> Array:
    """Return booleans or 32-bit numbers as int32, flat after the first `num_axes`."""
    x = x.astype(jnp.int32) if x.dtype == np.bool_ else lax.bitcast_convert_type(x, jnp.int32)
    return x.reshape(*x.shape[:num_axes], math.prod(x.shape[num_axes:]))


def from_words(x: Array, dtype: np.dtype) -> Array:
    return x != 0 if dtype == np.bool_ else lax.bitcast_convert_type(x, dtype)
