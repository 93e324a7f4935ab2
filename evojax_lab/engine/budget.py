"""When a run must stop, and how long its next block may be."""

import math
import time
from typing import Protocol

from evojax_lab.accel.distributed import Hosts
from evojax_lab.core.errors import warn
from evojax_lab.engine.block import MAX_BLOCK
from evojax_lab.engine.options import Options

# Each block maps its working memory afresh, which for a large population takes as long as a
# generation. Longer blocks hide that; shorter ones keep the bar and Ctrl-C responsive.
_BLOCK_SECONDS = 1.0
_MAX_GENERATIONS = 2**31 - 1


class Counts(Protocol):
    @property
    def generation(self) -> int: ...
    @property
    def evaluations(self) -> int: ...
    @property
    def pop_size(self) -> int: ...


class Budget:
    """Limits on generations, evaluations and time. The clock starts when it is made."""

    def __init__(self, options: Options, hosts: Hosts) -> None:
        self._began, self._hosts = time.monotonic(), hosts
        self._generations = options.generations or math.inf
        self._evaluations = options.max_evaluations or math.inf
        self._seconds = options.max_seconds or math.inf
        self._last_block = self._last_pop_size = 0
        self.seconds_per_generation = math.nan

    def last_generation(self, run: Counts) -> float:
        """Return the most generations that the counted limits allow, at the present size."""
        left = self._evaluations - run.evaluations
        return min(
            self._generations, run.generation + left // run.pop_size if left < math.inf else left
        )

    def affords(self, run: Counts, pop_size: int) -> bool:
        """Whether there are evaluations left for a generation of that size."""
        return run.evaluations + pop_size <= self._evaluations

    def spent(self, run: Counts) -> str | None:
        """Return which limit has been reached, if any. The first generation always runs."""
        if run.generation >= min(self._generations, _MAX_GENERATIONS):
            return "generations"
        if self.affords(run, run.pop_size):
            is_late = any(self._hosts.gather(lambda: self.elapsed() >= self._seconds))
            return "time" if self._last_block and is_late else None
        if run.generation == 0:
            require_one_generation(self._evaluations, run.pop_size)
        return "evaluations"

    def warn_if_overspent(self, run: Counts) -> None:
        if run.generation > self._generations or run.evaluations > self._evaluations:
            warn(
                f"The checkpoint is past this budget, at {run.generation} generations and "
                f"{run.evaluations} evaluations. The result is that of the longer run."
            )

    def next_stop(self, run: Counts) -> int:
        """Return the generation at which the next block ends."""
        length = 1.0
        if self.seconds_per_generation > 0 and run.pop_size <= self._last_pop_size:
            seconds = min(_BLOCK_SECONDS, self._seconds - self.elapsed())
            # Growth is capped, as episodes lengthen while a policy improves.
            length = min(seconds / self.seconds_per_generation, 16 * self._last_block, MAX_BLOCK)
        stop = run.generation + max(min(self._hosts.gather(lambda: length)), 1)
        return int(min(stop, self.last_generation(run), _MAX_GENERATIONS))

    def record(self, generations: int, pop_size: int, seconds: float) -> None:
        """Note the speed of a block. The first includes any compilation, and so errs slow."""
        self.seconds_per_generation, self._last_block = seconds / generations, generations
        self._last_pop_size = pop_size

    def seconds_left(self, run: Counts) -> float:
        """Estimate the time to the nearest limit; infinite with none. Call after `record`."""
        counted = (self.last_generation(run) - run.generation) * self.seconds_per_generation
        return max(min(self._seconds - self.elapsed(), counted), 0)

    def elapsed(self) -> float:
        return time.monotonic() - self._began


def require_one_generation(max_evaluations: float | None, pop_size: int | None) -> None:
    if max_evaluations and pop_size and max_evaluations < pop_size:
        raise ValueError(
            f"max_evaluations={max_evaluations} is less than one generation of {pop_size} members. "
            "Raise it, or lower pop_size."
        )
