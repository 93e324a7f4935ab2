"""A strategy as a method of `scipy.optimize.minimize`."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import optimize

from evojax_lab.core import checks
from evojax_lab.core.constraints import violation
from evojax_lab.core.errors import warn
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.optimizer.optimizer import Optimizer
from evojax_lab.engine.restarts import IPOP, can_restart, check_restarts
from evojax_lab.integrations import scipy_constraints
from evojax_lab.integrations.scipy_convergence import Convergence, Generation

_CALLS_PER_PARAMETER = 10_000
_CONVERGED = 0
_MAXFEV = 1
_MAXITER = 2
_INFEASIBLE = 3
_FLAT = 4
_STOPPED = 99
_MESSAGES = {
    _CONVERGED: "The search has converged.",
    _MAXFEV: "It has made maxfev calls, and has not converged on its best point.",
    _MAXITER: "It has run maxiter generations, and has not converged on its best point.",
    _INFEASIBLE: "It has found no feasible point with a finite value.",
    _FLAT: "Every point had the value of the start. Start elsewhere, or give a larger sigma.",
    _STOPPED: "The callback raised StopIteration.",
}


def scipy_method(
    strategy: Strategy, *, seed: int = 0, restarts: IPOP | None = None
) -> Callable[..., optimize.OptimizeResult]:
    """Return a `method=` for `scipy.optimize.minimize`, which takes bounds and constraints.

    It succeeds when the search has converged on its best feasible point, or a generation's values
    lie within `tol` of the best. A search that ends elsewhere is restarted. Its `options` are
    `maxfev` (10,000 for each parameter), `maxiter`, `catol` (1e-6, by which an equality may be
    missed) and `disp`. It searches in float64, and uses no derivatives.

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
    # A restart marks the end of a search, by the engine's own tests.
    schedule = restarts or (IPOP(factor=1) if can_restart(strategy) else None)

    def method(
        fun: Callable[..., Any],
        x0: Any,
        args: tuple[Any, ...] = (),
        *,
        bounds: Any = None,
        constraints: Any = (),
        callback: Callable[..., Any] | None = None,
        maxfev: float | None = None,
        maxiter: float | None = None,
        tol: float | None = None,
        catol: float = 1e-6,
        disp: bool = False,
        **others: Any,
    ) -> optimize.OptimizeResult:
        _warn_of_unused(others)
        box = scipy_constraints.as_box(bounds, len(x0))
        x0 = np.asarray(x0, float)
        x0 = x0 if box is None else x0.clip(*box)
        maxfev = _limit("maxfev", maxfev, default=_CALLS_PER_PARAMETER * len(x0))
        maxiter = _limit("maxiter", maxiter, default=math.inf)
        tol = 0.0 if tol is None else checks.real("tol", tol, minimum=0)
        excess = scipy_constraints.as_function(constraints, checks.real("catol", catol, minimum=0))
        with jax.enable_x64(True):
            optimizer = Optimizer(
                strategy, x0, direction="minimize", bounds=box, seed=seed, restarts=schedule
            )
        objective = _Objective(lambda x: fun(x, *args), excess, x0)
        best = objective.best
        _, start_excess = objective(x0)  # SciPy's users count on no worse a result than the start.
        # Ranking by feasibility alone, a search may collapse anywhere on a boundary.
        is_trusted = not start_excess.size or strategy.traits().handles_constraints
        convergence = Convergence(tol, is_trusted, starts_feasible=best.maxcv == 0)
        status = None
        while status is None:
            generation = _next_generation(optimizer, objective, maxfev - best.nfev)
            is_new = generation.number > best.nit
            best.nit = generation.number
            has_converged = convergence.holds(generation, best)
            if is_new and _asks_to_stop(callback, best):
                status = _STOPPED
            elif has_converged and restarts is None:
                status = _CONVERGED
            elif convergence.is_flat and restarts is None:
                status = _FLAT
            elif best.nfev >= maxfev:
                status = _CONVERGED if has_converged else _MAXFEV
            elif best.nit >= maxiter:
                status = _CONVERGED if has_converged else _MAXITER
        if best.maxcv > 0 and status != _STOPPED:
            status = _INFEASIBLE
        best.update(status=status, success=status == _CONVERGED, message=_MESSAGES[status])
        if disp:
            print(best)
        return best

    return method


class _Objective:
    """Calls the user's functions, and keeps the best point that they were called on."""

    def __init__(
        self, fun: Callable[..., Any], excess: Callable[..., np.ndarray], x0: np.ndarray
    ) -> None:
        self._fun = fun
        self._excess = excess
        self.best = optimize.OptimizeResult(x=x0, fun=math.nan, maxcv=math.inf, nfev=0, nit=0)

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        best = self.best
        output = np.asarray(self._fun(x.copy()))
        best.nfev += 1
        if output.size != 1:
            raise ValueError(f"The function must return one number, got shape {output.shape}.")
        value = float(output.item())
        excess = self._excess(x)
        total = float(violation(excess))
        if math.isfinite(value + total) and (total, value) < (best.maxcv, best.fun):
            best.update(x=x, fun=value, maxcv=total)
        return value, excess


def _next_generation(optimizer: Optimizer, objective: _Objective, calls: float) -> Generation:
    """Only the search is in float64: the user's functions run under the user's own settings."""
    with jax.enable_x64(True):
        trials = optimizer.ask()
    trials = trials[: int(min(calls, len(trials)))]
    outputs = [objective(trial.params) for trial in trials]
    with jax.enable_x64(True):
        for trial, (value, excess) in zip(trials, outputs, strict=True):
            optimizer.tell(trial, value, constraints=excess)
        result = optimizer.result
    restarts = result.history.get("restarts", np.zeros(0))
    return Generation(
        number=result.generations,
        search=int(restarts[-1]) if len(restarts) else 0,
        points=np.array([trial.params for trial in trials]),
        values=np.array([value for value, _ in outputs]),
        is_feasible=np.array([violation(excess) == 0 for _, excess in outputs], bool),
    )


def _limit(name: str, value: float | None, default: float) -> float:
    if value is None:
        return default
    return math.inf if value == math.inf else checks.count(name, value)


def _warn_of_unused(others: dict[str, Any]) -> None:
    """Warn as SciPy's own methods do, where they use no derivatives or lack an option."""
    derivatives = "jac", "hess", "hessp"
    if given := [name for name in derivatives if others.get(name) is not None]:
        warn(f"An evolution strategy does not use derivatives ({', '.join(given)}).")
    if unknown := sorted(others.keys() - set(derivatives)):
        warn(f"Unknown solver options: {', '.join(unknown)}", optimize.OptimizeWarning)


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
