"""The one loop that runs any strategy on any problem."""

import threading
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.errors import EvolutionError
from evojax_lab.core.problem import Problem
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.block import MAX_FAILED
from evojax_lab.engine.budget import Budget
from evojax_lab.engine.hosted import HostRun
from evojax_lab.engine.interrupt import deferred_interrupt
from evojax_lab.engine.progress import Status, progress_bar
from evojax_lab.engine.restarts import IPOP, check_restarts
from evojax_lab.engine.result import Result
from evojax_lab.engine.run import Run
from evojax_lab.problems.host import HostProblem

_FAILURE_HINT = (
    "Look for a division by zero, the log or root of a negative number, or an overflow; "
    "bounds or a smaller sigma can keep the search away from them."
)
_FAILURE_WARNING = (
    "Some values or behaviours were NaN or infinite. Those members rank last, and are counted in "
    f"history['failed']. {_FAILURE_HINT}"
)


def evolve(
    strategy: Strategy,
    problem: Problem,
    *,
    generations: int | None = None,
    max_evaluations: int | None = None,
    max_seconds: float | None = None,
    target: float | None = None,
    seed: int = 0,
    init: Any = None,
    restarts: IPOP | None = None,
    validate_every: int = 10,
    repeats: int = 32,
    callback: Callable[[Result], bool | None] | None = None,
    show_progress: bool | None = None,
    devices: int | Sequence[Any] | None = None,
) -> Result:
    """Run `strategy` on `problem` until a budget is spent. Ctrl-C returns the result so far.

    Args:
        generations: stop after this many.
        max_evaluations: stop before the search would score more members than this.
        max_seconds: stop after about this long, compilation included.
        target: stop once the winner's value is this good; on a stochastic problem, its mean over
            `repeats` fresh keys.
        seed: the same seed, hardware and versions give the same run, bit for bit.
        init: where to start: params, a `Solution`, a list of solutions, `Elites`, or params
            stacked along a leading axis.
        restarts: `IPOP()` or `BIPOP()`, to begin again whenever the search has converged.
        validate_every: generations between validations, and between calls of `callback`.
        repeats: fresh keys behind each validation and behind `result.value`.
        callback: gets the `Result` so far, and the last one; returning True stops the run.
        show_progress: by default, there is a bar in terminals and notebooks only.
        devices: a list of devices or their number; by default all, but one core of a CPU
            where a generation is too little work to share.

    Raises:
        EvolutionError: if values are nothing but NaN or infinite for long, or the function of a
            `HostProblem` raises an error.
    """
    checks.instance("strategy", strategy, Strategy, "GA(pop_size=128)")
    if all(x is None for x in (generations, max_evaluations, max_seconds, target)):
        raise ValueError(
            "evolve needs a budget: generations, max_evaluations, max_seconds or target."
        )
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the result so far, got {callback!r}.")
    if restarts is not None:
        check_restarts(restarts, strategy)
    budget = Budget(generations, max_evaluations, max_seconds)

    with progress_bar(show_progress) as draw, deferred_interrupt() as interrupt:
        kind: Any = HostRun if isinstance(problem, HostProblem) else Run
        run = kind(
            strategy,
            problem,
            devices=devices,
            seed=seed,
            init=init,
            schedule=restarts,
            target=target,
            validate_every=validate_every,
            repeats=repeats,
        )
        try:
            result = run.finish(_search(run, budget, callback, draw, interrupt))
        except KeyboardInterrupt:
            if run.generation == 0:
                raise
            result = run.finish("interrupted")
        except EvolutionError as error:
            if error.result is None:
                error.result = run.result("failed")
                error.add_note("The run so far is in this error's .result.")
            raise
    _require_winner(result)
    if callback is not None and result.stop_reason not in ("callback", "interrupted"):
        callback(result)
    return result


def _search(
    run: Run,
    budget: Budget,
    callback: Callable[[Result], bool | None] | None,
    draw: Callable[[Status], None],
    interrupt: threading.Event,
) -> str:
    """Run blocks and restarts until there is a reason to stop, and return it."""
    stop_reason, unsaid = budget.spent(run), run.strategy._warnings() | {"failed": _FAILURE_WARNING}
    while stop_reason is None:
        if (stage := run.next_stage()) is not None:
            if not budget.affords(run, stage.pop_size):
                return "evaluations"
            run.restart(stage)
            if run.is_at_target:  # The search that has ended was validated once more.
                return "target"
        first = run.generation
        _run_block(run, budget, pause_to_report=callback is not None)
        draw(_status(run, budget))
        for name, column in run.history.items():
            if name in unsaid and column[first:].any():
                warnings.warn(unsaid.pop(name), RuntimeWarning, stacklevel=3)
        stop_reason = "interrupted" if interrupt.is_set() else _stop_reason(run, budget)
        if stop_reason is None and callback and run.is_validated and callback(run.result()):
            return "callback"
    return stop_reason


def _run_block(run: Run, budget: Budget, pause_to_report: bool) -> None:
    first, began = run.generation, time.perf_counter()
    stop = budget.next_stop(run)
    if pause_to_report:
        stop = min(stop, first - first % run.validate_every + run.validate_every)
    run.advance(stop)
    budget.record(run.generation - first, run.pop_size, time.perf_counter() - began)


def _stop_reason(run: Run, budget: Budget) -> str | None:
    if run.is_at_target:
        return "target"
    return "failed" if run.is_failing else budget.spent(run)


def _status(run: Run, budget: Budget) -> Status:
    history = run.history
    return Status(
        run.generation,
        budget.last_generation(run),
        history["best"][-1],
        history["mean"][-1],
        run.pop_size / budget.seconds_per_generation,
        budget.elapsed(),
        budget.seconds_left(run),
    )


def _require_winner(result: Result) -> None:
    if result.stop_reason == "failed":
        cause = f"Every value or behaviour was NaN or infinite for {MAX_FAILED} generations."
    elif np.isnan(result.value).any() and result.stop_reason != "interrupted":
        cause = "There is no winner: the values of all candidates were NaN or infinite."
    else:
        return
    raise EvolutionError(
        f"{cause} {_FAILURE_HINT} The run so far is in this error's .result.", result
    )
