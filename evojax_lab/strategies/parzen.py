"""Parzen estimators of one variable, and the value that tells good points from bad ones best.

An estimator is a mixture of a uniform prior and a kernel on each point (Bergstra et al. 2011).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import special

from evojax_lab.core import random

_CANDIDATES = 24  # that are drawn from the good points' density, for each value
_PRIOR_POINTS = 2  # for each option, so that one which was seldom tried is tried again
_CHUNK = 32  # kernels that are summed at a time
_MAX_SHARPNESS = 100  # A kernel is at least a range over this wide.


class Numbers(NamedTuple):
    """Gaussians that are cut off at 0 and 1. Each reaches to the further of its neighbours."""

    centers: Array  # [n]
    widths: Array  # [n]
    weights: Array  # [n]; that of the prior is 1

    @classmethod
    def fit(cls, x: Array, weights: Array) -> "Numbers":
        is_used = weights > 0
        order = jnp.argsort(jnp.where(is_used, x, jnp.inf))
        steps = jnp.pad(jnp.where(is_used[order][1:], jnp.diff(x[order]), 0), 1)
        gaps = jnp.zeros_like(x).at[order].set(jnp.maximum(steps[:-1], steps[1:]))
        least = 1 / jnp.minimum(is_used.sum().astype(x.dtype) + 2, _MAX_SHARPNESS)
        return cls(x, jnp.maximum(gaps, least), weights)

    def density(self, x: Array, count: Array | None = None) -> Array:
        """Return it at `x` `[m]`. Only the first `count` points may have a weight, if given."""
        below, above = self._tails()
        heights = self.weights / (self.widths * (above - below) * math.sqrt(2 * math.pi))
        kernels = jnp.stack([self.centers, 1 / self.widths, heights])

        def summed(kernels: Array) -> Array:
            centers, sharpness, heights = kernels[:, :, None]
            return jnp.sum(heights * jnp.exp(-0.5 * ((x - centers) * sharpness) ** 2), axis=0)

        if count is None:
            total = summed(kernels)
        else:  # This is nearly all of the work, so it is not spent on places that are still empty.
            chunks = jnp.pad(kernels, [(0, 0), (0, -len(heights) % _CHUNK)]).reshape(3, -1, _CHUNK)
            total = lax.fori_loop(
                0, -(-count // _CHUNK), lambda i, y: y + summed(chunks[:, i]), jnp.zeros_like(x)
            )
        return (1 + total) / (1 + self.weights.sum())

    def sample(self, key: Array) -> Array:
        kernel_luck, luck = random.uniform(key, (2, _CANDIDATES)).astype(self.centers.dtype)
        place = kernel_luck * (self.weights.sum() + 1)  # Beyond all kernels lies the prior.
        i = jnp.argmax(jnp.cumsum(self.weights) > place[:, None], axis=1)
        below, above = self._tails()
        quantile = jnp.clip(below[i] + luck * (above[i] - below[i]), 1e-6, 1 - 1e-6)
        near = self.centers[i] + self.widths[i] * special.ndtri(quantile)
        return jnp.where(place >= self.weights.sum(), luck, near.clip(0, 1))

    def _tails(self) -> tuple[Array, Array]:
        """Return each Gaussian's probability below 0, and below 1."""
        below = special.ndtr(-self.centers / self.widths)
        return below, special.ndtr((1 - self.centers) / self.widths)


def best_numbers(
    keys: Array, x: Array, good: Array, bad: Array, *, count: Array, max_good: int
) -> Array:
    """Return for each key a number in [0, 1] that is likely among the good `x`, and not the bad.

    `good` and `bad` are the weights `[n]` that the points have in each group. Only the first
    `count` points are in either, and at most `max_good` are good.
    """
    _, good_rows = lax.top_k(good, max_good)
    near_good = Numbers.fit(x[good_rows], good[good_rows])
    near_bad = Numbers.fit(x, bad)
    candidates = jax.vmap(near_good.sample)(keys)
    in_a_row = candidates.ravel()
    ratios = near_good.density(in_a_row) / near_bad.density(in_a_row, count)
    best = jnp.argmax(ratios.reshape(candidates.shape), axis=1)
    return candidates[jnp.arange(len(keys)), best]


def luck_for_options(keys: Array) -> Array:
    """Return what `best_options` needs of keys `[m, choices]`, which is `[m, choices, draws]`."""
    return jax.vmap(jax.vmap(lambda key: random.uniform(key, (_CANDIDATES, 1))[:, 0]))(keys)


def best_options(luck: Array, is_chosen: Array, good: Array, bad: Array) -> Array:
    """As `best_numbers`, for the index of an option.

    `luck` is `[m, draws]`, and `is_chosen` is `[n, options]`.
    """

    def chances(weights: Array) -> Array:
        counts = jnp.sum(is_chosen * weights[:, None], axis=0) + _PRIOR_POINTS
        return counts / counts.sum()

    among_good = chances(good)
    ratios = among_good / chances(bad)
    candidates = jnp.sum(jnp.cumsum(among_good)[:-1] < luck[:, :, None], axis=2)
    best = jnp.argmax(ratios[candidates], axis=1)
    return candidates[jnp.arange(len(luck)), best]
