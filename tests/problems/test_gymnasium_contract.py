"""What Gymnasium lets a user pass is honoured, or refused by name."""

import concurrent.futures as futures

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import evojax_lab as el
from tests.helpers import KEY
from tests.problems.games import Slide

HERE = futures.ThreadPoolExecutor(1)


def problem_of(env, **options):
    return el.GymnasiumProblem(env, el.MLP(()), **{"max_steps": 6, "executor": HERE} | options)


def first_score(problem):
    evaluator = el.Evaluator(problem)
    return evaluator(KEY, np.zeros((1, evaluator.space.dim))).fitness


class Tiring(Slide):
    """Pays less in each episode."""

    age = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.age += 1
        return observation, reward - self.age, *rest


class TiringAtRandom(Tiring):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=np.random.randint(1000))


class OwnGenerator(Slide):
    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(self.rng.integers(1000)))


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_running_statistics_are_refused_and_frozen_ones_are_not(wrapper):
    env = wrapper(Slide())
    with pytest.raises(ValueError, match=f"{wrapper.__name__} keeps.*normalize_obs=True"):
        problem_of(wrappers.ClipAction(env))
    env.update_running_mean = False
    assert np.isfinite(first_score(problem_of(env)))


@pytest.mark.parametrize("env", [Tiring, TiringAtRandom, OwnGenerator])
def test_any_other_memory_of_earlier_episodes_is_refused(env):
    np.random.seed(5)
    problem = problem_of(env)
    with pytest.raises(ValueError, match="keeps state from one episode to the next"):
        first_score(problem)


def test_wrappers_that_forget_at_a_reset_and_unseeded_draws_are_accepted():
    def wrapped():
        env = wrappers.TimeLimit(Slide(), 5)
        env = wrappers.MaxAndSkipObservation(wrappers.StickyAction(env, 0.5), 2)
        env = wrappers.TimeAwareObservation(wrappers.DelayObservation(env, 1))
        env = wrappers.FlattenObservation(wrappers.FrameStackObservation(env, 2))
        return wrappers.RecordEpisodeStatistics(wrappers.Autoreset(env))

    assert np.isfinite(first_score(problem_of(wrapped)))
    assert np.isfinite(first_score(problem_of(lambda: OwnGenerator(seed=None))))


def test_scoring_leaves_the_global_generator_alone():
    np.random.seed(5)
    first_score(problem_of(Slide))
    assert np.random.random() == np.random.RandomState(5).random()


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 200, (2,), np.uint8),
        spaces.Box(0, 1, (2,), bool),
        spaces.Box(-0.1, 0.1, (2,), np.float16),
        spaces.Box(-0.1, 0.1, (2,), np.float64),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([3, 2], dtype=np.int16),
        spaces.MultiBinary(2),
    ],
    ids=repr,
)
def test_an_agent_acts_in_the_dtype_of_its_space(space, tmp_path):
    policy = el.Policy(el.MLP(()), Slide.observation_space, space)
    el.Solution(policy.init(KEY), None, policy).save(tmp_path / "agent")
    agent = el.load(tmp_path / "agent")
    seen = np.float32([9, -9])
    for action in agent(seen), agent.step(None, seen)[1]:
        assert action.dtype == space.dtype and space.contains(action)
    assert jax.eval_shape(agent, seen).dtype == jax.dtypes.canonicalize_dtype(space.dtype)


def test_a_failed_action_does_not_become_a_legal_one_in_a_narrow_dtype():
    space = spaces.Box(0, 9, (1,), np.int8)
    policy = el.Policy(el.MLP(()), Slide.observation_space, space)
    assert not space.contains(el.Solution(policy.init(KEY), None, policy)([np.nan, 0]))


def test_an_observation_that_its_integer_space_would_cut_is_refused():
    cut = type("Cut", (Slide,), {"observation_space": spaces.Box(-9, 9, (2,), np.int64)})
    with pytest.raises(el.EvolutionError, match="Declare a Box of floats"):
        first_score(problem_of(cut))


def test_a_spec_and_the_limit_in_env_kwargs_are_obeyed():
    spec = gymnasium.make("MountainCar-v0", max_episode_steps=4).spec
    assert first_score(problem_of(spec, max_steps=None)) == -4
    limit = {"max_episode_steps": 3}
    assert problem_of("MountainCar-v0", env_kwargs=limit, max_steps=None).max_steps == 3
    with pytest.raises(ValueError, match="Give only one"):
        problem_of("MountainCar-v0", env_kwargs=limit)


def test_a_heavier_cart_is_heavier_in_every_term():
    def final(env_params):
        problem = problem_of("CartPole-v1", env_params=env_params)
        return el.Evaluator(problem)(KEY, np.zeros((1, 10))).behavior

    heavy = {"masscart": 9.0, "masspole": 1.0, "length": 2.0}
    np.testing.assert_array_equal(
        final(heavy), final(heavy | {"total_mass": 10.0, "polemass_length": 2.0})
    )


class Lever(Slide):
    def __init__(self):
        super().__init__()
        self.arm = 1.0
        self.goal = 2 * self.arm


def test_env_params_that_no_episode_would_notice_are_refused():
    with pytest.raises(ValueError, match=r"'arm'.*no code reads it.*env_kwargs"):
        problem_of(Lever, env_params={"arm": 2.0})
    with pytest.raises(ValueError, match=r"'desc'.*no code reads it"):
        first_score(problem_of("FrozenLake-v1").with_env_params({"desc": np.zeros((4, 4), "c")}))
    with pytest.raises(ValueError, match=r"'time'.*reset overwrites it"):
        problem_of(type("Timed", (Slide,), {"time": 0}), env_params={"time": 3})
    problem_of(Lever, env_params={"goal": 2.0, "lasts": 99})
