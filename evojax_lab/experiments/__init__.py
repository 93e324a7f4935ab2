"""Recipes: short experiments with known results."""

from collections.abc import Callable
from typing import Any

from evojax_lab.core import checks
from evojax_lab.experiments import (
    cartpole,
    classification,
    control,
    diversity,
    hyperparameters,
    language,
    locomotion,
    rastrigin,
    self_play,
    supervised,
    topology,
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
    "breakout-cnn": control.breakout_cnn,
    "swimmer": locomotion.swimmer,
    "hopper": locomotion.hopper,
    "half-cheetah": locomotion.half_cheetah,
    "inverted-pendulum": locomotion.inverted_pendulum,
    "cartpole-balance": locomotion.cartpole_balance,
    "ant": locomotion.ant,
    "humanoid": locomotion.humanoid,
    "self-play": self_play.stones,
    "digits": classification.digits,
    "mnist": classification.mnist,
    "mnist-low-rank": classification.mnist_low_rank,
    "reverse": classification.reverse,
    "next-word": language.next_word,
    "short-sums": language.short_sums,
    "hyperparameters": hyperparameters.search,
    "rastrigin-cmaes": rastrigin.cma_es,
    "rastrigin-pgpe": rastrigin.pgpe,
    "rastrigin-openes": rastrigin.open_es,
    "rastrigin-ga": rastrigin.ga,
    "rastrigin-simple-es": rastrigin.simple_es,
    "rastrigin-global": rastrigin.annealed,
    "maze-novelty": diversity.maze_novelty,
    "maze-fitness": diversity.maze_fitness,
    "sphere-map-elites": diversity.sphere_map_elites,
    "sphere-cma-mae": diversity.sphere_cma_mae,
    "zdt": diversity.zdt,
    "xor-neat": topology.xor,
    "cartpole-neat": cartpole.neat,
}


def get(name: str, **settings: Any) -> Recipe:
    """Build a recipe.

    Args:
        name: one of `summaries()`.
        settings: `regression` takes a `degree`, `cartpole-memory` a `network`, the mazes a `maze`
            (`"hard"`, `"hard-2011"` or `"medium"`), `zdt` a `number` from 1 to 3, and `short-sums`
            a `model`.

    >>> el.experiments.get("zdt", number=2).options
    {'generations': 250}
    """
    return _RECIPES[checks.one_of("recipe", name, _RECIPES)](**settings)


def summaries() -> dict[str, str]:
    """Return the name of each recipe, and a line about it.

    >>> el.experiments.summaries()["cartpole"]
    'Balance CartPole with a GA.'
    """
    return {name: (build.__doc__ or "").partition("\n")[0] for name, build in _RECIPES.items()}
