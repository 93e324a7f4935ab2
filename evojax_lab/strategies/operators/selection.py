"""Selection: `(key, fitness [pop]) -> indices [pop]`, of which the first few become parents."""

import jax
import jax.numpy as jnp
from jax import Array


def truncation(key: Array, fitness: Array) -> Array:
    """Return all members, the fittest first, and equals in their present order."""
    return jnp.argsort(-fitness, stable=True)


def tournament(key: Array, fitness: Array, *, size: int = 3) -> Array:
    """Return the winners of `pop` tournaments, each among `size` members drawn at random."""
    entrants = jax.random.randint(key, (len(fitness), size), 0, len(fitness))
    winners = entrants[jnp.arange(len(fitness)), jnp.argmax(fitness[entrants], axis=1)]
    return jnp.where(jnp.isfinite(fitness[winners]), winners, jnp.argmax(fitness))
