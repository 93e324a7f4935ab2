"""Mutation: `(key, population [n, dim], *, sigma, probability) -> [n, dim]`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from evojax_lab.core import random


def gaussian(
    key: Array, population: Array, *, sigma: ArrayLike, probability: ArrayLike = 1.0
) -> Array:
    """Add noise of scale `sigma` to each gene with the given probability.

    Args:
        key: a random key.
        population: `[n, dim]`.
        sigma: a number, or one for each gene.
        probability: the chance that a gene changes.

    >>> el.operators.gaussian(jax.random.key(0), jnp.ones((4, 3)), sigma=0.1).shape
    (4, 3)
    """
    noise_key, mask_key = jax.random.split(key)
    noise = random.normal(noise_key, population.shape, population.dtype)
    is_mutated = random.uniform(mask_key, population.shape) <= probability
    return jnp.where(is_mutated, population + sigma * noise, population)


def polynomial(
    key: Array,
    population: Array,
    *,
    sigma: ArrayLike,
    probability: ArrayLike = 1.0,
    eta: ArrayLike = 20,
) -> Array:
    """Add steps of mean length `sigma`, and at most `eta + 2` times that (Deb and Goyal 1996).

    Args:
        key: a random key.
        population: `[n, dim]`.
        sigma: a number, or one for each gene.
        probability: the chance that a gene changes.
        eta: the distribution index, 0 or more.

    >>> el.operators.polynomial(jax.random.key(0), jnp.ones((4, 3)), sigma=0.1).shape
    (4, 3)
    """
    step_key, mask_key = jax.random.split(key)
    u = 2 * random.uniform(step_key, population.shape) - 1
    step = sigma * (eta + 2) * jnp.sign(u) * (1 - jnp.abs(u) ** (1 / (eta + 1)))
    is_mutated = random.uniform(mask_key, population.shape) <= probability
    return jnp.where(is_mutated, population + step.astype(population.dtype), population)


MUTATIONS: dict[str, Callable[..., Array]] = {"gaussian": gaussian, "polynomial": polynomial}
