"""Every gymnax environment that needs no download, against gymnax's own `step`."""

import gymnax
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, gaussian
from tests.problems import oracle

NAMES = [name for name in gymnax.registered_envs if name != "MNISTBandit-bsuite"]
# Other kinds of network, each where it suits.
NETWORKS = {"Breakout-MinAtar": el.CNN(2), "MetaMaze-misc": el.LSTM(3), "Reacher-misc": el.GRU(3)}


@pytest.mark.parametrize("name", NAMES)
def test_returns_equal_those_of_gymnax(name):
    problem = el.GymnaxProblem(name, NETWORKS.get(name, el.MLP(())), max_steps=30, episodes=2)
    evaluator = el.Evaluator(problem, devices=1)
    population = gaussian(4, evaluator._task.layout.dim)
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
