"""How a run fits under `max_calls`: its validations, its population and its restarts."""

import math
from typing import NamedTuple

from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import restarts, sizes, validation
from evojax_lab.engine.options import Options
from evojax_lab.engine.task import Task

_NEVER = 2**30
_SMALL_POPULATION = 8  # stands in for a size that follows from the dimension


class Schedule(NamedTuple):
    """What a run derives from its first budget, and keeps when it resumes with another.

    Attributes:
        every, repeats: when it validates, and on how many keys.
        pop_size: what replaces a default size that is too large for the budget, if anything.
        restarts_itself: whether it restarts on converging, though it was given no `restarts`.
    """

    every: int
    repeats: int
    pop_size: int | None = None
    restarts_itself: bool = False

    @classmethod
    def of(cls, options: Options, strategy: Strategy, task: Task, given: int) -> "Schedule":
        """Return that of a new run, which was `given` so many starting members."""
        every = options.validate_every
        repeats = options.repeats
        pop_size = None
        if options.max_calls is not None:
            # Under noise, validation takes up to half of the calls.
            search_calls = options.max_calls // 2 if task.stochastic else options.max_calls
            pop_size = sizes.for_budget(strategy, search_calls, given)
        if not task.stochastic:
            # A surrogate may make one call a generation, and no luck needs to be ruled out.
            every = _NEVER if strategy.traits().chooses_rows else every
            return cls(every, repeats, pop_size, _would_spin(options, strategy, task))
        if options.max_calls is None:
            return cls(every, repeats)
        # The start and the end get a quarter of the calls, and those between a quarter of the rest.
        each = Cost.of(task, validation.MAX_CANDIDATES, repeats=1)
        repeats = min(repeats, max(options.max_calls // (4 * (each.full + 2 * each.alone)), 1))
        members = pop_size or getattr(strategy, "pop_size", None) or _SMALL_POPULATION
        return cls(max(every, math.ceil(3 * each.full * repeats / members)), repeats, pop_size)


def _would_spin(options: Options, strategy: Strategy, task: Task) -> bool:
    """Whether a search that has converged could not spend its budget, and so should restart.

    It proposes points whose values are remembered, which costs generations but no calls.
    """
    is_on_host = not task.facts.is_compiled
    keeps_archive = strategy.traits().needs_behavior
    can_restart = restarts.can_restart(strategy) and not keeps_archive
    return is_on_host and can_restart and options.needs_new_calls


class Cost(NamedTuple):
    """The most calls that one validation takes."""

    full: int
    alone: int  # that of the start, or of the winner; compiled, the empty places are scored too

    @classmethod
    def of(cls, task: Task, candidates: int, repeats: int) -> "Cost":
        keys = repeats if task.stochastic else 1
        return cls(candidates * keys, (candidates if task.facts.is_compiled else 1) * keys)
