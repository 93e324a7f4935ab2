"""The loop of `evolve` and `sweep`. To `run`, a single run is a sweep of one."""

import signal
import time
from collections.abc import Sequence

from evojax_lab.accel import placement, programs
from evojax_lab.accel.distributed import Processes
from evojax_lab.core import devices, promotion
from evojax_lab.core.errors import EvolutionError, is_out_of_memory
from evojax_lab.core.problem import Problem
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Driver, Entry
from evojax_lab.engine.drivers.compiled import CompiledDriver
from evojax_lab.engine.drivers.stacked import StackedDriver
from evojax_lab.engine.drivers.step import StepDriver
from evojax_lab.engine.record import RunState
from evojax_lab.engine.results import results_of
from evojax_lab.engine.runs import ending, preparing, resuming
from evojax_lab.engine.runs.callback import Callback
from evojax_lab.engine.runs.checkpoints import Checkpoints, checkpointing
from evojax_lab.engine.runs.failures import reset_failures_if_converged
from evojax_lab.engine.runs.reporting import Reporter, reporting
from evojax_lab.engine.runs.signals import Signals
from evojax_lab.engine.runs.stopping import Budget, stop_reason
from evojax_lab.io.checkpoint_files import Checkpoint
from evojax_lab.io.result import Result


def run(
    entries: Sequence[Entry],
    problem: Problem,
    arguments: Arguments,
    signals: Signals,
    is_stacked: bool = False,
) -> list[Result]:
    """Take runs from their start, or their checkpoint, to their end, and return their results."""
    if programs.is_tracing():
        raise TypeError(
            "evolve, sweep and minimize decide in Python when to stop, so they cannot run under "
            "jit, vmap, scan or grad, nor inside an objective that is traced. Use "
            "evolve_pure(strategy, problem, key, generations=...)."
        )
    began = time.monotonic()
    processes = Processes(placement.make_mesh(arguments.devices))
    if arguments.devices is None:
        devices.warn_of_idle_gpu()
    with (
        checkpointing(arguments, processes, signals) as checkpoints,
        reporting(arguments) as reporter,
    ):
        problem = preparing.problem_to_search(entries[0], problem, arguments, checkpoints.newest)
        arguments = arguments.in_evaluations(problem)
        with promotion.float64_if(problem.searches_in_float64):
            driver = new_driver(entries, problem, arguments, is_stacked, checkpoints.newest)
            resuming.require_one_run(driver, arguments)
            budget = Budget(arguments, driver, began)
            callback = Callback(arguments, driver)
            results = _loop(driver, budget, signals, checkpoints, reporter, callback)
    callback.call_with_last(results)
    return results


def _loop(
    driver: Driver,
    budget: Budget,
    signals: Signals,
    checkpoints: Checkpoints,
    reporter: Reporter,
    callback: Callback,
) -> list[Result]:
    state = checkpoints.load(driver) or driver.start()
    try:
        reporter.begin(driver, budget, state)
        checkpoints.note(state)
        if state.generation == 0:
            budget.require_one_generation(state)
            state = driver.validate_start(state)
        state = driver.end_stage_if_over(state)  # An older checkpoint may have left that undone.

        while (reason := stop_reason(state, budget, signals)) is None:
            if stage := driver.next_stage(state):
                callback.refuse_edits()  # The new stage's programs would be traced from them.
                state = driver.restart(state, stage)
                # Compiling may have used up the time, but a new search still gets one generation.
                if stop_reason(state, budget, signals) not in (None, "time"):
                    continue
            before = state
            state = driver.advance(state, budget.next_stop(state, signals))
            budget.time_block(
                state.furthest_generation - before.furthest_generation, state.pop_size
            )
            state = reset_failures_if_converged(driver, before, state)
            checkpoints.note(state)
            state = driver.end_stage_if_over(state)
            checkpoints.note(state)
            reporter.show(before, state)
            del before  # After the last block, it would keep one more copy of a large model alive.
            if callback.is_due(state) and stop_reason(state, budget, signals) is None:
                state = callback.call(state, checkpoints.note)
            checkpoints.save_if_due(state)

        callback.refuse_edits(only_warns=reason == "callback")
        state = ending.begin(driver, state, budget.max_calls)
        # Saving before the last validation lets a resumed run equal one that never stopped here.
        checkpoints.save_at_end(state)
        results = ending.finish(driver, state, reason, signal.SIGTERM in signals.received)
        signals.share(budget.processes)
        reporter.end(state, results)
        return results

    except KeyboardInterrupt:  # A second Ctrl-C, which has not waited for the end of the block.
        state = driver.so_far(state)
        if state.generation == 0 or budget.processes.count > 1:
            raise
        state = ending.begin(driver, state, budget.max_calls)
        return ending.finish(driver, state, "interrupted", is_urgent=True)

    except Exception as error:
        _attach_results(error, driver, state)
        raise


def new_driver(
    entries: Sequence[Entry],
    problem: Problem,
    arguments: Arguments,
    is_stacked: bool = False,
    checkpoint: Checkpoint | None = None,
) -> Driver:
    """Choose what advances the runs."""
    bound, settings = preparing.settle(entries, problem, arguments, is_stacked, checkpoint)
    if not bound.facts.is_compiled:
        return StepDriver(bound, settings)
    return StackedDriver(bound, settings) if is_stacked else CompiledDriver(bound, settings)


def _attach_results(error: Exception, driver: Driver, state: RunState) -> None:
    """Give the run so far to an error that is no fault of the user's arguments."""
    is_ours = isinstance(error, EvolutionError | OSError) or is_out_of_memory(error)
    if is_ours and getattr(error, "result", None) is None:
        results = results_of(driver, driver.so_far(state), ["failed"] * len(state.runs))
        vars(error).update(result=results[0], results=results)
        error.add_note("The run so far is in this error's .result.")
