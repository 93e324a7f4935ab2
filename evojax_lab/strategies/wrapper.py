"""The base of strategies that wrap another."""

import dataclasses
from typing import Any

from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.factors import Center
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy, Traits


class StrategyWrapper(Strategy):
    """Passes everything on to `inner`. A subclass overrides what it changes.

    Its state is that of `inner`. To keep more, write `init`, `ask`, `tell` and `inner_state`.

    Attributes:
        inner: the strategy that searches.

    >>> class Contrary(el.StrategyWrapper):
    ...     def tell(self, state, population, scores):
    ...         return self.inner.tell(state, population, scores._replace(fitness=-scores.fitness))
    >>> Contrary(el.GA(pop_size=8)).pop_size
    8
    """

    inner: Strategy = dataclasses.field(kw_only=False)

    def __post_init__(self) -> None:
        checks.instance("inner", self.inner, Strategy, "GA(pop_size=128)")

    @property
    def pop_size(self) -> int | None:
        return getattr(self.inner, "pop_size", None)

    def inner_state(self, state: State) -> State:
        """Return the part of the state that belongs to `inner`."""
        return state

    def init(self, key: Array, space: Space) -> State:
        return self.inner.init(key, space)

    def ask(self, state: State) -> tuple[Array, State]:
        return self.inner.ask(state)

    def tell(self, state: State, population: Array, scores: Scores) -> State:
        return self.inner.tell(state, population, scores)

    def tell_as_asked(self, state: State, population: Array, scores: Scores) -> State:
        return self.inner.tell_as_asked(state, population, scores)

    def to_score(self, state: State, population: Array, scores: Scores) -> Array:
        return self.inner.to_score(self.inner_state(state), population, scores)

    def asked_noise(self, state: State) -> Array | None:
        return self.inner.asked_noise(self.inner_state(state))

    def traits(self) -> Traits:
        return dataclasses.replace(self.inner.traits(), handles_failures=False)

    def recommend(self, state: State) -> Array:
        return self.inner.recommend(self.inner_state(state))

    def genome(self, state: State, row: Array) -> Array:
        return self.inner.genome(self.inner_state(state), row)

    def metrics(self, state: State) -> dict[str, Array]:
        return self.inner.metrics(self.inner_state(state))

    def converged(self, state: State) -> Array:
        return self.inner.converged(self.inner_state(state))

    def elites(self, state: State) -> tuple[Any, Scores] | None:
        return self.inner.elites(self.inner_state(state))

    def elite_cells(self, state: State, scores: Scores) -> Any:
        if type(self).elites is not StrategyWrapper.elites:  # Its behaviours may be other ones.
            return None
        return self.inner.elite_cells(self.inner_state(state), scores)

    def elite_candidates(self, state: State) -> tuple[Any, Scores] | None:
        if type(self).elites is not StrategyWrapper.elites:
            return self.elites(state)
        return self.inner.elite_candidates(self.inner_state(state))

    def keep_elites(self, state: State, scores: Scores) -> tuple[Any, dict[str, Any]]:
        return self.inner.keep_elites(self.inner_state(state), scores)

    def fitness_shape(self, state: State) -> tuple[int, ...]:
        return self.inner.fitness_shape(self.inner_state(state))

    def low_rank_center(self, state: State) -> Center | None:
        return self.inner.low_rank_center(self.inner_state(state))
