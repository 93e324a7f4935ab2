"""Evolution strategies with low-rank noise (Sarkar et al. 2025, arXiv 2511.16652)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.typing import DTypeLike

from evojax_lab.core import checks, pieces, schedules
from evojax_lab.core.bounds import Bounds
from evojax_lab.core.factors import Center, Factoring
from evojax_lab.core.node import Default, DefaultSize, keep_if, static
from evojax_lab.core.schedules import Schedule
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, Traits
from evojax_lab.core.structure import Structure
from evojax_lab.strategies import gradient, operators
from evojax_lab.strategies.gaussian import with_new_noise
from evojax_lab.strategies.gradient import GradientES
from evojax_lab.strategies.operators import mirroring
from evojax_lab.strategies.operators import sigma as step_size

_NOISE = 0.04  # the default sigma of trained weights, over their root mean square


class LowRankState(NamedTuple):
    key: Array
    noise_key: Array  # of the last `ask`
    mean: Array  # [dim]
    sigma: Array  # a number, or [leaves]
    scale: Array
    optimizer_state: optax.OptState | None
    box: Bounds | None
    structure: Structure
    factoring: Factoring
    first_sigma: Array | None  # [leaves], if the search starts from trained weights
    generation: Array | None = None  # if a setting follows a schedule


class LowRankES(GradientES):
    """`OpenES` for large networks: a member's matrix is `W + sigma U V^T / sqrt(rank)`.

    A row of the population holds only the thin `U` and `V` of each matrix, and the full noise of
    other leaves, such as biases and convolutions. `genome(state, row)` builds one member. Members
    come in mirrored pairs; the last of an odd population is the mean.

    Attributes:
        pop_size: members in a generation. The update's rank is up to `rank * pop_size / 2`.
        rank: the columns of `U` and `V`.
        sigma: the standard deviation of each weight's noise: a number, a schedule, or a pytree with
            a number for each leaf or branch. By default it follows the range of a weight that has
            bounds, and for trained weights it is 4% of each leaf's root mean square.
        optimizer: as in `OpenES`. By default Adam; but trained weights, which may fill the memory,
            take plain steps along the standardised fitness (Qiu et al. 2025, arXiv 2509.24372).
        learning_rate: a number or a schedule. For trained weights, by default it follows sigma.
        sigma_decay, sigma_min, shaping, weight_decay: as in `OpenES`.

    >>> strategy, space = el.LowRankES(pop_size=8), el.Space(np.zeros(600), shapes=[(20, 30)])
    >>> strategy.low_rank_center(strategy.init(jax.random.key(0), space)).width
    50
    """

    pop_size: int = DefaultSize(256)
    rank: int = 1
    sigma: Any = Default(0.02)
    optimizer: Any = static(default=None)
    learning_rate: float | Schedule = Default(0.01)
    shaping: str | Callable[[Array], Array] = "centered_ranks"

    def __post_init__(self) -> None:
        if jax.tree_util.all_leaves([self.sigma]) and not callable(self.sigma):
            checks.real("sigma", self.sigma, above=0)  # One for each weight would raise the rank.
        super().__post_init__()
        if isinstance(self.sigma, np.ndarray):  # It was a list, for params that are a list.
            self.set_fields(sigma=self.sigma.tolist())
        gradient.shaping_function(self.shaping)
        self.set_fields(rank=checks.count("rank", self.rank))

    def init(self, key: Array, space: Space) -> LowRankState:
        sigma = self._given_sigma(space)
        is_trained = space.starts_trained and space.bounds is None
        if is_trained:
            # Restarts scale a default sigma too.
            relative = _NOISE * sigma / gradient.default_sigma(self)
            sizes = _sizes(space)
            sigma = jnp.where(self.is_default("sigma"), relative * sizes, sigma)
        optimizer_state = None
        if not is_trained or self.optimizer is not None:
            optimizer_state = gradient.first_optimizer_state(self, space)
        # Only members that are built in full, as with bounds, can have a scale for each weight.
        scale = jnp.ones((), space.x0.dtype)
        if space.bounds is not None:
            scale = step_size.fixed_scale(self, space)
        return LowRankState(
            key=key,
            noise_key=key,
            mean=space.x0,
            sigma=sigma,
            scale=scale,
            optimizer_state=optimizer_state,
            box=space.bounds,
            structure=space.structure,
            factoring=Factoring(space.shapes, self.rank),
            first_sigma=sigma if is_trained else None,
            generation=schedules.first_count(self.sigma, self.learning_rate),
        )

    def ask(self, state: LowRankState) -> tuple[Array, LowRankState]:
        state = with_new_noise(state)
        return self._factors(state), state

    def tell(self, state: LowRankState, population: Array, scores: Scores) -> LowRankState:
        weights = self._weights(state, scores, population.dtype)
        finite = jnp.where(jnp.isfinite(population), population, 0)
        return lax.cond(
            jnp.all(population == self._factors(state)),
            lambda: self._step(state, scores, *_by_pairs(weights, population)),
            lambda: self._step(state, scores, weights, finite),
        )

    def tell_as_asked(self, state: LowRankState, population: Array, scores: Scores) -> LowRankState:
        weights = self._weights(state, scores, population.dtype)
        return self._step(state, scores, *_by_pairs(weights, population))

    def traits(self) -> Traits:
        # The engine's own guard against failures would hold one more copy of the weights.
        kind = type(self)
        is_ours = kind.tell is LowRankES.tell and kind.tell_as_asked is LowRankES.tell_as_asked
        return Traits(handles_failures=is_ours)

    def low_rank_center(self, state: LowRankState) -> Center:
        return Center(state.mean, state.factoring, state.box, state.scale)

    def _given_sigma(self, space: Space) -> Array:
        sigma = schedules.first(self.sigma)
        if isinstance(sigma, float) or getattr(sigma, "shape", None) == ():
            return jnp.asarray(sigma, space.x0.dtype)
        leaves = space.structure.for_leaves("sigma", sigma)
        if any(map(jnp.ndim, leaves)):
            raise ValueError(
                "LowRankES takes one sigma for each leaf: one for each weight would raise the "
                "rank. Put a number in place of each array, or use OpenES."
            )
        return jnp.array(leaves, space.x0.dtype)

    def _factors(self, state: LowRankState) -> Array:
        """Return the rows of the last `ask`."""
        center = self.low_rank_center(state)
        both = jnp.stack([center.noise_scale(state.sigma), center.noise_scale(-state.sigma)])
        return mirroring.normal(state.noise_key, (self.pop_size, center.width), both.dtype, both)

    def _steps_plainly(self, state: LowRankState) -> bool:
        return self.optimizer is None and state.first_sigma is not None

    def _weights(self, state: LowRankState, scores: Scores, dtype: DTypeLike) -> Array:
        fitness = gradient.fitness_for(self.shaping, scores)
        weights = gradient.shaping_function(self.shaping)(fitness)
        if self._steps_plainly(state):
            weights = operators.standardized(weights)
        return weights.astype(dtype) / self.pop_size

    def _step(
        self, state: LowRankState, scores: Scores, weights: Array, rows: Array
    ) -> LowRankState:
        """Move along the weighted sum of the rows' noise, unless every member has failed."""
        center = self.low_rank_center(state)
        has_success = jnp.isfinite(scores.fitness).any()
        if state.sigma.ndim:
            unit = center.noise_scale(jnp.ones_like(state.sigma)) / center.noise_scale(state.sigma)
            rows = rows * unit
        else:
            weights = weights / state.sigma
        if not self._steps_plainly(state):
            moved = self._optimizer_step(state, center.combine(weights, rows))
            return keep_if(has_success, step_size.advanced(self, moved), state)

        rates = self._plain_rates(state)

        def stepped(leaf: int, x: Array, direction: Array) -> Array:
            return jnp.where(has_success, x + rates[leaf] * (direction - self.weight_decay * x), x)

        advanced = keep_if(has_success, step_size.advanced(self, state), state)
        return advanced._replace(mean=center._updated(weights, rows, stepped))

    def _plain_rates(self, state: LowRankState) -> Array:
        """Return the learning rate of each leaf."""
        dtype = state.mean.dtype
        assert state.first_sigma is not None
        given = schedules.rate_at(self.learning_rate, state.generation, dtype)
        return jnp.where(self.is_default("learning_rate"), state.first_sigma, given).astype(dtype)

    def _optimizer_step(self, state: LowRankState, direction: Array) -> LowRankState:
        structure = state.structure
        dtype = state.mean.dtype
        if state.first_sigma is None:
            size = gradient.parameter_size(self, state)
        else:
            size = structure.join(state.first_sigma / gradient.default_sigma(self), dtype)
        units = gradient.units_for(self, size)
        sigma = structure.join(state.sigma, dtype) if state.sigma.ndim else state.sigma
        slope = direction / sigma * (units.gradient / state.scale)
        return gradient.ascend(self, state, slope, units)


def _by_pairs(weights: Array, rows: Array) -> tuple[Array, Array]:
    """Return half as many weights and rows with the same sum, for rows in mirrored pairs."""
    firsts = mirroring.firsts(rows)
    plus, minus = mirroring.pairs(weights)
    return mirroring.aligned(plus - minus, firsts), firsts


def _sizes(space: Space) -> Array:
    """Return each leaf's root mean square. Zeros, as of a new bias, get that of all the weights."""
    spans = space.structure.spans
    squares = jnp.stack([_sum_of_squares(space.x0, start, stop) for start, stop in spans])
    counts = [stop - start for start, stop in spans]
    overall = squares.sum() / float(sum(counts))
    means = squares / jnp.maximum(jnp.array(counts, squares.dtype), 1)
    return jnp.sqrt(jnp.where(means > 0, means, jnp.where(overall > 0, overall, 1)))


def _sum_of_squares(genome: Array, start: int, stop: int) -> Array:
    def add(total: Array, place: Any, count: int) -> Array:
        piece = lax.dynamic_slice(genome, [pieces.index(start) + place], [count])
        return total + jnp.sum(piece * piece)

    return pieces.fold(add, jnp.zeros((), genome.dtype), stop - start)
