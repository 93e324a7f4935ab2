"""The host's side of a run or of a sweep: all that happens between two blocks."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evojax_lab.accel import placement
from evojax_lab.accel.distributed import Processes
from evojax_lab.core import devices, promotion
from evojax_lab.core.errors import EvolutionError, is_out_of_memory, warn
from evojax_lab.core.problem import Problem
from evojax_lab.engine.options import Options
from evojax_lab.engine.runs import advice, edits, resume
from evojax_lab.engine.runs.blocks import MAX_FAILED
from evojax_lab.engine.runs.run import Entry, Run
from evojax_lab.engine.runs.stopping import Budget, Signals
from evojax_lab.io import host_code, identity, migration
from evojax_lab.io.progress import Status, progress_bar
from evojax_lab.io.result import Result

_FAILURE_HINT = (
    "Look for a division by zero, the log or root of a negative number, or an overflow; "
    "bounds or a smaller sigma can keep the search away from them."
)
_FAILURE_WARNING = (
    "Some values or behaviours were NaN or infinite. Those members rank last, and are counted in "
    f"history['failed']. {_FAILURE_HINT}"
)
_LONG_INFEASIBLE = 50  # generations
_ROUNDING = 1e-5
_log = logging.getLogger("evojax_lab")


class _Edited(EvolutionError, ValueError):
    """A callback has changed the problem."""


def drive(
    entries: Sequence[Entry],
    problem: Problem,
    options: Options,
    signals: Signals,
    is_stacked: bool,
) -> list[Result]:
    """Take runs from their start, or their checkpoint, to their end, and return their results."""
    processes = Processes(placement.make_mesh(options.devices))
    budget = Budget(options, processes)
    if options.devices is None:
        devices.warn_of_idle_gpu()
    with (
        resume.checkpointing(options, processes) as checkpoints,
        progress_bar(options.show_progress if jax.process_index() == 0 else False) as draw,
    ):
        if checkpoints is not None:
            old = {id(x.strategy): x.strategy for x in entries}
            new = {key: checkpoints.with_its_defaults(x) for key, x in old.items()}
            entries = [x._replace(strategy=new[id(x.strategy)]) for x in entries]
            problem = checkpoints.problem_as_it_was(problem)
        problem = migration.fitted(problem, options.init)
        schedule = None if checkpoints is None else checkpoints.schedule()
        run = Run(entries, problem, options, is_stacked, schedule)
        if processes.count > 1:
            _require_same(processes.gather(lambda: resume.describe(run)))
        if checkpoints is not None:
            checkpoints.resume(run)
            checkpoints.save_within_generations(run, signals)
        try:
            results = _Loop(run, budget, processes, checkpoints, signals, draw).finish()
        except KeyboardInterrupt:
            if run.generation == 0 or processes.count > 1:
                raise
            results = run.finish("interrupted")
        except Exception as error:
            is_ours = isinstance(error, EvolutionError | OSError) or is_out_of_memory(error)
            if is_ours and getattr(error, "result", None) is None:
                results = run.so_far("failed")
                vars(error).update(result=results[0], results=results)
                error.add_note("The run so far is in this error's .result.")
            if checkpoints is not None and run.scoring.processes.has_failed_together:
                with contextlib.suppress(OSError):
                    checkpoints.save_together()
            raise
    for result in results:
        is_told = result.stop_reason in ("callback", "interrupted") or lack_of_winner(result)
        if options.callback is not None and not is_told:
            promotion.call_users(options.callback, result)
    return results


def lack_of_winner(result: Result) -> str:
    """Return why a run that has ended has no winner to trust, if so."""
    if result.stop_reason == "failed":
        cause = f"Every value or behaviour was NaN or infinite for {MAX_FAILED} generations."
    elif np.isnan(result.value).any() and result.stop_reason != "interrupted":
        cause = "There is no winner: the values of all candidates were NaN or infinite."
    else:
        return ""
    if result._last_failure:
        return f"{cause.replace('NaN or infinite', 'a failure')} The last: {result._last_failure}"
    floats = [x for x in jax.tree.leaves(result.state) if jnp.issubdtype(x.dtype, jnp.floating)]
    if any(np.isnan(x).any() for x in floats):
        return (
            f"{cause} The state of {type(result.strategy).__name__} holds NaN. A failed member's "
            "fitness is -inf, so let tell rank the fitness, or mask those members."
        )
    return f"{cause} {_FAILURE_HINT}"


def warn_if_infeasible(results: Sequence[Result]) -> None:
    if never := [x for x in results if x.violation > 0 and not np.any(x.history.get("feasible"))]:
        runs = f" in {len(never)} of {len(results)} runs" * (len(results) > 1)
        warn(
            f"No feasible member was found{runs}: the winner's violation is "
            f"{never[0].violation:.3g}. Search for longer, start from a feasible point, or check "
            "that each constraint is at most 0 where it is satisfied."
        )
    if lost := list(filter(_has_collapsed_outside, results)):
        runs = f" in {len(lost)} of {len(results)} runs" * (len(results) > 1)
        warn(
            f"The search has failed{runs}: it collapsed where nothing is feasible, so the winner "
            "is an early member that may be far from the optimum. Pass restarts=IPOP()."
        )


def _has_collapsed_outside(result: Result) -> bool:
    """Whether a search that once had feasible members has converged, far from them, on none."""
    feasible = result.history.get("feasible", np.zeros(0))
    if not feasible.any() or feasible[-_LONG_INFEASIBLE:].any():
        return False
    has_restarted = result.history.get("restarts", np.zeros(0)).any()
    # On a corner of several constraints, a search can converge a rounding error outside.
    is_at_winner = np.allclose(result.history["best"][-1], result.value, rtol=0.01, atol=0)
    is_near = result.history["violation"][-1] < _ROUNDING * np.nanmax(result.history["violation"])
    if has_restarted or is_at_winner or is_near:
        return False
    return bool(result.strategy.converged(result.state))


@dataclasses.dataclass
class _Loop:
    run: Run
    budget: Budget
    processes: Processes
    checkpoints: resume.Checkpoints | None
    signals: Signals
    draw: Callable[[Status], None] | None
    _has_advised: bool = False

    def finish(self) -> list[Result]:
        self._edits = None
        if self.run.options.callback is not None:
            scoring = self.run.scoring
            self._edits = edits.Edits(scoring.problem, scoring.scorer, scoring.task.traced)
            self._host_code = host_code.digest(scoring.problem) if self.run.is_expensive else None
        stop_reason = self._search()
        self._refuse_edits(is_due=True, is_over=stop_reason == "callback")
        if self.checkpoints is not None:  # Before the last validation, which a longer run lacks.
            self.checkpoints.save_together()
        results = self.run.finish(stop_reason)
        self._share_signals()
        self._advise(results)
        return results

    def _advise(self, results: list[Result]) -> None:
        init, is_one_task = self.run.options.init, not self.run.task.facts.search_differs
        if not self._has_advised and (text := advice.on_progress(results, init, is_one_task)):
            self._has_advised = True
            warn(text)

    def _search(self) -> str:
        """Run blocks and restarts until there is a reason to stop, and return it."""
        run, budget, checkpoints = self.run, self.budget, self.checkpoints
        unsaid = run.strategy.traits().warnings | {"failed": _FAILURE_WARNING}
        title = run.title + (f", resumed at generation {run.generation}" if run.generation else "")
        _log.info(title)
        budget.warn_if_overspent(run)
        if text := advice.on_full_rank(run):
            warn(text)
        stop_reason = self._stop_reason()
        if checkpoints is not None:
            checkpoints.note(run)
        run.validate_start()
        advise_at = advice.FIRST_SECONDS
        while stop_reason is None:
            if (stage := run.next_stage()) is not None:
                if limit := budget.lacks(run, stage.pop_size, extra_calls=run.cost.full):
                    return limit
                self._refuse_edits(is_due=True)
                run.restart(stage)
                if not run.is_live.any():  # The search that has ended was validated once more.
                    return "target"
            members, log = run.pop_size * run.is_live.sum(), self._block()
            if run.scoring.scorer.last_failure:  # It has said more than we could.
                unsaid.pop("failed", None)
            if checkpoints is not None:
                checkpoints.note(run)
            if self.draw is not None:
                self.draw(self._status(title, members))
            for name in [name for name in unsaid if np.any(log.get(name, 0))]:
                warn(unsaid.pop(name))
            if budget.elapsed() > advise_at and "steps" in log and self.processes.count == 1:
                advise_at *= 2
                self._advise(run.so_far())
            stop_reason = "interrupted" if self._share_signals() else self._stop_reason()
            is_due = run.options.callback and run.generation % run.options.validate_every == 0
            if stop_reason is None and is_due:
                self._report()
                if not run.is_live.any():
                    return "callback"
                self._refuse_edits(is_due=False)
                stop_reason = budget.lacks(run, run.pop_size)  # An edit costs calls.
            if stop_reason is None and checkpoints is not None:
                checkpoints.save_if_due()
        return stop_reason

    def _block(self) -> dict[str, np.ndarray]:
        run, every = self.run, self.run.options.validate_every
        first, began, stop = run.generation, time.perf_counter(), self.budget.next_stop(run)
        if run.options.callback is not None:
            stop = min(stop, first - first % every + every)
        log = run.advance(stop, self.budget.room(run))
        self.budget.record(len(log["best"]), run.pop_size, time.perf_counter() - began)
        return log

    def _share_signals(self) -> set[int]:
        self.signals.update(*self.processes.gather(self.signals.copy))
        return self.signals

    def _asks_to_stop(self, result: Result) -> bool:
        callback: Any = self.run.options.callback
        return any(self.processes.gather(lambda: bool(promotion.call_users(callback, result))))

    def _report(self) -> None:
        """Call the callback. Code on the host is live, so if it was edited, the run follows it."""
        run = self.run
        before = edits.reachable(run.scoring.problem) if run.is_expensive else None
        run.report(self._asks_to_stop)
        if before and any(
            self.processes.gather(lambda: before != edits.reachable(run.scoring.problem))
        ):
            old_code, self._host_code = self._host_code, host_code.digest(run.scoring.problem)
            if any(self.processes.gather(lambda: old_code != self._host_code)):
                run.doubt_old_values(is_edited=False)
            run.rescore("before the callback")

    def _refuse_edits(self, is_due: bool, is_over: bool = False) -> None:
        watched: Any = self._edits
        if watched and any(self.processes.gather(lambda: watched.found(is_due))):
            message = (
                "A callback has changed the problem, or something that it reads, but a run scores "
                "all its members on the objective that it began with. For a curriculum, write "
                "update_stats, or call evolve again with init=."
            )
            if not is_over:
                raise _Edited(message)
            warn(message)

    def _stop_reason(self) -> str | None:
        """Runs that are over have reasons of their own, which `Run.finish` gives them."""
        return self.budget.spent(self.run) if self.run.is_live.any() else "target"

    def _status(self, title: str, members: int) -> Status:
        run, budget = self.run, self.budget
        return Status(
            title,
            run.generation,
            budget.last_generation(run),
            *run.latest(),
            members / budget.seconds_per_generation,
            budget.elapsed(),
            budget.seconds_left(run),
        )


def _require_same(identities: list[identity.Identity]) -> None:
    for index, other in enumerate(identities):
        wording = f"{{}} is {{}} on process 0, but {{}} on process {index}"
        if difference := identity.differences(identities[0], other, wording):
            raise ValueError(
                f"The processes must share one run: {difference}. Give all the same seed and "
                "data, or give each a run of its own with devices=jax.local_devices()."
            )
