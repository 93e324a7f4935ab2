"""When a run is saved, and whether a saved one may be resumed."""

import contextlib
import math
import os
import pathlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from evojax_lab.accel.distributed import Hosts
from evojax_lab.core.errors import warn
from evojax_lab.engine import identity
from evojax_lab.engine.options import Options
from evojax_lab.engine.result import as_text
from evojax_lab.io.snapshot import Snapshot, to_arrays
from evojax_lab.io.storage import Path

if TYPE_CHECKING:
    from evojax_lab.engine.batch import Batch
    from evojax_lab.engine.run import Run
    from evojax_lab.io.checkpoint_files import Directory, Saved

_LEAST_SECONDS = 10.0
_RUN_PER_SAVE = 50  # So saving takes at most 2% of the time, however slow the disk is.


class Checkpoints:
    def __init__(self, directory: "Directory", seconds: float | None, hosts: Hosts) -> None:
        self._directory, self._seconds, self._hosts = directory, seconds, hosts
        self._unsaved: Snapshot | None = None
        self._step, self._saved_at, self._cost = 0, time.monotonic(), 0.0

    def resume(self, run: "Run | Batch") -> None:
        """Put a new run where the newest checkpoint left off, if there is one."""
        self._identity = run.identity()
        saved = self._hosts.from_leader(self._directory.read)
        if saved is None:
            return
        self._refuse(identity.differences(saved.info["identity"], self._identity))
        self._opening = saved.arrays["opening"]
        if not run.is_dear:
            self._compare_openings(run)
        try:
            run.restore(saved.arrays, saved.info)
        except LookupError as error:
            self._refuse(error.args[0])
        self._step = saved.step
        self._hosts.from_leader(lambda: self._set_aside(saved))

    def note(self, run: "Run | Batch") -> None:
        """Remember the run as it is between two blocks. The first block is one generation."""
        if run.generation == 1:
            self._opening = np.array(run.latest())
        if not run.is_failing:  # Resumed from there, it would fail at once, even if mended.
            self._unsaved = run.snapshot()

    def save_if_due(self) -> None:
        wait = max(_LEAST_SECONDS, _RUN_PER_SAVE * self._cost)
        wait = wait if self._seconds is None else self._seconds
        is_due = time.monotonic() - self._saved_at >= wait
        self._hosts.from_leader(self.save if is_due else lambda: None)

    def save(self) -> None:
        """Write the latest note, unless that is done. It needs no other process."""
        snapshot, self._unsaved, began = self._unsaved, None, time.monotonic()
        if snapshot is not None and snapshot.step > self._step and self._hosts.index == 0:
            info = snapshot.info | {"identity": self._identity}
            self._directory.write(
                snapshot.step, to_arrays(snapshot.trees | {"opening": self._opening}), info
            )
            self._step, self._saved_at = snapshot.step, time.monotonic()
            self._cost = self._saved_at - began

    def _compare_openings(self, run: "Run | Batch") -> None:
        """Notice code that has changed, by running the first generation again."""
        run.advance(1)
        old, new = self._opening, np.array(run.latest())
        if np.allclose(old, new, rtol=0.01, atol=0.01 * np.ptp(np.nan_to_num(old)), equal_nan=True):
            return
        change = (
            f"the first generation's best and mean were {as_text(old)}, and are now {as_text(new)}"
        )
        if run.task.facts.work_per_member < math.inf:
            self._refuse(change)
        warn(
            f"Resuming from {self._directory.path}, though {change}. Other hardware can do that to "
            "a chaotic episode. If the problem has changed, use another checkpoint_dir."
        )

    def _refuse(self, difference: str) -> None:
        if difference:
            raise ValueError(
                f"{self._directory.path} holds another run: {difference}. Undo that to resume it, "
                "or use another checkpoint_dir. Nothing was overwritten."
            )

    def _set_aside(self, saved: "Saved") -> None:
        for step, reason in saved.damaged.items():
            warn(
                f"The checkpoint of generation {step} is damaged ({reason}), so the run resumes "
                f"from generation {saved.step}. It is now at {self._directory.set_aside(step)}."
            )


@contextlib.contextmanager
def checkpointing(options: Options, hosts: Hosts) -> Iterator[Checkpoints | None]:
    """Hold the directory. However the run ends, what it has reached is saved."""
    if options.checkpoint_dir is None:
        yield None
        return
    path = local_path(options.checkpoint_dir)
    if jax.process_index() != hosts.index:
        raise ValueError(
            "Under jax.distributed, Orbax writes on the first process alone, so a run that another "
            "process has to itself cannot be saved. For separate runs, do not call "
            "jax.distributed.initialize()."
        )
    from evojax_lab.io.checkpoint_files import Directory  # Orbax is slow to import.

    directory = Directory(path)
    checkpoints = Checkpoints(directory, options.checkpoint_seconds, hosts)
    with contextlib.ExitStack() as stack:
        hosts.from_leader(lambda: stack.enter_context(directory.locked()))
        stack.callback(checkpoints.save)
        yield checkpoints


def local_path(path: Path) -> pathlib.Path:
    if not isinstance(path, str | os.PathLike) or not str(path) or "://" in str(path):
        raise ValueError(
            f"checkpoint_dir must be the path of a directory, got {path!r}. A bucket must be "
            "mounted first."
        )
    return pathlib.Path(path).expanduser().resolve()
