"""Separable natural evolution strategies (Schaul et al. 2011)."""

import math

import jax.numpy as jnp

from evojax_lab.core import checks
from evojax_lab.core.algebra import dot
from evojax_lab.strategies.adaptive import AdaptiveES, AdaptiveState, moved
from evojax_lab.strategies.operators.ranks import by_rank, log_weights
from evojax_lab.strategies.operators.told import Samples


class SNES(AdaptiveES):
    """Follows the natural gradient of a Gaussian with one sigma for each parameter.

    Attributes:
        pop_size: members in a generation; by default `4 + floor(3 ln dim)`.
        sigma: the first scale of the noise; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.
        learning_rate: of the mean, in units of sigma.
        sigma_learning_rate: of log sigma; by default `(3 + ln dim) / (5 sqrt(dim))`.

    >>> strategy = el.SNES(sigma=0.3)
    >>> population, state = strategy.ask(strategy.init(jax.random.key(0), [0, 0, 0]))
    >>> population.shape
    (7, 3)
    """

    learning_rate: float = 1.0
    sigma_learning_rate: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(learning_rate=checks.real("learning_rate", self.learning_rate, above=0))
        if (rate := self.sigma_learning_rate) is not None:
            self._set(sigma_learning_rate=checks.real("sigma_learning_rate", rate, minimum=0))

    def _update(self, state: AdaptiveState, samples: Samples) -> AdaptiveState:
        z, fitness = samples.z, samples.fitness
        members, dim = z.shape
        utility = by_rank(fitness, log_weights(members) - 1 / members, z.dtype)
        rate = self.sigma_learning_rate
        rate = (3 + math.log(dim)) / (5 * math.sqrt(dim)) if rate is None else rate
        mean = state.mean + self.learning_rate * state.sigma * dot(utility, z)
        return moved(state, mean, state.sigma * jnp.exp(rate / 2 * dot(utility, z**2 - 1)))
