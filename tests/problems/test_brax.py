"""Brax and MuJoCo Playground, beside their own `reset` and `step`."""

import logging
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


def stopwatch(observe=lambda time: time[None], **attributes):
    """Return an environment of Brax that pays 1 for each step of the simulator."""
    from brax import envs

    class Stopwatch(envs.Env):
        observation_size, action_size, backend = 1, 1, "none"

        def reset(self, rng):
            zero = jnp.zeros(())
            return envs.State(zero, observe(zero), zero, zero)

        def step(self, state, action):
            time = state.pipeline_state + 1
            length = getattr(self, "_config", {}).get("episode_length", jnp.inf)
            is_over = jnp.float32(time >= length)
            return envs.State(time, observe(time), jnp.ones(()), is_over, info=state.info)

    return type("Stopwatch", (Stopwatch,), attributes)()


def actions_and_steps(env, **options):
    problem = el.BraxProblem(env, el.MLP(()), **options)
    evaluation = jax.jit(lambda: problem.score(KEY, problem.init(KEY), {}))()
    return evaluation.steps, evaluation.value


@pytest.mark.slow
def test_limits_and_repeats_are_obeyed_wherever_they_stand():
    from brax.envs import training

    wrapped = training.wrap(stopwatch(), episode_length=12, action_repeat=2)
    assert actions_and_steps(wrapped, max_steps=20) == (20, 40)
    assert wrapped.episode_length == 12
    assert actions_and_steps(training.wrap(wrapped, 6, action_repeat=3), max_steps=4) == (4, 24)

    config = {"episode_length": 12, "action_repeat": 4}
    configured = stopwatch(_config=config)
    assert actions_and_steps(configured) == (3, 12)
    assert actions_and_steps(configured, max_steps=5) == (5, 20)
    assert actions_and_steps(training.wrap(configured, 12, action_repeat=2)) == (6, 12)
    assert config["episode_length"] == 12
    assert el.BraxProblem("fast", el.MLP(), env_kwargs=config).max_steps == 3


@pytest.mark.slow
def test_a_policy_sees_only_the_state_unless_observe_says_otherwise():
    env = stopwatch(lambda time: {"state": jnp.ones(2) * time, "privileged_state": jnp.ones(5)})
    problem = el.BraxProblem(env, el.MLP(()))
    assert problem.policy.input_shape == (2,)
    assert el.Solution(problem.init(KEY), None, problem.policy)(env.reset(KEY).obs).shape == (1,)
    assert el.BraxProblem(env, el.MLP(()), observe=lambda x: x).policy.input_shape == (7,)


@pytest.mark.slow
def test_playground_repeats_actions_as_configured_and_warp_is_refused(monkeypatch):
    from mujoco_playground import registry

    monkeypatch.setattr(logging.root, "handlers", [])  # MJX logs through absl, which adds one.
    problem = el.BraxProblem("PendulumSwingup", el.MLP(()), env_kwargs={"action_repeat": 4})
    assert problem.max_steps == 250
    env = problem._environment()
    elapsed = jax.jit(lambda: env.step(KEY, env.reset(KEY)[1], jnp.zeros(1))[1].data.time)
    assert elapsed() == pytest.approx(0.08)
    assert not logging.root.handlers
    with pytest.raises(ValueError, match='impl="jax"'):
        el.BraxProblem(registry.load("PendulumSwingup"), el.MLP(()))


@pytest.mark.slow
def test_a_field_that_the_back_end_does_not_read_is_refused():
    with pytest.raises(ValueError, match=r"'opt\.gravity'.*no effect.*'gravity'"):
        el.BraxProblem(
            "inverted_pendulum",
            el.MLP(()),
            env_kwargs={"backend": "spring"},
            env_params={"opt.gravity": [0, 0, -1]},
        )
