"""The error of a run that cannot go on, and warnings."""

import inspect
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evojax_lab.engine.result import Result


class EvolutionError(RuntimeError):
    """A run could not go on.

    Attributes:
        result: what the run had reached.
        params: the member on which a `HostProblem`'s function failed, if that is the cause.
    """

    def __init__(self, message: str, result: "Result | None" = None, params: Any = None) -> None:
        super().__init__(message)
        self.result, self.params = result, params


def warn(message: str, kind: type[Warning] = RuntimeWarning) -> None:
    """Give a warning that points at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("evojax_lab."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, kind, stacklevel=level)
