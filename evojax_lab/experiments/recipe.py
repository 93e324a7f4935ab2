"""What a recipe is."""

import dataclasses
from typing import Any

from evojax_lab.core.problem import Problem
from evojax_lab.core.strategy import Strategy


@dataclasses.dataclass(frozen=True)
class Recipe:
    """An experiment, ready for `evolve(recipe.strategy, recipe.problem, **recipe.options)`.

    Attributes:
        reference: a name and a value to set the result beside.
        figures: the files that the command line draws, each named after a function of `plot`.
    """

    strategy: Strategy
    problem: Problem
    options: dict[str, Any]
    reference: tuple[str, float] | None = None
    figures: tuple[str, ...] = ()
