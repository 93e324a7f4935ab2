"""Reads the candidates that a user gives: params, solutions, results or elites."""

from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.changed_space import carried_over
from evojax_lab.core.errors import warn
from evojax_lab.core.genome import Layout, as_params, encoding_of
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Stats
from evojax_lab.core.variables.nesting import is_same
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.io import older_files
from evojax_lab.io.elites import Elites
from evojax_lab.io.result import Result
from evojax_lab.io.solution import Solution


class Given(NamedTuple):
    genomes: np.ndarray  # [n, dim]
    stats: Stats  # None for bare params


def problem_for(problem: Problem, given: Any) -> Problem:
    """Return the problem on which a user's candidates act as they did when they were evolved."""
    checks.instance("problem", problem, Problem, "FunctionProblem(fn, x0, direction=...)")
    if given is None:
        return problem
    solution = _first_solution(given)
    policy = None if solution is None else solution._policy
    problem = older_files.problem_for(problem, policy)
    problem = problem.with_defaults(normalize_obs=bool(policy and policy.normalize_obs))
    if solution is None or policy is not None:
        return problem
    widened = problem.with_defaults(float64=True)
    return widened if widened is not problem and _needs_float64(problem, solution) else problem


def _needs_float64(problem: Any, solution: Solution) -> bool:
    """Whether genes of float32 would turn the solution of a `HostProblem` into another point."""
    layout = problem._layout
    try:
        genomes = layout.read(solution.params, "The solution")
    except ValueError:
        return False  # It is from another space, so it will be moved or refused in any case.
    stacked = layout.unflatten(layout.snap(genomes))
    rounded = stacked if len(genomes) > 1 else layout.member(stacked, 0)
    return not is_same(rounded, solution.params, strictly=False)


def _first_solution(given: Any) -> Solution | None:
    if isinstance(given, list | tuple) and given:
        given = given[0]
    if isinstance(given, Result):
        given = given.solution
    if isinstance(given, Elites):
        given = given._stacked
    return given if isinstance(given, Solution) else None


def given_members(problem: BoundProblem, given: Any, name: str, *, may_move: bool = True) -> Given:
    """Return any number of candidates. Errors call them by `name`.

    Args:
        may_move: whether solutions from a space that has changed since become the nearest points
            of this one. Bare params never do, as a misfit there is more likely a typing error.
    """
    if isinstance(given, Result):
        given = given.solution
    if isinstance(given, Solution):
        given = [given]
    if isinstance(given, Elites):
        return _fittest_first(problem, given, name, may_move)
    is_list = isinstance(given, list | tuple) and len(given) > 0
    if not (is_list and all(isinstance(x, Solution) for x in given)):
        return Given(problem.genomes(given, name), None)
    if encoding_of(problem.layout.treedef):
        # NEAT's tables for other inputs can be just as long, so their shapes prove nothing.
        for solution in given:
            solution._require_fit(problem.python.policy)
    genomes = [_genomes(problem, solution, name, may_move) for solution in given]
    return Given(np.concatenate(genomes), given[0].stats)


def given_solution(problem: BoundProblem, given: object) -> Given:
    """Return one candidate, which is to act as it did when it was scored."""
    policy = problem.python.policy
    if isinstance(given, Result):
        given = given.solution
    if isinstance(given, Solution):
        given._require_fit(policy)
    found = given_members(problem, given, "solution", may_move=False)
    if len(found.genomes) != 1:
        raise ValueError(f"Expected one solution, got {len(found.genomes)}. Make a call for each.")
    if found.stats is None and policy is not None and policy.normalize_obs:
        warn(
            "Bare params have no observation statistics, so they act on raw observations. Pass "
            "the Solution, which has them.",
            UserWarning,
        )
    return found


def _fittest_first(problem: BoundProblem, elites: Elites, name: str, may_move: bool) -> Given:
    if not len(elites):
        raise ValueError(f"{name} holds no elites. Select at least one.")
    first_objective = elites.value.reshape(len(elites), -1)[:, 0]
    violation = np.zeros(len(elites)) if elites.violation is None else elites.violation
    order = np.lexsort((-problem.signs[0] * first_objective, violation))
    return Given(_genomes(problem, elites, name, may_move)[order], elites._stacked.stats)


def _genomes(
    problem: BoundProblem, given: Solution | Elites, name: str, may_move: bool
) -> np.ndarray:
    """Return the genomes `[n, dim]` of an earlier run's candidates."""
    try:
        return problem.genomes(given.params, name)
    except ValueError:
        solutions = (
            [given] if isinstance(given, Solution) else [given[i] for i in range(len(given))]
        )
        moved = _moved(problem, solutions, name) if may_move else None
        if moved is None:
            raise
        return moved


def _moved(problem: BoundProblem, solutions: list[Solution], name: str) -> np.ndarray | None:
    """Return the nearest genomes to solutions of one earlier space, unless that is unrelated."""
    first = solutions[0]
    if first._policy is not None or problem.python.policy is not None:
        return None
    if encoding_of(problem.layout.treedef):
        return None
    try:
        old = first._layout or Layout.of(as_params(first.params, name))
    except ValueError:
        return None
    start = np.asarray(problem.call(BoundProblem.draw, jax.random.key(0)))
    genomes = []
    for solution in solutions:
        genome = carried_over(solution.params, old, problem.layout, start)
        if genome is None:
            return None
        genomes.append(genome if problem.box is None else genome.clip(*np.asarray(problem.box)))
    return np.stack(genomes)
