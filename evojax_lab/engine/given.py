"""Reads the candidates that a user gives: params, solutions, results or elites."""

from typing import Any, NamedTuple

import numpy as np

from evojax_lab.core.errors import warn
from evojax_lab.core.genome import encoding_of
from evojax_lab.core.scorer import Stats
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.io.elites import Elites
from evojax_lab.io.result import Result
from evojax_lab.io.solution import Solution


class Given(NamedTuple):
    genomes: np.ndarray  # [n, dim]
    stats: Stats  # None for bare params


def given_members(problem: BoundProblem, given: Any, name: str) -> Given:
    """Return any number of candidates. Errors call them by `name`."""
    if isinstance(given, Result):
        given = given.solution
    if isinstance(given, Solution):
        given = [given]
    if isinstance(given, Elites):
        return _fittest_first(problem, given, name)
    is_list = isinstance(given, list | tuple) and len(given) > 0
    if not (is_list and all(isinstance(x, Solution) for x in given)):
        return Given(problem.genomes(given, name), None)
    if encoding_of(problem.layout.treedef):
        # NEAT's tables for other inputs can be just as long, so their shapes prove nothing.
        for solution in given:
            solution._require_fit(problem.python.policy)
    genomes = [problem.genomes(solution.params, name) for solution in given]
    return Given(np.concatenate(genomes), given[0].stats)


def given_solution(problem: BoundProblem, given: object) -> Given:
    """Return one candidate, which is to act as it did when it was scored."""
    policy = problem.python.policy
    if isinstance(given, Result):
        given = given.solution
    if isinstance(given, Solution):
        given._require_fit(policy)
    found = given_members(problem, given, "solution")
    if len(found.genomes) != 1:
        raise ValueError(f"Expected one solution, got {len(found.genomes)}. Make a call for each.")
    if found.stats is None and policy is not None and policy.normalize_obs:
        warn(
            "Bare params have no observation statistics, so they act on raw observations. Pass "
            "the Solution, which has them.",
            UserWarning,
        )
    return found


def _fittest_first(problem: BoundProblem, elites: Elites, name: str) -> Given:
    if not len(elites):
        raise ValueError(f"{name} holds no elites. Select at least one.")
    first_objective = elites.value.reshape(len(elites), -1)[:, 0]
    violation = np.zeros(len(elites)) if elites.violation is None else elites.violation
    order = np.lexsort((-problem.signs[0] * first_objective, violation))
    return Given(problem.genomes(elites.params, name)[order], elites._stacked.stats)
