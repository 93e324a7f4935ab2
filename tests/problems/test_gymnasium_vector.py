"""A vector environment scores as single ones do, however it resets and however wide it is."""

import concurrent.futures as futures
import contextlib
import functools

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers import vector as wrappers
from PIL import Image

import evojax_lab as el
from evojax_lab.problems.envs.gymnasium import scorer
from tests.helpers import KEY, gaussian
from tests.lasting import assert_resumes
from tests.problems.games import Shop, Slide

HERE = futures.ThreadPoolExecutor(1)
MODES = list(AutoresetMode)
SMALL = {"repeats": 2, "validate_every": 3}


def sync(env=Slide, size=4, mode=AutoresetMode.NEXT_STEP, **options):
    return SyncVectorEnv([env] * size, autoreset_mode=mode, **options)


def evaluated(env, network=None, count=7, **options):
    """Return all that a generation gives: values, behaviours, metrics and statistics."""
    problem = el.GymnasiumProblem(env, network or el.MLP(()), **{"max_steps": 12} | options)
    params = jax.vmap(problem.init)(jax.random.split(KEY, count))
    params = jax.tree.map(lambda x: gaussian(count, x[0].size).reshape(x.shape), params)
    return problem.in_search(0).score_batch(KEY, params, problem.init_stats())


def assert_alike(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


EVERYTHING = {
    "network": el.GRU((3,)),
    "episodes": 2,
    "normalize_obs": True,
    "sample_actions": True,
    "metrics": lambda observation, info: {"x": info["x"], "time": observation[1]},
}


@functools.cache
def in_single_environments():
    expected = evaluated(Slide, executor=HERE, **EVERYTHING)
    assert len(set(np.ravel(expected.steps))) > 2
    return expected


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [1, 4, 20])
def test_every_mode_and_width_scores_as_single_environments_do(mode, size):
    found = evaluated(lambda: sync(size=size, mode=mode, copy=False), **EVERYTHING)
    assert_alike(found, in_single_environments())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", MODES)
def test_an_async_environment_is_used_as_it_is_and_left_open(mode):
    with contextlib.closing(AsyncVectorEnv([Slide] * 3, autoreset_mode=mode)) as envs:
        assert_alike(evaluated(envs, **EVERYTHING), in_single_environments())
        assert not envs.closed


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_async_environment_that_would_reset_twice_is_refused():
    envs = AsyncVectorEnv([Slide], shared_memory=False)
    with contextlib.closing(envs), pytest.raises(ValueError, match="shared_memory=True"):
        el.GymnasiumProblem(envs, el.MLP())


@pytest.mark.parametrize("mode", MODES)
def test_a_shaped_search_is_that_of_single_environments(mode):
    def history(env, **options):
        problem = el.GymnasiumProblem(
            env,
            el.MLP(()),
            max_steps=12,
            reward_shaping=lambda reward, observation, action, info: reward + info["x"] * action[0],
            behavior=el.OverSteps(lambda observation, action: observation, "min"),
            **options,
        )
        strategy = el.NoveltySearch(el.GA(pop_size=6, sigma=2.0), num_neighbors=2)
        result = el.evolve(strategy, problem, generations=3, **SMALL)
        return [result.value, result.history["mean"], result.history["steps"]]

    assert_alike(history(sync(mode=mode)), history(Slide, executor=HERE))


