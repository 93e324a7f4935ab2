"""Check the arguments of `evolve` and `sweep`, once."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.accel import placement
from evojax_lab.core import checks
from evojax_lab.core.genome import encoding_of
from evojax_lab.core.problem import Problem, scorer_of
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.on_demand import OnDemandScorer
from evojax_lab.engine.restarts import IPOP
from evojax_lab.engine.scoring import Scoring
from evojax_lab.io.result import Result
from evojax_lab.io.storage import Path

_SMALL_POPULATION = 32  # stands in for a size that follows from the dimension


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    generations: int | None
    max_evaluations: int | None
    max_calls: int | None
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
    # What the checkpoints of a sweep's first groups hand on to those that have none yet.
    inherited: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        budgets = self.generations, self.max_evaluations, self.max_calls, self.max_seconds
        if all(x is None for x in (*budgets, self.target)):
            raise ValueError(
                "A run needs a budget: generations, max_evaluations, max_calls, max_seconds or "
                "target."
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
            ("max_calls", checks.count, {}),
            ("max_seconds", checks.real, {"above": 0}),
            ("checkpoint_seconds", checks.real, {"minimum": 0}),
        ):
            if getattr(self, name) is not None:
                self._clean(name, check, **limits)

    @property
    def needs_new_calls(self) -> bool:
        """Whether generations that call nothing new would bring the run no nearer to its end."""
        counts_generations = self.generations is not None or self.max_evaluations is not None
        return self.max_calls is not None or not counts_generations

    def _clean(self, name: str, check: Callable[..., Any], **limits: Any) -> None:
        vars(self)[name] = check(name, getattr(self, name), **limits)


def scoring_for(strategy: Strategy, problem: Problem, devices: Any, is_stacked: bool) -> Scoring:
    """Make a problem ready for a strategy, unless the two do not go together."""
    size = getattr(strategy, "pop_size", None) or _SMALL_POPULATION
    name, traits, scorer = type(strategy).__name__, strategy.traits(), scorer_of(problem)
    if traits.chooses_rows and jax.tree.leaves(problem.init_stats()):
        raise ValueError(
            f"{name} scores only some members, so it cannot keep the running statistics of this "
            f"{type(problem).__name__}. Do without normalize_obs or update_stats, or use CMAES."
        )
    if traits.chooses_rows and scorer.needs_population:
        raise ValueError(
            f"{name} scores only some members, but those of this {type(problem).__name__} must "
            "all meet. Use CMAES."
        )
    if traits.chooses_rows and scorer.is_compiled:
        device = placement.first_local(placement.make_mesh(devices)).devices[0]
        scorer = OnDemandScorer(problem, device)
    scoring, wanted = Scoring(problem, devices, size, scorer, is_stacked), traits.encoding
    if (found := encoding_of(scoring.task.layout.treedef)) and not wanted:
        raise ValueError(f"{name} would add noise to {found.name}. {found.fix}")
    if wanted and not found:
        raise ValueError(f"{name} evolves {wanted.name}, and these params are not. {wanted.fix}")
    return scoring


def as_fitness(target: float | None, signs: tuple[int, ...]) -> np.ndarray:
    """Round a target up to the device's precision, so that reaching it there means reaching it."""
    if target is not None and len(signs) > 1:
        raise ValueError(
            f"A target is for one objective, but the problem has {len(signs)}. Give generations, "
            "max_evaluations or max_seconds, or stop from a callback."
        )
    dtype = jax.dtypes.canonicalize_dtype(float)
    exact = math.inf if target is None else signs[0] * checks.real("target", target)
    with np.errstate(over="ignore"):
        near = np.array(exact, dtype)
    return np.asarray(np.nextafter(near, dtype.type(np.inf))) if float(near) < exact else near
