"""Ends runs: picks each winner, and measures it on keys that played no part in that."""

import dataclasses
import math

from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.record import Closing, RunState
from evojax_lab.engine.results import results_of
from evojax_lab.engine.runs import elite_retest
from evojax_lab.io.result import Result


def begin(driver: Driver, state: RunState, max_calls: int | None) -> RunState:
    """Return the record with a note of the calls that were made before `finish`."""
    state = driver.so_far(state)
    if state.closing is not None and state.closing.max_calls == max_calls:
        return state  # The run has ended here before, under the same budget.
    return state.replace(closing=Closing(max_calls, state.calls))


def calls_left(state: RunState) -> float:
    """Return the calls that `finish` may make, for a record that `begin` has given."""
    assert state.closing is not None
    return (state.closing.max_calls or math.inf) - state.closing.calls


def finish(driver: Driver, state: RunState, reason: str, is_urgent: bool) -> list[Result]:
    """Return the results of runs that `begin` has seen. Those that are live stop for `reason`.

    If it `is_urgent`, as after SIGTERM or a second Ctrl-C, no Python objective is called.
    """
    problem = driver.problem
    reasons = [own or reason for own in state.own_reasons]
    is_interrupted = reason == "interrupted"
    if is_interrupted and not problem.facts.is_compiled:
        # Calls of Python code may take long, the user is waiting, and workers may have died.
        # But without a validation, all progress since an old one would be missing from the winner.
        can_pay = driver.cost.all_candidates <= calls_left(state)
        if not is_urgent and can_pay and _is_winner_old(driver, state):
            state = driver.validate(state)
        return results_of(driver, state, reasons)

    # The budget reserves the calls below, so they lack only after resuming with a smaller one.
    spare_calls = calls_left(state)
    final_retest = driver.cost.one_candidate if problem.stochastic else 0
    if driver.cost.all_candidates + final_retest <= spare_calls:
        state = driver.validate(state)
        spare_calls -= driver.cost.all_candidates
    if not is_interrupted:  # That validation may have found a winner that meets the target.
        reasons = [own or old for own, old in zip(state.own_reasons, reasons, strict=True)]

    retests = None
    if problem.stochastic and final_retest <= spare_calls:
        state, retests = driver.retest_winners(state)
        spare_calls -= final_retest
    results = results_of(driver, state, reasons, retests)

    if not elite_retest.is_needed(driver, state):
        return results
    repeats = 0 if is_interrupted else state.schedule.repeats
    is_old = state.doubts.has_old_elites
    results = [elite_retest.retested(x, problem, repeats, spare_calls, is_old) for x in results]
    if problem.facts.is_compiled:
        return results
    # A scorer on the host counts for itself, as it may have remembered some of the elites' values.
    calls = driver.so_far(state).calls
    trials = problem.python.scorer.list_calls()
    return [dataclasses.replace(x, calls=calls, trials=trials) for x in results]


def _is_winner_old(driver: Driver, state: RunState) -> bool:
    """Whether a validation has been skipped, or even one generation is too slow to lose."""
    age = state.generation - state.last_validated()[0]
    if driver.problem.facts.starts_trained and driver.problem.facts.maps_members:
        # Each generation of a language model is slow, and its mean can win only in a validation.
        return bool(age > 0)
    return bool(age >= state.schedule.validate_every)
