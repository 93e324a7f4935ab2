"""What a user sees while a run goes on: a line in the log, the progress bar, and warnings."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from evojax_lab.core.errors import warn
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.record import RunState
from evojax_lab.engine.results import results_of
from evojax_lab.engine.runs import advice, failures
from evojax_lab.engine.runs.stopping import Budget
from evojax_lab.io.progress import BarContents, progress_bar
from evojax_lab.io.result import Result

_FAILURE_WARNING = (
    "Some values or behaviours were NaN or infinite. Those members rank last, and are counted in "
    f"history['failed']. {failures.HINT}"
)
_FIRST_ADVICE_SECONDS = 60.0  # A long run is looked at then, and whenever its time has doubled.
_DRAW_SECONDS = 0.1  # Drawing the bar takes longer than a quick generation does.
_log = logging.getLogger("evojax_lab")


@contextlib.contextmanager
def reporting(arguments: Arguments) -> Iterator["Reporter"]:
    """Show the bar. It says "compiling" until the first block has run."""
    show_progress = arguments.show_progress if jax.process_index() == 0 else False
    with progress_bar(show_progress) as draw:
        yield Reporter(arguments, draw)


class Reporter:
    """The loop calls `begin`, then `show` after each block, and then `end`."""

    def __init__(self, arguments: Arguments, draw: Callable[[BarContents], None] | None) -> None:
        self._init = arguments.init
        self._draw = draw
        self._draw_at = 0.0
        self._advise_at = _FIRST_ADVICE_SECONDS
        self._members = 0  # that the last block scored in each generation, over all runs

    def begin(self, driver: Driver, budget: Budget, state: RunState) -> None:
        self._driver = driver
        self._budget = budget
        # Each of these warnings is given once, when the history's column of that name is not zero.
        self._unsaid = driver.strategies[0].traits().warnings | {"failed": _FAILURE_WARNING}
        self._title = driver.title()
        if state.generation:
            self._title += f", resumed at generation {state.generation}"
        _log.info(self._title)
        budget.warn_if_overspent(state)
        if text := advice.on_full_rank(driver, state):
            warn(text)

    def show(self, before: RunState, state: RunState) -> None:
        """Report on the block that led from one record to the other."""
        elapsed = self._budget.elapsed()
        self._members = state.pop_size * before.own_reasons.count(None)
        if elapsed >= self._draw_at:
            self._draw_at = elapsed + _DRAW_SECONDS
            self._draw_bar(state)

        if self._driver.problem.python.scorer.last_failure:
            # The scorer has already warned, with the real error, so skip the general warning.
            self._unsaid.pop("failed", None)
        for name in list(self._unsaid):
            if state.history.has_any(name, before.generation, state.furthest_generation):
                warn(self._unsaid.pop(name))

        if elapsed > self._advise_at and self._budget.processes.count == 1:
            self._advise_at *= 2
            if "steps" in state.history.first(0):  # The advice is for episodes.
                self._advise(results_of(self._driver, state))

    def end(self, state: RunState, results: Sequence[Result]) -> None:
        self._draw_bar(state)
        self._advise(results)

    def _advise(self, results: Sequence[Result]) -> None:
        if self._advise_at == math.inf:
            return
        is_one_task = not self._driver.problem.facts.search_differs
        if text := advice.on_progress(results, self._init, is_one_task):
            self._advise_at = math.inf  # Once is enough.
            warn(text)

    def _draw_bar(self, state: RunState) -> None:
        if self._draw is None or not self._members:
            return
        budget = self._budget
        contents = BarContents(
            title=self._title,
            generation=state.generation,
            last_generation=budget.generation_limit(state),
            best=_latest_median(state, "best"),
            mean=_latest_median(state, "mean"),
            evaluations_per_second=self._members / max(budget.seconds_per_generation, 1e-9),
            seconds=budget.elapsed(),
            seconds_left=budget.seconds_left(state),
        )
        self._draw(contents)


def _latest_median(state: RunState, name: str) -> np.ndarray:
    """Return the median over the runs of each one's last entry in a column."""
    column = state.history.first(state.furthest_generation)[name]
    latest = column[[run.generation - 1 for run in state.runs], np.arange(len(state.runs))]
    return np.ma.filled(np.ma.median(np.ma.masked_invalid(latest), axis=0), np.nan)
