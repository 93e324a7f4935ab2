"""Novelty search (Lehman and Stanley 2011): select on being different, whatever the strategy."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.accel import sharding
from evojax_lab.core import bounds, checks, constraints, random
from evojax_lab.core.node import keep_if
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import (
    Scores,
    State,
    Strategy,
    Traits,
    checked_behavior,
    needs_behavior,
    no_score,
)
from evojax_lab.strategies.operators import centered_ranks, novelty
from evojax_lab.strategies.quality_diversity import QualityDiversity
from evojax_lab.strategies.wrapper import StrategyWrapper

# The factors by which an archive's threshold adapts.
_RAISE = 1.2
_LOWER = 0.95


class Archive(NamedTuple):
    """Past behaviours, in a ring: the oldest leave first."""

    behavior: Array  # [capacity, b]
    size: Array
    cursor: Array
    threshold: Array


class NoveltyState(NamedTuple):
    key: Array
    inner: State
    archive: Archive | None
    best: Array  # [dim], the fittest genome so far
    best_fitness: Array
    mean_novelty: Array
    fitness_weight: Array
    stalled: Array  # generations since the best fitness rose, or the weight fell


class NoveltySearch(StrategyWrapper):
    """Tells `inner` each member's novelty in place of its fitness, or a blend of the two.

    The recommendation is the fittest member so far, and a failed member ranks last. Around `OpenES`
    this is NS-ES; with a `fitness_weight` of 0.5, NSR-ES; and with `adapt_fitness_weight`, NSRA-ES
    (Conti et al. 2018). With constraints, `inner` gets them beside the novelty, and only feasible
    members enter the archive.

    Attributes:
        inner: the strategy that searches.
        num_neighbors: novelty is the mean distance to this many nearest behaviours, among the
            rest of the population and the archive.
        archive_capacity: how many past behaviours are remembered; 0 for no archive.
        archive_admission: `"random"`, or `"threshold"` for the members whose novelty exceeds one.
        archive_probability: the chance that a behaviour is admitted at random. A threshold rises by
            a fifth after admitting more than this share, and falls by 5% after admitting none.
        archive_threshold: where that starts; at 0, it starts by admitting that share.
        fitness_weight: `w` in `w rank(fitness) + (1 - w) rank(novelty)`. With None, `inner` gets
            novelty itself.
        adapt_fitness_weight: whether `w`, from 1 unless it is given, gains `fitness_weight_step`
            with each new best fitness, and loses it after `patience` generations without one.

    >>> el.NoveltySearch(el.OpenES(pop_size=64), fitness_weight=0.5).pop_size
    64
    """

    num_neighbors: int = 15
    archive_capacity: int = 0
    archive_probability: float = 0.05
    archive_admission: str = "random"
    archive_threshold: float = 0.0
    fitness_weight: float | None = None
    adapt_fitness_weight: bool = False
    fitness_weight_step: float = 0.05
    patience: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_fields(
            num_neighbors=checks.count("num_neighbors", self.num_neighbors),
            archive_capacity=checks.count("archive_capacity", self.archive_capacity, minimum=0),
            archive_probability=checks.real(
                "archive_probability", self.archive_probability, above=0, maximum=1
            ),
            archive_admission=checks.one_of(
                "archive_admission", self.archive_admission, ("random", "threshold")
            ),
            archive_threshold=checks.real("archive_threshold", self.archive_threshold, minimum=0),
            fitness_weight_step=checks.real(
                "fitness_weight_step", self.fitness_weight_step, above=0, maximum=1
            ),
            patience=checks.count("patience", self.patience, maximum=2**30),
        )
        if isinstance(self.inner, QualityDiversity):
            raise ValueError(
                f"{type(self.inner).__name__} seeks diversity by itself, and would fill its "
                "archive with novelty in place of fitness. Use it alone."
            )
        if self.inner.traits().chooses_rows:
            raise ValueError(
                f"{type(self.inner).__name__} leaves members unscored, but novelty needs the "
                "behaviour of each. Use a strategy that scores them all, such as CMAES or GA."
            )
        if (weight := self.fitness_weight) is not None:
            self.set_fields(
                fitness_weight=checks.real("fitness_weight", weight, minimum=0, maximum=1)
            )
        if self.archive_admission == "threshold" and not self.archive_capacity:
            raise ValueError(
                "archive_admission='threshold' needs an archive. Give an archive_capacity."
            )

    def inner_state(self, state: NoveltyState) -> State:
        return state.inner

    def init(self, key: Array, space: Space) -> NoveltyState:
        key, inner_key = jax.random.split(key)
        dtype = no_score().dtype
        zero = jnp.int32(0)
        archive = None
        if self.archive_capacity:
            if space.behavior_size is None:
                raise needs_behavior(self)
            behavior = jnp.zeros((self.archive_capacity, space.behavior_size), dtype)
            archive = Archive(behavior, zero, zero, jnp.asarray(self.archive_threshold, dtype))
        inner = self.inner.init(inner_key, space)
        weight = jnp.asarray(
            self.adapt_fitness_weight if self.fitness_weight is None else self.fitness_weight, dtype
        )
        best = bounds.inside(space.x0, space.bounds)
        return NoveltyState(
            key, inner, archive, best, no_score(), jnp.zeros((), dtype), weight, zero
        )

    def ask(self, state: NoveltyState) -> tuple[Array, NoveltyState]:
        population, inner = self.inner.ask(state.inner)
        return population, state._replace(inner=inner)

    def tell(self, state: NoveltyState, population: Array, scores: Scores) -> NoveltyState:
        return self._update(state, population, scores, self.inner.tell)

    def tell_as_asked(self, state: NoveltyState, population: Array, scores: Scores) -> NoveltyState:
        return self._update(state, population, scores, self.inner.tell_as_asked)

    def _update(
        self, state: NoveltyState, population: Array, scores: Scores, tell: Callable[..., State]
    ) -> NoveltyState:
        novelties = self.novelty(state, scores)
        is_usable = jnp.isfinite(novelties)
        fitness = jnp.where(is_usable, constraints.ordered(scores), -jnp.inf)
        merit = novelties
        w = state.fitness_weight
        if self.fitness_weight is not None or self.adapt_fitness_weight:
            blend = w * centered_ranks(fitness) + (1 - w) * centered_ranks(novelties)
            merit = jnp.where(is_usable, blend, -jnp.inf)
        inner = tell(state.inner, population, scores._replace(fitness=merit))

        key = state.key
        archive = state.archive
        if archive is not None and scores.behavior is not None:
            key, admission_key = jax.random.split(key)
            may_enter = (
                is_usable if scores.constraints is None else constraints.is_feasible(fitness)
            )
            entrants = jnp.where(may_enter, novelties, -jnp.inf)
            is_chosen, archive = self._choose(admission_key, archive, entrants)
            archive = _admit(archive, scores.behavior, may_enter & is_chosen)

        i = jnp.argmax(fitness)
        best, best_fitness = keep_if(
            fitness[i] >= state.best_fitness,
            (self.genome(state, sharding.take(population, i)), fitness[i]),
            (state.best, state.best_fitness),
        )
        stalled = state.stalled
        if self.adapt_fitness_weight:
            is_record = fitness[i] > state.best_fitness
            is_stuck = ~is_record & (stalled + 1 >= self.patience)
            step = self.fitness_weight_step
            w = jnp.clip(w + step * is_record - step * is_stuck, 0, 1)
            stalled = jnp.where(is_record | is_stuck, 0, stalled + 1)
        mean_novelty = jnp.sum(novelties, where=is_usable) / jnp.maximum(is_usable.sum(), 1)
        return NoveltyState(key, inner, archive, best, best_fitness, mean_novelty, w, stalled)

    def novelty(self, state: NoveltyState, scores: Scores) -> Array:
        """Return the novelty `[pop]` of a scored population; `-inf` for a failed member."""
        size = None if state.archive is None else state.archive.behavior.shape[1]
        behavior = checked_behavior(self, scores, size)
        behavior = jnp.where(jnp.isfinite(scores.fitness)[:, None], behavior, jnp.inf)
        past = None
        if state.archive is not None:
            is_filled = jnp.arange(self.archive_capacity) < state.archive.size
            past = jnp.where(is_filled[:, None], state.archive.behavior, jnp.inf)
        return novelty(behavior, num_neighbors=self.num_neighbors, archive=past)

    def recommend(self, state: NoveltyState) -> Array:
        return state.best

    fitness_shape = Strategy.fitness_shape  # Novelty is one number, whatever `inner` could take.

    def elites(self, state: NoveltyState) -> None:
        """Return None: what `inner` keeps is scored on novelty."""

    def metrics(self, state: NoveltyState) -> dict[str, Array]:
        metrics = self.inner.metrics(state.inner) | {"novelty": state.mean_novelty}
        if state.archive is not None:
            metrics["archive_size"] = state.archive.size
            if self.archive_admission == "threshold":
                metrics["archive_threshold"] = state.archive.threshold
        if self.adapt_fitness_weight:
            metrics["fitness_weight"] = state.fitness_weight
        return metrics

    def traits(self) -> Traits:
        return dataclasses.replace(super().traits(), needs_behavior=True)

    def _choose(self, key: Array, archive: Archive, novelties: Array) -> tuple[Array, Archive]:
        """Return who may enter the archive `[pop]`, and the archive with its next threshold."""
        if self.archive_admission == "random":
            return random.uniform(key, novelties.shape) <= self.archive_probability, archive
        quota = jnp.ceil(self.archive_probability * len(novelties)).astype(jnp.int32)
        # A threshold of 0 could never rise, so the behaviours set its scale.
        first = jnp.sort(novelties)[-quota].clip(0)
        threshold = jnp.where(archive.threshold > 0, archive.threshold, first)
        is_chosen = (novelties >= threshold) & (novelties > 0)
        factor = jnp.where(is_chosen.sum() > quota, _RAISE, jnp.where(is_chosen.any(), 1, _LOWER))
        return is_chosen, archive._replace(threshold=factor * threshold)


def _admit(archive: Archive, behavior: Array, is_admitted: Array) -> Archive:
    capacity = len(archive.behavior)
    order = jnp.cumsum(is_admitted, dtype=jnp.int32) - 1
    is_admitted &= order < capacity
    slots = jnp.where(is_admitted, (archive.cursor + order) % capacity, capacity)
    count = is_admitted.sum(dtype=jnp.int32)
    return archive._replace(
        behavior=archive.behavior.at[slots].set(
            behavior.astype(archive.behavior.dtype), mode="drop"
        ),
        size=jnp.minimum(archive.size + count, capacity),
        cursor=(archive.cursor + count) % capacity,
    )
