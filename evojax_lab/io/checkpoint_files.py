"""A directory of checkpoints. Each is one file, in the container that solutions use."""

import contextlib
import pathlib
import re
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import filelock

from evojax_lab.io import locks, older_files, storage
from evojax_lab.io.named_arrays import Arrays

FORMAT = storage.Format("checkpoint", version=5)

# A checkpoint's `began_under`. It rises with the format's version, and also when a new default
# changes a run's first generation, which is run again on resuming.
RULES_VERSION = 6

_KEPT = 3
_NAME = "evojax_generation_{}.npz"
_STEP = re.compile(r"evojax_generation_(0|[1-9][0-9]*)\.npz")


class Damaged(NamedTuple):
    step: int
    path: pathlib.Path
    cause: str


class Checkpoint(NamedTuple):
    """What a checkpoint of any version holds, in today's form."""

    directory: pathlib.Path
    step: int  # the generations of all its runs together
    version: int
    arrays: Arrays  # those of the run's record
    memory: Arrays  # what `Scorer.save` gave
    info: dict[str, Any]
    damaged: list[Damaged]  # the later checkpoints, which could not be read


class Directory:
    """It is used by the first process alone, however many share the run."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out."""
        file = self.path / "lock"
        marker = self.path / "evojax_running"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if file.is_symlink() or file.is_dir() or (file.exists() and file.stat().st_size):
                file = self.path / "evojax_lock"  # Ours is an empty file, so that is the user's.
            lock = locks.acquired(file, marker)
        except filelock.Timeout:
            if_killed = f" If that run was killed, delete {marker}." if marker.exists() else ""
            raise BlockingIOError(
                f"Another run is using {self.path}. Wait for it to end, or give each run its own "
                f"checkpoint_dir.{if_killed}"
            ) from None
        except OSError as error:
            message = f"Cannot write to {self.path}: {error.strerror}. Choose another directory."
            raise OSError(error.errno, message) from error
        try:
            yield
        finally:
            lock.release()

    def write(self, step: int, arrays: Arrays, memory: Arrays, info: dict[str, Any]) -> None:
        """Add or replace a checkpoint, whole or not at all, and then drop the oldest."""
        file = self.path / _NAME.format(step)
        if file.is_symlink() or (file.exists() and not storage.holds(file, FORMAT)):
            raise FileExistsError(f"{file} is in the way of a checkpoint. Move or rename it.")
        try:
            for draft in storage.drafts(self.path, _NAME.format("*")):
                draft.unlink()  # A run was killed while it wrote this.
            storage.write(file, {"run": arrays, "scorer": memory}, info, FORMAT.version, FORMAT)
            for _, old in self._files()[:-_KEPT]:
                if old != file and not old.is_symlink() and storage.holds(old, FORMAT):
                    old.unlink()
        except OSError as error:
            raise OSError(
                f"Could not write a checkpoint to {self.path}; the earlier ones are whole. Make "
                f"room there, and run again. The cause: {error}"
            ) from error

    def read(self) -> Checkpoint | None:
        """Return the newest checkpoint that is whole, or None if there are none."""
        # The sort is stable, so of a file and an older release's folder, the file is tried first.
        found = sorted(
            older_files.checkpoint_folders(self.path) + self._files(), key=lambda x: x[0]
        )
        damaged: list[Damaged] = []
        for step, path in reversed(found):
            try:
                return Checkpoint(self.path, step, *_contents(path), damaged)
            except (storage.TooNew, MemoryError):
                raise
            except Exception as error:  # Orbax, which reads the older ones, has no common class.
                cause = error.__cause__ or error
                damaged.append(Damaged(step, path, f"{type(cause).__name__}: {str(cause)[:100]}"))
        if damaged:
            causes = {x.step: x.cause for x in damaged}
            raise ValueError(
                f"Every checkpoint in {self.path} is damaged: {causes}. Restore them from a copy, "
                "or use another checkpoint_dir to start again."
            )
        return None

    def set_aside(self, damaged: pathlib.Path) -> pathlib.Path:
        """Move a checkpoint out of the way of the one that will replace it."""
        folder = pathlib.Path(tempfile.mkdtemp(prefix="damaged_", dir=self.path))
        return damaged.rename(folder / damaged.name)

    def _files(self) -> list[tuple[int, pathlib.Path]]:
        """Return the files that are named as checkpoints are, with their steps, oldest first."""
        paths = [path for path in self.path.glob(_NAME.format("*")) if path.is_file()]
        return sorted((int(match[1]), x) for x in paths if (match := _STEP.fullmatch(x.name)))


def _contents(path: pathlib.Path) -> tuple[int, Arrays, Arrays, dict[str, Any]]:
    """Return a checkpoint's version, arrays, memory and info."""
    if path.is_dir():
        return older_files.read_checkpoint(path)
    trees, info = storage.read(path, FORMAT)
    return FORMAT.version, trees["run"], trees["scorer"], info
