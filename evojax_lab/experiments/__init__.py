"""Recipes: short experiments with known results."""

import ast
import importlib
import importlib.resources
from typing import TYPE_CHECKING, Any

import lazy_loader

if TYPE_CHECKING:
    from evojax_lab.experiments.recipe import Recipe

__all__ = ["Recipe", "get", "summaries"]

# The function that builds each, by name: listing them must not wait for JAX.
_RECIPES = {
    "regression": "supervised.regression",
    "circles": "supervised.circles",
    "cartpole": "cartpole.ga",
    "cartpole-openes": "cartpole.open_es",
    "cartpole-novelty": "cartpole.novelty",
    "cartpole-memory": "cartpole.memory",
    "acrobot": "control.acrobot",
    "pendulum": "control.pendulum",
    "mountain-car": "control.mountain_car",
    "mountain-car-continuous": "control.mountain_car_continuous",
    "breakout": "control.breakout",
    "breakout-cnn": "control.breakout_cnn",
    "swimmer": "locomotion.swimmer",
    "hopper": "locomotion.hopper",
    "half-cheetah": "locomotion.half_cheetah",
    "inverted-pendulum": "locomotion.inverted_pendulum",
    "cartpole-balance": "locomotion.cartpole_balance",
    "ant": "locomotion.ant",
    "humanoid": "locomotion.humanoid",
    "self-play": "self_play.stones",
    "digits": "classification.digits",
    "mnist": "classification.mnist",
    "mnist-low-rank": "classification.mnist_low_rank",
    "mnist-augmented": "classification.mnist_augmented",
    "reverse": "classification.reverse",
    "next-word": "language.next_word",
    "up-or-down": "language.up_or_down",
    "hyperparameters": "hyperparameters.search",
    "rastrigin-cmaes": "rastrigin.cma_es",
    "rastrigin-pgpe": "rastrigin.pgpe",
    "rastrigin-openes": "rastrigin.open_es",
    "rastrigin-ga": "rastrigin.ga",
    "rastrigin-simple-es": "rastrigin.simple_es",
    "rastrigin-global": "rastrigin.annealed",
    "maze-novelty": "diversity.maze_novelty",
    "maze-fitness": "diversity.maze_fitness",
    "sphere-map-elites": "diversity.sphere_map_elites",
    "sphere-cma-mae": "diversity.sphere_cma_mae",
    "zdt": "diversity.zdt",
    "xor-neat": "topology.xor",
    "cartpole-neat": "cartpole.neat",
}
_MODULES = sorted({place.partition(".")[0] for place in _RECIPES.values()})

__getattr__, *_ = lazy_loader.attach(
    __name__, [*_MODULES, "datasets", "recipe"], {"recipe": ["Recipe"]}
)


def get(name: str, **settings: Any) -> "Recipe":
    """Build a recipe.

    Args:
        name: one of `summaries()`.
        settings: `regression` takes a `degree`, `cartpole-memory` a `network`, the mazes a `maze`
            (`"hard"`, `"hard-2011"` or `"medium"`), `zdt` a `number` from 1 to 3, and `up-or-down`
            a `model`.

    >>> el.experiments.get("zdt", number=2).options
    {'generations': 250}
    """
    from evojax_lab.core import checks, promotion

    module, _, function = _RECIPES[checks.one_of("recipe", name, _RECIPES)].partition(".")
    with promotion.standard():
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)(**settings)


def summaries() -> dict[str, str]:
    """Return the name of each recipe, and a line about it.

    >>> el.experiments.summaries()["cartpole"]
    'Balance CartPole with a GA.'
    """
    folder = importlib.resources.files(__name__)
    lines = {
        f"{module}.{node.name}": (ast.get_docstring(node) or "").partition("\n")[0]
        for module in _MODULES
        for node in ast.parse((folder / f"{module}.py").read_bytes()).body
        if isinstance(node, ast.FunctionDef)
    }
    return {name: lines[place] for name, place in _RECIPES.items()}
