"""Balancing CartPole-v1."""

import dataclasses
from typing import Any

import flax.linen as nn
from jax import Array

import evojax_lab as el
from evojax_lab.experiments.recipe import Recipe

_SOLVED = ("solved at", 475.0)


def ga() -> Recipe:
    """Balance CartPole with a GA."""
    return _until_it_never_falls(el.GA(pop_size=64, initializer="normal"), el.MLP((16,)))


def open_es() -> Recipe:
    """Balance CartPole with OpenES."""
    return _until_it_never_falls(el.OpenES(pop_size=128, sigma=0.3), el.MLP((16,)))


def novelty() -> Recipe:
    """Find a CartPole policy by novelty alone: return is never selected on."""
    inner = el.GA(
        pop_size=20,
        parent_fraction=0.2,
        crossover="none",
        sigma=0.1,
        num_elites=0,
        initializer="normal",
    )
    return Recipe(
        el.NoveltySearch(inner, num_neighbors=3),
        el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes=(16,))),
        {"generations": 30, "target": 475, "validate_every": 10},
        reference=_SOLVED,
        figures=("novelty.png", "episode.gif"),
    )


def memory(network: nn.Module | None = None) -> Recipe:
    """Balance CartPole with a GRU that sees neither velocity."""
    network = el.GRU(hidden_sizes=(8,)) if network is None else network
    strategy = el.OpenES(sigma=0.1, learning_rate=0.03)
    return _until_it_never_falls(strategy, network, observe=_positions, normalize_obs=True)


def neat() -> Recipe:
    """Balance CartPole with a network that NEAT grows."""
    recipe = _until_it_never_falls(el.NEAT(), el.NEATNetwork())
    return dataclasses.replace(recipe, figures=("network.png", *recipe.figures))


def _positions(observation: Array) -> Array:
    return observation[::2]


def _until_it_never_falls(strategy: el.Strategy, network: nn.Module, **options: Any) -> Recipe:
    # A target of 475 would stop at policies that are as likely to fall short of it as not.
    return Recipe(
        strategy,
        el.GymnaxProblem("CartPole-v1", network, episodes=4, **options),
        {"generations": 300, "target": 500, "repeats": 100},
        reference=_SOLVED,
        figures=("episode.gif",),
    )
