"""When SciPy may be told of success: a search has ended, and that on the best point."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult

_CONTRACTED = 1e-11  # of a parameter's size, or of its first spread if that is smaller
_NEAR = 1e-4  # of the same
_AGREEMENT = 1e-7  # of the spread of the first values
_LEVEL = 1e-2  # of the widest spread of values; above it, a search may still be gathering speed
_FLAT_SEARCHES = 3  # that meet only one value, before the call gives up
_LEAST_POINTS = 4  # A surrogate's round may have fewer, which say nothing of a spread.


class Generation(NamedTuple):
    number: int
    search: int  # the restarts before it
    points: np.ndarray  # [n, dim]
    values: np.ndarray  # [n]
    is_feasible: np.ndarray  # [n]


class Convergence:
    """Follows the searches of one call, each of which ends in a restart.

    A search that `is_trusted` has converged when it has closed in on the best point. Any other end,
    as on a plateau, counts only once a second search has ended on the same value. Nothing counts
    while all values have been equal, as they are far from a narrow optimum.
    """

    def __init__(self, tol: float, is_trusted: bool, starts_feasible: bool) -> None:
        self._starts_feasible = starts_feasible
        self._widest_spread = 0.0  # of the values of any generation
        self._tol = tol
        self._is_trusted = is_trusted
        self._first: Generation | None = None
        self._recent: Generation | None = None  # the last few points of the present search
        self._lowest = [math.inf]  # of each search's feasible values
        self._converged_at = -math.inf  # the best value, when a search last converged

    @property
    def is_flat(self) -> bool:
        """Whether several searches have found nothing to go by."""
        return not self._has_signal and len(self._lowest) > _FLAT_SEARCHES

    @property
    def _has_signal(self) -> bool:
        return self._widest_spread > 0 or not self._starts_feasible

    def holds(self, generation: Generation, best: OptimizeResult) -> bool:
        """Take in a generation, and return whether a search has converged on `best` by now."""
        if not len(generation.values):
            return False
        if generation.search >= len(self._lowest):
            if self._has_ended_on(best):
                self._converged_at = best.fun
            self._lowest.append(math.inf)
            self._recent = None
        recent = self._recent = _joined(self._recent, generation)
        if self._first is None or len(self._first.values) < _LEAST_POINTS:
            self._first = recent
        is_usable = generation.is_feasible & np.isfinite(generation.values)
        self._lowest[-1] = generation.values[is_usable].min(initial=self._lowest[-1])
        gaps = np.abs(recent.values - best.fun)
        self._widest_spread = gaps[np.isfinite(gaps)].max(initial=self._widest_spread)
        if not self._has_signal:
            return False
        if self._is_trusted and len(recent.values) >= _LEAST_POINTS and best.maxcv == 0:
            is_level = self._tol > 0 and np.all(
                gaps <= min(self._tol, _LEVEL * self._widest_spread)
            )
            if is_level or self._is_within(_CONTRACTED, best):
                self._converged_at = best.fun
        return bool(best.fun >= self._converged_at - self._slack() > -math.inf)

    def _has_ended_on(self, best: OptimizeResult) -> bool:
        if best.maxcv > 0 or not self._has_signal:
            return False
        if self._is_trusted and self._is_within(_NEAR, best):
            return True
        return sum(value <= best.fun + self._slack() for value in self._lowest) >= 2

    def _is_within(self, share: float, best: OptimizeResult) -> bool:
        """Whether the recent points lie that near the best, for the size of each parameter."""
        if self._first is None or self._recent is None:
            return False
        first_spread = np.ptp(self._first.points, axis=0)
        size = np.minimum(np.abs(best.x), first_spread)
        size = np.maximum(size, _NEAR * first_spread)  # An optimum at 0 has no size of its own.
        return bool(np.all(np.abs(self._recent.points - best.x) <= share * size))

    def _slack(self) -> float:
        """Return by how much two values may differ, and still be the same optimum."""
        values = np.zeros(0) if self._first is None else self._first.values
        values = values[np.isfinite(values)]
        spread = np.median(np.abs(values - np.median(values))) if values.size else 0.0
        return max(self._tol, _AGREEMENT * float(spread))


def _joined(earlier: Generation | None, new: Generation) -> Generation:
    """Return a generation, with enough earlier points to judge it by if it has few of its own."""
    if earlier is None or len(new.values) >= _LEAST_POINTS:
        return new
    columns = (
        np.concatenate(pair)[-_LEAST_POINTS:] for pair in zip(earlier[2:], new[2:], strict=True)
    )
    return Generation(new.number, new.search, *columns)
