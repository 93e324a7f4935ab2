"""Reads candidates from whatever a user holds them in."""

from typing import Any

import numpy as np

from evojax_lab.core.errors import warn
from evojax_lab.core.genome import encoding_of
from evojax_lab.core.problem import Stats
from evojax_lab.engine.result import Result
from evojax_lab.engine.task import Task
from evojax_lab.io.elites import Elites
from evojax_lab.io.solution import Solution


def given_members(task: Task, given: Any, name: str) -> tuple[np.ndarray, Stats]:
    """Return the genomes `[n, dim]` and the stats of whatever a user holds candidates in."""
    if isinstance(given, Result):
        given = given.solution
    if isinstance(given, Elites):
        if not len(given):
            raise ValueError(f"{name} holds no elites. Select at least one.")
        first_objective = given.value.reshape(len(given), -1)[:, 0]
        fittest_first = np.argsort(-task.signs[0] * first_objective, kind="stable")
        return task.genomes(given.params, name)[fittest_first], given._stacked.stats
    if isinstance(given, Solution):
        given = [given]
    if isinstance(given, list | tuple) and given and all(isinstance(x, Solution) for x in given):
        if encoding_of(task.layout.treedef):  # Tables for other inputs and outputs can be as long.
            for solution in given:
                solution._require_fit(task.problem.policy)
        return np.concatenate([task.genomes(x.params, name) for x in given]), given[0].stats
    return task.genomes(given, name), None


def given_solution(task: Task, given: Any) -> tuple[np.ndarray, Stats]:
    """Return the genome `[1, dim]` and the stats of a candidate that is to act as it did before."""
    given = given.solution if isinstance(given, Result) else given
    if isinstance(given, Solution):
        given._require_fit(task.problem.policy)
    genomes, stats = given_members(task, given, "solution")
    if len(genomes) != 1:
        raise ValueError(f"Expected one solution, got {len(genomes)}. Make a call for each.")
    if stats is None and getattr(task.problem, "normalize_obs", False):
        warn(
            "Bare params have no observation statistics, so they act on raw observations. Pass "
            "the Solution, which has them.",
            UserWarning,
        )
    return genomes, stats
