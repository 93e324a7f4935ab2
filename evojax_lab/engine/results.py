"""Turns a run's record into the `Result` that a user gets."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.core import constraints, devices
from evojax_lab.core.scorer import Stats
from evojax_lab.core.strategy import Scores, State
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.history import Columns
from evojax_lab.engine.observers.last_population import LastPopulation
from evojax_lab.engine.observers.validation import Retest, Validation
from evojax_lab.engine.record import RunState
from evojax_lab.io import stand_ins
from evojax_lab.io.elites import Elites
from evojax_lab.io.result import Beginning, Result, direction_of

# Describing a user's code takes time, and a callback asks for the results again and again.
_BEGINNINGS: weakref.WeakKeyDictionary[Driver, dict[int, Beginning]] = weakref.WeakKeyDictionary()


def results_of(
    driver: Driver,
    state: RunState,
    reasons: Sequence[str | None] | None = None,
    retests: Retest | None = None,
) -> list[Result]:
    """Return each run's result. Nothing is scored.

    Args:
        driver, state: the runs.
        reasons: why each has stopped, if they have.
        retests: the winners' scores on fresh keys, to report in place of those that chose them.
    """
    carry = state.carry
    without_shortlist = carry.validation._replace(shortlist=None)
    of_all_runs = driver.fetch((without_shortlist, carry.last_population)), retests
    history = state.history.first(state.furthest_generation)
    if driver not in _BEGINNINGS:
        _BEGINNINGS[driver] = _beginnings(driver)
    results = []
    for i, (search, stats) in enumerate(driver.split((carry.state, carry.stats))):
        (validation, last), retest = jax.tree.map(lambda x, i=i: x[i], of_all_runs)
        run = state.runs[i]
        entry = driver.settings.entries[i]
        reason = None if reasons is None else reasons[i]
        winner = _winner(driver, validation, retest)
        columns = {name: column[: run.generation, i] for name, column in history.items()}
        if "value" in state.history.curves and (reason or carry.validation.shortlist is not None):
            columns = _ending_in(columns, winner["value"])
        if last is None or not last.is_scored.any():
            last = state.earlier_population
        users_search, stats = driver.for_caller((search, stats))
        result = Result(
            **winner,
            history=columns,
            elites=_elites(driver, i, search, stats),
            population=None if last is None else _population(driver.problem, last, stats),
            generations=run.generation,
            evaluations=run.evaluations,
            calls=run.calls,
            trials=driver.problem.python.scorer.list_calls(),
            stop_reason=reason,
            strategy=driver.strategies[i],
            state=users_search,
            stats=stats,
            seed=entry.seed,
            settings=entry.settings,
            name=entry.name,
            direction=direction_of(driver.problem.signs),
            stochastic=bool(driver.problem.stochastic),
            hardware=devices.as_text(driver.problem.mesh.devices),
            _last_failure=driver.problem.python.scorer.last_failure,
            _began=_BEGINNINGS[driver].get(id(entry.strategy)),
        )
        results.append(result)
    return results


def _beginnings(driver: Driver) -> dict[int, Beginning]:
    """Describe the strategies that the user gave, by their ids, if results would not tell later.

    A run with several stages goes on with other strategies. A user's function may read a variable
    that has another value by the time that runs are compared, as that of a loop over settings has.
    """
    if driver.settings.planner is None and driver.is_built_in():
        return {}
    restarts = stand_ins.described(driver.settings.restarts)
    strategies = {id(entry.strategy): entry.strategy for entry in driver.settings.entries}
    return {key: Beginning(stand_ins.described(x), restarts) for key, x in strategies.items()}


def as_elites(
    problem: BoundProblem, genomes: Any, scores: Scores, cell: np.ndarray | None, stats: Stats
) -> Elites:
    """Return the feasible members of an archive or a front."""
    genomes, scores, box = jax.device_get((genomes, scores, problem.box))
    if problem.num_constraints:
        objective_axes = tuple(range(1, scores.fitness.ndim))
        is_feasible = constraints.is_feasible(scores.fitness).all(objective_axes)
        if scores.constraints is not None:
            is_feasible &= constraints.violation(scores.constraints) == 0
        genomes, scores, cell = jax.tree.map(lambda x: x[is_feasible], (genomes, scores, cell))
    # Mirroring compiles for each number of elites, so it is skipped if all are inside already.
    if box is not None and ((genomes < box[0]) | (genomes > box[1])).any():
        genomes = problem.inside(genomes)
    stacked = problem.solution(genomes, stats)
    value = problem.flip(scores.fitness)
    behavior = jax.tree.map(np.asarray, scores.behavior)
    return Elites(stacked.params, value, behavior, stacked, problem.signs, cell)


def _winner(driver: Driver, validation: Validation, retest: Retest | None) -> dict[str, Any]:
    """Return the fields of a result that describe its winner."""
    problem = driver.problem
    incumbent = validation.incumbent.take(0)
    measured = retest or Retest.of(incumbent, incumbent.fitness, validation.failures)
    has_winner = np.isfinite(measured.fitness) & np.isfinite(incumbent.fitness)
    value = np.where(has_winner, problem.flip(np.asarray(measured.fitness, float)), np.nan)
    value += 0.0  # Flipping the sign of zero would report it as -0.0.
    violation = 0.0
    limits = None
    if measured.violation is not None:
        violation = float(measured.violation) if has_winner.all() else np.nan
        limits = np.where(has_winner.all(), np.asarray(measured.constraints, float), np.nan)
    num_keys = driver.settings.schedule.repeats if problem.stochastic else 1
    return {
        "solution": problem.solution(incumbent.genome, incumbent.stats, may_share=True),
        "value": value if value.ndim else float(value),
        "violation": violation,
        "constraints": limits,
        "failure_rate": int(measured.failures) / num_keys,
    }


def _ending_in(columns: Columns, value: Any) -> Columns:
    """Return the history with the result's own value as the last of its `"value"` column.

    While a noisy run goes on, that stands in for the number that the next validation will measure,
    so that a callback which logs the last row has one to log.
    """
    unknown = np.full((len(columns["best"]), *np.shape(value)), np.nan)
    column = columns.get("value", unknown).copy()
    column[-1:] = value
    return columns | {"value": column}


def _elites(driver: Driver, run: int, search: State, stats: Stats) -> Elites | None:
    strategy = driver.strategies[run]
    with driver.precision():
        archive = strategy.elites(search)
        if archive is None:
            return None
        genomes, scores = archive
        cell = strategy.elite_cells(search, scores)
    return as_elites(driver.problem, genomes, scores, cell, stats)


def _population(problem: BoundProblem, last: LastPopulation, stats: Stats) -> Elites:
    scored = jax.tree.map(lambda x: x[last.is_scored], last)
    stacked = problem.solution(scored.genomes, stats)
    value = np.where(np.isfinite(scored.fitness), problem.flip(scored.fitness), np.nan)
    return Elites(
        stacked.params, value, scored.behavior, stacked, problem.signs, violation=scored.violation
    )
