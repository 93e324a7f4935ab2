"""The plain paths, which define every result: how a user chooses them, and how a run falls back."""

import contextlib
import contextvars
import os
from collections.abc import Callable
from typing import TypeVar

import jax

from evojax_lab.core.errors import first_line, warn

VARIABLE = "EVOJAX_LAB_PLAIN"

T = TypeVar("T")

# JAX's caches tell the values of a user context apart, so a plain program reuses no fast trace.
_is_forced = jax.make_user_context(False)
_is_attempting = contextvars.ContextVar("is_attempting", default=False)


def is_on() -> bool:
    """Whether the plain paths are wanted. It is read anew for each program."""
    return _is_forced.value or is_chosen()


def is_chosen() -> bool:
    """Whether the user has asked for the plain paths."""
    return os.environ.get(VARIABLE, "").lower() not in ("", "0", "false")


def forced(is_wanted: bool) -> contextlib.AbstractContextManager[object]:
    """Return a context in which the plain paths are on if `is_wanted`, whatever has failed."""
    return _is_forced(is_wanted)


class Fallback:
    """Sends one run down the plain paths, from the moment that a fast path fails in it.

    Attributes:
        is_taken: whether a fast path has failed.
    """

    def __init__(self) -> None:
        self.is_taken = False

    def attempt(self, build: Callable[[], T]) -> T:
        """Return `build()`, which traces or compiles. If that fails, build on the plain paths."""
        if self.is_taken:
            with _is_forced(True):
                return build()
        # Only the outermost attempt catches, so that one failure gives one warning.
        if is_on() or _is_attempting.get():
            return build()
        token = _is_attempting.set(True)
        try:
            return build()
        except Warning:  # The user has turned warnings into errors, and wants to see this one.
            raise
        except Exception as error:
            cause = first_line(error)
        finally:
            _is_attempting.reset(token)

        # If the plain build fails too, no fast path is to blame, and the user gets that error.
        with _is_forced(True):
            built = build()
        self.is_taken = True
        warn(
            f"A fast path failed ({cause}), so this run takes the plain path, which is slower but "
            f"gives the same results. Please report this, with your version of jax, "
            f"{jax.__version__}."
        )
        return built
