"""Restarts: how each search after the first begins. `observers/stagnation.py` tells when."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.node import Default
from evojax_lab.core.strategy import Strategy

_MAX_GROWTH = 512


class Stage(NamedTuple):
    """One search, from a start to its convergence."""

    pop_size: int
    sigma_factor: float = 1.0
    is_large: bool = False
    max_evaluations: float = math.inf
    is_drawn: bool = True  # whether its start is drawn anew, or is the run's own
    evaluations: int = 0  # what it spent, once it is over
    generations: int = 0
    is_resized: bool = False  # whether it is the search before it, going on with another size


@dataclasses.dataclass(frozen=True, kw_only=True)
class IPOP:
    """Restart with a larger population each time (Auger and Hansen 2005).

    Attributes:
        factor: by how much it grows. Each new size compiles once; 1 keeps the first.
        max_pop_size: where it stops growing; by default at 512 times the first.

    >>> el.IPOP(factor=3)  # for evolve(..., restarts=)
    IPOP(factor=3.0, max_pop_size=None)
    """

    factor: float = 2.0
    max_pop_size: int | None = None

    def __post_init__(self) -> None:
        vars(self)["factor"] = checks.real("factor", self.factor, minimum=1)
        if self.max_pop_size is not None:
            vars(self)["max_pop_size"] = checks.count("max_pop_size", self.max_pop_size, minimum=2)

    def _next(self, past: Sequence[Stage], room: int, rng: np.random.Generator) -> Stage:
        """Return the stage that follows `past`, with at most `room` members if it is to grow."""
        largest = max(stage.pop_size for stage in past)
        limit = min(self.max_pop_size or _MAX_GROWTH * past[0].pop_size, room)
        return Stage(max(math.ceil(min(self.factor * largest, limit)), largest), is_large=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BIPOP(IPOP):
    """As `IPOP`, with half of the budget for short, local searches (Hansen 2009).

    Those have a random, small population and a sigma of up to 100 times less. Their sizes are
    rounded to those of earlier stages, so that they compile nothing.

    Attributes:
        factor, max_pop_size: as in `IPOP`, for the large searches.

    >>> el.BIPOP(max_pop_size=256)  # for evolve(..., restarts=)
    BIPOP(factor=2.0, max_pop_size=256)
    """

    def _next(self, past: Sequence[Stage], room: int, rng: np.random.Generator) -> Stage:
        large = [stage for stage in past if stage.is_large]
        spent_on_large = sum(stage.evaluations for stage in large)
        if sum(stage.evaluations for stage in past) >= 2 * spent_on_large:
            return super()._next(past, room, rng)
        first = past[0].pop_size
        u, v = rng.random(2)
        wanted = first * (large[-1].pop_size / (2 * first)) ** u**2
        pop_size = min((x.pop_size for x in past), key=lambda size: abs(math.log(size / wanted)))
        return Stage(pop_size, 10 ** (-2 * v), max_evaluations=large[-1].evaluations / 2)


def check_restarts(restarts: Any, strategy: Strategy) -> None:
    """Refuse what could not restart, before the run has cost anything."""
    if restarts is None:
        return
    checks.instance("restarts", restarts, IPOP, "IPOP() or BIPOP()")
    if reason := searcher(strategy).traits().no_restarts:
        raise ValueError(f"{type(searcher(strategy)).__name__} {reason}. Leave restarts out.")
    if "pop_size" not in vars(searcher(strategy)):
        raise TypeError(
            f"Restarts change the population's size, but {type(searcher(strategy)).__name__} has "
            "no pop_size field. Give it one, or leave restarts out."
        )


def can_restart(strategy: Strategy) -> bool:
    inner = searcher(strategy)
    return not inner.traits().no_restarts and "pop_size" in vars(inner)


def first_sigma(strategy: Strategy) -> Any:
    """Return the scale at which new starts are drawn around `x0`, where there are no bounds."""
    sigma = vars(searcher(strategy)).get("sigma")
    return 1.0 if sigma is None else sigma


def for_stage(strategy: Strategy, stage: Stage) -> Strategy:
    """Return the first stage's `strategy`, changed for a later one."""
    if strategy is not searcher(strategy):
        return strategy.replace(inner=for_stage(vars(strategy)["inner"], stage))
    scaled = {}
    if (sigma := vars(strategy).get("sigma")) is not None:
        scaled["sigma"] = jax.tree.map(lambda x: x * stage.sigma_factor, sigma)
        if strategy.is_default("sigma"):
            scaled["sigma"] = Default(scaled["sigma"])
    return strategy.replace(pop_size=stage.pop_size, **scaled)


def searcher(strategy: Strategy) -> Strategy:
    """Return the strategy inside any wrappers."""
    inner = vars(strategy).get("inner")
    return searcher(inner) if isinstance(inner, Strategy) else strategy
