"""How many calls of the objective validation takes, and how it fits under `max_calls`."""

import math
from typing import NamedTuple

from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import validation
from evojax_lab.engine.options import Options
from evojax_lab.engine.task import Task

_NEVER = 2**30
_SMALL_POPULATION = 8  # stands in for a size that follows from the dimension


class Schedule(NamedTuple):
    """When a run validates, and on how many keys."""

    every: int
    repeats: int

    @classmethod
    def of(cls, options: Options, strategy: Strategy, task: Task) -> "Schedule":
        every, repeats = options.validate_every, options.repeats
        if not task.stochastic:
            # A surrogate may make one call a generation, and no luck needs to be ruled out.
            return cls(_NEVER if strategy.traits().chooses_rows else every, repeats)
        if options.max_calls is None:
            return cls(every, repeats)
        # The start and the end get a quarter of the calls, and those between a quarter of the rest.
        each = Cost.of(task, validation.MAX_CANDIDATES, repeats=1)
        repeats = min(repeats, max(options.max_calls // (4 * (each.full + 2 * each.alone)), 1))
        pop_size = getattr(strategy, "pop_size", None) or _SMALL_POPULATION
        return cls(max(every, math.ceil(3 * each.full * repeats / pop_size)), repeats)


class Cost(NamedTuple):
    """The most calls that one validation takes."""

    full: int
    alone: int  # that of the start, or of the winner; compiled, the empty places are scored too

    @classmethod
    def of(cls, task: Task, candidates: int, repeats: int) -> "Cost":
        keys = repeats if task.stochastic else 1
        return cls(candidates * keys, (candidates if task.facts.is_compiled else 1) * keys)
