"""Recipes: short experiments with known results."""

from collections.abc import Callable
from typing import Any

from evojax_lab.core import checks
from evojax_lab.experiments import (
    cartpole,
    classification,
    control,
    hyperparameters,
    rastrigin,
    supervised,
)
from evojax_lab.experiments.recipe import Recipe

__all__ = ["Recipe", "get", "summaries"]

_RECIPES: dict[str, Callable[..., Recipe]] = {
    "regression": supervised.regression,
    "circles": supervised.circles,
    "cartpole": cartpole.ga,
    "cartpole-openes": cartpole.open_es,
    "cartpole-novelty": cartpole.novelty,
    "cartpole-memory": cartpole.memory,
    "acrobot": control.acrobot,
    "pendulum": control.pendulum,
    "mountain-car": control.mountain_car,
    "mountain-car-continuous": control.mountain_car_continuous,
    "breakout": control.breakout,
    "digits": classification.digits,
    "mnist": classification.mnist,
    "mnist-low-rank": classification.mnist_low_rank,
    "reverse": classification.reverse,
    "hyperparameters": hyperparameters.search,
    "rastrigin-cmaes": rastrigin.cma_es,
    "rastrigin-pgpe": rastrigin.pgpe,
    "rastrigin-openes": rastrigin.open_es,
    "rastrigin-ga": rastrigin.ga,
    "rastrigin-simple-es": rastrigin.simple_es,
    "rastrigin-global": rastrigin.annealed,
}


def get(name: str, **settings: Any) -> Recipe:
    """Build a recipe. `regression` takes a `degree`, and `cartpole-memory` a `network`."""
    return _RECIPES[checks.one_of("recipe", name, _RECIPES)](**settings)


def summaries() -> dict[str, str]:
    """Return the name of each recipe, and a line about it."""
    return {name: (build.__doc__ or "").partition("\n")[0] for name, build in _RECIPES.items()}
