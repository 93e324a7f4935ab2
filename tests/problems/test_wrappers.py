"""gymnax's wrappers and users', on an environment whose returns can be counted by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.environments import environment, spaces
from gymnax.wrappers import purerl

import evojax_lab as el
from tests.helpers import KEY

# Its action is the observation, which the environment pays as the reward.
ECHO = {"params": {"Dense_0": {"kernel": np.ones((1, 1), np.float32), "bias": np.zeros(1)}}}


class Clock(environment.Environment):
    """Shows 1, 2, 3, and ends showing 4."""

    default_params = environment.EnvParams(max_steps_in_episode=3)
    scale, is_noisy = 1.0, False

    def reset_env(self, key, params):
        state = environment.EnvState(time=0)
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1)
        reward = action[0] + (jax.random.normal(key) if self.is_noisy else 0)
        return self.get_obs(state), state, reward, False, {}

    def get_obs(self, state, params=None, key=None):
        return self.scale * jnp.array([state.time + 1.0])

    def action_space(self, params):
        return spaces.Box(-np.inf, np.inf, (1,))


def tenfold(method):
    """Return a wrapper that overrides only `method`, and multiplies its observation."""

    def override(self, *args):
        outputs = getattr(self._env, method)(*args)
        return 10 * outputs if method == "get_obs" else (10 * outputs[0], *outputs[1:])

    return type("Tenfold", (purerl.GymnaxWrapper,), {method: override})


class Subclass(Clock):
    def step(self, *args):
        observation, *rest = super().step(*args)
        return 10 * observation, *rest


class Endless(purerl.GymnaxWrapper):
    """Leans on the inner reset to go on."""

    def step(self, *args):
        observation, state, reward, _, _, info = self._env.step(*args)
        return observation, state, reward, False, False, info


class Short(purerl.GymnaxWrapper):
    """Ends at once, and resets by itself."""

    def step(self, key, state, action, params):
        _, _, reward, _, _, info = self._env.step(key, state, action, params)
        return *self._env.reset(key, params), reward, True, False, info


class Bounded(purerl.GymnaxWrapper):
    def action_space(self, params):
        return spaces.Box(-np.inf, 2, (1,))


def played(problem):
    evaluation = jax.jit(lambda: problem.score(KEY, ECHO, {}))()
    return evaluation.value.item(), evaluation.behavior.item()


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (tenfold("step")(Clock()), (51, 40)),
        (tenfold("step_env")(Clock()), (51, 40)),
        (tenfold("reset")(Clock()), (15, 4)),
        (tenfold("reset_env")(Clock()), (15, 4)),
        (tenfold("get_obs")(Clock()), (60, 40)),
        (purerl.LogWrapper(tenfold("step_env")(Clock())), (51, 40)),
        (tenfold("get_obs")(purerl.FlattenObservationWrapper(Clock())), (60, 40)),
        (tenfold("get_obs")(tenfold("step_env")(tenfold("get_obs")(Clock()))), (5100, 4000)),
        (purerl.LogWrapper(tenfold("step")(Clock())), (51, 40)),
        (Subclass(), (51, 40)),
        (Short(Clock()), (1, 2)),
        (Bounded(Clock()), (5, 4)),
    ],
)
def test_a_wrapper_applies_whatever_it_overrides(env, expected):
    assert played(el.GymnaxProblem(env, el.MLP(()))) == expected


def test_a_wrapper_still_gets_the_inner_reset():
    problem = el.GymnaxProblem(Endless(Clock()), el.MLP(()))
    problem.max_steps = 5
    assert played(problem)[0] == 1 + 2 + 3 + 1 + 2


@pytest.mark.parametrize("wrap", [lambda env: env, purerl.LogWrapper])
def test_a_changed_environment_is_seen(wrap):
    clock = Clock()
    problem = el.GymnaxProblem(wrap(clock), el.MLP(()))
    problem.env.reset(KEY, problem.env_params)  # JAX now has a trace of this instance.
    assert played(problem) == (6, 4)
    clock.scale = 2.0
    assert played(problem) == (12, 8)


def test_stochastic_follows_the_environment_unless_it_is_set():
    problem = el.GymnaxProblem(Clock(), el.MLP(()))
    assert not problem.stochastic
    problem.env.is_noisy = True
    assert problem.stochastic
    problem.stochastic = False
    assert not problem.stochastic


def test_problems_share_nothing_that_can_change():
    gravity = np.array(9.8)
    first, second = (
        el.GymnaxProblem("CartPole-v1", el.MLP(()), env_params={"gravity": gravity})
        for _ in range(2)
    )
    gravity[()] = 0
    assert first.env is not second.env and first.env_params.gravity == 9.8
