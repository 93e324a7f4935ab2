"""The fused kernel itself, which the other tests can only interpret. They need its GPU."""

import chex
import jax
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel.episodes.gpu import kernel
from evojax_lab.accel.episodes.rollout import may_fuse
from tests.accel.test_kernel import Drift, has_mosaic, scores
from tests.helpers import KEY, gaussian

pytestmark = pytest.mark.skipif(
    not has_mosaic or bool(kernel.device_obstacle(jax.devices()[0])),
    reason="This machine cannot run the kernel.",
)


def with_and_without(problem, count, monkeypatch):
    with may_fuse(True):
        fused = scores(problem, count)
    monkeypatch.setenv("EVOJAX_LAB_PLAIN", "1")
    with jax.default_matmul_precision("highest"):
        return fused, scores(problem, count)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", ""])
def test_short_episodes_equal_the_plain_rollout(name, monkeypatch):
    args, options = (el.MLP(hidden_sizes=(16,)),), {"episodes": 2, "max_steps": 20}
    kind, env = (el.GymnaxProblem, name) if name else (el.EnvironmentProblem, Drift())
    problem = kind(env, *args, **options, normalize_obs=True)
    chex.assert_trees_all_close(*with_and_without(problem, 67, monkeypatch), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_whole_episodes_mostly_equal_the_plain_rollout(name, monkeypatch):
    """Rounding can tip an action, after which a chaotic episode goes its own way."""
    problem = el.GymnaxProblem(name, el.MLP(hidden_sizes=(16,)))
    fused, plain = (x.value for x in with_and_without(problem, 10_000, monkeypatch))
    share = np.isclose(fused, plain, rtol=1e-3).mean()
    print(f"{name}: {share:.2%} of the returns agree")
    assert share > 0.9
    assert fused.mean() == pytest.approx(plain.mean(), rel=2e-3)


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0"])
def test_the_kernel_passes_its_trial(name):
    evaluator = el.Evaluator(el.GymnaxProblem(name, el.MLP(hidden_sizes=(16,))))
    evaluator(KEY, gaussian(300, evaluator.space.dim))
    assert evaluator._bound.traced.may_fuse
