"""Selection: `(key, fitness [pop]) -> indices [pop]`, of which the first few become parents."""

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import promotion


def truncation(key: Array, fitness: Array) -> Array:
    """Return all members, the fittest first, and equals in their present order.

    Args:
        key: unused.
        fitness: `[pop]`; higher is better.

    >>> el.operators.truncation(jax.random.key(0), jnp.array([1.0, 3.0, 2.0])).tolist()
    [1, 2, 0]
    """
    return jnp.argsort(-fitness, stable=True)


@promotion.relaxed
def tournament(key: Array, fitness: Array, *, size: int = 3) -> Array:
    """Return the winners of `pop` tournaments, each among `size` members drawn at random.

    Args:
        key: a random key.
        fitness: `[pop]`; higher wins, and a member whose fitness is `-inf` never does.
        size: the members in each tournament. More select harder.

    >>> el.operators.tournament(jax.random.key(0), jnp.array([-jnp.inf, 0.0]), size=2).tolist()
    [1, 1]
    """
    entrants = jax.random.randint(key, (len(fitness), size), 0, len(fitness))
    winners = entrants[jnp.arange(len(fitness)), jnp.argmax(fitness[entrants], axis=1)]
    return jnp.where(jnp.isfinite(fitness[winners]), winners, jnp.argmax(fitness))
