"""CMA-MAE (Fontaine and Nikolaidis 2023): CMA-ES on how much a member improves the archive."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.accel import sharding
from evojax_lab.core import bounds, checks, constraints
from evojax_lab.core.node import Default, DefaultSize, keep_if
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies import cma_es
from evojax_lab.strategies.adaptive import AdaptiveES, AdaptiveState
from evojax_lab.strategies.operators import told
from evojax_lab.strategies.operators.sigma import Limits
from evojax_lab.strategies.quality_diversity import QDState, QualityDiversity, low_end, num_cells
from evojax_lab.strategies.sep_cma_es import SepCMAES

_EMITTER_SIZE = 36
_SURVEYED = 64  # elites


class EmitterSearch(NamedTuple):
    emitters: AdaptiveState  # stacked
    fresh: AdaptiveState  # an emitter before its first generation
    samples: Array  # [emitters, members, dim], as they drew them, before any mirroring
    is_spent: Array  # [emitters]
    threshold: Array  # [cells]; the lowest float until a cell is visited


class CMAMAE(QualityDiversity):
    """Runs several CMA-ES, the emitters, which rank members by their gain over a cell's threshold.

    A threshold creeps up to the fitness of the cell's visitors, so an emitter first climbs, and
    then moves on. One that has converged starts again from a random elite.

    Attributes:
        pop_size: members in a generation, over all emitters.
        num_emitters: a divisor of `pop_size`; by default, the one that gives each nearest to 36.
        archive, initializer, rescore_fraction: as in `MAPElites`.
        sigma: an emitter's first step size; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.
        learning_rate: how far a visit moves a threshold. At 0 the emitters only optimise; at 1
            they leave a cell at once, as in CMA-ME.
        min_fitness: where thresholds start, and the zero of the QD score as in `MAPElites`. By
            default no threshold is below the low end of the elites' fitness.
        separable: whether the emitters are `SepCMAES`, whose memory is linear in the dimension.

    >>> grid = el.GridArchive(shape=(20, 20), lower=-1, upper=1)
    >>> el.CMAMAE(pop_size=72, num_emitters=2, archive=grid).traits().needs_behavior
    True
    """

    pop_size: int = DefaultSize(144)
    sigma: float | Array = Default(0.5)
    num_emitters: int | None = None
    learning_rate: float = 0.01
    separable: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        rate = checks.real("learning_rate", self.learning_rate, minimum=0, maximum=1)
        self.set_fields(learning_rate=rate)
        if self.num_emitters is not None:
            count = checks.count("num_emitters", self.num_emitters, maximum=self.pop_size // 2)
            if self.pop_size % count:
                raise ValueError(
                    f"num_emitters={count} must divide pop_size={self.pop_size}. "
                    f"Try pop_size={self.pop_size + -self.pop_size % count}."
                )
            self.set_fields(num_emitters=count)

    def init(self, key: Array, space: Space) -> QDState:
        count = self._count()
        if not self.separable:
            cma_es.require_room("CMAMAE", space, count, "Use separable=True, or lower pop_size.")
        state = self._start(key, space, count)
        sigma, limits = Limits.of(self, space)
        fresh = self._emitter(state).init(key, Space(space.x0))._replace(sigma=sigma, limits=limits)
        emitters = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), fresh)
        samples = state.starts[0, : self._num_children(state)].reshape(count, -1, space.dim)
        threshold = state.cells.fitness[: num_cells(state)]
        search = EmitterSearch(emitters, fresh, samples, jnp.ones(count, bool), threshold)
        return state._replace(search=search)

    def ask(self, state: QDState) -> tuple[Array, QDState]:
        key, restart_key = jax.random.split(state.key)
        # Unlike a `cond`, a loop that does not run copies nothing.
        search = lax.while_loop(
            lambda x: x.is_spent.any(), lambda x: self._restart(restart_key, state, x), state.search
        )
        children, emitters = sharding.map_groups(
            self._emitter(state).ask, search.samples, search.emitters
        )
        state = state._replace(key=key, search=search._replace(emitters=emitters, samples=children))
        return self._next(state, children.reshape(self._num_children(state), -1))

    def tell(self, state: QDState, population: Array, scores: Scores) -> QDState:
        emitters = state.search.emitters
        samples = state.search.samples
        asked = bounds.mirror(samples, *state.box)
        count = self._num_children(state)
        whole = self._with_members(state, asked.reshape(count, -1))

        def as_told(gain: Array) -> tuple[AdaptiveState, Array]:
            x, gain = told.in_order(whole, population, gain)
            x = x[:count].reshape(samples.shape)
            gain = gain[:count].reshape(samples.shape[:2])
            mean = emitters.mean[:, None]
            sigma = emitters.sigma[:, None]
            x, _ = told.unmirrored(samples, asked, x, mean, sigma, state.box)
            return jax.vmap(self._emitter(state).tell)(emitters, x, Scores(gain)), gain

        is_as_asked = jnp.all(population == whole)
        is_as_asked |= state.generation <= len(state.starts)
        teach = partial(lax.cond, is_as_asked, partial(self._teach, state), as_told)
        return self._update(state, self._archived(state, population, scores, False), scores, teach)

    def tell_as_asked(self, state: QDState, population: Array, scores: Scores) -> QDState:
        archived = self._archived(state, population, scores, True)
        return self._update(state, archived, scores, partial(self._teach, state))

    def _teach(self, state: QDState, gain: Array) -> tuple[AdaptiveState, Array]:
        """Return the emitters, told the `gain` `[pop]` of their samples, and the gain of each."""
        search = state.search
        gain = sharding.whole(gain)[: self._num_children(state)]
        gain = gain.reshape(self._count(), -1)
        tell = partial(sharding.map_groups, self._emitter(state).tell_as_asked, search.samples)
        return tell(search.emitters, search.samples, Scores(gain)), gain

    def _update(
        self, state: QDState, archived: Any, scores: Scores, teach: Callable[[Array], Any]
    ) -> QDState:
        after, cell, fitness = archived
        search = state.search
        emitter = self._emitter(state)
        floor = state.min_fitness
        threshold = search.threshold
        if self.min_fitness is None:
            some = (jnp.arange(_SURVEYED) / _SURVEYED * after.cells.size).astype(jnp.int32)
            floor = low_end(after.cells.fitness[after.cells.filled[some]])
        if self._archive(after.cells.range.shape[1]).lower is None:
            has_grown = jnp.any(after.cells.range != state.cells.range)
            threshold = jnp.where(has_grown, jnp.finfo(threshold.dtype).min, threshold)
        bar = jnp.maximum(threshold[cell], floor)
        gain = fitness / 4 - bar / 4  # Quarters keep the span of any two floats in range.
        if scores.constraints is not None:  # The infeasible rank last, by their violation.
            is_feasible = constraints.is_feasible(scores.fitness)
            gain = jnp.where(is_feasible, gain, scores.fitness.astype(gain.dtype))

        # The k members that beat a threshold move it towards their mean, as k visits would.
        is_above = fitness > bar
        k = jnp.zeros_like(threshold).at[cell].add(is_above)[cell].clip(1)
        mean = jnp.zeros_like(threshold).at[cell].add(jnp.where(is_above, fitness / k, 0))[cell]
        stay = (1 - self.learning_rate) ** k
        visited = jnp.where(is_above, cell, len(threshold))
        raised = jnp.nan_to_num(stay * bar + (1 - stay) * mean)
        threshold = threshold.at[visited].set(raised, mode="drop")

        emitters, gain = teach(gain)
        is_flat = gain.max(axis=1) == gain.min(axis=1)
        # The starting members came from no emitter, so all begin anew from the elites among them.
        is_starting = state.generation <= len(state.starts)
        is_spent = is_starting | is_flat | jax.vmap(emitter.converged)(emitters)
        is_spent &= jnp.isfinite(gain).any()
        search = search._replace(emitters=emitters, is_spent=is_spent, threshold=threshold)
        return after._replace(search=search)

    def metrics(self, state: QDState) -> dict[str, Array]:
        return super().metrics(state) | {"sigma": state.search.emitters.sigma.mean()}

    def _restart(self, key: Array, state: QDState, search: EmitterSearch) -> EmitterSearch:
        def one(key: Array, is_spent: Array, old: AdaptiveState) -> AdaptiveState:
            key, elite_key = jax.random.split(key)
            elite = state.cells.genome[self._draw(elite_key, state, (1,))[0]]
            new = search.fresh._replace(key=key, mean=elite)
            return keep_if(is_spent, new if self.separable else cma_es.in_step(new, old), old)

        keys = jax.random.split(key, self._count())
        emitters = jax.vmap(one)(keys, search.is_spent, search.emitters)
        return search._replace(emitters=emitters, is_spent=jnp.zeros_like(search.is_spent))

    def _count(self) -> int:
        sizes = [n for n in range(2, 8 * _EMITTER_SIZE) if self.pop_size % n == 0]
        size = min(sizes, key=lambda n: abs(math.log(n / _EMITTER_SIZE)), default=self.pop_size)
        return self.num_emitters or self.pop_size // size

    def _num_children(self, state: QDState) -> int:
        return self.pop_size - (0 if state.tally is None else len(state.tally.asked))

    def _emitter(self, state: QDState) -> AdaptiveES:
        kind = SepCMAES if self.separable else cma_es.CMAES
        members = self._num_children(state) // self._count()
        return kind(pop_size=members, active=False, step_size="cumulative")
