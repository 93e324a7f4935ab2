"""The arguments that `evolve` and `sweep` share, checked once."""

import dataclasses
from collections.abc import Callable
from typing import Any

from evojax_lab.core import checks
from evojax_lab.core.problem import Problem
from evojax_lab.engine.binding import Devices
from evojax_lab.engine.restarts import IPOP
from evojax_lab.io.result import Result
from evojax_lab.io.storage import Path

VALIDATE_EVERY = 10  # by default: generations between callbacks, and the fewest between validations


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """`evolve` documents each."""

    generations: int | None
    max_evaluations: int | None
    max_calls: int | None
    max_episodes: int | None
    max_seconds: float | None
    target: float | None
    init: Any
    restarts: IPOP | None
    validate_every: int | None
    repeats: int
    checkpoint_dir: Path | None
    checkpoint_seconds: float | None
    callback: Callable[[Result], bool | None] | None
    show_progress: bool | None
    devices: Devices

    def __post_init__(self) -> None:
        budgets = self.generations, self.max_evaluations, self.max_calls, self.max_seconds
        if all(x is None for x in (*budgets, self.max_episodes, self.target)):
            raise ValueError(
                "A run needs a budget: generations, max_evaluations, max_calls, max_episodes, "
                "max_seconds or target."
            )
        if self.callback is not None and not callable(self.callback):
            raise TypeError(
                f"callback must be a function of the result so far, got {self.callback!r}."
            )
        if self.checkpoint_dir is None and self.checkpoint_seconds is not None:
            raise ValueError("checkpoint_seconds needs a checkpoint_dir to save to.")
        self._clean_if_given("validate_every", checks.count, maximum=2**30)
        self._clean("repeats", checks.count, maximum=2**20)
        self._clean_if_given("generations", checks.count)
        self._clean_if_given("max_evaluations", checks.count)
        self._clean_if_given("max_calls", checks.count)
        self._clean_if_given("max_episodes", checks.count)
        self._clean_if_given("max_seconds", checks.real, above=0)
        self._clean_if_given("checkpoint_seconds", checks.real, minimum=0)

    @property
    def callback_every(self) -> int:
        return self.validate_every or VALIDATE_EVERY

    @property
    def could_idle_forever(self) -> bool:
        """Whether generations that call nothing new would bring the run no nearer to its end.

        Such a run of a deterministic function on the host restarts when it has converged.
        """
        counts_generations = self.generations is not None or self.max_evaluations is not None
        return self.max_calls is not None or not counts_generations

    def in_evaluations(self, problem: Problem) -> "Arguments":
        """Return them with `max_episodes` as the `max_evaluations` that it pays for.

        If the given `max_evaluations` is the tighter of the two, `max_episodes` is dropped.
        """
        if self.max_episodes is None:
            return self
        episodes = problem.episodes_per_score()
        if not episodes:
            raise ValueError(
                f"A {type(problem).__name__} plays no episodes, so max_episodes would never be "
                "reached. Give max_evaluations or max_calls."
            )
        evaluations = self.max_episodes // episodes
        if evaluations < 1:
            raise ValueError(
                f"max_episodes={self.max_episodes} is less than the {episodes} episodes of one "
                "member. Raise it, or lower episodes."
            )
        if self.max_evaluations is not None and self.max_evaluations < evaluations:
            return dataclasses.replace(self, max_episodes=None)
        return dataclasses.replace(self, max_evaluations=evaluations)

    def _clean(self, name: str, check: Callable[..., float], **limits: float) -> None:
        """Replace a field by the plain number that the check makes of it."""
        vars(self)[name] = check(name, getattr(self, name), **limits)

    def _clean_if_given(self, name: str, check: Callable[..., float], **limits: float) -> None:
        if getattr(self, name) is not None:
            self._clean(name, check, **limits)
