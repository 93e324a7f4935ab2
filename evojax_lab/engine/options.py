"""The options of `evolve` and `sweep`, checked once."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from evojax_lab.core import checks
from evojax_lab.engine.restarts import IPOP
from evojax_lab.engine.result import Result
from evojax_lab.io.storage import Path


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    generations: int | None
    max_evaluations: int | None
    max_seconds: float | None
    target: float | None
    init: Any
    restarts: IPOP | None
    validate_every: int
    repeats: int
    checkpoint_dir: Path | None
    checkpoint_seconds: float | None
    callback: Callable[[Result], bool | None] | None
    show_progress: bool | None
    devices: int | Sequence[Any] | None

    def __post_init__(self) -> None:
        budgets = self.generations, self.max_evaluations, self.max_seconds, self.target
        if all(x is None for x in budgets):
            raise ValueError(
                "A run needs a budget: generations, max_evaluations, max_seconds or target."
            )
        if self.callback is not None and not callable(self.callback):
            raise TypeError(
                f"callback must be a function of the result so far, got {self.callback!r}."
            )
        if self.checkpoint_dir is None and self.checkpoint_seconds is not None:
            raise ValueError("checkpoint_seconds needs a checkpoint_dir to save to.")
        self._clean("validate_every", checks.count, maximum=2**30)
        self._clean("repeats", checks.count, maximum=2**20)
        for name, check, limits in (
            ("generations", checks.count, {}),
            ("max_evaluations", checks.count, {}),
            ("max_seconds", checks.real, {"above": 0}),
            ("checkpoint_seconds", checks.real, {"minimum": 0}),
        ):
            if getattr(self, name) is not None:
                self._clean(name, check, **limits)

    def _clean(self, name: str, check: Callable[..., Any], **limits: Any) -> None:
        vars(self)[name] = check(name, getattr(self, name), **limits)
