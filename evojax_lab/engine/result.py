"""What a run returns."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core.genome import Params
from evojax_lab.core.problem import Stats
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.engine.proposal import Proposal
from evojax_lab.engine.solution import Solution
from evojax_lab.engine.storage import Path
from evojax_lab.engine.task import Task


@dataclasses.dataclass(frozen=True, eq=False)
class Elites:
    """The members of an archive or a front; `elites[i]` is a `Solution`.

    Attributes:
        params: their params, stacked along a leading axis.
        value: `[n]`, in the problem's own sign.
        behavior: `[n, b]` or None.
    """

    params: Params
    value: np.ndarray
    behavior: np.ndarray | None
    _stacked: Solution = dataclasses.field(repr=False)

    @classmethod
    def _of(cls, task: Task, genomes: Array, scores: Scores, stats: Stats) -> "Elites":
        stacked = Solution._of(task, task.inside(genomes), stats)
        fitness, behavior = jax.device_get(scores)
        return cls(stacked.params, task.flip(fitness), behavior, stacked)

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, i: int) -> Solution:
        i = range(len(self))[i]  # JAX would clamp an index that is out of range.
        return dataclasses.replace(self._stacked, params=jax.tree.map(lambda x: x[i], self.params))


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """A run's winner and its record.

    Attributes:
        solution: the winner.
        value: its value. On a stochastic problem, a mean over keys that played no part in choosing
            it; while the run goes on, its latest validation mean.
        failure_rate: the share of those keys on which the winner's value was NaN or infinite,
            and which `value` leaves out.
        history: `[generations]` arrays: each generation's `"best"` and `"mean"` value, how many
            members `"failed"`, the `"evaluations"` so far, and the strategy's metrics. With
            restarts, also the `"restarts"` so far and the `"pop_size"`.
        elites: the strategy's archive, if it keeps one.
        generations, evaluations: what the search spent; validation is not counted.
        stop_reason: `"generations"`, `"evaluations"`, `"time"`, `"target"`, `"callback"` or
            `"interrupted"`; None while the run goes on, and `"failed"` in an `EvolutionError`.
        strategy, state, stats: the search and the problem's statistics, as they stand.
    """

    solution: Solution
    value: float
    failure_rate: float
    history: dict[str, np.ndarray]
    elites: Elites | None
    generations: int
    evaluations: int
    stop_reason: str | None
    strategy: Strategy
    state: State
    stats: Stats

    def save(self, path: Path) -> None:
        """Write the solution and the history to one file, for `load` and `load_history`."""
        self.solution._save(path, self.history)

    def __repr__(self) -> str:
        failures = f"failure_rate={self.failure_rate:.3g}, " if self.failure_rate else ""
        return (
            f"Result(value={self.value:.6g}, {failures}generations={self.generations}, "
            f"evaluations={self.evaluations}, stop_reason={self.stop_reason!r})"
        )


def given_members(task: Task, given: Any, name: str) -> tuple[np.ndarray, Stats]:
    """Return the genomes `[n, dim]` and the stats of whatever a user holds candidates in."""
    if isinstance(given, Result):
        given = given.solution
    if isinstance(given, Elites):
        fittest_first = np.argsort(-task.flip(given.value), kind="stable")
        return task.genomes(given.params, name)[fittest_first], given._stacked.stats
    if isinstance(given, Solution):
        given = [given]
    if isinstance(given, list | tuple) and given and all(isinstance(x, Solution) for x in given):
        return np.concatenate([task.genomes(x.params, name) for x in given]), given[0].stats
    return task.genomes(given, name), None


def next_genomes(result: Result, limit: int) -> np.ndarray:
    """Return the first of the genomes `[pop, dim]` that the search would score next."""
    population, state = result.strategy.ask(result.state)
    return np.asarray(Proposal(population[:limit], state).genomes(result.strategy))


def given_solution(task: Task, given: Any) -> tuple[np.ndarray, Stats]:
    """Return the genome `[1, dim]` and the stats of a candidate that is to act as it did before."""
    given = given.solution if isinstance(given, Result) else given
    if isinstance(given, Solution):
        given._require_fit(task.problem._policy)
    genomes, stats = given_members(task, given, "solution")
    if len(genomes) != 1:
        raise ValueError(f"Expected one solution, got {len(genomes)}. Make a call for each.")
    if stats is None and getattr(task.problem, "normalize_obs", False):
        warnings.warn(
            "Bare params have no observation statistics, so they act on raw observations. Pass "
            "the Solution, which has them.",
            stacklevel=3,
        )
    return genomes, stats
