"""Balancing CartPole-v1 with a 4-16-2 network."""

import evojax_lab as el
from evojax_lab.experiments.recipe import Recipe

_SOLVED = ("solved at", 475.0)


def ga() -> Recipe:
    """Balance CartPole with a GA."""
    return _until_it_never_falls(el.GA(pop_size=64, initializer="normal"))


def open_es() -> Recipe:
    """Balance CartPole with OpenES."""
    return _until_it_never_falls(el.OpenES(pop_size=128, sigma=0.3))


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
        {"generations": 30, "target": 475},
        reference=_SOLVED,
        figures=("novelty.png", "episode.gif"),
    )


def _until_it_never_falls(strategy: el.Strategy) -> Recipe:
    # A target of 475 would stop at policies that are as likely to fall short of it as not.
    return Recipe(
        strategy,
        el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes=(16,)), episodes=4),
        {"generations": 300, "target": 500, "repeats": 100},
        reference=_SOLVED,
        figures=("episode.gif",),
    )