class Doors(gymnasium.Env):
    """Actions with parts, of which one is masked anew in each step. A wrong door is an error."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Dict(door=spaces.Discrete(3), push=spaces.Box(0, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._lock()

    def step(self, action):
        assert self.action_space.contains(action) and action["door"] != self.locked
        observation, info = self._lock()
        return observation, action["door"] + action["push"][0], observation == 0, False, info

    def _lock(self):
        self.locked = self.np_random.integers(3)
        return self.locked, {"action_mask": {"door": np.int8(np.arange(3) != self.locked)}}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env, options", [(Doors, {"mask_in_info": True}), (Shop, {})])
def test_parts_and_masks_hold_in_idle_sub_environments_too(env, options, mode):
    options = options | {"episodes": 3}
    expected = evaluated(env, executor=HERE, **options)
    assert_alike(evaluated(sync(env, 5, mode), **options), expected)


def test_vector_wrappers_apply():
    envs = wrappers.DictInfoToList(wrappers.TransformReward(sync(), lambda reward: 2 * reward))
    assert_alike(evaluated(envs, **EVERYTHING).value, 2 * in_single_environments().value)


class Timers(VectorEnv):
    """Written as arrays. An episode lasts for 1 to 5 steps, each of which pays that length."""

    single_observation_space = spaces.Box(0, 5, (2,))
    single_action_space = spaces.Discrete(2)
    num_envs = 4

    def __init__(self, mode, is_seeded=True, obeys_mask=True):
        self.metadata = {"autoreset_mode": mode}
        self.is_seeded = is_seeded
        self.obeys_mask = obeys_mask
        self.rng = np.random.default_rng(0)
        self.state = np.zeros((4, 2), np.float32)  # the length, and the time
        self.ended = np.zeros(4, bool)
        self.lengths = []  # of the episodes that each full reset began

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.is_seeded:
            self.rng = np.random.default_rng(int(seed))
        self._restart(options["reset_mask"] if options and self.obeys_mask else np.ones(4, bool))
        if not options:
            self.lengths.append(self.state[:, 0].copy())
        return self.state, {}

    def step(self, actions):
        mode = self.metadata["autoreset_mode"]
        assert mode is AutoresetMode.NEXT_STEP or not self.ended.any()
        self.state[:, 1] += 1
        self._restart(self.ended.copy())
        rewards = self.state[:, 0].copy()
        self.ended = self.state[:, 1] == self.state[:, 0]
        ended = self.ended.copy()
        info = {}
        if mode is AutoresetMode.SAME_STEP:
            info = {"final_obs": self.state.copy(), "_final_obs": ended}
            self._restart(ended)
        return self.state, rewards, ended, np.zeros(4, bool), info

    def _restart(self, mask):
        self.state[mask] = np.stack([self.rng.integers(1, 6, 4), np.zeros(4)], axis=1)[mask]
        self.ended[mask] = False

    def scored_lengths(self):
        """Return those of the last 7 episodes. In the next-step mode, a wave resets twice."""
        stride = 2 if self.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP else 1
        return np.concatenate([self.lengths[-1 - stride], self.lengths[-1]])[:7]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_native_environment_scores_one_whole_episode_in_each_row(mode, is_seeded):
    envs = Timers(mode, is_seeded)
    found = evaluated(lambda: envs)
    lengths = envs.scored_lengths()
    assert len(set(lengths)) > 1
    np.testing.assert_array_equal(found.value, lengths**2)
    np.testing.assert_array_equal(found.behavior, np.stack([lengths, lengths], axis=1))


class Forgetful(VectorEnv):
    """Its `reset` leaves the marks of ended episodes. An episode pays 1 in each of 3 steps."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012
    single_observation_space = spaces.Box(0, 3, (1,))
    single_action_space = spaces.Discrete(2)
    num_envs = 2
    ended = np.zeros(2, bool)
    lengths = 3

    def reset(self, *, seed=None, options=None):
        self.time = np.zeros(2, np.float32)
        return self.time[:, None], {}

    def step(self, actions):
        self.time = np.where(self.ended, 0, self.time + 1)
        rewards = np.where(self.ended, -100.0, 1.0)
        self.ended = self.time == self.lengths
        return self.time[:, None], rewards, self.ended, np.zeros(2, bool), {}


def test_a_second_reset_of_a_native_environment_is_in_no_episode():
    found = evaluated(Forgetful())
    assert found.value.tolist() == found.steps.tolist() == [3] * 7

    with_one_step = Forgetful()
    with_one_step.lengths = np.array([3, 1])
    assert evaluated(with_one_step).value.tolist() == [3, 1, 3, 1, 3, 1, 3]


def test_a_last_info_that_the_reset_has_replaced_is_refused():
    def metrics(observation, info):
        return {"won": info.get("won", 0.0)}

    with pytest.raises(el.EvolutionError, match="no 'final_info'"):
        evaluated(Timers(AutoresetMode.SAME_STEP), metrics=metrics)


class AlsoSingle(Timers, gymnasium.Env):
    """It has both base classes, as EnvPool's environments do."""


def test_a_wrapper_for_single_environments_is_refused():
    wrapped = gymnasium.Wrapper(AlsoSingle(AutoresetMode.NEXT_STEP))
    for env in wrapped, lambda: wrapped:
        with pytest.raises(TypeError, match=r"gymnasium\.wrappers\.vector"):
            el.GymnasiumProblem(env, el.MLP())


def test_a_native_environment_that_resets_running_episodes_is_refused():
    with pytest.raises(el.EvolutionError, match="reset_mask"):
        evaluated(Timers(AutoresetMode.DISABLED, obeys_mask=False))


