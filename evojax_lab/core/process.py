"""Guards for what the whole process shares: its logging, and its handlers of signals."""

import contextlib
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# Those whose handlers commonly raise: for Ctrl-C, for a scheduler, and for a user's time limit.
_INTERRUPTS = [getattr(signal, x) for x in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, x)]


@contextlib.contextmanager
def logging_untouched() -> Iterator[None]:
    """Keep a library from configuring the root logger.

    Logging through absl, as Orbax does, gives the root logger a handler if it has none. The user's
    own `logging.basicConfig` would then do nothing. So the root has a silent handler meanwhile.
    """
    silent = logging.NullHandler()
    logging.root.addHandler(silent)
    try:
        yield
    finally:
        logging.root.removeHandler(silent)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Have Ctrl-C and its like wait for the end of the block, so that it is never half done.

    A signal that comes a second time does not wait, as the block may be hanging.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Python runs handlers only in the main thread.
        return
    handlers: dict[int, Callable[..., Any]] = {}
    waiting: list[int] = []
    is_over = False

    def postpone(number: int, frame: FrameType | None) -> None:
        if is_over:
            handlers[number](number, frame)
        elif number in waiting:
            waiting.remove(number)
            handlers[number](number, frame)
        else:
            waiting.append(number)

    try:
        for number in _INTERRUPTS:
            if callable(handler := signal.getsignal(number)):
                handlers[number] = handler
                signal.signal(number, postpone)
        yield
    finally:
        is_over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in waiting:
            handlers[number](number, None)
