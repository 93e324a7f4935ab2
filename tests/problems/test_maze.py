import jax
import numpy as np
import pandas as pd
import pytest
from gymnax.wrappers import LogWrapper
from scipy import ndimage

import evojax_lab as el
from tests.helpers import KEY

ROOM = [(0, 0, 200, 0), (200, 0, 200, 100), (200, 100, 0, 100), (0, 100, 0, 0)]


def drive(env, action, steps):
    """Return the states, rewards and ends of steps with one action, with no reset."""

    def step(state, _):
        _, state, reward, has_ended, _ = env.step_env(KEY, state, action, env.default_params)
        return state, (state, reward, has_ended)

    run = jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[1], length=steps)[1])
    return jax.device_get(run())


def test_rangefinders_and_goal_sectors():
    env = el.maze(ROOM, start=(30, 20), goal=(30, 80))
    observation, state = env.reset(KEY)
    ranges = np.array([20, 20 * 2**0.5, 100, 100, 80, 30]) / 100
    np.testing.assert_allclose(observation, [*ranges, 0, 1, 0, 0], rtol=1e-5)
    look = jax.jit(lambda heading: env.get_obs(state.replace(heading=heading), env.default_params))
    assert [np.argmax(look(x)[6:]) for x in (90.0, 44.0, 270.0, 180.0)] == [0, 1, 2, 3]
    np.testing.assert_allclose(
        look(180.0)[:6], [0.8, 0.3 * 2**0.5, 0.3, 0.2 * 2**0.5, 0.2, 1], 1e-5
    )
    assert env.observation_space().contains(observation)


def test_the_robot_speeds_up_arrives_and_is_stopped_by_a_wall():
    states, rewards, ends = drive(
        el.maze(ROOM, start=(30, 50), goal=(90, 50)), np.array([9, 0]), 70
    )
    np.testing.assert_allclose(np.diff(states.position[:8, 0]), [1, 1.5, 2, 2.5, 3, 3, 3])
    last = np.argmax(ends)
    assert states.position[last - 1, 0] <= 85 < states.position[last, 0]
    assert rewards[:last].sum() < 1 and rewards[: last + 1].sum() == pytest.approx(2)
    assert 189 < states.position[-1, 0] <= 192


@pytest.mark.parametrize("name", ["medium", "hard", "hard-2011"])
def test_no_wall_is_crossed_or_touched(name):
    env = el.maze(name)
    states, *_ = drive(env, np.array([1, -0.01]), 400)
    walls = np.array(env.walls)
    along = np.linspace(0, 1, 500)[:, None, None]
    points = (walls[:, :2] + along * (walls[:, 2:] - walls[:, :2])).reshape(-1, 2)
    assert 7.99 < np.linalg.norm(states.position[:, None] - points, axis=2).min() < 11
    assert np.abs(states.turn_rate).max() == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize(("name", "walls"), [("hard", 11), ("hard-2011", 13)])
def test_a_hard_maze_is_closed_and_has_a_way_to_the_goal(name, walls):
    env = el.experiments.get("maze-novelty", maze=name).problem.env
    assert (len(env.walls), env.start, env.goal) == (walls, (36, 184), (31, 20))
    is_free, ends = np.ones((220, 220), bool), np.array(env.walls)
    points = np.linspace(ends[:, :2], ends[:, 2:], 500).round().astype(int)
    is_free[points[..., 0], points[..., 1]] = False
    rooms, _ = ndimage.label(ndimage.distance_transform_edt(is_free) >= 8)
    assert rooms[36, 184] == rooms[31, 20] not in (0, rooms[-1, -1])


def test_only_an_environment_that_draws_nothing_is_deterministic():
    class Slippery(type(el.maze())):
        def step_env(self, key, state, action, params):
            return super().step_env(key, state, action + jax.random.normal(key, (2,)), params)

    def is_stochastic(env):
        return el.GymnaxProblem(env, el.MLP()).stochastic

    assert not is_stochastic(el.maze())
    assert is_stochastic(Slippery(**vars(el.maze()))) and is_stochastic("CartPole-v1")
    assert is_stochastic(LogWrapper(el.maze()))


def test_walls_as_users_bring_them():
    clean = el.maze(ROOM, start=(30, 20), goal=(30, 80))
    assert el.maze(pd.DataFrame(ROOM), start=[[30], [20]], goal=np.array([30, 80])) == clean
    assert el.maze("hard", goal=(100, 100)).start == el.maze().start


@pytest.mark.parametrize(
    ("walls", "places", "message"),
    [
        ("herd", {}, "Did you mean 'hard'"),
        (ROOM, {}, r"start must be \(x, y\)"),
        ([(0, 0, 1)], {}, "walls must be rows"),
        ([(0, 0, 1, np.nan)], {}, "finite"),
        (ROOM, {"start": (3, 50), "goal": (90, 50)}, "3 from a wall"),
        (ROOM, {"start": (90, 50), "goal": (91, 50)}, "already"),
    ],
)
def test_bad_mazes(walls, places, message):
    with pytest.raises(ValueError, match=message):
        el.maze(walls, **places)
