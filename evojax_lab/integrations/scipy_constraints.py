"""SciPy's bounds and constraints, in each of the forms that `minimize` takes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from evojax_lab.core import checks

_CLASSES = optimize.LinearConstraint | optimize.NonlinearConstraint


class _Between(NamedTuple):
    """A constraint's function, and the least and the most that this may give."""

    fn: Callable[[np.ndarray], Any]
    lower: Any
    upper: Any


def as_box(bounds: Any, dim: int) -> tuple[np.ndarray, np.ndarray] | None:
    if bounds is None:
        return None
    if isinstance(bounds, optimize.Bounds):
        sides = [bounds.lb, bounds.ub]
    else:
        sides = list(zip(*bounds, strict=True))
    if len(sides) != 2 or {np.size(side) for side in sides} - {1, dim}:
        raise ValueError(f"bounds must have a pair for each of the {dim} numbers in x0.")
    lower, upper = (np.array(side, float).ravel() for side in sides)  # None becomes NaN.
    lower = np.where(np.isnan(lower), -np.inf, lower)
    upper = np.where(np.isnan(upper), np.inf, upper)
    return np.broadcast_to(lower, dim), np.broadcast_to(upper, dim)


def as_function(constraints: Any, catol: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function whose numbers are at most 0 where SciPy's `constraints` hold."""
    is_one = constraints is None or isinstance(constraints, dict | _CLASSES)
    parts = [_between(x) for x in ([constraints] if is_one else constraints) if x is not None]

    def excess(x: np.ndarray) -> np.ndarray:
        found = [np.zeros(0)]
        for part in parts:
            y = np.ravel(part.fn(x.copy()))
            y, lower, upper = np.broadcast_arrays(y, part.lower, part.upper)
            slack = catol * (lower == upper)
            has_lower = lower > -np.inf
            has_upper = upper < np.inf
            found.append((lower - slack)[has_lower] - y[has_lower])
            found.append(y[has_upper] - (upper + slack)[has_upper])
        return np.concatenate(found)

    return excess


def _between(constraint: Any) -> _Between:
    if isinstance(constraint, _CLASSES):
        # SciPy itself gives the setting no effect on an equality.
        if np.any(np.not_equal(constraint.lb, constraint.ub) & constraint.keep_feasible):
            raise ValueError(
                "keep_feasible=True cannot be honoured: an evolution strategy learns from points "
                "on both sides of a constraint. Leave it out, and have the function return NaN "
                "where it cannot run. Points outside the bounds are never tried."
            )
        if isinstance(constraint, optimize.LinearConstraint):
            return _Between(lambda x: constraint.A @ x, constraint.lb, constraint.ub)
        return _Between(constraint.fun, constraint.lb, constraint.ub)
    checks.instance("Each constraint", constraint, dict, '{"type": "ineq", "fun": g}')
    checks.function('A constraint\'s "fun"', constraint.get("fun"))
    kind = checks.one_of("constraint type", str(constraint.get("type")).lower(), ("ineq", "eq"))
    args = constraint.get("args", ())
    return _Between(lambda x: constraint["fun"](x, *args), 0, 0 if kind == "eq" else np.inf)
