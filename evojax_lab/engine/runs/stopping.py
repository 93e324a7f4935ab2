"""When a run is over, and how far its next block may go.

To add a rule for stopping, give `stop_reason` a line. It is asked between blocks, so a rule that
must hold at an exact generation also needs one of two things. If that generation is known ahead,
`Budget.generation_limit` must not pass it. If it depends on the scores, it belongs in
`generation.status`, which ends a block on the device, with its name in `record.STOP_REASONS`.
"""

import math
import time

from evojax_lab.accel import placement
from evojax_lab.core.errors import warn
from evojax_lab.engine import sizes
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Driver, Stop
from evojax_lab.engine.drivers.compiled import MAX_BLOCK
from evojax_lab.engine.record import RunState
from evojax_lab.engine.runs import elite_retest
from evojax_lab.engine.runs.signals import Signals

# Each block maps its working memory afresh, which for a large population takes as long as a
# generation. Longer blocks hide that; shorter ones keep the bar and Ctrl-C responsive.
_BLOCK_SECONDS = 1.0
# A block cannot be cut short, so it is brief where a generation may be far slower than the last.
_UNSTEADY_SECONDS = 0.1
_UNSTEADY_BLOCK = 8
# An accelerator plays all episodes at once. Its time follows the longest, and so varies far less.
_UNSTEADY_ACCELERATOR_BLOCK = 64
_PYTHON_SECONDS = 0.02  # A block in Python ends with the first generation that passes this time.
_GROWTH = 16  # A block is at most so many times as long as the one that was timed.
_MAX_GENERATIONS = 2**31 - 1
_IDLE = 1000  # generations of remembered calls alone, after which nothing is left to try


def stop_reason(state: RunState, budget: "Budget", signals: Signals) -> str | None:
    """Return why the runs are over, or None if they go on. Nothing else ends the loop.

    The last validation may still show that the target is met, which then becomes the reason.
    A run of a sweep can end before the others, and then has its reason in `state.own_reasons`.
    """
    if state.generation == 0:
        return None  # The first generation always runs, so that there is a winner.
    if not state.is_live:
        return state.own_reasons[0]
    if signals.share(budget.processes):
        return "interrupted"
    if budget.is_idle(state):
        return "exhausted"
    if state.generation >= budget.generations:
        return "generations"
    if budget.is_plan_over(state):
        return "finished"
    if limit := budget.limit_in_the_way(state):
        return limit
    if budget.is_out_of_time():
        return "time"
    return None


