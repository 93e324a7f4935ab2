"""What a recipe is."""

import dataclasses
from collections.abc import Callable
from typing import Any

from evojax_lab.core import promotion
from evojax_lab.core.problem import Problem
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.accuracy import accuracy
from evojax_lab.experiments.datasets import Examples
from evojax_lab.io.solution import Solution
from evojax_lab.problems.supervised import SupervisedProblem


@promotion.relaxed
@dataclasses.dataclass(frozen=True)
class Recipe:
    """An experiment, ready for `evolve(recipe.strategy, recipe.problem, **recipe.options)`.

    Attributes:
        strategy, problem, options: the arguments of `evolve`.
        reference: a name and a value to set the result beside.
        figures: the files that the command line draws, each named after a function of `plot`.
        held_out: `(x, y)` that the search never sees. The reference is then an accuracy on them.
        measure: the name and the function of a figure that says more of a `Result` than its value
            does. The reference is then for that.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> recipe = el.experiments.Recipe(el.GA(), problem, {"generations": 5}, ("optimum", 0.0))
    >>> el.evolve(recipe.strategy, recipe.problem, **recipe.options).generations
    5
    """

    strategy: Strategy
    problem: Problem
    options: dict[str, Any]
    reference: tuple[str, float] | None = None
    figures: tuple[str, ...] = ()
    held_out: Examples | None = None
    measure: tuple[str, Callable[[Any], float]] | None = None

    def findings(self, solution: Solution) -> dict[str, Any]:
        """Return what there is to say of a winner besides its value, such as `"accuracy"`."""
        if self.held_out is None or not isinstance(self.problem, SupervisedProblem):
            return {}
        return {"accuracy": accuracy(self.problem, solution, *self.held_out)}
