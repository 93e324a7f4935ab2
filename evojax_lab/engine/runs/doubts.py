"""Keeps values from before a change of the objective out of a run's result."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from evojax_lab.core import constraints
from evojax_lab.core.errors import warn
from evojax_lab.core.random import Stream, stream_keys
from evojax_lab.core.scorer import Evaluation
from evojax_lab.core.strategy import with_failures
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.generation import Carry
from evojax_lab.engine.observers.validation import Candidates
from evojax_lab.engine.record import RunState
from evojax_lab.engine.runs import elite_retest
from evojax_lab.io.result import as_text

T = TypeVar("T")

_ROUNDINGS = 16  # by which two programs may differ in one value


class _Score(NamedTuple):
    fitness: np.ndarray
    violation: float
    failures: int


def doubt_old_values(driver: Driver, state: RunState, is_code_edited: bool) -> RunState:
    """Drop what the run has remembered, or mark it to be scored again.

    After an edit of the code, all remembered calls are dropped. A setting that has changed may be
    one that the values do not depend on. Then they are dropped only where they would be reported:
    among elites, or as proof that a finite space is exhausted.
    """
    has_elites = elite_retest.num_candidates(driver, state) is not None
    doubts = state.doubts._replace(has_old_elites=has_elites)
    carry = state.carry._replace(last_population=_emptied(state.carry.last_population))
    must_forget = is_code_edited or has_elites or "exhausted" in state.own_reasons
    if must_forget and not driver.problem.facts.is_compiled:
        driver.problem.python.scorer.forget()
        doubts = doubts._replace(has_old_calls=True)
        carry = carry._replace(coverage=_emptied(carry.coverage))
    return driver.with_carry(state.replace(doubts=doubts), carry)


def rescore_winners(driver: Driver, state: RunState, since: str) -> RunState:
    """Score each incumbent again, on the keys of its last validation, and keep what has moved.

    `since` says for a warning when the old values are from, such as "before the callback".
    """
    problem = driver.problem
    problem.python.revalidate_cache()
    validation = state.carry.validation
    fetched = jax.tree.map(np.copy, driver.fetch(validation._replace(shortlist=None)))
    incumbent = fetched.incumbent
    change = ""
    have_constraints_moved = False
    for i, fresh in _scored_again(driver, state, incumbent):
        winner = incumbent.take(i)
        if fresh.constraints is not None and winner.violation is None:
            raise ValueError(f"The problem had no constraints {since}. Start another run.")
        old_violation = 0.0 if winner.violation is None else winner.violation[0]
        old = _Score(winner.fitness[0], old_violation, fetched.failures[i])
        new = _if_moved(problem, old, fresh)
        # A constraint that holds can change without moving the violation.
        limits = _constraints_if_moved(winner.take(0).constraints, fresh)
        if limits is not None:
            incumbent.constraints[i, 0] = limits
            have_constraints_moved = True
        if new is None:
            continue
        change = f"{_as_text(problem, old)} {since}, and now gets {_as_text(problem, new)}"
        incumbent.fitness[i, 0] = new.fitness
        fetched.failures[i] = new.failures
        if incumbent.violation is not None:
            incumbent.violation[i, 0] = new.violation
    if not change:
        if have_constraints_moved:
            return _with_incumbent(driver, state, incumbent)
        return driver.so_far(state)

    warn(
        f"The winner had the value {change}. The run goes on with that, and scores any elites "
        "again at its end. If the objective is noisy, pass stochastic=True; if it has changed, a "
        "new run may find more."
    )
    validation = driver.put(fetched)._replace(shortlist=validation.shortlist)
    with driver.precision():
        carry = _without_old_scores(state.carry)._replace(validation=validation)
    return doubt_old_values(driver, driver.with_carry(state, carry), is_code_edited=False)


def with_winners_constraints(driver: Driver, state: RunState) -> RunState:
    """Measure the winners' constraints, if they come from a file that held only the violation."""
    if not state.num_constraints:
        return state
    incumbent = jax.tree.map(np.copy, driver.fetch(state.carry.validation.incumbent))
    has_winner = np.isfinite(incumbent.fitness).reshape(len(state.runs), -1).all(axis=1)
    if not np.isnan(incumbent.constraints[has_winner]).any():
        return state
    for i, fresh in _scored_again(driver, state, incumbent):
        limits = _constraints_if_moved(incumbent.constraints[i, 0], fresh)
        if limits is not None:
            incumbent.constraints[i, 0] = limits
    return _with_incumbent(driver, state, incumbent)


