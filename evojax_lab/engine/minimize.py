"""The shortest way from a function to its optimum."""

import inspect
from collections.abc import Callable
from typing import Any

from evojax_lab.core import checks, promotion
from evojax_lab.core.plan import Plan
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.evolve import evolve
from evojax_lab.io.result import Result
from evojax_lab.plans.auto import Auto
from evojax_lab.problems.function import FunctionProblem
from evojax_lab.problems.host.problem import HostProblem


@promotion.relaxed
def minimize(
    fn: Callable[..., Any],
    x0: Any,
    *,
    strategy: Strategy | Plan | None = None,
    jit: bool = False,
    **options: Any,
) -> Result:
    """Search for the params at which `fn` is lowest, until a budget is spent.

    Args:
        fn: a function of one candidate that returns one number.
        x0: where to start: numbers, variables such as `Real(0, 1)`, or a pytree of them.
        strategy: what searches; by default `Auto()`.
        jit: whether `fn` is a pure JAX function, to be compiled for whole generations. By default
            it is called from Python, and never traced.
        options: a budget such as `max_calls`, and any other keywords of `evolve`; and those of
            `HostProblem`, or with `jit` of `FunctionProblem`, such as `bounds` and `constraints`.

    >>> result = el.minimize(lambda x: (x[0] - 3) ** 2 + x[1] ** 2, [0, 1], max_calls=50)
    >>> abs(result.solution.params).round(3).tolist()
    [3.0, 0.0]
    """
    return _search("minimize", fn, x0, strategy, jit, options)


@promotion.relaxed
def maximize(
    fn: Callable[..., Any],
    x0: Any,
    *,
    strategy: Strategy | Plan | None = None,
    jit: bool = False,
    **options: Any,
) -> Result:
    """Search for the params at which `fn` is highest, until a budget is spent.

    Args:
        fn, x0, strategy, jit, options: as in `minimize`.

    >>> el.maximize(lambda n: n % 7, el.Integer(0, 6), max_calls=20).solution.params
    6
    """
    return _search("maximize", fn, x0, strategy, jit, options)


def _search(
    direction: str,
    fn: Callable[..., Any],
    x0: Any,
    strategy: Strategy | Plan | None,
    jit: bool,
    options: dict[str, Any],
) -> Result:
    if "direction" in options:
        raise TypeError(
            f"{direction} takes no direction. For several objectives, write "
            "evolve(Auto(), HostProblem(fn, x0, direction=(...)), ...)."
        )
    kind = FunctionProblem if jit else HostProblem
    for_problem = _keywords(kind) - {"direction"}
    for_run = _keywords(evolve)
    for name in options.keys() - for_problem - for_run:
        if name in _keywords(HostProblem) | _keywords(FunctionProblem):
            raise TypeError(f"{name} needs jit={not jit}. Change jit, or leave {name} out.")
        checks.one_of("option", name, ["strategy", "jit", *sorted(for_problem | for_run)])

    problem = kind(fn, x0, direction=direction, **_among(options, for_problem))
    return evolve(Auto() if strategy is None else strategy, problem, **_among(options, for_run))


def _keywords(fn: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(fn).parameters.values()
    return {x.name for x in parameters if x.kind is x.KEYWORD_ONLY}


def _among(options: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: x for name, x in options.items() if name in names}
