"""Any JAX function of any pytree."""

import copy
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.bounds import check_inside, flatten_bounds
from evojax_lab.core.genome import Layout, Params, as_params
from evojax_lab.core.problem import Problem, signs
from evojax_lab.core.scorer import Evaluation, Stats
from evojax_lab.problems.behavior import as_vector


class FunctionProblem(Problem):
    """Scores `fn(params)`, or `fn(params, key)` when `stochastic`.

    Args:
        fn: a pure JAX function of one candidate that returns one number.
        x0: where the search starts: a number, a list of numbers, an array or a pytree of floats.
        direction: `"minimize"` or `"maximize"`; a tuple of them for several objectives.
        bounds: `(lower, upper)`, each a number, None, or shaped like `x0`.
        behavior: `params -> numbers`, for novelty search.
        stochastic: whether `fn` takes a key.

    >>> problem = el.FunctionProblem(lambda x: jnp.sum(x**2), [1, 1], direction="minimize")
    >>> el.evaluate(problem, [3, 4], repeats=1).tolist()
    [25.0]
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        x0: Any,
        *,
        direction: str | tuple[str, ...],
        bounds: Any = None,
        behavior: Callable[[Params], Any] | None = None,
        stochastic: bool = False,
    ) -> None:
        checks.function("fn", fn)
        if behavior is not None:
            checks.function("behavior", behavior)
        self.x0, self.bounds = checked_start(x0, direction, bounds)
        self.fn, self.behavior, self.direction, self.stochastic = (
            fn,
            behavior,
            direction,
            stochastic,
        )

    def init(self, key: Array) -> Params:
        return self.x0

    def score(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        value = self.fn(params, key) if self.stochastic else self.fn(params)
        if value is None:
            raise ValueError("fn returned None. It must return the candidate's value.")
        behavior = None if self.behavior is None else as_vector(self.behavior(params))
        return Evaluation(jnp.asarray(value), behavior)


def checked_start(x0: Any, direction: Any, bounds: Any) -> tuple[Params, Any]:
    """Return `x0` as params, and a copy of the bounds, once all three are sound."""
    signs(direction)
    x0 = as_params(x0, "x0")
    if bounds is not None:
        layout = Layout.of(x0)
        check_inside("x0", layout.stack(x0, "x0"), *flatten_bounds(bounds, layout), layout)
    return x0, copy.deepcopy(bounds)
