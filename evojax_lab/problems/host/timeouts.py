"""Stops a call that takes too long. Workers import this, so it loads no JAX.

The time is kept where the call runs, as only the worker knows when a call starts.
"""

import contextlib
import contextvars
import ctypes
import faulthandler
import pathlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

_GRACE_SECONDS = 3  # for a late call's `finally` blocks, before stronger means are used
_STUCK = (
    "evojax_lab: a call is past its timeout, but is in code that cannot be interrupted. The run "
    "waits for it. To have such calls ended, pass executor=ProcessPoolExecutor(1)."
)


class _OutOfTime(BaseException):
    """Raised inside a call. It is no `Exception`, which the call might catch and go on."""


def in_this_thread(fn: Callable[[], T], seconds: float, may_exit: bool) -> T:
    """Return `fn()`, or raise a `TimeoutError` once it has stopped, with all programs it started.

    The call keeps this thread's settings, and nothing of it is left to disturb the next one.
    If it will not stop, the process is ended where that `may_exit`.
    """
    watchdog = _Watchdog(seconds, is_silent=may_exit)
    exit_seconds = seconds + _GRACE_SECONDS
    with _exit_after(exit_seconds) if may_exit else contextlib.nullcontext():
        try:
            output = watchdog.run(fn)
        except (_OutOfTime, Exception):
            # A call whose program was killed may fail in any way, and the timeout is the cause.
            if not watchdog.is_late():
                raise
        if watchdog.is_late():
            watchdog.kill_programs()
            raise _timeout_error(seconds)
    return output


class _Watchdog:
    """Interrupts the thread that made it, from a thread of its own."""

    def __init__(self, seconds: float, is_silent: bool) -> None:
        self._earlier_children = set(psutil.Process().children())
        self._caller = threading.get_ident()
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}
        self._is_silent = is_silent
        # A signal also wakes a call that sleeps or waits, but only the main thread can handle one.
        # SIGURG is hardly ever in use, and is ignored if it comes after the handler has gone.
        is_main = threading.current_thread() is threading.main_thread()
        self._signal = getattr(signal, "SIGURG", None) if is_main else None
        self._is_running = True
        self._has_ended = threading.Event()
        self._deadline = time.monotonic() + seconds

    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    def run(self, fn: Callable[[], T]) -> T:
        thread = threading.Thread(target=self._watch, name="evojax_lab timeout", daemon=True)
        if self._signal:
            old_handler = signal.signal(self._signal, self._on_signal)
        try:
            try:
                thread.start()
                return fn()
            finally:
                self._is_running = False
        finally:  # The interrupt may land in the block above, but no longer in this one.
            self._is_running = False
            self._has_ended.set()
            thread.join()
            if self._signal:
                signal.signal(self._signal, old_handler or signal.SIG_DFL)

    def kill_programs(self) -> None:
        """Kill the processes that the call has started, and those that they have started."""
        new_children = set(psutil.Process().children()) - self._earlier_children
        others = {pid for thread in self._other_threads for pid in _children_of(thread)}
        for child in (x for x in new_children if x.pid not in others):
            family = [child]
            with contextlib.suppress(psutil.Error):
                family += child.children(recursive=True)
            for process in family:  # Parents go first, so that no shell starts its next command.
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def _watch(self) -> None:
        while not self.is_late():
            if self._has_ended.wait(self._deadline - time.monotonic()):
                return
        self._interrupt()
        while not self._has_ended.wait(_GRACE_SECONDS):
            if not self._is_silent:
                print(_STUCK, file=sys.stderr, flush=True)
                self._is_silent = True
            self._interrupt()  # A bare `except:` may have swallowed the last one.

    def _interrupt(self) -> None:
        # The programs go first. Once the call has left, their parent may be dead, and they could
        # no longer be found.
        self.kill_programs()
        if self._signal:
            signal.pthread_kill(self._caller, self._signal)
        elif self._is_running:
            _raise_in_thread(self._caller)

    def _on_signal(self, *_: Any) -> None:
        if self._is_running and self.is_late():
            raise _OutOfTime


def _children_of(thread: threading.Thread) -> list[int]:
    """Return the processes that a thread has started, as far as the system tells; Linux does."""
    try:
        listed = pathlib.Path(f"/proc/self/task/{thread.native_id}/children").read_text()
    except OSError:
        return []
    return [int(pid) for pid in listed.split()]


@contextlib.contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """End the process if the block takes so long, even in code that holds the interpreter."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def in_a_new_thread(fn: Callable[[], T], seconds: float) -> T:
    """Return `fn()`, or raise a `TimeoutError` at once, so that an executor's worker is free.

    A late call is interrupted at its next line of Python. Nothing waits for that, not even exit.
    """
    future: Future[T] = Future()
    context = contextvars.copy_context()
    leaving = threading.Lock()

    def run() -> None:
        with contextlib.suppress(_OutOfTime):
            try:
                future.set_result(context.run(fn))
            except BaseException as error:
                if not future.done():
                    future.set_exception(error)
            with leaving:  # Once this thread has left, a new one may get its number.
                pass

    began = time.monotonic()
    thread = threading.Thread(target=run, name="evojax_lab call", daemon=True)
    thread.start()
    try:
        thread.join(seconds)
    finally:
        with leaving:
            is_running = not future.done()
            if is_running:
                _raise_in_thread(thread.ident or 0)
    if is_running or time.monotonic() - began > seconds:
        raise _timeout_error(seconds)
    return future.result()


def _raise_in_thread(number: int) -> None:
    """Have that thread raise `_OutOfTime` at its next line of Python."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(number), ctypes.py_object(_OutOfTime))


def _timeout_error(seconds: float) -> TimeoutError:
    return TimeoutError(f"the call took longer than timeout={seconds:g} seconds")
