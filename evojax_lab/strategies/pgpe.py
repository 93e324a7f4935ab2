"""Policy gradients with parameter-based exploration (Sehnke et al. 2010)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.algebra import dot
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies import operators
from evojax_lab.strategies.gradient import SHAPINGS, GradientES
from evojax_lab.strategies.operators import mirroring
from evojax_lab.strategies.operators import sigma as step_size


class PGPEState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array  # [dim]
    optimizer_state: optax.OptState
    limits: step_size.Limits


class PGPE(GradientES):
    """Samples symmetric pairs. Their differences move the mean, and their sums each sigma.

    Attributes:
        pop_size: members in a generation. The last of an odd population is the mean.
        sigma: the first scale of the noise; a number, or one for each parameter.
        sigma_learning_rate: how fast each sigma follows its gradient; 0 leaves it to the schedule.
        sigma_max_change: the largest relative change that a generation's gradient makes.
        sigma_decay, sigma_min: a further factor in each generation, and sigma's least value.
        shaping, optimizer, learning_rate, weight_decay: as in `OpenES`. The gradient is in units
            of sigma, so under `"sgd"` steps shrink with it.
    """

    sigma_learning_rate: float = 0.03
    sigma_max_change: float = 0.2
    shaping: str | Callable[[Array], Array] = "centered_ranks"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.lookup("shaping", self.shaping, SHAPINGS)
        self._set(
            sigma_learning_rate=checks.real(
                "sigma_learning_rate", self.sigma_learning_rate, minimum=0
            ),
            sigma_max_change=checks.real(
                "sigma_max_change", self.sigma_max_change, above=0, maximum=1
            ),
        )

    def init(self, key: Array, space: Space) -> PGPEState:
        sigma, limits = step_size.Limits.of(self, space)
        return PGPEState(key, space.x0, sigma, self._optimizer().init(space.x0), limits)

    def tell(self, state: PGPEState, population: Array, scores: Scores) -> PGPEState:
        """Follow the gradients of symmetric sampling. Shaping subtracts the baseline."""
        rewards = checks.lookup("shaping", self.shaping, SHAPINGS)(scores.fitness)
        z = mirroring.noise(population, state.mean, state.sigma)
        count = self.pop_size // 2 * 2
        high, low = mirroring.pairs(rewards.astype(z.dtype) / count)
        mean_gradient = state.sigma * dot(mirroring.aligned(high - low, z), z)
        # Sigma has no optimiser to undo the rewards' scale, so it sees them standardised.
        high, low = mirroring.pairs(operators.standardized(rewards).astype(z.dtype) / count)
        change = self.sigma_learning_rate * dot(mirroring.aligned(high + low, z), z**2 - 1)
        sigma = state.sigma * (1 + jnp.clip(change, -self.sigma_max_change, self.sigma_max_change))
        sigma = jnp.maximum(sigma, jnp.minimum(self.sigma_min, state.sigma))
        state = self._ascend(state._replace(sigma=sigma), mean_gradient)
        return state._replace(sigma=state.limits.apply(state.sigma, state.mean))

    def converged(self, state: PGPEState) -> Array:
        return state.limits.has_collapsed(state.sigma, state.mean)
