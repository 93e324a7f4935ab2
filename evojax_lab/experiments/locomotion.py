"""MuJoCo's tasks in Gymnasium, with linear policies; and those of Brax and Playground."""

from typing import Any

import jax
import numpy as np

import evojax_lab as el
from evojax_lab.experiments.recipe import Recipe


def swimmer() -> Recipe:
    """Swim with a linear policy, in Gymnasium's MuJoCo."""
    # With the paper's sigma of 0.01, the search settles on one stroke, and no gait.
    strategy = el.ARS(pop_size=8, sigma=0.3, learning_rate=0.2)
    return _linear("Swimmer-v5", strategy, 325, {"validate_every": 10, "repeats": 4, "target": 335})


def hopper() -> Recipe:
    """Hop with a linear policy, in Gymnasium's MuJoCo."""
    options = {"target": 3200, "max_evaluations": 6000}
    strategy = el.CMAES(sigma=0.1)
    return _linear(
        "Hopper-v5", strategy, 3120, options, normalize_obs=True, reward_shaping=_no_bonus
    )


def half_cheetah() -> Recipe:
    """Run with a linear policy, in Gymnasium's MuJoCo."""
    strategy = el.ARS(pop_size=64, parent_fraction=0.125, sigma=0.03, learning_rate=0.02)
    options = {"validate_every": 5, "repeats": 8, "target": 3700}
    return _linear("HalfCheetah-v5", strategy, 3430, options, normalize_obs=True)


def inverted_pendulum() -> Recipe:
    """Balance Brax's inverted pendulum."""
    problem = el.BraxProblem("inverted_pendulum", el.MLP(()), env_kwargs={"backend": "spring"})
    return _on_device(el.CMAES(pop_size=32), problem, 100, ("solved at", 950.0), target=1000)


def cartpole_balance() -> Recipe:
    """Balance MuJoCo Playground's cart-pole."""
    problem = el.BraxProblem("CartpoleBalance", el.MLP(()))
    return _on_device(el.CMAES(pop_size=32), problem, 100, ("solved at", 950.0), target=980)


def ant() -> Recipe:
    """Walk Brax's ant. It is for an accelerator."""
    return _for_an_accelerator("ant", generations=150)


def humanoid() -> Recipe:
    """Walk Brax's humanoid. It is for an accelerator, and has not been trained."""
    return _for_an_accelerator("humanoid", generations=500)


def _no_bonus(reward: float, observation: Any, action: Any) -> float:
    """With a point for each step alive, the search learns to stand still."""
    return reward - 1


def _linear(
    env: str, strategy: el.Strategy, threshold: float, options: dict[str, Any], **settings: Any
) -> Recipe:
    """The protocol of Mania et al. (2018): weights that start at zero, and clipped actions."""
    problem = el.GymnasiumProblem(env, el.MLP(()), clip_actions=True, **settings)
    shapes = jax.eval_shape(problem.init, jax.random.key(0))
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
    options = {"init": zeros, "max_evaluations": 4000} | options
    return Recipe(strategy, problem, options, ("threshold", float(threshold)), ("episode.gif",))


def _on_device(
    strategy: el.Strategy, problem: el.Problem, generations: int, reference: Any, **options: Any
) -> Recipe:
    options = {"generations": generations, "validate_every": 5, "repeats": 16} | options
    return Recipe(strategy, problem, options, reference, ("episode.gif",))


def _for_an_accelerator(env: str, generations: int) -> Recipe:
    network = el.MLP((32, 32))
    problem = el.BraxProblem(env, network, env_kwargs={"backend": "spring"}, normalize_obs=True)
    strategy = el.OpenES(pop_size=4096, sigma=0.04, learning_rate=0.02)
    # On a GPU, a validation of a few episodes takes nearly as long as a generation of thousands.
    return _on_device(strategy, problem, generations, None, validate_every=25)
