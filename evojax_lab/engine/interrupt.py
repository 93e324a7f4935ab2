"""Turns Ctrl-C into a request to stop after the current block."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Yield an event that the first Ctrl-C sets. A second one raises as usual.

    A bare KeyboardInterrupt could land inside JAX's garbage-collection hook, and be swallowed.
    """
    requested = threading.Event()

    def on_signal(number: int, frame: FrameType | None) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    is_ours_to_handle = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_ours_to_handle:
        signal.signal(signal.SIGINT, on_signal)
    try:
        yield requested
    finally:
        if is_ours_to_handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
