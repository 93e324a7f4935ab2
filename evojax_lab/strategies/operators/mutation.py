"""Mutation: `(key, population [n, dim], *, sigma, probability) -> [n, dim]`."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from evojax_lab.core import random


def gaussian(
    key: Array, population: Array, *, sigma: ArrayLike, probability: ArrayLike = 1.0
) -> Array:
    """Add noise of scale `sigma` to each gene with the given probability."""
    noise_key, mask_key = jax.random.split(key)
    noise = random.normal(noise_key, population.shape, population.dtype)
    is_mutated = random.uniform(mask_key, population.shape) <= probability
    return jnp.where(is_mutated, population + sigma * noise, population)
