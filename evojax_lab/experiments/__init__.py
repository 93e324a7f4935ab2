"""Recipes: short experiments with known results."""

from collections.abc import Callable
from typing import Any

from evojax_lab.core import checks
from evojax_lab.experiments import cartpole, rastrigin, supervised
from evojax_lab.experiments.recipe import Recipe

__all__ = ["Recipe", "get", "summaries"]

_RECIPES: dict[str, Callable[..., Recipe]] = {
    "regression": supervised.regression,
    "circles": supervised.circles,
    "cartpole": cartpole.ga,
    "cartpole-openes": cartpole.open_es,
    "cartpole-novelty": cartpole.novelty,
    "rastrigin-cmaes": rastrigin.cma_es,
    "rastrigin-pgpe": rastrigin.pgpe,
    "rastrigin-openes": rastrigin.open_es,
    "rastrigin-ga": rastrigin.ga,
    "rastrigin-simple-es": rastrigin.simple_es,
    "rastrigin-global": rastrigin.annealed,
}


def get(name: str, **settings: Any) -> Recipe:
    """Build a recipe. `regression` takes the polynomial's `degree`."""
    return _RECIPES[checks.one_of("recipe", name, _RECIPES)](**settings)


def summaries() -> dict[str, str]:
    """Return the name of each recipe, and a line about it."""
    return {name: (build.__doc__ or "").partition("\n")[0] for name, build in _RECIPES.items()}