def _scored_again(
    driver: Driver, state: RunState, incumbent: Candidates
) -> Iterator[tuple[int, Evaluation]]:
    """Yield each run that has a winner, and its scores `[keys, ...]` in its last validation."""
    for i, generation in enumerate(state.last_validated().tolist()):
        if not np.isfinite(incumbent.fitness[i]).all():
            continue
        winner = incumbent.take(i)
        setup = driver.setup.replace(keys=stream_keys(driver.settings.entries[i].seed))
        keys = setup.validation_keys(Stream.VALIDATION, generation)
        fresh = driver.problem.repeat(keys, winner.genome, winner.take(0).stats)
        yield i, jax.tree.map(lambda x: x[:, 0], fresh)


def _with_incumbent(driver: Driver, state: RunState, incumbent: Candidates) -> RunState:
    validation = state.carry.validation._replace(incumbent=driver.put(incumbent))
    return driver.with_carry(state, state.carry._replace(validation=validation))


def _constraints_if_moved(old: Any, fresh: Evaluation) -> np.ndarray | None:
    """Return the mean constraints by `fresh`, unless they are the old ones but for rounding."""
    if fresh.constraints is None:
        return None
    has_succeeded = _has_succeeded(with_failures(fresh.value, fresh.constraints))
    if not has_succeeded.any():
        return None
    limits = fresh.constraints[has_succeeded]
    mean = limits.mean(axis=0, dtype=float)
    size = np.abs(limits).max(axis=0, where=np.isfinite(limits), initial=0)
    rounding = _ROUNDINGS * np.finfo(limits.dtype).eps * size
    return None if np.isclose(mean, old, rtol=0, atol=rounding).all() else mean


def _if_moved(problem: BoundProblem, old: _Score, fresh: Evaluation) -> _Score | None:
    """Return the score by `fresh` `[keys, ...]`, unless it is the old one but for rounding."""
    fitness = with_failures(problem.flip(fresh.value), fresh.constraints)
    has_succeeded = _has_succeeded(fitness)
    if not has_succeeded.any():
        return _Score(np.full_like(old.fitness, -np.inf), old.violation, len(fitness))
    successes = fitness[has_succeeded]
    rounding = _ROUNDINGS * np.finfo(fitness.dtype).eps
    mean = successes.mean(axis=0, dtype=float)
    is_same = np.all(np.abs(mean - old.fitness) <= rounding * np.abs(successes).max(axis=0))
    violation = 0.0
    if fresh.constraints is not None:
        limits = fresh.constraints[has_succeeded]
        violation = constraints.violation(limits.mean(axis=0, dtype=float))
        is_same &= abs(violation - old.violation) <= rounding * np.abs(limits).max(axis=0).sum()
    return None if is_same else _Score(mean, violation, len(fitness) - len(successes))


def _has_succeeded(fitness: np.ndarray) -> np.ndarray:
    """Whether the score on each key `[keys]` counts. A failure is `-inf` in every objective."""
    return np.isfinite(fitness).reshape(len(fitness), -1)[:, 0]


def _as_text(problem: BoundProblem, score: _Score) -> str:
    text = as_text(problem.flip(score.fitness), 9)
    return f"{text} with a violation of {score.violation:.3g}" if score.violation else text


def _without_old_scores(carry: Carry) -> Carry:
    """Begin anew in each observer that would compare new scores with old ones."""
    stagnation = carry.stagnation
    if stagnation is not None:
        stagnation = stagnation.without_scores()
    return carry._replace(stagnation=stagnation, coverage=_emptied(carry.coverage))


def _emptied(tree: T) -> T:
    return jax.tree.map(np.zeros_like, tree)
