"""One call of a plain Python objective, where it runs. Workers import this, so it loads no JAX."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from evojax_lab.problems.host import timeouts


class Failure(NamedTuple):
    """An exception as text. The exception itself may not survive pickling."""

    summary: str
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)))


class Objective(NamedTuple):
    """Returns what `fn` and `constraints` give for a member; or a `Failure`, if it `catches`."""

    fn: Callable[..., Any]
    constraints: Callable[[Any], Any] | None
    timeout: float | None
    catches: bool
    owns_process: bool  # whether it runs in a pool's process, which may be ended
    may_overlap: bool = False  # whether it shares its process with other calls

    @property
    def is_bare(self) -> bool:
        """Whether calling this would do no more than calling `fn`."""
        return self.constraints is None and self.timeout is None and not self.catches

    def __call__(self, arguments: list[Any], params: Any) -> tuple[Any, Any] | Failure:
        """`params` is a copy for the constraints, as `fn` may write to its own."""

        def both() -> tuple[Any, Any]:
            output = self.fn(*arguments)
            return output, None if self.constraints is None else [self.constraints(params)]

        try:
            if self.timeout is None:
                return both()
            if self.may_overlap:
                return timeouts.in_a_new_thread(both, self.timeout)
            return timeouts.in_this_thread(both, self.timeout, may_exit=self.owns_process)
        except (Exception, SystemExit) as error:
            if not self.catches:
                raise
            return Failure.of(error)
