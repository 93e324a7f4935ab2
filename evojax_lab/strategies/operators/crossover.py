"""Crossover: `(key, mothers [n, dim], fathers [n, dim]) -> children [n, dim]`."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from evojax_lab.accel import sharding
from evojax_lab.core import promotion, random


@promotion.relaxed
def one_point(key: Array, mothers: Array, fathers: Array) -> Array:
    """Take the genes before a random cut from the mother, and the rest from the father.

    Args:
        key: a random key.
        mothers, fathers: the parents of each child, `[n, dim]`.

    >>> el.operators.one_point(jax.random.key(0), np.zeros((4, 3)), np.ones((4, 3))).shape
    (4, 3)
    """
    n, dim = mothers.shape
    cut = jax.random.randint(key, (n, 1), 1, max(dim, 2))
    return jnp.where(jnp.arange(dim) < cut, mothers, fathers)


@promotion.relaxed
def uniform(key: Array, mothers: Array, fathers: Array) -> Array:
    """Take each gene from either parent with equal probability.

    Args:
        key: a random key.
        mothers, fathers: the parents of each child, `[n, dim]`.

    >>> el.operators.uniform(jax.random.key(0), np.zeros((4, 3)), np.ones((4, 3))).shape
    (4, 3)
    """
    return jnp.where(_coins(key, mothers.shape, sharding.is_small(mothers)), mothers, fathers)


@partial(jax.jit, static_argnums=(1, 2))
def _coins(key: Array, shape: tuple[int, ...], is_small: bool) -> Array:
    def tossed(key: Array) -> Array:
        return random.uniform(key, shape) <= 0.5

    # Fused into an update in place, a small population's cipher would run scalar.
    return sharding.apart(tossed, key) if is_small else tossed(key)


def no_crossover(key: Array, mothers: Array, fathers: Array) -> Array:
    """Copy the mother.

    Args:
        key: a random key.
        mothers, fathers: the parents of each child, `[n, dim]`.

    >>> el.operators.no_crossover(jax.random.key(0), np.zeros((4, 3)), np.ones((4, 3))).shape
    (4, 3)
    """
    return mothers


@promotion.relaxed
def simulated_binary(key: Array, mothers: Array, fathers: Array, *, eta: ArrayLike = 15) -> Array:
    """Move half of the genes to near either parent's (Deb and Agrawal 1995); nearer with `eta`.

    Args:
        key: a random key.
        mothers, fathers: the parents of each child, `[n, dim]`.
        eta: the distribution index, 0 or more.

    >>> parents = jnp.ones((4, 3))
    >>> el.operators.simulated_binary(jax.random.key(0), parents, -parents, eta=5).shape
    (4, 3)
    """
    spread_key, side_key = jax.random.split(key)
    u = random.uniform(spread_key, mothers.shape)
    side = random.uniform(side_key, mothers.shape)
    # The child's distance from the parents' midpoint, over theirs. `u` can be 1, but not 0.
    beta = jnp.where(u > 0.5, jnp.maximum(2 * u - 1, 1e-7), 0.5 / u) ** (1 / (eta + 1))
    beta = jnp.where(side > 0.75, -beta, beta).astype(mothers.dtype)
    return jnp.where(side > 0.5, mothers + (1 - beta) * (fathers / 2 - mothers / 2), mothers)


@promotion.relaxed
def line(key: Array, mothers: Array, fathers: Array, *, sigma: ArrayLike = 0.2) -> Array:
    """Move along the line to the father, by a normal share (Vassiliades and Mouret 2018).

    Args:
        key: a random key.
        mothers, fathers: the parents of each child, `[n, dim]`.
        sigma: the spread of the share.

    >>> parents = jnp.ones((4, 3))
    >>> el.operators.line(jax.random.key(0), parents, -parents, sigma=0.1).shape
    (4, 3)
    """
    share = sigma * random.normal(key, (len(mothers), 1), mothers.dtype)
    return mothers + share.astype(mothers.dtype) * (fathers - mothers)


def gather(genomes: Array, parents: Array) -> list[Array]:
    """Return `genomes[row]`, `[n, dim]`, for each row of `parents` `[k, n]`."""
    # With a test for negative indices, the arithmetic that it is fused into would run scalar.
    return [genomes.at[row].get(mode="clip", wrap_negative_indices=False) for row in parents]


CROSSOVERS: dict[str, Callable[..., Array]] = {
    "one_point": one_point,
    "uniform": uniform,
    "simulated_binary": simulated_binary,
    "line": line,
    "none": no_crossover,
}
