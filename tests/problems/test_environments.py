"""Every gymnax environment that needs no download, against gymnax's own `step`."""

import gymnax
import jax
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.plot.environment import _pictures
from tests.helpers import KEY, gaussian
from tests.problems import oracle
from tests.problems.oracle import dim_of

NAMES = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]
# Other kinds of network, each where it suits.
NETWORKS = {"Breakout-MinAtar": el.CNN(2), "MetaMaze-misc": el.LSTM(3), "Reacher-misc": el.GRU(3)}
DRAWN = (
    "-v0",
    "-v1",
    "MinAtar",
    "Catch-bsuite",
    "Rooms-misc",
    "Maze-misc",
    "Robot-misc",
    "Pong-misc",
)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_returns_equal_those_of_gymnax_and_no_picture_is_empty(name):
    problem = el.GymnaxProblem(name, NETWORKS.get(name, el.MLP(())), max_steps=30, episodes=2)
    evaluator = el.Evaluator(problem, devices=1)
    population = gaussian(4, dim_of(problem))
    scores = evaluator(KEY, population)
    played = [oracle.play(problem, evaluator.solution(row), KEY) for row in population]
    returns, finals = (
        np.mean([[episode[field] for episode in member] for member in played], axis=1)
        for field in (0, 1)
    )
    np.testing.assert_allclose(scores.fitness, returns, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(scores.behavior, finals, rtol=1e-3, atol=1e-3)
    space = problem.env.action_space(problem.env_params)
    assert all(space.contains(action) for action in played[0][0].actions[:3])

    _, state = jax.device_get(problem.env.reset(KEY, problem.env_params))
    pictures = _pictures(problem.env, problem.env_params, [state])
    if name.endswith(DRAWN):
        assert [np.std(picture) > 10 for picture in pictures] == [True]
    else:
        with pytest.raises(ValueError, match=f"{problem.env.name} cannot be drawn"):
            next(pictures)
