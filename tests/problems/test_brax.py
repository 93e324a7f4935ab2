"""Brax and MuJoCo Playground, beside their own `reset` and `step`."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, gaussian

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")


def plain_returns(problem, rows, env):
    layout, key = el.Evaluator(problem), jax.random.fold_in(jax.random.split(KEY, 1)[0], 0)
    step, first, returns = jax.jit(env.step), jax.jit(env.reset)(key), []
    for row in rows:
        agent, state, rewards = layout.solution(row), first, []
        while not state.done and len(rewards) < problem.max_steps:
            state = step(state, agent(state.obs))
            rewards.append(state.reward)
        returns.append(sum(rewards))
    return returns


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, settings", [("inverted_pendulum", {"backend": "generalized"}), ("CartpoleBalance", None)]
)
def test_returns_are_those_of_the_simulator_with_its_model_changed(name, settings):
    gravity = {"gravity" if settings else "opt.gravity": [0, 0, -30]}
    problem = el.BraxProblem(name, el.MLP(()), env_kwargs=settings, env_params=gravity)
    assert problem.max_steps == 1000
    problem.max_steps, evaluator = 30, el.Evaluator(problem, devices=1)
    rows, holder = gaussian(3, evaluator.space.dim), "sys" if settings else "_mjx_model"
    found = evaluator(KEY, rows).fitness
    changes = {path: jnp.array(x, float) for path, x in gravity.items()}
    setattr(problem.env, holder, getattr(problem.env, holder).tree_replace(changes))
    np.testing.assert_allclose(found, plain_returns(problem, rows, problem.env), rtol=1e-3)
    assert len(set(found.tolist())) > 1


@pytest.mark.slow
def test_training_wrappers_are_taken_off_but_for_the_time_limit(tmp_path):
    from brax import envs

    problem = el.BraxProblem(envs.create("fast", 20, action_repeat=2, batch_size=4), el.MLP(()))
    result = el.evolve(el.GA(pop_size=8), problem, generations=2, repeats=1)
    assert result.history["steps"].tolist() == [80, 160] and result.value > 0
    with pytest.raises(ValueError, match="cannot be drawn"):
        el.plot.episode(problem, result, tmp_path / "a.gif")
    with pytest.raises(ValueError, match="Did you mean 'humanoid'"):
        el.BraxProblem("humanod", el.MLP())
    with pytest.raises(ValueError, match="Unknown key of env_params 'gravity'"):
        el.BraxProblem("fast", el.MLP(), env_params=lambda key: {"gravity": 1})


def test_a_missing_extra_or_another_object_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "brax", None)
    with pytest.raises(ImportError, match=r"evojax-lab\[brax\]"):
        el.BraxProblem("ant", el.MLP())
    with pytest.raises(TypeError, match="GymnaxProblem"):
        el.BraxProblem(object(), el.MLP())
