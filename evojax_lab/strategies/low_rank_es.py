"""Evolution strategies with low-rank noise (Sarkar et al. 2025, arXiv 2511.16652)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.factors import Center, Factoring
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies.gradient import SHAPINGS, GradientES
from evojax_lab.strategies.operators import mirroring


class LowRankState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array
    optimizer_state: optax.OptState
    factoring: Factoring


class LowRankES(GradientES):
    """`OpenES` for large networks: a member's matrix is `W + sigma U V^T / sqrt(rank)`.

    A row of the population holds only the thin `U` and `V` of each matrix, and the full noise of
    other leaves, such as biases and convolutions. `genome(state, row)` builds one member. Members
    come in mirrored pairs; the last of an odd population is the mean.

    Attributes:
        pop_size: members in a generation. The update's rank is up to `rank * pop_size / 2`.
        rank: the columns of `U` and `V`.
        sigma: the standard deviation of each weight's noise; one number for all.
        sigma_decay, sigma_min, shaping, optimizer, learning_rate, weight_decay: as in `OpenES`.
    """

    pop_size: int = 256
    rank: int = 1
    sigma: float = 0.02
    learning_rate: float = 0.01
    shaping: str | Callable[[Array], Array] = "centered_ranks"

    def __post_init__(self) -> None:
        checks.real("sigma", self.sigma, above=0)  # One for each weight would raise the rank.
        super().__post_init__()
        checks.lookup("shaping", self.shaping, SHAPINGS)
        self._set(rank=checks.count("rank", self.rank))

    def init(self, key: Array, space: Space) -> LowRankState:
        sigma, optimizer_state = (
            jnp.asarray(self.sigma, space.x0.dtype),
            self._optimizer().init(space.x0),
        )
        factoring = Factoring(space.shapes, self.rank)
        return LowRankState(key, space.x0, sigma, optimizer_state, factoring)

    def ask(self, state: LowRankState) -> tuple[Array, LowRankState]:
        key, noise_key = jax.random.split(state.key)

        def scales(sigma: Array) -> Array:
            # The sign and the scale go to one factor only, so that the product gets them once.
            return state.factoring.row(sigma / self.rank**0.5, jnp.ones_like(sigma), sigma)

        both = jnp.stack([scales(state.sigma), scales(-state.sigma)])
        shape = self.pop_size, both.shape[1]
        return mirroring.normal(noise_key, shape, both.dtype, both), state._replace(key=key)

    def tell(self, state: LowRankState, population: Array, scores: Scores) -> LowRankState:
        """Step the mean along the fitness-weighted noise: one thin product for each matrix."""
        weights = checks.lookup("shaping", self.shaping, SHAPINGS)(scores.fitness)
        high, low = mirroring.pairs(weights.astype(population.dtype) / self.pop_size)
        rows = mirroring.firsts(population)
        offset = state.factoring.combine(mirroring.aligned(high - low, rows) / state.sigma, rows)
        return self._ascend(state, offset / state.sigma)

    def genome(self, state: LowRankState, row: Array) -> Array:
        return self.low_rank_center(state).genome(row)

    def low_rank_center(self, state: LowRankState) -> Center:
        return Center(state.mean, state.factoring)
