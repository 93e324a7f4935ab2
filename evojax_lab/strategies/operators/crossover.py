"""Crossover: `(key, mothers [n, dim], fathers [n, dim]) -> children [n, dim]`."""

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import random


def one_point(key: Array, mothers: Array, fathers: Array) -> Array:
    """Take the genes before a random cut from the mother, and the rest from the father."""
    n, dim = mothers.shape
    cut = jax.random.randint(key, (n, 1), 1, max(dim, 2))
    return jnp.where(jnp.arange(dim) < cut, mothers, fathers)


def uniform(key: Array, mothers: Array, fathers: Array) -> Array:
    """Take each gene from either parent with equal probability."""
    return jnp.where(random.uniform(key, mothers.shape) <= 0.5, mothers, fathers)


def no_crossover(key: Array, mothers: Array, fathers: Array) -> Array:
    """Copy the mother."""
    return mothers
