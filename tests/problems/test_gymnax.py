import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnax.wrappers.purerl import StickyActionWrapper

import evojax_lab as el
from evojax_lab.accel.episodes import lanes
from evojax_lab.policy.spaces import Head
from tests.helpers import KEY, Memory, gaussian
from tests.problems import oracle
from tests.problems.oracle import dim_of

NETWORK = el.MLP((4,))


def compare(problem, members, stats=None):
    """Score random members on the tuned path and by the oracle, and check that the two agree."""
    evaluator = el.Evaluator(problem)
    population = gaussian(members, dim_of(problem))
    stats = problem.init_stats() if stats is None else stats
    scores, new_stats = evaluator.score_and_update(KEY, population, stats)
    played = [oracle.play(problem, evaluator.solution(row, stats), KEY) for row in population]
    returns = [[episode.total_reward for episode in member] for member in played]
    np.testing.assert_allclose(scores.fitness, np.mean(returns, axis=1), rtol=1e-4, atol=1e-5)
    if problem.behavior == "final_observation":
        finals = [[episode.final_observation for episode in member] for member in played]
        np.testing.assert_allclose(scores.behavior, np.mean(finals, axis=1), rtol=1e-3, atol=1e-3)
    return scores, new_stats, played


@pytest.mark.default_flags
def test_early_ends_time_limits_and_statistics_match_the_oracle():
    problem = el.GymnaxProblem(
        "CartPole-v1",
        NETWORK,
        episodes=3,
        env_params={"max_steps_in_episode": 40},
        normalize_obs=True,
    )
    _, stats, played = compare(problem, 35)
    episodes = [episode for member in played for episode in member]
    lengths = {len(episode.actions) for episode in episodes}
    assert min(lengths) < 16 and max(lengths) == 40 and len(lengths) > 10
    seen = np.concatenate([episode.observations for episode in episodes])
    moments = stats["observations"]
    assert moments["count"] == len(seen)
    np.testing.assert_allclose(moments["mean"], seen.mean(axis=0), atol=1e-5)
    np.testing.assert_allclose(moments["m2"] / len(seen), seen.var(axis=0), rtol=1e-4)

    _, later, again = compare(problem, 35, stats)
    steps = [len(episode.actions) for member in again for episode in member]
    assert later["observations"]["count"] == len(seen) + sum(steps) != 2 * len(seen)


def test_a_wrapper_is_not_bypassed_and_memory_starts_afresh():
    env, _ = gymnax.make("CartPole-v1")
    problem = el.GymnaxProblem(
        StickyActionWrapper(env, 0.7), Memory(), episodes=2, observe=lambda x: x[::2]
    )
    compare(problem, 5)
    with pytest.raises(ValueError, match="resets before the final state"):
        el.GymnaxProblem(problem.env, NETWORK, behavior=lambda state: state.x)


def angle_and_time(state):
    return state.theta, state.time


def test_behavior_of_the_final_state():
    problem = el.GymnaxProblem("CartPole-v1", NETWORK, behavior=angle_and_time)
    scores, _, played = compare(problem, 6)
    expected = [(episode.final_observation[2], len(episode.actions)) for (episode,) in played]
    np.testing.assert_allclose(scores.behavior, expected, atol=1e-4)


def test_nan_outputs_fail_the_member():
    evaluator = el.Evaluator(el.GymnaxProblem("CartPole-v1", NETWORK, behavior=angle_and_time))
    population = gaussian(6, 30)
    population[2, 0] = np.nan
    assert np.flatnonzero(np.isinf(evaluator(KEY, population).fitness)).tolist() == [2]


def test_keys_of_another_generator():
    problem = el.GymnaxProblem("CartPole-v1", NETWORK)
    with jax.default_prng_impl("rbg"):
        for key in KEY, jax.random.key(0):
            assert (
                jax.eval_shape(lambda k: problem.score(k, problem.init(k), {}), key).value.shape
                == ()
            )


def test_behavior_over_the_steps():
    behavior = el.OverSteps(lambda state, action: [action, state.time])
    scores, _, played = compare(el.GymnaxProblem("CartPole-v1", NETWORK, behavior=behavior), 6)
    expected = [(np.mean(x.actions), (len(x.actions) + 1) / 2) for (x,) in played]
    np.testing.assert_allclose(scores.behavior, expected, atol=1e-5)


@pytest.mark.parametrize(("reduce", "expected"), [("sum", 9), ("min", 2), ("max", 4)])
def test_other_reductions(reduce, expected):
    behavior, total = el.OverSteps(lambda state, action: state, reduce), jnp.zeros(1)
    for steps, state in enumerate([3, 4, 2]):
        total = behavior._add(total, steps, state, None)
    assert behavior._finish(total, 3) == expected


def test_x64_with_a_state_that_changes_dtype_and_a_raised_time_limit():
    with jax.enable_x64():
        problem = el.GymnaxProblem("MountainCar-v0", NETWORK, max_steps=230, normalize_obs=True)
        result = el.evolve(el.OpenES(pop_size=4), problem, generations=2, repeats=2)
    assert result.history["mean"].min() < -200
    assert {x.dtype.name for x in jax.tree.leaves(result.solution.params)} == {"float32"}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Lanes are for CPUs.")
def test_small_environments_run_in_lanes(monkeypatch):
    in_lanes, original = set(), lanes.map_lanes
    small = {"CartPole-v1", "Acrobot-v1", "Pendulum-v1", "MountainCar-v0"}
    for name in [*small, "Catch-bsuite"]:
        monkeypatch.setattr(
            lanes, "map_lanes", lambda *args, n=name: in_lanes.add(n) or original(*args)
        )
        problem = el.GymnaxProblem(name, el.MLP())
        evaluation = jax.jit(lambda key, p=problem: p.score(key, p.init(key), {})).lower(KEY)
        assert evaluation.out_info.value.shape == ()
    assert in_lanes == small


def test_continuous_actions_fill_their_box():
    head = Head("box", (3,), low=(0.0, -3e38, 0.0), high=(4.0, 3e38, 3e38))
    np.testing.assert_allclose(head(jnp.array([0.0, 7, 7])), [2, 7, 7])
    np.testing.assert_allclose(head(jnp.array([-50.0, -7, -7])), [0, -7, 0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env": "cartpole"}, ValueError, "Did you mean 'CartPole-v1'"),
        ({"env": gymnax.make("CartPole-v1")}, TypeError, "returns a pair"),
        ({"network": nn.Dense(3)}, ValueError, r"shape \(3,\).*Discrete\(2\)"),
        (
            {"env": "Pendulum-v1", "network": el.MLP(out_features=2)},
            ValueError,
            r"\(2,\).*Box\(1,\)",
        ),
        ({"network": el.MLP}, TypeError, "the class MLP"),
        ({"env_params": {"gravty": 1}}, ValueError, "Did you mean 'gravity'"),
        ({"episodes": 0}, ValueError, "episodes"),
        ({"behavior": "final_obs"}, ValueError, "Did you mean 'final_observation'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        el.GymnaxProblem(**{"env": "CartPole-v1", "network": NETWORK} | arguments)
