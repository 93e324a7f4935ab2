"""Running mean and variance of observations.

Moments are a dict of `count`, `mean` and `m2`, the sum of squared deviations. The count is a
float, so it cannot overflow.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

Moments = dict[str, Array]


def empty(shape: tuple[int, ...]) -> Moments:
    zeros = jnp.zeros(shape, jnp.float32)
    return {"count": jnp.zeros((), jnp.float32), "mean": zeros, "m2": zeros}


def moments_in(stats: Any) -> Moments | None:
    """Return the moments in a problem's stats, which may be anything of a user's own."""
    moments: Any = stats.get("observations") if isinstance(stats, Mapping) else None
    is_whole = isinstance(moments, Mapping) and moments.keys() >= {"count", "mean", "m2"}
    return moments if is_whole else None


def add(moments: Moments, x: Array) -> Moments:
    """Take in one observation (Welford 1962)."""
    x = x.astype(jnp.float32)
    count = moments["count"] + 1
    mean = moments["mean"] + (x - moments["mean"]) / count
    return {"count": count, "mean": mean, "m2": moments["m2"] + (x - moments["mean"]) * (x - mean)}


def pool(groups: Moments) -> Moments:
    """Merge the groups along the leading axis (Chan et al. 1979), but for non-finite ones."""
    shape = groups["mean"].shape[1:]
    means, m2 = (groups[name].reshape(len(groups["count"]), -1) for name in ("mean", "m2"))
    is_finite = jnp.isfinite(means + m2).all(axis=1, keepdims=True)
    counts, means, m2 = (jnp.where(is_finite, x, 0) for x in (groups["count"][:, None], means, m2))
    # Offsets from one group keep a constant feature's variance at exactly zero.
    origin = means[jnp.argmax(counts)]
    mean = origin + jnp.sum(counts / jnp.maximum(counts.sum(), 1) * (means - origin), axis=0)
    m2 = jnp.sum(m2 + counts * (means - mean) ** 2, axis=0)
    return {"count": counts.sum(), "mean": mean.reshape(shape), "m2": m2.reshape(shape)}


def affine(moments: Moments) -> tuple[Array, Array]:
    """Return `(shift, scale)` such that `(x - shift) * scale` is standardised."""
    variance = moments["m2"] / jnp.maximum(moments["count"], 1)
    # A feature that has not varied yet is left unscaled, so that its first change stays modest.
    return moments["mean"], jnp.where(variance > 1e-12, variance, 1) ** -0.5
