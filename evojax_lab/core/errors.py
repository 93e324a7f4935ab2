"""The error of a run that cannot go on."""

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
