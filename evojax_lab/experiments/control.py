"""Gymnax's other classic control tasks, with 16 hidden units, and Breakout from its pixels."""

import dataclasses

import evojax_lab as el
from evojax_lab.experiments.recipe import Recipe


def acrobot() -> Recipe:
    """Swing Acrobot up with OpenES."""
    return _recipe("Acrobot-v1", el.OpenES(), episodes=4, generations=300, goal=-80)


def pendulum() -> Recipe:
    """Swing Pendulum up and hold it, with OpenES."""
    # With less noise at first, many seeds settle on spinning the pendulum round.
    strategy = el.OpenES(sigma=0.7, sigma_decay=0.997, learning_rate=0.15)
    return _recipe("Pendulum-v1", strategy, episodes=16, generations=800, goal=-150)


def mountain_car() -> Recipe:
    """Drive MountainCar up the hill with OpenES."""
    return _recipe("MountainCar-v0", el.OpenES(sigma=0.5), episodes=4, generations=300, goal=-105)


def mountain_car_continuous() -> Recipe:
    """Drive MountainCarContinuous up the hill on little fuel, with OpenES."""
    strategy = el.OpenES(sigma=0.5)
    return _recipe("MountainCarContinuous-v0", strategy, episodes=2, generations=150, goal=93)


def breakout() -> Recipe:
    """Play Breakout-MinAtar from its pixels."""
    # Normalised, a pixel that is seldom lit is a large input. So its weights act as a table of what
    # to do there, which a step can change without harm to the rest.
    return Recipe(
        el.OpenES(pop_size=1024, sigma=0.5, learning_rate=0.2),
        el.GymnaxProblem("Breakout-MinAtar", el.MLP(()), normalize_obs=True),
        {"generations": 500, "validate_every": 20, "repeats": 16},
        reference=("PPO", 28.0),
        figures=("episode.gif",),
    )


def breakout_cnn() -> Recipe:
    """Play Breakout-MinAtar with a CNN."""
    network = el.CNN(channels=(4,), pool_size=1)  # Pooling would blur where the ball is.
    return dataclasses.replace(
        breakout(),
        strategy=el.CRFMNES(pop_size=64, sigma=0.2),
        problem=el.GymnaxProblem("Breakout-MinAtar", network, episodes=4, normalize_obs=True),
        options={"generations": 600, "validate_every": 20, "repeats": 8},
    )


def _recipe(
    env: str, strategy: el.Strategy, *, episodes: int, generations: int, goal: float
) -> Recipe:
    # No target: returns vary so much between starts that a run would stop on a lucky validation.
    return Recipe(
        strategy,
        el.GymnaxProblem(env, el.MLP(hidden_sizes=(16,)), episodes=episodes, normalize_obs=True),
        {"generations": generations, "validate_every": 50, "repeats": 128},
        reference=("goal", float(goal)),
        figures=("episode.gif",),
    )
