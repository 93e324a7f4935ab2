"""Mirrored sampling: rows in pairs `z, -z`, side by side. An odd last row is zero.

Where some pair would straddle two devices, each row is drawn and summed on its own instead.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.accel import sharding
from evojax_lab.core import random


def normal(key: Array, shape: tuple[int, int], dtype: Any, scales: Array | None = None) -> Array:
    """Draw the pairs. `scales` `[2, dim]` takes the place of their two signs."""
    count, dim = shape
    scales = jnp.array([[1], [-1]], dtype) if scales is None else scales
    if _keeps_pairs(jax.ShapeDtypeStruct(shape, dtype)):
        z = random.normal(key, (count // 2, dim), dtype)
        return sharding.spread(unpaired(z[:, None] * scales, count))
    row = jnp.arange(count)[:, None]
    scale = jnp.where(row % 2, scales[1], scales[0]) * (row < count // 2 * 2)
    return sharding.spread(random.normal(key, shape, dtype, copies=2) * scale)


def pairs(x: Array) -> tuple[Array, Array]:
    """Split `x` `[pop, ...]` into the entries of `z` and those of `-z`."""
    both = x[: len(x) // 2 * 2].reshape(-1, 2, *x.shape[1:])
    return both[:, 0], both[:, 1]


def firsts(population: Array) -> Array:
    """Return rows among which is the first of each pair, to be summed with `aligned` weights."""
    return pairs(population)[0] if _keeps_pairs(population) else population


def noise(population: Array, mean: Array, sigma: Array) -> Array:
    """As `firsts`, for the noise `z` behind the members `mean ± sigma z`."""
    if not _keeps_pairs(population):
        return (population - mean) / sigma
    up, down = pairs(population)
    return (up - down) / (2 * sigma)


def aligned(weights: Array, z: Array) -> Array:
    """Return the pairs' `weights` with one for each row of `z`."""
    if len(weights) == len(z):
        return weights
    return unpaired(jnp.stack([weights, jnp.zeros_like(weights)], axis=1), len(z))


def _keeps_pairs(population: Any) -> bool:
    shares = sharding.num_shares(population)
    return shares == 1 or population.shape[0] % (2 * shares) == 0


def unpaired(both: Array, count: int) -> Array:
    """Return `count` rows for the pairs `[count // 2, 2, ...]`."""
    x = both.reshape(-1, *both.shape[2:])
    return jnp.pad(x, [(0, count % 2)] + [(0, 0)] * (x.ndim - 1))
