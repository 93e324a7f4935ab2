"""Keeps compiled programs between processes, in JAX's persistent cache.

JAX names a program by a hash of its code, the compiler and its options, so none can be stale. Only
the files are ours, as JAX's own are written in place, trusted unread, and never mended.
"""

import contextlib
import functools
import hashlib
import os
import pathlib
import platform
import re
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from evojax_lab.accel import internals, plain
from evojax_lab.core import devices

VARIABLE = "EVOJAX_LAB_CACHE"

_MAX_BYTES = 2**30
_MAX_SHARE = 8  # A program with large constants may not push all the others out.
_SUFFIX = ".program"
_DIGEST_BYTES = 32

T = TypeVar("T")


def folder() -> pathlib.Path | None:
    """Return where programs are kept, unless that is switched off or left to JAX's settings."""
    settings = jax.config.values
    is_off = os.getenv(VARIABLE, "").lower() in ("0", "false", "off") or plain.is_on()
    if is_off or settings["jax_compilation_cache_dir"] is not None:
        return None
    # Processes that compile together would wait for one that has found its program.
    if not settings["jax_enable_compilation_cache"] or jax.process_count() > 1:
        return None
    homes = os.getenv("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")
    return next(
        (pathlib.Path(x, "evojax_lab", "programs") for x in homes if os.path.isabs(x)), None
    )


def compiled(compile_: Callable[[], T], where: pathlib.Path | None) -> T:
    """Return `compile_()`, with the cache in the folder `where` for this call alone."""
    if where is not None:
        # A failure that is not the cache's comes again below.
        with (
            contextlib.suppress(Exception),
            _lender.lend(Files(where)),
            internals.caching_every_program(),
        ):
            return compile_()
    return compile_()


class Files:
    """A file for each program, behind its checksum. Whatever is wrong with one, it is a miss."""

    def __init__(self, where: pathlib.Path) -> None:
        self._folder = where
        limit = jax.config.values["jax_compilation_cache_max_size"]
        self._limit = _MAX_BYTES if limit < 0 else limit

    def get(self, key: str) -> bytes | None:
        path = self._file(key)
        with contextlib.suppress(OSError):
            if _is_ours(path.lstat()):
                content = path.read_bytes()
                digest = content[:_DIGEST_BYTES]
                program = content[_DIGEST_BYTES:]
                if digest == _digest(path, program):
                    with contextlib.suppress(OSError):  # The folder may be read-only.
                        os.utime(path)
                    return program
        return None

    def put(self, key: str, program: bytes) -> None:
        if len(program) > self._limit // _MAX_SHARE:
            return
        path = self._file(key)
        with contextlib.suppress(OSError):
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            handle, partial = tempfile.mkstemp(_SUFFIX, dir=self._folder)
            try:
                with open(handle, "wb") as file:
                    file.write(_digest(path, program) + program)
                os.replace(partial, path)  # A reader finds all of a program or none.
            finally:
                pathlib.Path(partial).unlink(missing_ok=True)
            self._trim()

    def _file(self, key: str) -> pathlib.Path:
        # XLA divides its loops among the cores that it may use as it compiles.
        cores = devices.allowed_cores()
        name = hashlib.sha256(f"{key} {_processor()} {cores}".encode()).hexdigest()
        return self._folder / f"{name}{_SUFFIX}"

    def _trim(self) -> None:
        """Delete the programs that have gone unused for longest, down to the limit."""
        found = {}
        for path in self._folder.glob(f"*{_SUFFIX}"):
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                found[path] = path.lstat()
        total = 0
        for path in sorted(found, key=lambda x: -found[x].st_mtime_ns):
            if (total := total + found[path].st_size) > self._limit:
                with contextlib.suppress(OSError):
                    path.unlink()


class _Lender:
    """Stands in for JAX's one store while we compile. Other threads find nothing in it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files = dict[int, Files]()

    @contextlib.contextmanager
    def lend(self, files: Files) -> Iterator[None]:
        with self._lock:
            if internals.cache_store() is None:
                internals.set_cache_store(self)
            self._files[threading.get_ident()] = files
        try:
            yield
        finally:
            with self._lock:
                del self._files[threading.get_ident()]
                if not self._files and internals.cache_store() is self:
                    internals.set_cache_store(None)

    def get(self, key: str) -> bytes | None:
        files = self._files.get(threading.get_ident())
        return files.get(key) if files else None

    def put(self, key: str, program: bytes) -> None:
        if files := self._files.get(threading.get_ident()):
            files.put(key, program)


_lender = _Lender()


def _is_ours(status: os.stat_result) -> bool:
    """A program is machine code, so it must be a plain file that nobody else could have written."""
    is_plain = stat.S_ISREG(status.st_mode)
    if not hasattr(os, "geteuid"):  # Windows has neither owners' numbers nor these modes.
        return is_plain
    return is_plain and status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _digest(path: pathlib.Path, program: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + program).digest()


@functools.cache
def _processor() -> str:
    """Name what the code is tuned for, as machines with other instructions may share a folder."""
    try:
        first = pathlib.Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        first = ""
    facts = re.findall(r"^(?:model|cpu family|flags|Features|CPU part)\b.*", first, re.MULTILINE)
    return " ".join([platform.machine(), *(facts or [platform.node()])])
