"""Turns Ctrl-C and SIGTERM into requests to stop after the current block."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def deferred_signals(*, with_sigterm: bool) -> Iterator[set[int]]:
    """Yield the set of the signals that have come. SIGTERM takes its course on leaving.

    A bare KeyboardInterrupt could land inside JAX's garbage-collection hook, and be swallowed. So
    only a second Ctrl-C raises one.
    """
    received: set[int] = set()
    before: dict[int, Any] = {x: signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)}
    if before[signal.SIGINT] is not signal.default_int_handler:
        del before[signal.SIGINT]
    if not with_sigterm or before[signal.SIGTERM] in (signal.SIG_IGN, None):
        del before[signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        before.clear()
    owner = os.getpid()

    def on_signal(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and os.getpid() != owner:  # A pool's worker, forked meanwhile.
            signal.signal(number, before[number])
            signal.raise_signal(number)
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.add(number)

    for number in before:
        signal.signal(number, on_signal)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if signal.SIGTERM in received:
            if not callable(before.get(signal.SIGTERM)):
                raise SystemExit(128 + signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)