class Budget:
    """The limits on generations, evaluations, calls and time. A limit that is not set is infinite.

    Args:
        arguments, driver: the run's.
        began: when the clock started, by `time.monotonic`.
    """

    def __init__(self, arguments: Arguments, driver: Driver, began: float) -> None:
        self.generations = min(arguments.generations or math.inf, _MAX_GENERATIONS)
        self.max_calls = arguments.max_calls
        self.processes = driver.problem.python.processes
        self.seconds_per_generation = math.nan
        self._arguments = arguments
        self._driver = driver
        self._began = began
        self._evaluations = arguments.max_evaluations or math.inf
        self._seconds = arguments.max_seconds or math.inf
        self._idle_limit = _IDLE if arguments.could_idle_forever else math.inf
        self._timed_generations = 0  # those of the last block
        self._timed_pop_size = 0
        self._block_began = began

    # Before the first block

    def require_one_generation(self, state: RunState) -> None:
        """Refuse a budget that does not pay for the first generation, before any call is made."""
        driver = self._driver
        if not driver.chooses_rows:
            require_evaluations(self._arguments.max_evaluations, state.pop_size)
        max_calls = self.max_calls
        if max_calls is None:
            return
        needed = state.calls + driver.cost.one_candidate  # The start is validated first.
        needed += 1 if driver.may_cut_generation else state.pop_size
        needed += self._reserved_calls(state, max_calls)
        if needed > max_calls:
            fix = "Raise it." if driver.may_cut_generation else "Raise it, or lower pop_size."
            raise ValueError(
                f"max_calls={max_calls} is less than the {needed} that one generation and its "
                f"validation take. {fix}"
            )

    def warn_if_overspent(self, state: RunState) -> None:
        if state.generation > self.generations or state.evaluations > self._evaluations:
            warn(
                f"The checkpoint is past this budget, at {state.generation} generations and "
                f"{state.evaluations} evaluations. The result is that of the longer run."
            )

    # The rules of `stop_reason`

    def is_idle(self, state: RunState) -> bool:
        """Whether the run only meets remembered values, and so would never spend its budget."""
        return self._idle_limit <= self._driver.idle_generations

    def is_plan_over(self, state: RunState) -> bool:
        return bool(state.stages[-1].ending) and self._driver.next_stage(state) is None

    def limit_in_the_way(self, state: RunState) -> str | None:
        """Return the limit on evaluations or on calls that forbids the next generation, if any."""
        if state.is_cut:
            return self._limit_for(state, state.pop_size) or "calls"
        if stage := self._driver.next_stage(state):
            # A size that follows from the dimension is known only once the stage has begun.
            return self._limit_for(state, sizes.stated(stage.strategy) or 1)
        return self._limit_for(state, state.pop_size)

    def is_out_of_time(self) -> bool:
        """Whether any process is late. Even a resumed run gets one block first."""
        if self._seconds == math.inf:
            return False
        is_late = any(self.processes.gather(lambda: self.elapsed() >= self._seconds))
        return is_late and self._timed_generations > 0

    # The length of blocks

    def next_stop(self, state: RunState, signals: Signals) -> Stop:
        """Return how far the next block may go, and start timing it."""
        length = min(self.processes.gather(lambda: self._block_length(state)))
        if not self._driver.problem.facts.is_compiled:
            length = min(length, self._idle_limit - self._driver.idle_generations)
        end = min(state.generation + max(length, 1), self.generation_limit(state), self.generations)
        if self._arguments.callback is not None:
            every = self._arguments.callback_every
            end = min(end, (state.generation // every + 1) * every)
        max_rows = min(self._evaluations - state.evaluations, self._search_calls(state))
        if max_rows >= state.pop_size and not self._driver.chooses_rows:
            max_rows = math.inf
        self._block_began = time.monotonic()
        deadline = self._block_began + _PYTHON_SECONDS

        def is_urgent() -> bool:
            # Processes that share a run must agree on when it stops, so they do after each step.
            is_shared = self.processes.count > 1
            return is_shared or bool(signals.received) or time.monotonic() > deadline

        return Stop(int(end), max_rows, is_urgent)

    def time_block(self, generations: int, pop_size: int) -> None:
        """Note the speed of the block just run. The first includes compiling, and so errs slow."""
        self.seconds_per_generation = (time.monotonic() - self._block_began) / max(generations, 1)
        self._timed_generations = generations
        self._timed_pop_size = pop_size

    def generation_limit(self, state: RunState) -> float:
        """Return the most generations that the counted limits allow, at the present size."""
        driver = self._driver
        size = state.pop_size
        if driver.chooses_rows:  # Only an estimate, as its driver itself stops near a limit.
            size = max(state.evaluations // max(state.generation, 1), 1)
        last = self._arguments.generations or math.inf
        if self._evaluations < math.inf:
            last = min(last, state.generation + (self._evaluations - state.evaluations) // size)
        if self.max_calls is not None:
            left = self._search_calls(state)
            validation = driver.cost.all_candidates
            each = size + validation / state.schedule.validate_every
            has_one_more = left >= (1 if driver.may_cut_generation else size)
            last = min(last, state.generation + max((left - validation) // each, has_one_more))
        return last if last == math.inf else int(last)

    def seconds_left(self, state: RunState) -> float:
        """Estimate the time to the nearest limit; infinite with none."""
        counted = (self.generation_limit(state) - state.generation) * self.seconds_per_generation
        return max(min(self._seconds - self.elapsed(), counted), 0)

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def _block_length(self, state: RunState) -> float:
        facts = self._driver.problem.facts
        is_speed_known = self.seconds_per_generation > 0 and state.pop_size <= self._timed_pop_size
        if not is_speed_known or facts.has_callbacks:
            return 1
        if self.max_calls is not None and elite_retest.is_needed(self._driver, state):
            return 1  # The calls that are reserved for the elites grow with their number.
        seconds = _BLOCK_SECONDS
        longest = MAX_BLOCK
        if facts.time_varies:
            is_cpu = placement.is_cpu(self._driver.problem.mesh)
            seconds = _UNSTEADY_SECONDS
            longest = min(_UNSTEADY_BLOCK if is_cpu else _UNSTEADY_ACCELERATOR_BLOCK, MAX_BLOCK)
        seconds = min(seconds, self._seconds - self.elapsed())
        return min(
            seconds / self.seconds_per_generation, _GROWTH * self._timed_generations, longest
        )

    def _limit_for(self, state: RunState, pop_size: int) -> str | None:
        least_evaluations = 1 if self._driver.chooses_rows else pop_size
        if state.evaluations + least_evaluations > self._evaluations:
            return "evaluations" if self._arguments.max_episodes is None else "episodes"
        least_calls = 1 if self._driver.may_cut_generation else pop_size
        if least_calls > self._search_calls(state):
            return "calls"
        return None

    def _search_calls(self, state: RunState) -> float:
        """Return the calls that are left for generations."""
        max_calls = self.max_calls
        if max_calls is None:
            return math.inf
        return max_calls - state.calls - self._reserved_calls(state, max_calls)

    def _reserved_calls(self, state: RunState, max_calls: int) -> int:
        """Return the most calls that ending the run takes."""
        driver = self._driver
        final_retest = driver.cost.one_candidate if driver.problem.stochastic else 0
        elites = elite_retest.reserved_calls(driver, state, max_calls)
        reserved = driver.cost.all_candidates + final_retest + elites
        schedule = state.schedule
        has_checks = schedule.is_spaced_by_cost and self._arguments.target is not None
        if has_checks and (state.generation + 1) % schedule.validate_every == 0:
            # A check of the target may follow the next generation. It changes no winner, and
            # so cannot stand in for the last validation.
            reserved += driver.cost.all_candidates
        return reserved


def require_evaluations(max_evaluations: int | None, pop_size: int | None) -> None:
    if max_evaluations and pop_size and max_evaluations < pop_size:
        raise ValueError(
            f"max_evaluations={max_evaluations} is less than one generation of {pop_size} members. "
            "Raise it, or lower pop_size."
        )
