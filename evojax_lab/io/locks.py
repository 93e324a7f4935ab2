"""Locks that keep other processes out of a file or a directory, on any file system."""

import contextlib
import errno
import os
import pathlib
from collections.abc import Iterator

import filelock

# What `flock` answers on file systems that lack it, such as Lustre and NFS under some settings.
_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP
_SAVE_SECONDS = 60


def acquired(file: pathlib.Path, marker: pathlib.Path, seconds: float = 0) -> filelock.BaseFileLock:
    """Return a lock that is held, or raise `filelock.Timeout` after waiting for `seconds`.

    The system frees a lock on `file` if its holder is killed. Where the file system has no such
    locks, the holder creates `marker`, and deletes it on release.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(file, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = filelock.SoftFileLock(marker)
        lock.acquire(timeout=seconds)
    return lock


@contextlib.contextmanager
def beside(path: str | os.PathLike[str]) -> Iterator[None]:
    """Have others who save to `path` wait, by a hidden file that is there only meanwhile."""
    path = pathlib.Path(path).expanduser().resolve()
    marker = path.with_name(f".{path.name[:200]}.lock")
    lock = filelock.SoftFileLock(marker)
    try:
        lock.acquire(timeout=_SAVE_SECONDS)
    except filelock.Timeout:
        raise BlockingIOError(
            f"Another process has been saving {path} for {_SAVE_SECONDS} s. If it was killed, "
            f"delete {marker}."
        ) from None
    try:
        yield
    finally:
        lock.release()
