"""Evolution strategies with low-rank noise (Sarkar et al. 2025, arXiv 2511.16652)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.bounds import Box
from evojax_lab.core.factors import Center, Factoring
from evojax_lab.core.node import Default, DefaultSize, static
from evojax_lab.core.space import Space, Structure
from evojax_lab.strategies import operators
from evojax_lab.strategies.gradient import SHAPINGS, GradientES, SeesTree
from evojax_lab.strategies.operators import mirroring
from evojax_lab.strategies.operators import sigma as step_size

_NOISE = 0.04  # the default sigma of trained weights, over their root mean square


class LowRankState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array  # a number, or [leaves]
    optimizer_state: optax.OptState
    factoring: Factoring
    noise_key: Array
    scale: Array
    box: Box | None
    structure: Structure
    sees_tree: SeesTree
    first_sigma: Array | None = None  # [leaves], if the search starts from trained weights


class LowRankES(GradientES):
    """`OpenES` for large networks: a member's matrix is `W + sigma U V^T / sqrt(rank)`.

    A row of the population holds only the thin `U` and `V` of each matrix, and the full noise of
    other leaves, such as biases and convolutions. `genome(state, row)` builds one member. Members
    come in mirrored pairs; the last of an odd population is the mean.

    Attributes:
        pop_size: members in a generation. The update's rank is up to `rank * pop_size / 2`.
        rank: the columns of `U` and `V`.
        sigma: the standard deviation of each weight's noise: a number, or a pytree with one for
            each leaf or branch. By default it follows the range of a weight that has bounds, and
            for trained weights it is 4% of each leaf's root mean square.
        optimizer: as in `OpenES`. By default Adam; but trained weights, which may fill the memory,
            take plain steps along the standardised fitness (Qiu et al. 2025, arXiv 2509.24372).
        learning_rate: passed to `optimizer`. For trained weights, by default it follows sigma.
        sigma_decay, sigma_min, shaping, weight_decay: as in `OpenES`.

    >>> strategy, space = el.LowRankES(pop_size=8), el.Space(np.zeros(600), shapes=[(20, 30)])
    >>> strategy.low_rank_center(strategy.init(jax.random.key(0), space)).width
    50
    """

    pop_size: int = DefaultSize(256)
    rank: int = 1
    sigma: Any = Default(0.02)
    optimizer: Any = static(default=None)
    learning_rate: float = Default(0.01)
    shaping: str | Callable[[Array], Array] = "centered_ranks"

    def __post_init__(self) -> None:
        if jax.tree_util.all_leaves([self.sigma]):
            checks.real("sigma", self.sigma, above=0)  # One for each weight would raise the rank.
        super().__post_init__()
        if isinstance(self.sigma, np.ndarray):  # It was a list, for params that are one.
            self._set(sigma=self.sigma.tolist())
        checks.lookup("shaping", self.shaping, SHAPINGS)
        self._set(rank=checks.count("rank", self.rank))

    @property
    def _rule(self) -> Any:
        return optax.adam if self.optimizer is None else self.optimizer

    def init(self, key: Array, space: Space) -> LowRankState:
        structure, sigma = Structure(space.treedef, space.shapes), self._first_sigma(space)
        is_trained = space.starts_trained and space.bounds is None and not self._is_flat
        if is_trained:
            relative = _NOISE * sigma / float(type(self).sigma)  # Restarts scale a default too.
            sizes = _sizes(structure.split(space.x0))
            sigma = jnp.where(self._is_default("sigma"), relative * sizes, sigma)
        fields = {"optimizer_state": None, "structure": structure, "sees_tree": SeesTree(False)}
        if not is_trained or self.optimizer is not None:
            fields = self._start_optimizer(space)
        factoring = Factoring(space.shapes, self.rank)
        # Only members that are built in full, as with bounds, can have a scale for each weight.
        scale = jnp.ones((), space.x0.dtype)
        if space.bounds is not None:
            scale = step_size.fixed_scale(self, space)
        return LowRankState(
            key=key,
            noise_key=key,
            mean=space.x0,
            sigma=sigma,
            first_sigma=sigma if is_trained else None,
            scale=scale,
            box=space.bounds,
            factoring=dataclasses.replace(factoring, max_axes=3) if self._is_flat else factoring,
            **fields,  # type: ignore[arg-type]
        )

    def low_rank_center(self, state: LowRankState) -> Center:
        return Center(state.mean, state.factoring, state.box, state.scale)

    def _first_sigma(self, space: Space) -> Array:
        if isinstance(self.sigma, float) or getattr(self.sigma, "shape", None) == ():
            return jnp.asarray(self.sigma, space.x0.dtype)
        leaves = Structure(space.treedef, space.shapes).for_leaves("sigma", self.sigma)
        if any(map(jnp.ndim, leaves)):
            raise ValueError(
                "LowRankES takes one sigma for each leaf: one for each weight would raise the "
                "rank. Put a number in place of each array, or use OpenES."
            )
        return jnp.array(leaves, space.x0.dtype)

    def _asked(self, state: LowRankState) -> Array:
        center = self.low_rank_center(state)
        both = jnp.stack([center.noise_scale(state.sigma), center.noise_scale(-state.sigma)])
        return mirroring.normal(state.noise_key, (self.pop_size, center.width), both.dtype, both)

    def _sums(self, state: LowRankState, z: Array, fitness: Array, is_paired: bool) -> Array:
        """The fitness-weighted noise of the rows `z`: one thin product for each matrix."""
        center, weights = self.low_rank_center(state), self._weights(state, fitness)
        weights = weights.astype(z.dtype) / self.pop_size
        if is_paired:
            high, low = mirroring.pairs(weights)
            weights = mirroring.aligned(high - low, z)
        if state.sigma.ndim:
            unit = center.noise_scale(jnp.ones_like(state.sigma)) / center.noise_scale(state.sigma)
            return center.combine(weights, z * unit)
        return center.combine(weights / state.sigma, z)

    def _steps_plainly(self, state: LowRankState) -> bool:
        return self.optimizer is None and state.first_sigma is not None

    def _weights(self, state: LowRankState, fitness: Array) -> Array:
        weights = checks.lookup("shaping", self.shaping, SHAPINGS)(fitness)
        return operators.standardized(weights) if self._steps_plainly(state) else weights

    def _sums_as_asked(self, state: LowRankState, population: Array, fitness: Array) -> Array:
        return self._sums(state, mirroring.firsts(population), fitness, True)

    def _sums_as_told(self, state: LowRankState, population: Array, fitness: Array) -> Array:
        return self._sums(state, jnp.where(jnp.isfinite(population), population, 0), fitness, False)

    def _ascend(self, state: LowRankState, direction: Array) -> LowRankState:
        structure, dtype = state.structure, state.mean.dtype
        if not self._steps_plainly(state):
            sigma = structure.join(state.sigma, dtype) if state.sigma.ndim else state.sigma
            return super()._ascend(state._replace(sigma=sigma), direction)
        follows = self._is_default("learning_rate")
        first: Any = state.first_sigma
        rates = jnp.where(follows, first, self.learning_rate).astype(dtype)
        leaves = zip(structure.split(state.mean), structure.split(direction), rates, strict=True)
        moved = [x + rate * (step - self.weight_decay * x) for x, step, rate in leaves]
        return state._replace(mean=structure.join(moved, dtype))

    def _size(self, state: LowRankState) -> Array:
        if state.first_sigma is None:
            return super()._size(state)
        return state.structure.join(state.first_sigma / float(type(self).sigma), state.mean.dtype)


def _sizes(leaves: list[Array]) -> Array:
    """Return each leaf's root mean square. Zeros, as of a new bias, get that of all the weights."""
    squares, counts = jnp.stack([jnp.sum(x * x) for x in leaves]), [x.size for x in leaves]
    overall = squares.sum() / float(sum(counts))
    means = squares / jnp.maximum(jnp.array(counts, squares.dtype), 1)
    return jnp.sqrt(jnp.where(means > 0, means, jnp.where(overall > 0, overall, 1)))
