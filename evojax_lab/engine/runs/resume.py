"""When a run is saved, and whether a saved one may be resumed."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from evojax_lab.accel.distributed import Processes
from evojax_lab.core.code import is_library_code
from evojax_lab.core.errors import warn
from evojax_lab.core.problem import Problem
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.options import Options
from evojax_lab.engine.runs.calls import Schedule
from evojax_lab.engine.runs.run import Run
from evojax_lab.engine.runs.stopping import Signals
from evojax_lab.io import host_code, identity, migration
from evojax_lab.io.result import as_text
from evojax_lab.io.snapshot import Snapshot, to_arrays
from evojax_lab.io.storage import local_path

_LEAST_SECONDS = 10.0
_RUN_PER_SAVE = 50  # So saving takes at most 2% of the time, however slow the disk is.
# Finished calls on the host are saved sooner, as nothing but the objective could make them again.
_LEAST_CALL_SECONDS = 1.0
_CALLS_PER_SAVE = 20
_SCORER = "scorer."


class Checkpoints:
    def __init__(self, directory: Any, options: Options, processes: Processes) -> None:
        self._directory, self._processes = directory, processes
        self._seconds = options.checkpoint_seconds
        self._saved = processes.from_leader(directory.read)
        if self._saved is not None:
            self._saved = self._saved._replace(**migration.upgraded(*self._saved[1:3]))
            options.inherited["defaults"] = self._saved.info["defaults"]
        self._defaults = options.inherited.get("defaults", migration.DEFAULTS)
        self._run: Run | None = None
        self._noted: Snapshot | None = None
        self._calls: dict[str, np.ndarray] = {}  # as they were last saved
        self._step, self._saved_at, self._cost = 0, time.monotonic(), 0.0
        self._unsaved_seconds = 0.0  # that calls have taken since the last save
        self._is_writing = False

    def with_its_defaults(self, strategy: Strategy) -> Strategy:
        return migration.with_defaults(strategy, self._defaults)

    def problem_as_it_was(self, problem: Problem) -> Problem:
        return migration.with_integer_input(problem) if self._defaults < 4 else problem

    def schedule(self) -> Schedule | None:
        """Return the saved run's schedule: another `max_calls` must not change it."""
        info = {} if self._saved is None else self._saved.info
        return Schedule(*info["schedule"]) if "schedule" in info else None

    def resume(self, run: Run) -> None:
        """Put a new run where the newest checkpoint left off, if there is one."""
        digest, (saved, self._saved) = run.task.traced.digest(), (self._saved, None)
        self._info: dict[str, Any] = {
            "identity": describe(run),
            "defaults": self._defaults,
            "trace": [digest.code, digest.data],
            "schedule": list(run.schedule),
            "host_code": host_code.digest(run.scoring.problem) if run.is_expensive else None,
        }
        if saved is not None:
            self._restore(run, saved)
            self._run = run
            self._step, self._calls = saved.step, self._finished_calls()
            self._processes.from_leader(lambda: self._set_aside(saved))
        self._run = run

    def note(self, run: Run) -> None:
        """Remember the run as it is between two blocks."""
        # A failed run would fail again, even if mended; a larger budget would cut no generation.
        if not run.has_failed and not run.blocks.is_cut:
            self._noted = run.snapshot()

    def save_if_due(self) -> None:
        wait = max(_LEAST_SECONDS, _RUN_PER_SAVE * self._cost)
        wait = wait if self._seconds is None else self._seconds
        if self._processes.from_leader(lambda: time.monotonic() - self._saved_at >= wait):
            self.save_together()

    def save_within_generations(self, run: Run, signals: Signals) -> None:
        """Have a run on the host saved as its calls finish, and at once on SIGTERM.

        One generation there can take hours, and a scheduler's SIGKILL does not wait for it.
        """
        if not run.is_expensive or self._processes.count > 1:
            return

        def on_finished(seconds: float) -> None:
            self._unsaved_seconds += seconds
            wait = max(_LEAST_CALL_SECONDS, _CALLS_PER_SAVE * self._cost)
            wait = wait if self._seconds is None else self._seconds
            if self._unsaved_seconds >= wait or signal.SIGTERM in signals:
                self.save()

        def on_sigterm() -> None:
            if self._is_writing:
                return
            noted = self._noted
            try:
                with jax.core.eval_context():  # The objective may be tracing a function of its own.
                    self.save()
            except OSError:
                self._noted = noted  # The save at the run's end will report the error.

        run.scoring.scorer.on_finished = on_finished
        signals.on_sigterm = on_sigterm

    def save_together(self) -> None:
        """As `save`, where all processes are in step: each then adds its finished calls."""
        parts = self._processes.gather(self._finished_calls)
        calls = parts[0] if len(parts) == 1 else jax.tree.map(lambda *xs: np.r_[xs], *parts)
        self._processes.from_leader(lambda: self._write(calls))
        self._noted = self._noted if self._processes.count == 1 else None

    def save(self) -> None:
        """Write the latest note, unless that is done. It needs no other process."""
        if self._processes.index == 0:
            self._write(self._finished_calls())

    def _finished_calls(self) -> dict[str, np.ndarray]:
        # After nothing but failures, the user mends the function, and none of them holds.
        run = self._run
        if run is None or run.has_failed:
            return self._calls
        return {name: np.array(x) for name, x in run.scoring.scorer.save().items()}

    def _write(self, calls: dict[str, np.ndarray]) -> None:
        (snapshot, self._noted), began = (self._noted, None), time.monotonic()
        if snapshot is None:
            return
        has_calls = any(map(np.size, calls.values())) and not all(
            name in self._calls and x.tobytes() == self._calls[name].tobytes()
            for name, x in calls.items()
        )
        if snapshot.step > self._step or has_calls:
            arrays = to_arrays(snapshot.trees) | {_SCORER + name: x for name, x in calls.items()}
            info = snapshot.info | self._info | (self._run.tally() if self._run else {})
            self._is_writing = True
            try:
                self._directory.write(snapshot.step, arrays, info)
            finally:
                self._is_writing = False
            self._unsaved_seconds = 0.0
            self._step, self._calls, self._saved_at = snapshot.step, calls, time.monotonic()
            self._cost = self._saved_at - began
        self._noted = snapshot  # More calls may finish before the next generation does.

    def _restore(self, run: Run, saved: Any) -> None:
        arrays, info, first = saved.arrays, saved.info, run.carry
        old, new, facts = info.get("trace"), self._info["trace"], run.task.facts
        is_released = old is None  # Version 1 has no trace, and checksums of its own.
        own = describe(run, migration.checksum) if is_released else self._info["identity"]
        self._refuse(identity.differences(info["identity"], own))
        is_same = old == new and facts.is_compiled and not facts.has_callbacks
        is_own_code = not is_library_code(jax.tree.structure(run.strategy))
        if saved.step and not run.is_expensive and (is_own_code or not is_same):
            self._compare_openings(run, arrays, with_metrics=not is_released and old != new)
        if not is_released and old[0] == new[0] and old[1] != new[1]:
            self._refuse("a number or an array that the problem reads has changed")
        try:
            run.restore(arrays, info, first, may_lack=is_released)
        except LookupError as error:
            self._refuse(error.args[0])
        if calls := {x[len(_SCORER) :]: y for x, y in arrays.items() if x.startswith(_SCORER)}:
            run.scoring.scorer.restore(calls)
        self._doubt_if_edited(run, info)
        if not is_same:
            run.rescore(f"in {self._directory.path}")

    def _doubt_if_edited(self, run: Run, info: dict[str, Any]) -> None:
        """Keep the values of an earlier version of the objective out of the result."""
        if not run.is_expensive:
            if info.get("trace") != self._info["trace"] or run.task.facts.has_callbacks:
                run.doubt_old_values(is_edited=False)
            return
        now = self._info["host_code"]
        before = host_code.Digest(*info.get("host_code") or now)
        if any(self._processes.gather(lambda: before != now)):
            is_edited = any(self._processes.gather(lambda: before.code != now.code))
            run.doubt_old_values(is_edited)
        if missing := run.calls_missing_for_retest():
            raise ValueError(
                f"The objective, or a setting that it reads, has changed since "
                f"{self._directory.path} was saved, so the elites there must be scored again. "
                f"Raise max_calls by {missing}, or undo the change. Nothing was overwritten."
            )

    def _compare_openings(self, run: Run, arrays: dict[str, Any], with_metrics: bool) -> None:
        """Notice code that has changed, by running the first generation again."""
        rows = run.advance(1)

        def opening(*names: str) -> Iterator[np.ndarray]:
            new = np.stack([rows[name][0] for name in names], axis=1)
            old = [arrays[f"history[{name!r}]"][0] for name in names]
            yield from (np.stack(old, axis=int(run.is_stacked)).reshape(new.shape), new)

        groups: list[tuple[str, ...]] = [("best", "mean")]
        if with_metrics and run.strategy.traits().needs_behavior:  # Values do not show behaviours.
            groups += [(x,) for x in rows if f"history[{x!r}]" in arrays and x not in groups[0]]
        for names in groups:
            for old, new in zip(*opening(*names), strict=True):
                slack = 0.01 * np.ptp(np.nan_to_num(old))
                if np.allclose(old, new, rtol=0.01, atol=slack, equal_nan=True):
                    continue
                change = f"the first generation's {' and '.join(names)} "
                change += f"were {as_text(old)}, and are now {as_text(new)}"
                if run.task.facts.work_per_member < math.inf:
                    self._refuse(change)
                return warn(
                    f"Resuming from {self._directory.path}, though {change}. Other hardware can do "
                    "that to a chaotic episode. If the problem has changed, use another "
                    "checkpoint_dir."
                )

    def _refuse(self, difference: str) -> None:
        if difference:
            raise ValueError(
                f"{self._directory.path} holds another run: {difference}. Undo that to resume it, "
                "or use another checkpoint_dir. Nothing was overwritten."
            )

    def _set_aside(self, saved: Any) -> None:
        for step, reason in saved.damaged.items():
            warn(
                f"The checkpoint of generation {step} is damaged ({reason}), so the run resumes "
                f"from generation {saved.step}. It is now at {self._directory.set_aside(step)}."
            )


