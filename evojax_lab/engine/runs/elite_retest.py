"""The end of a run whose archive or front holds scores that may not stand: it is scored again.

Under noise those scores are the lucky ones. Otherwise they may be from other statistics than the
run ended with, or from before the objective was edited.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from evojax_lab.core.constraints import violation
from evojax_lab.core.errors import warn
from evojax_lab.core.random import Stream, stream_key
from evojax_lab.core.strategy import Scores
from evojax_lab.core.types import PyTree
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.record import RunState
from evojax_lab.engine.results import as_elites
from evojax_lab.io.result import Result

_SHARE = 1 / 8  # of the search's evaluations, for each pass
_LEAST_KEYS = 2
_RESERVED_KEYS = 64
_MOST_REPEATS = 4  # in units of `repeats`
_MAX_PASSES = 4
_FRONT_PASSES = 2
_HOLDS = 0.9  # of the elites, that the last pass should leave in places of their own
_MAX_STACK = 1024


def is_needed(driver: Driver, state: RunState) -> bool:
    """Whether the elites' scores may not hold: by luck, or for other stats or other code."""
    if driver.problem.stochastic:
        return driver.strategies[0].traits().validates_elites
    return state.doubts.has_old_elites or driver.has_stats


def num_candidates(driver: Driver, state: RunState) -> int | None:
    """Return the most elites that a run would score again, or None if its strategy keeps none."""
    with driver.precision():
        states = driver.split(state.carry.state)
        archives = [driver.strategies[0].elite_candidates(own) for own in states]
    return max((len(archive[0]) for archive in archives if archive is not None), default=None)


def reserved_calls(driver: Driver, state: RunState, max_calls: int) -> int:
    """Return the calls that a budget keeps for scoring the elites again."""
    if not is_needed(driver, state):
        return 0
    count = num_candidates(driver, state) or 0
    if not driver.problem.stochastic:
        return count
    return int(np.clip(_SHARE * max_calls, _LEAST_KEYS * count, _RESERVED_KEYS * count))


def retested(
    result: Result, problem: BoundProblem, repeats: int, room: float, is_old: bool
) -> Result:
    """Return the result with the elites that keep their places, in at most `room` more calls.

    Under noise, one pass would report the luckier of two elites that turn out to share a place. So
    those that are left are measured again, until few turn out so. With `repeats` of 0, as after
    Ctrl-C, there is only one short pass.
    """
    strategy = result.strategy
    archive = strategy.elite_candidates(result.state)
    if archive is None or not len(archive[0]):
        return result
    genomes, scores = archive
    if len(genomes) > room:
        genomes, scores = _thinned(archive, int(max(room, 0)))
    is_thorough = problem.stochastic and repeats > 0
    least_keys = _LEAST_KEYS if problem.stochastic else 1
    most_keys = _MOST_REPEATS * repeats if is_thorough else least_keys
    # Each pass drops some of a front by chance, so a front gets fewer passes, with more keys.
    passes = _FRONT_PASSES if problem.value_shape else _MAX_PASSES
    share = _SHARE * result.evaluations * _MAX_PASSES / passes
    share = min(share, room / 2)  # Half is kept for a second pass.
    budget = max(share, least_keys * len(genomes))
    rng = np.random.default_rng([*stream_key(result.seed, Stream.FINAL), result.generations])
    calls = 0
    num_keys = 0
    metrics: dict[str, Any] = {}
    for done in range(passes if is_thorough else 1):
        count = len(genomes)
        allowed = min(budget, room - calls)
        if not 0 < count <= allowed:
            break
        earlier_keys = num_keys
        num_keys = min(most_keys, int(allowed // count))
        if num_keys < earlier_keys:  # It would replace a good measurement with a poor one.
            break
        keys = rng.integers(2**32, size=(num_keys, 2), dtype=np.uint32)
        fresh = _means(problem, keys, genomes, result)
        calls += num_keys * count
        if is_old and not problem.stochastic:
            _warn_if_moved(scores, fresh)
        genomes, fresh = _taken((genomes, fresh), _usable(fresh))
        kept, metrics = strategy.keep_elites(result.state, fresh)
        genomes, scores = _taken((genomes, fresh), kept)
        if done and len(kept) >= _HOLDS * count:
            break
    history = dict(result.history)
    for name in metrics.keys() & history.keys():  # A wrapper may have renamed them.
        history[name] = history[name].copy()
        history[name][-1:] = metrics[name]
    cell = strategy.elite_cells(result.state, scores)
    elites = as_elites(problem, genomes, scores, cell, result.stats)
    return dataclasses.replace(result, elites=elites, history=history, calls=result.calls + calls)


def _taken(tree: PyTree, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[rows], tree)


def _thinned(archive: tuple[Any, Scores], count: int) -> tuple[Any, Scores]:
    total = len(archive[0])
    warn(
        f"max_calls leaves room to score {count} of the {total} candidate elites, so only those "
        "are reported. Raise max_calls to get them all."
    )
    return _taken(archive, np.linspace(0, total - 1, count).astype(int))


def _usable(scores: Scores) -> np.ndarray:
    """Return the indices of the members that have not failed, and are feasible on average."""
    is_usable = np.isfinite(scores.fitness).reshape(len(scores.fitness), -1).all(axis=1)
    if scores.constraints is not None:
        is_usable &= violation(scores.constraints) == 0
    return np.flatnonzero(is_usable)


def _warn_if_moved(old: Scores, fresh: Scores) -> None:
    """The report is right all the same, but the search has competed with the old values."""
    slack = 1e-3 * np.abs(old.fitness).max(axis=0)
    is_same = (np.abs(fresh.fitness - old.fitness) <= slack).reshape(len(old.fitness), -1)
    if moved := np.sum(~is_same.all(axis=1)):
        warn(
            f"The objective has changed, and {moved} of the {len(is_same)} elites now have other "
            "values, which are reported. The search went on with the old ones, so it may find "
            "more in a new run with init=result.elites."
        )


def _means(problem: BoundProblem, keys: np.ndarray, genomes: Any, result: Result) -> Scores:
    size = count = len(genomes)
    if problem.facts.is_compiled:  # Stacks of one size, so that all passes share a program.
        size = min(result.evaluations // result.generations, _MAX_STACK)
    padded = np.resize(genomes, (-(-count // size), size, genomes.shape[1]))
    parts = [problem.mean_scores(keys, jax.device_put(x), result.stats) for x in padded]
    return jax.tree.map(lambda *xs: np.concatenate(xs)[:count], *parts)
