"""When a run is saved. `resuming.py` tells whether a saved one may go on."""

import contextlib
import signal
import time
from collections.abc import Iterator

import jax
import numpy as np

from evojax_lab.accel.distributed import Processes
from evojax_lab.core.errors import warn
from evojax_lab.engine import record
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.record import RunState
from evojax_lab.engine.runs import doubts, resuming
from evojax_lab.engine.runs.signals import Signals
from evojax_lab.io.checkpoint_files import Checkpoint, Directory
from evojax_lab.io.named_arrays import Arrays
from evojax_lab.io.storage import local_path

_LEAST_SECONDS = 10.0
_RUN_PER_SAVE = 50  # So saving takes at most 2% of the time, however slow the disk is.
# Finished calls on the host are saved sooner, as nothing but the objective could make them again.
_LEAST_CALL_SECONDS = 1.0
_CALLS_PER_SAVE = 20
_TRIALS = "trials."  # how the names of the arrays behind `Scorer.list_calls` begin


class Checkpoints:
    """What the loop tells its checkpoints. This base class is for a run that has none.

    Attributes:
        newest: the checkpoint to resume from, until `load` has used it.
    """

    newest: Checkpoint | None = None

    def load(self, driver: Driver) -> RunState | None:
        """Return the record in the newest checkpoint, if there is one."""
        return None

    def note(self, state: RunState) -> None:
        """Remember a record, which is then saved if the run ends before it has a later one."""

    def save_if_due(self, state: RunState) -> None:
        """Note the record, and save it if the last save was long enough ago."""

    def save_at_end(self, state: RunState) -> None:
        """Note the record, and save it."""


@contextlib.contextmanager
def checkpointing(
    arguments: Arguments, processes: Processes, signals: Signals
) -> Iterator[Checkpoints]:
    """Keep other runs out of the directory. However the run ends, what it has reached is saved."""
    if arguments.checkpoint_dir is None:
        yield Checkpoints()
        return
    directory = Directory(local_path(arguments.checkpoint_dir))
    with contextlib.ExitStack() as stack:
        processes.from_leader(lambda: stack.enter_context(directory.locked()))
        checkpoints = _OnDisk(directory, arguments, processes, signals)
        stack.callback(checkpoints.save_alone)
        try:
            yield checkpoints
        except Exception:
            if checkpoints.are_processes_in_step():
                with contextlib.suppress(OSError):  # The run's own error matters more.
                    checkpoints.save_together()
            raise