@contextlib.contextmanager
def checkpointing(options: Options, processes: Processes) -> Iterator[Checkpoints | None]:
    """Hold the directory. However the run ends, what it has reached is saved."""
    if options.checkpoint_dir is None:
        yield None
        return
    path = local_path(options.checkpoint_dir)
    if jax.process_index() != processes.index:
        raise ValueError(
            "Under jax.distributed, Orbax writes on the first process alone, so a run that another "
            "process has to itself cannot be saved. For separate runs, do not call "
            "jax.distributed.initialize()."
        )
    from evojax_lab.io.checkpoint_files import Directory  # Orbax is slow to import.

    directory = Directory(path)
    with contextlib.ExitStack() as stack:
        processes.from_leader(lambda: stack.enter_context(directory.locked()))
        checkpoints = Checkpoints(directory, options, processes)
        stack.callback(checkpoints.save)
        yield checkpoints


def describe(run: Run, summary: identity.Summary = identity.summary) -> identity.Identity:
    """Return a line for each setting that a run's course depends on."""
    entries, layout = run.entries_as_given, run.task.layout
    settings: dict[str, Any] = {"strategy": entries[0].strategy, "seed": int(entries[0].seed)}
    if run.is_stacked:
        seeds = ", ".join(str(seed) for seed in dict.fromkeys(x.seed for x in entries))
        strategies = list({id(x.strategy): x.strategy for x in entries}.values())
        settings = {"seeds": seeds, "strategies": strategies}
    settings |= identity.of_variables(layout) | {
        "the number of parameters": layout.dim,
        "the params' shapes": " ".join(map(str, layout.shapes)),
        "jax_enable_x64": jax.config.read("jax_enable_x64"),
        "init": run.given[0],
        **{name: getattr(run.options, name) for name in ("restarts", "validate_every", "repeats")},
    }
    return identity.describe(settings, run.scoring.problem, summary)
