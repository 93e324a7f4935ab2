"""A race between searches, for where no rule can tell which suits a problem."""

import dataclasses
import math
from collections.abc import Sequence

from evojax_lab.core.plan import Outcome, Stage, Stages, Task
from evojax_lab.plans.sizes import doubled

_TURNS = 10  # in a budget
_LEAST_TURN = 100  # generations


def race(task: Task, entrants: Sequence[Stage]) -> Stages:
    """Let searches take turns. One goes on for as long as each of its turns improves the winner.

    If the budget allows, each gets a turn first. One that converges restarts twice as large.
    Every strategy must have a number for its `pop_size`.
    """
    latest: list[Outcome | None] = [None] * len(entrants)
    turn = _turn(task, entrants)
    leader = 0
    if task.evaluations >= 3 * len(entrants) * turn:
        for i, entrant in enumerate(entrants):
            outcome = latest[i] = yield _next_turn(task, entrant, None, turn)
            leader = i if outcome.has_won else leader
    while True:
        outcome = latest[leader] = yield _next_turn(task, entrants[leader], latest[leader], turn)
        if not outcome.has_won:
            leader = (leader + 1) % len(entrants)


def _turn(task: Task, entrants: Sequence[Stage]) -> float:
    """Return the evaluations of a turn. A search that runs alone needs no turns."""
    if len(entrants) == 1:
        return math.inf
    least = _LEAST_TURN * max(vars(x.strategy)["pop_size"] for x in entrants)
    return max(least, task.evaluations // _TURNS) if task.is_counted else least


def _next_turn(task: Task, entrant: Stage, last: Outcome | None, turn: float) -> Stage:
    keep = turn < math.inf
    if last is None:
        return dataclasses.replace(entrant, max_evaluations=turn, keep=keep)
    if not (last.has_converged or last.has_failed):
        return last.resume(max_evaluations=turn, keep=keep, why="goes on while it improves")
    # Nothing could be scored around a start that failed, and random weights are no useful start.
    start = "best" if last.has_failed or task.is_network else "random"
    return dataclasses.replace(
        entrant,
        strategy=entrant.strategy.replace(
            pop_size=doubled(task, last.pop_size, last.run_evaluations)
        ),
        start=start,
        max_evaluations=turn,
        keep=keep,
        why="restarts with more members, which see past more local optima",
    )
