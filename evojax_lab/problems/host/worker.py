"""One call of a plain Python objective, where it runs. Workers import this, so it loads no JAX.

The time is kept here, as only the worker knows when a call starts, and only it can stop one.
"""

import contextlib
import contextvars
import ctypes
import dataclasses
import faulthandler
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

_GRACE_SECONDS = 3  # for a call's `finally` blocks, before its process is ended


class Failure(NamedTuple):
    """An exception as text. The exception itself may not survive pickling."""

    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class _OutOfTime(BaseException):
    """Raised inside a call. It is no `Exception`, which the call might catch and go on."""


@dataclasses.dataclass(frozen=True)
class Call:
    """Returns what `fn` and `constraints` give for a member; or a `Failure`, if it `catches`."""

    fn: Callable[..., Any]
    constraints: Callable[[Any], Any] | None
    timeout: float | None
    catches: bool
    owns_process: bool  # whether it runs in a process that may be ended

    def __call__(self, arguments: list[Any], params: Any) -> tuple[Any, Any] | Failure:
        """`params` is a copy for the constraints, as `fn` may write to its own."""

        def both() -> tuple[Any, Any]:
            output = self.fn(*arguments)
            return output, () if self.constraints is None else self.constraints(params)

        try:
            return both() if self.timeout is None else self._in_time(both, self.timeout)
        except (Exception, SystemExit) as error:
            if not self.catches:
                raise
            return Failure.of(error)

    def _in_time(self, fn: Callable[[], Any], seconds: float) -> Any:
        is_main = threading.current_thread() is threading.main_thread()
        has_alarm = self.owns_process and is_main and hasattr(signal, "setitimer")
        began, output = time.monotonic(), None
        with contextlib.suppress(_OutOfTime):
            output = (_under_alarm if has_alarm else _in_thread)(fn, seconds)
        if output is None or time.monotonic() - began > seconds:
            raise TimeoutError(f"the call took longer than timeout={seconds:g} seconds")
        return output


def _under_alarm(fn: Callable[[], Any], seconds: float) -> Any:
    """A signal also wakes a call that sleeps, or that waits for another program."""

    def interrupt(*_: Any) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, interrupt)
    # Compiled code heeds no signal. This watchdog needs no interpreter, and prints where it was.
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True, file=sys.__stderr__ or 2)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds)
            return fn()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    finally:  # The alarm may go off in the block above.
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGALRM, before)


def _in_thread(fn: Callable[[], Any], seconds: float) -> Any:
    """A late call is interrupted at its next line of Python. Nothing waits for that, nor exit."""
    future: Future[Any] = Future()
    context, leaving = contextvars.copy_context(), threading.Lock()

    def run() -> None:
        with contextlib.suppress(_OutOfTime):
            try:
                future.set_result(context.run(fn))
            except BaseException as error:
                if not future.done():
                    future.set_exception(error)
            with leaving:  # Once this thread has left, a new one may get its number.
                pass

    thread = threading.Thread(target=run, name="evojax_lab call", daemon=True)
    thread.start()
    try:
        thread.join(seconds)
    finally:
        with leaving:
            if is_late := not future.done():
                number = ctypes.c_ulong(thread.ident or 0)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(number, ctypes.py_object(_OutOfTime))
    if is_late:
        raise _OutOfTime
    return future.result()
