"""Parzen estimators of one variable, and the value that tells good points from bad ones best.

An estimator is a mixture of a uniform prior and a kernel on each point (Bergstra et al. 2011).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy import special, stats

from evojax_lab.core import random

_CANDIDATES = 24  # that are drawn from the good points' density, for each value
_PRIOR_POINTS = 2  # for each option, so that one which was seldom tried is tried again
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

    def density(self, x: Array) -> Array:
        below, above = self._tails()
        kernels = stats.norm.pdf(x[:, None], self.centers, self.widths) / (above - below)
        return (1 + jnp.sum(kernels * self.weights, axis=1)) / (1 + self.weights.sum())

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


def best_numbers(keys: Array, x: Array, good: Array, bad: Array) -> Array:
    """Return for each key a number in [0, 1] that is likely among the good `x`, and not the bad.

    `good` and `bad` are the weights `[n]` that the points have in each group.
    """
    near_good = Numbers.fit(x, good)
    near_bad = Numbers.fit(x, bad)

    def best(key: Array) -> Array:
        candidates = near_good.sample(key)
        ratios = near_good.density(candidates) / near_bad.density(candidates)
        return candidates[jnp.argmax(ratios)]

    return jax.vmap(best)(keys)


def best_options(keys: Array, is_chosen: Array, good: Array, bad: Array) -> Array:
    """As `best_numbers`, for the index of an option. `is_chosen` is `[n, options]`."""

    def chances(weights: Array) -> Array:
        counts = jnp.sum(is_chosen * weights[:, None], axis=0) + _PRIOR_POINTS
        return counts / counts.sum()

    among_good = chances(good)
    ratios = among_good / chances(bad)

    def best(key: Array) -> Array:
        luck = random.uniform(key, (_CANDIDATES, 1))
        candidates = jnp.sum(jnp.cumsum(among_good)[:-1] < luck, axis=1)
        return candidates[jnp.argmax(ratios[candidates])]

    return jax.vmap(best)(keys)
