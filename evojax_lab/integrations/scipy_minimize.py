"""A strategy as a method of `scipy.optimize.minimize`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from evojax_lab.core import checks
from evojax_lab.core.constraints import violation
from evojax_lab.core.errors import warn
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.optimizer.optimizer import Optimizer
from evojax_lab.engine.restarts import IPOP, check_restarts

_CALLS_PER_PARAMETER = 10_000
_ENDS = {
    0: "The search has converged.",
    1: "It has made maxfev calls.",
    2: "It has run maxiter generations.",
    3: "It has found no feasible point with a finite value.",
    99: "The callback raised StopIteration.",
}


def scipy_method(
    strategy: Strategy, *, seed: int = 0, restarts: IPOP | None = None
) -> Callable[..., optimize.OptimizeResult]:
    """Return a `method=` for `scipy.optimize.minimize`, which takes bounds and constraints.

    It succeeds when the search has converged on a feasible point, or a generation's values lie
    within `tol` of the best. Its `options` are `maxfev` (10,000 for each parameter), `maxiter`,
    `catol` (1e-6, by which an equality may be missed) and `disp`. Derivatives are not used.

    Args:
        strategy: such as `CMAES()`.
        seed: as in `evolve`.
        restarts: with these, it goes on until `maxfev` or `maxiter`.

    >>> from scipy.optimize import minimize, rosen
    >>> minimize(rosen, [0, 0], method=el.integrations.scipy_method(el.CMAES())).x.round(3).tolist()
    [1.0, 1.0]
    """
    checks.instance("strategy", strategy, Strategy, "CMAES()")
    check_restarts(restarts, strategy)
    # The first restart marks the end of a search, by the engine's own tests.
    can_restart = not strategy.traits().no_restarts and hasattr(strategy, "pop_size")
    schedule = restarts or (IPOP(factor=1) if can_restart else None)

    def method(
        fun: Callable[..., Any],
        x0: Any,
        args: tuple[Any, ...] = (),
        *,
        bounds: Any = None,
        constraints: Any = (),
        callback: Callable[..., Any] | None = None,
        maxfev: int | None = None,
        maxiter: int | None = None,
        tol: float | None = None,
        catol: float = 1e-6,
        disp: bool = False,
        **others: Any,
    ) -> optimize.OptimizeResult:
        if unknown := sorted(others.keys() - {"jac", "hess", "hessp"}):
            warn(f"Unknown solver options: {', '.join(unknown)}", optimize.OptimizeWarning)
        box, x0 = _box(bounds, len(x0)), np.asarray(x0, float)
        x0 = x0 if box is None else x0.clip(*box)
        maxfev = checks.count(
            "maxfev", _CALLS_PER_PARAMETER * len(x0) if maxfev is None else maxfev
        )
        last = math.inf if maxiter is None else checks.count("maxiter", maxiter)
        limits = _limits(constraints, catol)
        optimizer = Optimizer(
            strategy, x0, direction="minimize", bounds=box, seed=seed, restarts=schedule
        )
        best = optimize.OptimizeResult(x=x0, fun=math.nan, maxcv=math.inf, nfev=0, nit=0)

        def scored(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, own = float(np.asarray(fun(x.copy(), *args)).item()), limits(x)
            best.nfev, excess = best.nfev + 1, float(violation(own))
            if math.isfinite(value + excess) and (excess, value) < (best.maxcv, best.fun):
                best.update(x=x, fun=value, maxcv=excess)
            return value, own

        scored(x0)  # SciPy's users count on a result that is no worse than their start.
        status, has_converged = None, False
        while status is None:
            values = []
            for trial in optimizer.ask()[: maxfev - best.nfev]:
                value, own = scored(trial.params)
                optimizer.tell(trial, value, constraints=own)
                values.append(value)
            result = optimizer.result
            is_new, best.nit = result.generations > best.nit, result.generations
            has_converged |= bool(np.any(result.history.get("restarts", [0])[-1:]))
            if tol and len(values) > 3 and best.maxcv == 0:  # A plateau above the best is no end.
                has_converged |= all(abs(x - best.fun) <= tol for x in values)
            if is_new and _asks_to_stop(callback, best):
                status = 99
            elif has_converged and restarts is None:
                status = 0
            elif best.nfev >= maxfev or best.nit >= last:
                status = 0 if has_converged else 1 if best.nfev >= maxfev else 2
        status = 3 if best.maxcv > 0 and status != 99 else status
        best.update(status=status, success=status == 0, message=_ENDS[status])
        if disp:
            print(best)
        return best

    return method


def _box(bounds: Any, dim: int) -> tuple[np.ndarray, np.ndarray] | None:
    if bounds is None:
        return None
    sides = (
        (bounds.lb, bounds.ub) if isinstance(bounds, optimize.Bounds) else zip(*bounds, strict=True)
    )
    lower, upper = (np.array(side, float) for side in sides)  # None becomes NaN.
    if {lower.size, upper.size} - {1, dim}:
        raise ValueError(f"bounds must have a pair for each of the {dim} numbers in x0.")
    return np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)


def _limits(constraints: Any, catol: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function whose numbers are at most 0 where SciPy's `constraints` hold."""
    given = constraints if isinstance(constraints, list | tuple) else [constraints]
    parts = [_between(x) for x in given if x is not None]

    def limits(x: np.ndarray) -> np.ndarray:
        found = [np.zeros(0)]
        for fn, *sides in parts:
            y, lower, upper = np.broadcast_arrays(np.ravel(fn(x.copy())), *sides)
            slack = catol * (lower == upper)
            found += (lower - y - slack)[lower > -np.inf], (y - upper - slack)[upper < np.inf]
        return np.concatenate(found)

    return limits


def _between(constraint: Any) -> tuple[Callable[..., Any], Any, Any]:
    """Return a constraint's function, and the least and the most that this may give."""
    if isinstance(constraint, optimize.LinearConstraint):
        return lambda x: constraint.A @ x, constraint.lb, constraint.ub
    if isinstance(constraint, optimize.NonlinearConstraint):
        return constraint.fun, constraint.lb, constraint.ub
    checks.instance("Each constraint", constraint, dict, '{"type": "ineq", "fun": g}')
    kind = checks.one_of("constraint type", constraint.get("type"), ("ineq", "eq"))
    args = constraint.get("args", ())
    return lambda x: constraint["fun"](x, *args), 0, 0 if kind == "eq" else np.inf


def _asks_to_stop(callback: Callable[..., Any] | None, best: optimize.OptimizeResult) -> bool:
    """Call it as SciPy does: with the result so far if its argument is so named, or else with x."""
    if callback is None:
        return False
    try:
        if set(inspect.signature(callback).parameters) == {"intermediate_result"}:
            callback(intermediate_result=optimize.OptimizeResult(best, x=best.x.copy()))
        else:
            callback(best.x.copy())
    except StopIteration:
        return True
    return False
