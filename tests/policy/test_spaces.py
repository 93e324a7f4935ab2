"""Observations with parts, masks, and the decoding of actions."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY
from tests.problems.games import Shop

VECTOR = el.Box(-1, 1, (2,))


class Echo(nn.Module):
    """Gives its params, whatever it sees."""

    out_features: int | None = None

    @nn.compact
    def __call__(self, x):
        return self.param("outputs", nn.initializers.zeros, (self.out_features,))


def acting(space, outputs, seen=VECTOR, **options):
    params = {"params": {"outputs": np.float32(outputs)}}
    return el.Solution(params, None, el.Policy(Echo(), seen, space, **options))


def draws(agent, observation=(0, 0)):
    def one(key):
        return agent.step(agent.step(agent.initial_carry(key), observation)[0], observation)[1]

    return np.asarray(jax.jit(jax.vmap(one))(jax.random.split(KEY, 20_000)))


def test_parts_are_joined_as_gymnasium_flattens_them_and_only_plain_numbers_are_normalised():
    policy = el.Policy(el.MLP(()), Shop.observation_space, Shop.action_space, normalize_obs=True)
    seen = Shop().reset(seed=1)[0]
    flat = np.concatenate(
        [gymnasium.spaces.flatten(Shop.observation_space[x], seen[x]) for x in ("day", "goods")]
    )
    np.testing.assert_allclose(policy._see(seen), flat)
    moments = {"count": 1.0, "mean": np.full(9, 3, "f4"), "m2": np.full(9, 4, "f4")}
    bare = policy._replace(network=Identity(), head=el.policy.spaces.Head("raw", (9,)))
    given = bare.step({"params": {}}, {"observations": moments}, None, seen)[1]
    np.testing.assert_allclose(given, np.r_[flat[:3], (flat[3:5] - 3) / 2, flat[5:]])


class Identity(nn.Module):
    def __call__(self, x):
        return x


def test_a_lone_discrete_observation_is_one_hot_unless_a_module_of_ones_own_takes_it():
    def inputs(network, **options):
        return el.GymnaxProblem("FrozenLake-misc", network, **options).policy.input_shape

    assert (inputs(el.MLP()), inputs(el.MLP(), one_hot=False)) == ((16,), ())
    assert (inputs(Echo()), inputs(Echo(), one_hot=True)) == ((), (16,))
    with pytest.raises(ValueError, match="observation is \\[5\\]"):
        acting(el.Discrete(2), [0, 1], el.Discrete(5), one_hot=True)(5)
    with pytest.raises(ValueError, match="the limit"):
        el.Policy(el.MLP(), el.Discrete(10**9), el.Discrete(2), one_hot=True)


def test_an_image_beside_a_mask_keeps_its_shape():
    seen = {"board": el.Box(0, 1, (3, 3, 2)), "action_mask": el.MultiBinary(9)}
    assert el.Policy(el.CNN(), seen, el.Discrete(9)).input_shape == (3, 3, 2)
    with pytest.raises(ValueError, match="has 9 entries"):
        el.Policy(el.CNN(), seen, el.Discrete(8))


@pytest.mark.parametrize(
    "space, outputs, mask, free, masked",
    [
        (el.Discrete(3), [-np.inf, 5, -np.inf], [0, 0, 1], 1, 2),
        (el.MultiDiscrete([[3], [2]]), [1, 2, 3, 9, 8], [1, 1, 0, 0, 1], [[2], [0]], [[1], [1]]),
        (el.MultiBinary(3), [1, -1, 2], [1, 1, 0], [1, 0, 1], [1, 0, 0]),
    ],
)
def test_choices_follow_the_outputs_and_the_mask_and_nan_fails(space, outputs, mask, free, masked):
    assert acting(space, outputs)([0, 0]).tolist() == free
    seen = {"x": VECTOR, "action_mask": el.MultiBinary(len(mask))}
    agent = acting(space, outputs, seen)
    assert agent({"x": [0, 0], "action_mask": mask}).tolist() == masked
    broken = acting(space, np.full(len(mask), np.nan), seen)({"x": [0, 0], "action_mask": mask})
    assert agent._policy.failed(broken) and not agent._policy.failed(np.array(masked))
    with pytest.raises(ValueError, match="observation\\['action_mask'\\], which is missing"):
        agent({"x": [0, 0]})


def test_clipped_actions_are_the_outputs_inside_the_box():
    assert acting(el.Box(-1, 2, (3,)), [-5, 1.5, 5], clip_actions=True)([0, 0]).tolist() == [
        -1,
        1.5,
        2,
    ]
    assert acting(el.Box(0, 9, (2,), int), [3.4, 20], clip_actions=True)([0, 0]).tolist() == [3, 9]


def test_actions_stay_inside_a_box_of_float64():
    space = gymnasium.spaces.Box(-0.1, 0.1, (2,), np.float64)
    assert space.contains(acting(space, [-99, 99])([0, 0]))


def test_sampled_actions_have_the_distribution_of_their_outputs():
    seen = {"x": VECTOR, "action_mask": el.MultiBinary(3)}
    agent = acting(el.Discrete(3), np.log([1, 3, 9]), seen, sample_actions=True)
    chosen = draws(agent, {"x": jnp.zeros(2), "action_mask": jnp.array([1, 1, 0])})
    assert np.bincount(chosen) / len(chosen) == pytest.approx([0.25, 0.75], abs=0.01)
    switches = acting(el.MultiBinary(2), [0, np.log(4)], sample_actions=True)
    assert draws(switches).mean(axis=0) == pytest.approx([0.5, 0.8], abs=0.01)
    agent = acting(el.Box(-99, 99, (1,)), [2, np.log(3)], sample_actions=True, clip_actions=True)
    assert (draws(agent).mean(), draws(agent).std()) == pytest.approx((2, 3), abs=0.06)
    assert len({agent.step(agent.initial_carry(), [0, 0])[1].item() for _ in range(3)}) == 3
    with pytest.raises(TypeError, match="initial_carry"):
        agent([0, 0])


def test_a_file_keeps_the_decoding_and_a_problem_with_another_is_refused(tmp_path):
    options = {"clip_actions": True, "sample_actions": True}
    problem = el.GymnaxProblem("Pendulum-v1", el.MLP(()), **options)
    el.Solution(problem.init(KEY), None, problem.policy).save(tmp_path / "agent")
    assert el.load(tmp_path / "agent")._policy == problem.policy
    with pytest.raises(ValueError, match="clip_actions=True"):
        el.evaluate(
            el.GymnaxProblem("Pendulum-v1", problem.network.clone(), sample_actions=True),
            el.load(tmp_path / "agent"),
        )
