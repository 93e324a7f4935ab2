"""Mutation: `(key, population [n, dim], *, sigma, probability) -> [n, dim]`."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from evojax_lab.core import promotion, random

_MANY = 2**16  # genes


@promotion.relaxed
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
    is_mutated = _chosen(mask_key, population.shape, probability)
    return jnp.where(is_mutated, population + sigma * noise, population)


@promotion.relaxed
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
    is_mutated = _chosen(mask_key, population.shape, probability)
    return jnp.where(is_mutated, population + step.astype(population.dtype), population)


@partial(jax.jit, static_argnums=1)
def _chosen(key: Array, shape: tuple[int, ...], probability: ArrayLike) -> Array:
    """Return which genes mutate. Where all do, a CPU gains by drawing nothing for many of them."""

    def drawn() -> Array:
        return random.uniform(key, shape) <= probability

    def if_needed() -> Array:
        return lax.cond(
            jnp.all(jnp.asarray(probability) >= 1), lambda: jnp.ones(shape, bool), drawn
        )

    return (
        drawn()
        if math.prod(shape) < _MANY
        else lax.platform_dependent(cpu=if_needed, default=drawn)
    )


MUTATIONS: dict[str, Callable[..., Array]] = {"gaussian": gaussian, "polynomial": polynomial}
