"""Runs whose members fail or are infeasible: which may go on, and what to tell the user."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evojax_lab.core.errors import warn
from evojax_lab.core.random import Stream
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.generation import MAX_FAILED
from evojax_lab.engine.record import RunState
from evojax_lab.engine.results import results_of
from evojax_lab.io.result import Result, next_genomes

HINT = (
    "Look for a division by zero, the log or root of a negative number, or an overflow; "
    "bounds or a smaller sigma can keep the search away from them."
)

_EDGE = 1e-4  # A population this near the winner, for its size, has converged on it.
_MEMBERS_COMPARED = 16
_LONG_INFEASIBLE = 50  # generations
_ROUNDING = 1e-5


def reset_failures_if_converged(driver: Driver, before: RunState, state: RunState) -> RunState:
    """Let a search go on that has just failed only by converging on the edge of finite values.

    Rounding can leave all its members just beyond that edge, though its winner is sound.
    """
    if state.own_reasons.count("failed") <= before.own_reasons.count("failed"):
        return state
    pairs = zip(state.own_reasons, results_of(driver, state), strict=True)
    is_at_edge: Any = np.array([why == "failed" and _is_at_edge(driver, x) for why, x in pairs])
    carry = state.carry
    failed_in_a_row = driver.fetch(carry.failed_in_a_row) * ~is_at_edge
    carry = carry._replace(failed_in_a_row=driver.put(failed_in_a_row))
    if carry.stagnation is not None:  # The search has converged, so it restarts.
        stagnation = carry.stagnation._replace(is_stalled=driver.put(is_at_edge))
        carry = carry._replace(stagnation=stagnation)
    return driver.with_carry(state, carry)


def _is_at_edge(driver: Driver, result: Result) -> bool:
    problem = driver.problem
    if not np.isfinite(result.value).all():
        return False
    winner = problem.genomes(result.solution.params, "The winner")
    members = problem.layout.snap(problem.inside(next_genomes(result, _MEMBERS_COMPARED)))
    is_near = np.abs(members - winner).max() <= _EDGE * np.abs(winner).max()
    if not (is_near or result.strategy.converged(result.state)):
        return False
    # The objective itself may have broken down, so the winner must still score.
    problem.python.revalidate_cache()
    keys = driver.setup.validation_keys(Stream.VALIDATION, result.generations)
    return bool(np.isfinite(problem.repeat(keys[:1], winner, result.solution.stats).value).all())


def lack_of_winner(result: Result) -> str:
    """Return why a run that has ended has no winner to trust, if so."""
    if result.stop_reason == "failed":
        cause = f"Every value or behaviour was NaN or infinite for {MAX_FAILED} generations."
    elif np.isnan(result.value).any() and result.stop_reason != "interrupted":
        cause = "There is no winner: the values of all candidates were NaN or infinite."
    else:
        return ""
    if result._last_failure:
        return f"{cause.replace('NaN or infinite', 'a failure')} The last: {result._last_failure}"
    floats = [x for x in jax.tree.leaves(result.state) if jnp.issubdtype(x.dtype, jnp.floating)]
    if any(np.isnan(x).any() for x in floats):
        return (
            f"{cause} The state of {type(result.strategy).__name__} holds NaN. A failed member's "
            "fitness is -inf, so let tell rank the fitness, or mask those members."
        )
    return f"{cause} {HINT}"


def warn_if_infeasible(results: Sequence[Result]) -> None:
    def in_how_many(some: Sequence[Result]) -> str:
        return f" in {len(some)} of {len(results)} runs" if len(results) > 1 else ""

    never = [x for x in results if x.violation > 0 and not np.any(x.history.get("feasible"))]
    if never:
        warn(
            f"No feasible member was found{in_how_many(never)}: the winner's violation is "
            f"{never[0].violation:.3g}. Search for longer, start from a feasible point, or check "
            "that each constraint is at most 0 where it is satisfied."
        )
    collapsed = [x for x in results if _has_collapsed_outside(x)]
    if collapsed:
        warn(
            f"The search has failed{in_how_many(collapsed)}: it collapsed where nothing is "
            "feasible, so the winner is an early member that may be far from the optimum. Pass "
            "restarts=IPOP()."
        )


def _has_collapsed_outside(result: Result) -> bool:
    """Whether a search that once had feasible members has converged, far from them, on none."""
    feasible = result.history.get("feasible", np.zeros(0))
    if not feasible.any() or feasible[-_LONG_INFEASIBLE:].any():
        return False
    has_restarted = result.history.get("restarts", np.zeros(0)).any()
    # On a corner of several constraints, a search can converge a rounding error outside.
    is_at_winner = np.allclose(result.history["best"][-1], result.value, rtol=0.01, atol=0)
    is_near = result.history["violation"][-1] < _ROUNDING * np.nanmax(result.history["violation"])
    if has_restarted or is_at_winner or is_near:
        return False
    return bool(result.strategy.converged(result.state))
