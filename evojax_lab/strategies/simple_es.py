"""The simplest evolution strategy: (1, lambda) selection, with no adaptation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from evojax_lab.accel import rows
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies.es import ScheduledES
from evojax_lab.strategies.operators import sigma as step_size


class SimpleESState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array


class SimpleES(ScheduledES):
    """Draws each generation from a Gaussian around the best member of the one before.

    Attributes:
        pop_size: members in a generation.
        sigma: the scale of the noise; a number, or one for each parameter.
        sigma_decay, sigma_min: sigma's factor in each generation, and where it stops.
    """

    sigma: float | Array = 0.1

    def init(self, key: Array, space: Space) -> SimpleESState:
        return SimpleESState(key, space.x0, step_size.initial(self.sigma, space))

    def tell(self, state: SimpleESState, population: Array, scores: Scores) -> SimpleESState:
        best = rows.take(population, jnp.argmax(scores.fitness))
        return SimpleESState(state.key, best, step_size.decayed(self, state.sigma, jnp.ones(())))