def test_gymnasiums_native_cart_pole_scores_as_single_ones_from_the_same_states():
    envs = gymnasium.make_vec("CartPole-v1", 6, "vector_entry_point")
    problem = el.GymnasiumProblem(envs, el.MLP(()))
    evaluator = el.Evaluator(problem)
    rows = gaussian(6, evaluator.space.dim)
    scores, _ = evaluator.score_and_update(KEY, rows)
    envs.reset(seed=scorer.start(problem, np.asarray(jax.random.key_data(KEY)), 0)[0])
    for row, value, state in zip(rows, scores.fitness, envs.state.T, strict=True):
        agent = evaluator.solution(row)
        env = gymnasium.make("CartPole-v1")
        env.reset()
        env.unwrapped.state = state
        observation = np.float32(state)
        steps = 0
        is_over = False
        while not is_over:
            observation, _, terminated, truncated, _ = env.step(int(agent(observation)))
            steps += 1
            is_over = terminated or truncated
        assert value == steps


@pytest.mark.parametrize(
    "make",
    [
        sync,
        lambda: sync,
        lambda: gymnasium.make_vec("CartPole-v1", 4),
        lambda: Timers(AutoresetMode.DISABLED),
    ],
    ids=["sync", "factory", "native", "own"],
)
def test_a_run_resumes_and_its_agent_is_saved(make, tmp_path):
    problem = el.GymnasiumProblem(make(), el.MLP(()), max_steps=12, normalize_obs=True)
    result = assert_resumes(el.OpenES(pop_size=6), problem, tmp_path / "run", (2, 5), **SMALL)
    result.solution.save(tmp_path / "agent.npz")
    observation = np.ones(problem.policy.input_shape, np.float32)
    assert el.load(tmp_path / "agent.npz")(observation) == result.solution(observation)


class PaidTwice(Timers):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, np.stack([rewards, -rewards], axis=1), *rest


def test_several_rewards_are_several_objectives():
    envs = PaidTwice(AutoresetMode.NEXT_STEP)
    found = evaluated(envs)
    totals = envs.scored_lengths() ** 2
    np.testing.assert_array_equal(found.value, np.stack([totals, -totals], axis=1))


def test_the_first_sub_environment_is_drawn(tmp_path):
    def drawable():
        env = Slide()
        env.render_mode = "rgb_array"
        return env

    problem = el.GymnasiumProblem(sync(drawable), el.MLP(()), max_steps=4)
    result = el.evolve(el.OpenES(pop_size=4), problem, generations=1, **SMALL)
    el.plot.episode(problem, result, tmp_path / "a.gif")
    assert Image.open(tmp_path / "a.gif").n_frames == 5
    with pytest.raises(ValueError, match="render_mode='rgb_array'"):
        el.plot.episode(el.GymnasiumProblem(sync(), el.MLP(())), result, tmp_path / "b.gif")


class Tiring(Slide):
    def step(self, action):
        self.goal += 1
        return super().step(action)


@pytest.mark.parametrize(
    "make, options, words",
    [
        (sync, {"env_params": {"goal": 1.0}}, "env_params cannot reach"),
        (sync, {"curriculum": lambda key, generation: {"goal": 1.0}}, "curriculum cannot reach"),
        (sync, {"metrics": lambda observation, env: {"x": env.x}}, "named env"),
        (sync, {"executor": HERE}, "takes no executor"),
        (sync, {"num_envs": 3}, "has 4 sub-environments, not 3"),
        (lambda: wrappers.NormalizeObservation(sync()), {}, "NormalizeObservation keeps"),
        (lambda: sync(lambda: gymnasium.wrappers.NormalizeReward(Slide())), {}, "wrapper keeps"),
        (lambda: sync(Tiring), {}, "keeps state"),
    ],
)
def test_what_a_vector_environment_cannot_do_is_refused(make, options, words):
    with pytest.raises(ValueError, match=words):
        evaluated(make, **options)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
def test_envpool_scores_as_its_own_plain_loop_does():
    envpool = pytest.importorskip("envpool")
    make = functools.partial(envpool.make_gymnasium, "CartPole-v1", num_envs=6, seed=3)
    problem = el.GymnasiumProblem(make, el.MLP(()))
    evaluator = el.Evaluator(problem)
    rows = gaussian(6, evaluator.space.dim)
    scores, _ = evaluator.score_and_update(KEY, rows)

    agents = [evaluator.solution(row) for row in rows]
    envs = make()
    observations, _ = envs.reset()
    totals = np.zeros(6)
    is_running = np.ones(6, bool)
    while is_running.any():
        actions = np.array([agent(x) for agent, x in zip(agents, observations, strict=True)])
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        totals += rewards * is_running
        is_running &= ~(terminated | truncated)
    assert len(set(totals)) > 1
    np.testing.assert_array_equal(scores.fitness, totals)
    with pytest.raises(ValueError, match="leave out batch_size"):
        el.GymnasiumProblem(make(batch_size=2), el.MLP(()))