class _OnDisk(Checkpoints):
    """Of the processes that share a run, only the first reads and writes."""

    def __init__(
        self, directory: Directory, arguments: Arguments, processes: Processes, signals: Signals
    ) -> None:
        self._directory = directory
        self._arguments = arguments
        self._processes = processes
        self._signals = signals
        self.newest = processes.from_leader(directory.read)

        self._latest: RunState | None = None
        self._savable: RunState | None = None  # the latest record that a run could go on from
        self._is_writing = False
        # What the last save held, when it was made, and how long it took.
        self._saved_step = 0
        self._saved_memory: Arrays = {}
        self._saved_at = time.monotonic()
        self._save_seconds = 0.0
        self._unsaved_call_seconds = 0.0

    def load(self, driver: Driver) -> RunState | None:
        self._driver = driver
        newest = self.newest
        self.newest = None  # Its arrays may be large.
        self._about = resuming.about(driver, self._arguments, newest)
        state = None
        if newest is not None:
            if self._processes.index > 0:  # The first process lists the calls of earlier sessions.
                newest = newest._replace(memory=_without_trials(newest.memory))
            state = resuming.resumed(driver, self._arguments, newest, self._about)
            state = doubts.with_winners_constraints(driver, state)
            self._saved_step = newest.step
            self._saved_memory = self._scorer_memory()
            self._processes.from_leader(lambda: self._set_aside(newest))
        if not driver.problem.facts.is_compiled and self._processes.count == 1:
            # One generation of Python code can take hours, and a scheduler's SIGKILL does not wait.
            driver.problem.python.scorer.on_finished = self._on_finished_calls
            self._signals.on_sigterm = self._on_sigterm
        return state

    def note(self, state: RunState) -> None:
        self._latest = state
        # Do not save a failed run: it would still count as failed after the user fixes the
        # objective. Do not save a generation that the budget cut short: a resumed run should score
        # all of it.
        if not state.has_failed and not state.is_cut:
            self._savable = state

    def save_if_due(self, state: RunState) -> None:
        self.note(state)
        wait = self._wait(_LEAST_SECONDS, _RUN_PER_SAVE)
        if self._processes.from_leader(lambda: time.monotonic() - self._saved_at >= wait):
            self.save_together()

    def save_at_end(self, state: RunState) -> None:
        self.note(state)
        self.save_together()

    def save_together(self) -> None:
        """Save, with the remembered calls of every process. All processes must call this."""
        if self._latest is None:
            return
        memories = self._processes.gather(self._scorer_memory)
        memory = memories[0]
        if self._processes.count > 1:
            memory = jax.tree.map(lambda *parts: np.concatenate(parts), *memories)
        self._processes.from_leader(lambda: self._write(memory))
        if self._processes.count > 1:
            self._savable = None  # Saving it again alone would drop the others' calls.

    def save_alone(self) -> None:
        """Save without waiting for any other process."""
        if self._latest is not None and self._processes.index == 0:
            self._write(self._scorer_memory())

    def are_processes_in_step(self) -> bool:
        """Whether an error came while the processes were exchanging, so that all have it."""
        return (
            self._latest is not None and self._driver.problem.python.processes.has_failed_together
        )

    def _wait(self, least_seconds: float, work_per_save: int) -> float:
        """Return the seconds between two saves."""
        if self._arguments.checkpoint_seconds is not None:
            return self._arguments.checkpoint_seconds
        return max(least_seconds, work_per_save * self._save_seconds)

    def _on_finished_calls(self, seconds: float) -> None:
        self._unsaved_call_seconds += seconds
        is_due = self._unsaved_call_seconds >= self._wait(_LEAST_CALL_SECONDS, _CALLS_PER_SAVE)
        if is_due or signal.SIGTERM in self._signals.received:
            self.save_alone()

    def _on_sigterm(self) -> None:
        if self._is_writing:
            return
        savable = self._savable
        try:
            with jax.core.eval_context():  # The objective may be tracing a function of its own.
                self.save_alone()
        except OSError:
            self._savable = savable  # The save at the run's end will report the error.

    def _scorer_memory(self) -> Arrays:
        """Return what the scorer remembers, such as the calls of an unfinished generation."""
        memory = {
            name: np.array(x) for name, x in self._driver.problem.python.scorer.save().items()
        }
        if self._latest is None or not self._latest.has_failed:
            return memory
        # The user will fix the objective, so its failures must not be used again. But they were
        # calls, and stay on the list of those.
        trials = {name: x for name, x in memory.items() if name.startswith(_TRIALS)}
        return self._saved_memory | trials

    def _write(self, memory: Arrays) -> None:
        """Write the latest savable record, unless the last save has all that it would hold."""
        state = self._savable
        if state is None or self._latest is None:
            return
        # Calls count from when they are made, even those of a generation that is not saved.
        counted = self._driver.so_far(state).replace(closing=self._latest.closing)
        step = sum(run.generation for run in counted.runs)
        if step <= self._saved_step and not _has_news(memory, self._saved_memory):
            return
        began = time.monotonic()
        arrays, info = record.to_stored(counted)
        self._savable = None  # If the disk fails, one error is enough.
        self._is_writing = True
        try:
            self._directory.write(step, arrays, memory, info | self._about)
        finally:
            self._is_writing = False
        self._savable = state  # More calls may finish before the next generation does.
        self._saved_step = step
        self._saved_memory = memory
        self._saved_at = time.monotonic()
        self._save_seconds = self._saved_at - began
        self._unsaved_call_seconds = 0.0

    def _set_aside(self, resumed: Checkpoint) -> None:
        for damaged in resumed.damaged:
            warn(
                f"The checkpoint of generation {damaged.step} is damaged ({damaged.cause}), so the "
                f"run resumes from generation {resumed.step}. It is now at "
                f"{self._directory.set_aside(damaged.path)}."
            )


def _without_trials(memory: Arrays) -> Arrays:
    return {name: x for name, x in memory.items() if not name.startswith(_TRIALS)}


def _has_news(memory: Arrays, saved: Arrays) -> bool:
    """Whether there are results that the last save lacks. A longer list of calls is not enough.

    Otherwise, running a finished script again would add a call to its checkpoint each time.
    """
    memory = _without_trials(memory)
    if not any(x.size for x in memory.values()):
        return False
    return any(
        name not in saved or x.tobytes() != saved[name].tobytes() for name, x in memory.items()
    )
