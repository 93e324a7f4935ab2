"""Gymnax's other classic control tasks, with 16 hidden units, and Breakout with a CNN."""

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
    """Play Breakout-MinAtar with a CNN."""
    network = el.CNN(channels=(4,), pool_size=1)  # Pooling would blur where the ball is.
    return Recipe(
        el.CRFMNES(pop_size=64, sigma=0.2),
        el.GymnaxProblem("Breakout-MinAtar", network, episodes=4, normalize_obs=True),
        {"generations": 600, "validate_every": 20, "repeats": 8},
        reference=("PPO", 28.0),
        figures=("episode.gif",),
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
