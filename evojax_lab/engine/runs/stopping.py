"""When a run must stop: its budgets, the length of its next block, and signals."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax

from evojax_lab.accel.distributed import Processes
from evojax_lab.core.errors import warn
from evojax_lab.engine.options import Options
from evojax_lab.engine.runs.blocks import MAX_BLOCK
from evojax_lab.engine.runs.run import Run

# Each block maps its working memory afresh, which for a large population takes as long as a
# generation. Longer blocks hide that; shorter ones keep the bar and Ctrl-C responsive.
_BLOCK_SECONDS = 1.0
# A block cannot be cut short, so it is brief where a generation may be far slower than the last.
_UNSTEADY_SECONDS, _UNSTEADY_BLOCK = 0.1, 8
_MAX_GENERATIONS = 2**31 - 1
_IDLE = 1000  # generations of remembered calls alone, after which nothing is left to try


class Budget:
    """Limits on generations, evaluations, calls and time. The clock starts when it is made."""

    def __init__(self, options: Options, processes: Processes) -> None:
        self._began, self._processes = time.monotonic(), processes
        self._generations = options.generations or math.inf
        self._evaluations = options.max_evaluations or math.inf
        self._calls = options.max_calls or math.inf
        self._needs_new_calls = options.needs_new_calls
        self._last_call = -1, 0  # the count, and the generation that reached it
        self._seconds = options.max_seconds or math.inf
        self._last_block = self._last_pop_size = 0
        self.seconds_per_generation = math.nan

    def last_generation(self, run: Run) -> float:
        """Return the most generations that the counted limits allow, at the present size."""
        size, most = run.pop_size, [self._generations]
        if run.chooses_rows:  # Only an estimate, but such a run stops after each generation.
            size = max(run.evaluations // max(run.generation, 1), 1)
        if self._evaluations < math.inf:
            most.append(run.generation + (self._evaluations - run.evaluations) // size)
        if self._calls < math.inf:
            left, each = self._search_calls(run), size + run.cost.full / run.schedule.every
            least = 1 if run.may_cut_generation else size
            most.append(run.generation + int(max((left - run.cost.full) // each, left >= least)))
        return min(most)

    def room(self, run: Run) -> float:
        """Return the most members that the next generation may score."""
        room = min(self._evaluations - run.evaluations, self._search_calls(run))
        return room if run.chooses_rows or room < run.pop_size else math.inf

    def lacks(self, run: Run, pop_size: int, extra_calls: int = 0) -> str | None:
        """Return which limit forbids a generation of that size, if any."""
        least = 1 if run.chooses_rows else pop_size
        if run.evaluations + least > self._evaluations:
            return "evaluations"
        least = 1 if run.may_cut_generation else pop_size
        is_short = least + extra_calls > self._search_calls(run)
        return "calls" if is_short or run.blocks.is_cut else None

    def spent(self, run: Run) -> str | None:
        """Return which limit has been reached, if any. The first generation always runs."""
        if run.calls != self._last_call[0]:
            self._last_call = run.calls, run.generation
        if self._needs_new_calls and run.generation >= self._last_call[1] + _IDLE:
            return "exhausted"
        if run.generation >= min(self._generations, _MAX_GENERATIONS):
            return "generations"
        if (limit := self.lacks(run, run.pop_size)) is None:
            is_late = any(self._processes.gather(lambda: self.elapsed() >= self._seconds))
            return "time" if self._last_block and is_late else None
        if run.generation == 0 and limit == "evaluations":
            require_one_generation(self._evaluations, run.pop_size)
        if run.generation == 0:
            least = (1 if run.may_cut_generation else run.pop_size) + run.calls + run.reserved_calls
            raise ValueError(
                f"max_calls={self._calls} is less than the {least} that one generation and its "
                "validation take. Raise it, or lower pop_size."
            )
        return limit

    def warn_if_overspent(self, run: Run) -> None:
        if run.generation > self._generations or run.evaluations > self._evaluations:
            warn(
                f"The checkpoint is past this budget, at {run.generation} generations and "
                f"{run.evaluations} evaluations. The result is that of the longer run."
            )

    def next_stop(self, run: Run) -> int:
        """Return the generation at which the next block ends."""
        length, facts = 1.0, run.task.facts
        is_known = self.seconds_per_generation > 0 and run.pop_size <= self._last_pop_size
        if is_known and not facts.has_callbacks:
            seconds, limit = _BLOCK_SECONDS, MAX_BLOCK
            if facts.time_varies:
                seconds, limit = _UNSTEADY_SECONDS, min(_UNSTEADY_BLOCK, limit)
            seconds = min(seconds, self._seconds - self.elapsed())
            length = min(seconds / self.seconds_per_generation, 16 * self._last_block, limit)
        stop = run.generation + max(min(self._processes.gather(lambda: length)), 1)
        return int(min(stop, self.last_generation(run), _MAX_GENERATIONS))

    def record(self, generations: int, pop_size: int, seconds: float) -> None:
        """Note the speed of a block. The first includes any compilation, and so errs slow."""
        self.seconds_per_generation, self._last_block = seconds / generations, generations
        self._last_pop_size = pop_size

    def seconds_left(self, run: Run) -> float:
        """Estimate the time to the nearest limit; infinite with none. Call after `record`."""
        counted = (self.last_generation(run) - run.generation) * self.seconds_per_generation
        return max(min(self._seconds - self.elapsed(), counted), 0)

    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def _search_calls(self, run: Run) -> float:
        if self._calls == math.inf:
            return math.inf
        return self._calls - run.calls - run.reserved_calls


def require_one_generation(max_evaluations: float | None, pop_size: int | None) -> None:
    if max_evaluations and pop_size and max_evaluations < pop_size:
        raise ValueError(
            f"max_evaluations={max_evaluations} is less than one generation of {pop_size} members. "
            "Raise it, or lower pop_size."
        )


class Signals(set[int]):
    """The signals that have come.

    Attributes:
        on_sigterm: called at once, wherever the run is, as SIGKILL may follow within seconds.
    """

    on_sigterm: Callable[[], None] | None = None


@contextlib.contextmanager
def deferred_signals(options: Options) -> Iterator[Signals]:
    """Note signals until the end of a block. SIGTERM takes its course on leaving.

    A bare KeyboardInterrupt could land inside JAX's garbage-collection hook, and be swallowed. So
    only a second Ctrl-C raises one.
    """
    # JAX's own handler, for processes that share a run, would swallow SIGTERM.
    with_sigterm = options.checkpoint_dir is not None or jax.distributed.is_initialized()
    received = Signals()
    before: dict[int, Any] = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)}
    if before[signal.SIGINT] is not signal.default_int_handler:
        del before[signal.SIGINT]
    if not with_sigterm or before[signal.SIGTERM] in (signal.SIG_IGN, None):
        del before[signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        before.clear()
    owner = os.getpid()

    def on_signal(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and os.getpid() != owner:  # A pool's worker, forked meanwhile.
            signal.signal(number, before[number])
            signal.raise_signal(number)
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)
        if number == signal.SIGTERM and received.on_sigterm is not None:
            received.on_sigterm()

    for number in before:
        signal.signal(number, on_signal)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if signal.SIGTERM in received:
            if not callable(before.get(signal.SIGTERM)):
                raise SystemExit(128 + signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
