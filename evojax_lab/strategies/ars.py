"""Augmented random search (Mania et al. 2018, arXiv 1803.07055)."""

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.algebra import dot, in_units
from evojax_lab.core.node import Default, static
from evojax_lab.strategies import operators
from evojax_lab.strategies.gradient import GradientES, GradientState
from evojax_lab.strategies.operators import mirroring
from evojax_lab.strategies.operators.ranks import by_rank


class ARS(GradientES):
    """Steps along the best directions, by their rewards' differences over their spread.

    This is the paper's V1-t. On a `GymnaxProblem` with `normalize_obs=True` it is V2-t.

    Attributes:
        pop_size: members in a generation, two for each direction. The last of an odd population
            is the mean.
        parent_fraction: the share of directions that count, at least one.
        sigma: the scale of the noise; a number, or one for each parameter, which then scales that
            parameter's share of a step too. By default it follows the bounds.
        sigma_decay, sigma_min, optimizer, learning_rate, weight_decay: as in `OpenES`.

    >>> strategy = el.ARS(pop_size=8, parent_fraction=0.25)
    >>> population, state = strategy.ask(strategy.init(jax.random.key(0), [0, 0, 0]))
    >>> population.shape
    (8, 3)
    """

    parent_fraction: float = 0.5
    sigma: float | Array = Default(0.1)
    optimizer: Any = static(default=optax.sgd)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            parent_fraction=checks.real("parent_fraction", self.parent_fraction, above=0, maximum=1)
        )

    def _sums(self, state: GradientState, z: Array, fitness: Array, is_paired: bool) -> Array:
        """Algorithm 2, steps 6 and 7."""
        rewards = jnp.stack(mirroring.pairs(fitness))
        count = self.pop_size // 2
        b = jnp.maximum(jnp.round(self.parent_fraction * count), 1)
        share = by_rank(rewards.max(axis=0), (jnp.arange(count) < b) / b, z.dtype)

        # Rewards that do not count must not set the scale, in which the others could round away.
        rewards = jnp.where(share > 0, rewards, rewards.max())
        rewards = operators.standardized(rewards.ravel()).reshape(2, -1).astype(z.dtype)
        variance = jnp.sum(share * (rewards - jnp.sum(share * rewards) / 2) ** 2) / 2
        weights = share * (rewards[0] - rewards[1]) / jnp.where(variance > 0, variance, 1) ** 0.5
        if is_paired:
            return dot(mirroring.aligned(weights, z), z)
        # Two rows that are no mirror images still give the slope of the line through them.
        return dot(mirroring.unpaired(jnp.stack([weights, -weights], 1) / 2, self.pop_size), z)

    def _gradient(self, state: GradientState, direction: Array, unit: Array) -> Array:
        sigma = in_units(self._sigma(state), unit)
        return direction * (sigma / sigma.mean())
