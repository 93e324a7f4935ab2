"""Holds Ctrl-C and SIGTERM back until the end of a block, so that a run can end in good order."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax

from evojax_lab.accel.distributed import Processes


class Signals:
    """The signals that have come.

    Attributes:
        on_sigterm: called at once, wherever the run is, as SIGKILL may follow within seconds.
    """

    def __init__(self) -> None:
        self.received: set[int] = set()
        self.on_sigterm: Callable[[], None] | None = None

    def share(self, processes: Processes) -> set[int]:
        """Return the signals that any of the run's processes has got. All then act on them."""
        self.received.update(*processes.gather(self.received.copy))
        return self.received


@contextlib.contextmanager
def deferred_signals(has_checkpoints: bool) -> Iterator[Signals]:
    """Note signals in place of acting on them. SIGTERM takes its course on leaving.

    A bare KeyboardInterrupt could land inside JAX's garbage-collection hook, and be swallowed. So
    only a second Ctrl-C raises one.
    """
    signals = Signals()
    handlers = _handlers_to_replace(has_checkpoints)
    owner = os.getpid()

    def on_signal(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM and os.getpid() != owner:  # A pool's worker, forked meanwhile.
            signal.signal(number, handlers[number])
            signal.raise_signal(number)
        if number == signal.SIGINT and number in signals.received:
            raise KeyboardInterrupt
        signals.received.add(number)
        if number == signal.SIGTERM and signals.on_sigterm is not None:
            signals.on_sigterm()

    for number in handlers:
        signal.signal(number, on_signal)
    try:
        yield signals
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if signal.SIGTERM in signals.received:
            if not callable(handlers.get(signal.SIGTERM)):
                raise SystemExit(128 + signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)


def _handlers_to_replace(has_checkpoints: bool) -> dict[int, Any]:
    """Return the present handlers of the signals that a run should defer."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is not threading.main_thread():
        return handlers  # Only the main thread may set a handler.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        handlers[signal.SIGINT] = signal.default_int_handler
    # Under `jax.distributed`, JAX's own handler would swallow SIGTERM.
    wants_sigterm = has_checkpoints or jax.distributed.is_initialized()
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if wants_sigterm and on_sigterm not in (signal.SIG_IGN, None):
        handlers[signal.SIGTERM] = on_sigterm
    return handlers
