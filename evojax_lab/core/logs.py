"""Keeps the libraries that we call from configuring the user's logging."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def root_logger_untouched() -> Iterator[None]:
    """Let code log through absl, as Orbax and MJX do, and leave the root logger as it was.

    absl gives the root logger a handler if it has none, and the user's own `logging.basicConfig`
    would then do nothing. So the root has a silent handler meanwhile.
    """
    silent = logging.NullHandler()
    logging.root.addHandler(silent)
    try:
        yield
    finally:
        logging.root.removeHandler(silent)
