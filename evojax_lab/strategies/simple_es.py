"""The simplest evolution strategy: (1, lambda) selection, with no adaptation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from evojax_lab.accel import rows
from evojax_lab.core import bounds
from evojax_lab.core.bounds import Box
from evojax_lab.core.node import Default
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies.es import ScheduledES
from evojax_lab.strategies.operators import sigma as step_size


class SimpleESState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array
    noise_key: Array
    scale: Array
    box: Box | None


class SimpleES(ScheduledES):
    """Draws each generation from a Gaussian around the best member of the one before.

    Attributes:
        pop_size: members in a generation.
        sigma: the scale of the noise; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.
        sigma_decay, sigma_min: sigma's factor in each generation, and where it stops.

    >>> strategy = el.SimpleES(pop_size=8, sigma_decay=0.99)
    >>> population, state = strategy.ask(strategy.init(jax.random.key(0), [0, 0, 0]))
    >>> population.shape
    (8, 3)
    """

    sigma: float | Array = Default(0.1)

    def init(self, key: Array, space: Space) -> SimpleESState:
        return SimpleESState(**self._start(key, space))

    def tell(self, state: SimpleESState, population: Array, scores: Scores) -> SimpleESState:
        i = jnp.argmax(scores.fitness)
        best = rows.take(population, i)
        if state.box is not None:
            drawn = rows.take(self._drawn(state), i)
            best = jnp.where(best == bounds.inside(drawn, state.box), drawn, best)
        return state._replace(mean=best, sigma=step_size.decayed(self, state.sigma, state.scale))
