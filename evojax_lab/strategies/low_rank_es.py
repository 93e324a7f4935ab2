"""Evolution strategies with low-rank noise (Sarkar et al. 2025, arXiv 2511.16652)."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.bounds import Box
from evojax_lab.core.factors import Center, Factoring
from evojax_lab.core.node import Default
from evojax_lab.core.space import Space
from evojax_lab.strategies.gradient import SHAPINGS, GradientES
from evojax_lab.strategies.operators import mirroring


class LowRankState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array
    optimizer_state: optax.OptState
    factoring: Factoring
    noise_key: Array
    scale: Array
    box: Box | None


class LowRankES(GradientES):
    """`OpenES` for large networks: a member's matrix is `W + sigma U V^T / sqrt(rank)`.

    A row of the population holds only the thin `U` and `V` of each matrix, and the full noise of
    other leaves, such as biases and convolutions. `genome(state, row)` builds one member. Members
    come in mirrored pairs; the last of an odd population is the mean.

    Attributes:
        pop_size: members in a generation. The update's rank is up to `rank * pop_size / 2`.
        rank: the columns of `U` and `V`.
        sigma: the standard deviation of each weight's noise; one number for all.
            By default it follows the range of each that has bounds.
        sigma_decay, sigma_min, shaping, optimizer, learning_rate, weight_decay: as in `OpenES`.

    >>> strategy, space = el.LowRankES(pop_size=8), el.Space(np.zeros(600), shapes=[(20, 30)])
    >>> strategy.low_rank_center(strategy.init(jax.random.key(0), space)).width
    50
    """

    pop_size: int = 256
    rank: int = 1
    sigma: float = Default(0.02)
    learning_rate: float = Default(0.01)
    shaping: str | Callable[[Array], Array] = "centered_ranks"

    def __post_init__(self) -> None:
        checks.real("sigma", self.sigma, above=0)  # One for each weight would raise the rank.
        super().__post_init__()
        checks.lookup("shaping", self.shaping, SHAPINGS)
        self._set(rank=checks.count("rank", self.rank))

    def init(self, key: Array, space: Space) -> LowRankState:
        return LowRankState(**self._start(key, space), factoring=Factoring(space.shapes, self.rank))

    def low_rank_center(self, state: LowRankState) -> Center:
        return Center(state.mean, state.factoring, state.box, state.scale)

    def _asked(self, state: LowRankState) -> Array:
        center = self.low_rank_center(state)
        both = jnp.stack([center.noise_scale(state.sigma), center.noise_scale(-state.sigma)])
        return mirroring.normal(state.noise_key, (self.pop_size, center.width), both.dtype, both)

    def _sums(self, state: LowRankState, z: Array, fitness: Array, is_paired: bool) -> Array:
        """The fitness-weighted noise of the rows `z`: one thin product for each matrix."""
        weights = checks.lookup("shaping", self.shaping, SHAPINGS)(fitness)
        weights = weights.astype(z.dtype) / self.pop_size
        if is_paired:
            high, low = mirroring.pairs(weights)
            weights = mirroring.aligned(high - low, z)
        return self.low_rank_center(state).combine(weights / state.sigma, z)

    def _sums_as_asked(self, state: LowRankState, population: Array, fitness: Array) -> Array:
        return self._sums(state, mirroring.firsts(population), fitness, True)

    def _sums_as_told(self, state: LowRankState, population: Array, fitness: Array) -> Array:
        return self._sums(state, jnp.where(jnp.isfinite(population), population, 0), fitness, False)
