"""The error of a run that cannot go on, and warnings."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from evojax_lab.core.types import PyTree

_NOT_THE_USERS = "evojax_lab.", "jax.", "contextlib"


class EvolutionError(RuntimeError):
    """A run could not go on; its message says why.

    Attributes:
        result: the `Result` that the run had reached.
        params: the member on which a `HostProblem`'s function failed, if that is the cause.

    >>> try:
    ...     el.evaluate(el.HostProblem(lambda x: 1 / 0, [1], direction="minimize"), [2])
    ... except el.EvolutionError as error:
    ...     error.params
    array([2.])
    """

    def __init__(self, message: str, result: Any = None, params: PyTree = None) -> None:
        super().__init__(message)
        self.result = result
        self.params = params


def warn(message: str, kind: type[Warning] = RuntimeWarning) -> None:
    """Give a warning that points at the user's own line."""
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(_NOT_THE_USERS):
        frame = frame.f_back
        level = level + 1
    warnings.warn(message, kind, stacklevel=level)


def first_line(error: BaseException) -> str:
    """Return an error's kind and the start of its message, to quote in a warning."""
    message = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {message[:200]}"


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Have an import that fails name the extra which brings the package."""
    try:
        yield
    except ImportError as error:
        raise ImportError(
            f'{purpose} needs a package that is missing ({error}). Run `pip install "evojax-lab'
            f'[{extra}]"`.'
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    words = "RESOURCE_EXHAUSTED", "Out of memory"
    is_xla = type(error).__module__.startswith("jax") and any(x in str(error) for x in words)
    return isinstance(error, MemoryError) or is_xla


@contextlib.contextmanager
def explained_memory_errors() -> Iterator[None]:
    """Say what to do when memory runs out. The error keeps its kind and its attributes."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not is_out_of_memory(error):
            raise
        explained = (MemoryError if isinstance(error, MemoryError) else type(error))(
            f"The run is out of memory ({str(error)[:200] or 'on the host'}). Lower pop_size, "
            "repeats, episodes or batch_size, or use a smaller network; "
            "explain(strategy, problem) says what takes the memory."
        )
        vars(explained).update({x: y for x, y in vars(error).items() if x.startswith("result")})
        raise explained from error
