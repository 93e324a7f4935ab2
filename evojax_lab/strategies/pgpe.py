"""Policy gradients with parameter-based exploration (Sehnke et al. 2010)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.algebra import in_units
from evojax_lab.core.bounds import Box
from evojax_lab.core.space import Space, Structure
from evojax_lab.strategies import operators
from evojax_lab.strategies.gradient import SHAPINGS, GradientES, SeesTree, weighted_sum
from evojax_lab.strategies.operators import sigma as step_size


class PGPEState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array  # [dim], in the parameters' own units
    optimizer_state: optax.OptState
    limits: step_size.Limits
    noise_key: Array
    scale: Array
    box: Box | None
    structure: Structure
    sees_tree: SeesTree


class PGPE(GradientES):
    """Samples symmetric pairs. Their differences move the mean, and their sums each sigma.

    Attributes:
        pop_size: members in a generation. The last of an odd population is the mean.
        sigma: the first scale of the noise; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.
        sigma_learning_rate: how fast each sigma follows its gradient; 0 leaves it to the schedule.
        sigma_max_change: the largest relative change that a generation's gradient makes.
        sigma_decay, sigma_min: a further factor in each generation, and sigma's least value.
        shaping, optimizer, learning_rate, weight_decay: as in `OpenES`. The gradient is in units
            of sigma, so under `"sgd"` steps shrink with it.

    >>> strategy = el.PGPE(pop_size=8, optimizer="clipup")
    >>> population, state = strategy.ask(strategy.init(jax.random.key(0), [0, 0, 0]))
    >>> population.shape
    (8, 3)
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
        return PGPEState(**self._start(key, space), limits=limits)._replace(sigma=sigma)

    def _sums(self, state: PGPEState, z: Array, fitness: Array, is_paired: bool) -> Any:
        """The gradients of symmetric sampling. Shaping subtracts the baseline."""
        rewards = checks.lookup("shaping", self.shaping, SHAPINGS)(fitness)
        count = self.pop_size // 2 * 2
        direction = weighted_sum(z, rewards.astype(z.dtype) / count, is_paired)
        # Sigma has no optimiser to undo the rewards' scale, so it sees them standardised.
        weights = operators.standardized(rewards).astype(z.dtype) / count
        if not is_paired:  # The last of an odd population is the mean, and no sample of the noise.
            weights *= jnp.any(z != 0, axis=1)
        return direction, weighted_sum(z**2 - 1, weights, is_paired, is_even=True)

    def _update(self, state: PGPEState, sums: tuple[Array, Array]) -> PGPEState:
        direction, spread = sums
        change = self.sigma_learning_rate * spread
        sigma = state.sigma * (1 + jnp.clip(change, -self.sigma_max_change, self.sigma_max_change))
        sigma = jnp.maximum(sigma, jnp.minimum(self.sigma_min, state.sigma))
        sigma = step_size.decayed(self, sigma / state.scale, state.scale) * state.scale
        state = self._ascend(state, direction)
        return state._replace(sigma=state.limits.apply(sigma, state.mean))

    def metrics(self, state: PGPEState) -> dict[str, Array]:
        return {"sigma": state.sigma.mean()}

    def converged(self, state: PGPEState) -> Array:
        return state.limits.has_collapsed(state.sigma, state.mean)

    def _sigma(self, state: PGPEState) -> Array:
        return state.sigma

    def _gradient(self, state: PGPEState, direction: Array, unit: Array) -> Array:
        return in_units(state.sigma, unit) * direction
