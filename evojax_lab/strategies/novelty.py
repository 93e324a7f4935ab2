"""Novelty search (Lehman and Stanley 2011): select on being different, whatever the strategy."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import checks, random
from evojax_lab.core.factors import Centre
from evojax_lab.core.node import keep_if
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.strategies.operators import novelty

_NO_BEHAVIOR = (
    "NoveltySearch needs behaviours, and got none. Give the problem a behavior=. In your own loop, "
    "pass Scores(fitness, behavior) to tell, and Space(x0, behavior_size=...) to init."
)


class Archive(NamedTuple):
    """Past behaviours, in a ring: the oldest leave first."""

    behavior: Array  # [capacity, b]
    size: Array
    cursor: Array


class NoveltyState(NamedTuple):
    key: Array
    inner: State
    archive: Archive | None
    best: Array  # [dim], the fittest genome so far
    best_fitness: Array
    mean_novelty: Array


class NoveltySearch(Strategy):
    """Tells `inner` each member's novelty in place of its fitness.

    Fitness only decides the recommendation, and that a failed member ranks last.

    Attributes:
        inner: the strategy that searches.
        num_neighbors: novelty is the mean distance to this many nearest behaviours, among the
            rest of the population and the archive.
        archive_capacity: how many past behaviours are remembered; 0 for no archive.
        archive_probability: the chance that a member's behaviour enters the archive.
    """

    inner: Strategy = dataclasses.field(kw_only=False)
    num_neighbors: int = 15
    archive_capacity: int = 0
    archive_probability: float = 0.05

    _uses_behavior = True

    def __post_init__(self) -> None:
        checks.instance("inner", self.inner, Strategy, "GA(pop_size=128)")
        self._set(
            num_neighbors=checks.count("num_neighbors", self.num_neighbors),
            archive_capacity=checks.count("archive_capacity", self.archive_capacity, minimum=0),
            archive_probability=checks.real(
                "archive_probability", self.archive_probability, above=0, maximum=1
            ),
        )

    @property
    def pop_size(self) -> int:
        return self.inner.pop_size  # type: ignore[attr-defined]

    def init(self, key: Array, space: Space) -> NoveltyState:
        key, inner_key = jax.random.split(key)
        dtype, archive = space.x0.dtype, None
        if self.archive_capacity:
            if space.behavior_size is None:
                raise ValueError(_NO_BEHAVIOR)
            behavior = jnp.zeros((self.archive_capacity, space.behavior_size), dtype)
            archive = Archive(behavior, size=jnp.int32(0), cursor=jnp.int32(0))
        inner = self.inner.init(inner_key, space)
        lowest = jnp.array(jnp.finfo(dtype).min, dtype)
        return NoveltyState(key, inner, archive, space.x0, lowest, jnp.zeros((), dtype))

    def ask(self, state: NoveltyState) -> tuple[Array, NoveltyState]:
        population, inner = self.inner.ask(state.inner)
        return population, state._replace(inner=inner)

    def tell(self, state: NoveltyState, population: Array, scores: Scores) -> NoveltyState:
        novelties = self.novelty(state, scores)
        is_usable = jnp.isfinite(novelties)
        inner = self.inner.tell(state.inner, population, scores._replace(fitness=novelties))

        key, archive = state.key, state.archive
        if archive is not None and scores.behavior is not None:
            key, admission_key = jax.random.split(key)
            is_drawn = random.uniform(admission_key, novelties.shape) <= self.archive_probability
            archive = _admit(archive, scores.behavior, is_usable & is_drawn)

        i = jnp.argmax(scores.fitness)
        best, best_fitness = keep_if(
            scores.fitness[i] >= state.best_fitness,
            (self.genome(state, population[i]), scores.fitness[i]),
            (state.best, state.best_fitness),
        )
        mean_novelty = jnp.sum(novelties, where=is_usable) / jnp.maximum(is_usable.sum(), 1)
        return NoveltyState(key, inner, archive, best, best_fitness, mean_novelty)

    def novelty(self, state: NoveltyState, scores: Scores) -> Array:
        """Return the novelty `[pop]` of a scored population; `-inf` for a failed member."""
        if scores.behavior is None:
            raise ValueError(_NO_BEHAVIOR)
        behavior = jnp.where(jnp.isfinite(scores.fitness)[:, None], scores.behavior, jnp.inf)
        past = None
        if state.archive is not None:
            is_filled = jnp.arange(self.archive_capacity) < state.archive.size
            past = jnp.where(is_filled[:, None], state.archive.behavior, jnp.inf)
        return novelty(behavior, num_neighbors=self.num_neighbors, archive=past)

    def recommend(self, state: NoveltyState) -> Array:
        return state.best

    def converged(self, state: NoveltyState) -> Array:
        return self.inner.converged(state.inner)

    def genome(self, state: NoveltyState, row: Array) -> Array:
        return self.inner.genome(state.inner, row)

    def _centre(self, state: NoveltyState) -> Centre | None:
        return self.inner._centre(state.inner)

    def metrics(self, state: NoveltyState) -> dict[str, Array]:
        metrics = self.inner.metrics(state.inner) | {"novelty": state.mean_novelty}
        return metrics if state.archive is None else metrics | {"archive_size": state.archive.size}


def _admit(archive: Archive, behavior: Array, is_admitted: Array) -> Archive:
    capacity = len(archive.behavior)
    order = jnp.cumsum(is_admitted, dtype=jnp.int32) - 1
    is_admitted &= order < capacity
    slots = jnp.where(is_admitted, (archive.cursor + order) % capacity, capacity)
    count = is_admitted.sum(dtype=jnp.int32)
    return Archive(
        archive.behavior.at[slots].set(behavior.astype(archive.behavior.dtype), mode="drop"),
        size=jnp.minimum(archive.size + count, capacity),
        cursor=(archive.cursor + count) % capacity,
    )
