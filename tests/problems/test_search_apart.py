"""Drawn params, and a search that meets another problem than its winner is judged on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import placement
from tests.helpers import KEY, assert_same, gaussian
from tests.lasting import assert_lowers, assert_resumes


class Wage(el.Environment):
    """Pays `wage` for each of two steps, less the square of the action."""

    action_space, max_steps, wage = el.Box(-1, 1, ()), 2, 1.0

    def reset(self, key):
        return 0.0, 0.0

    def step(self, key, state, action):
        return self.wage, state, self.wage - action**2, False


def wage(**options):
    return el.EnvironmentProblem(Wage(), el.MLP(()), **options)


def uniform(key):
    return {"wage": jax.random.uniform(key)}


def test_params_are_drawn_for_each_episode_and_are_the_same_for_all_members():
    problem = wage(env_params=uniform, episodes=64, behavior=el.OverSteps(lambda *_: 0))
    assert problem.stochastic and not wage().stochastic
    fitness = el.Evaluator(problem)(KEY, np.zeros((3, 2))).fitness
    assert len(set(fitness.tolist())) == 1 and fitness[0] == pytest.approx(1, abs=0.2)
    still = jax.tree.map(jnp.zeros_like, problem.init(KEY))
    assert 0 < el.evaluate(problem, still).std() < 0.15
    assert el.evaluate(problem, still, repeats=1, env_params={"wage": 7.0}) == 14
    with pytest.raises(ValueError, match="Did you mean 'wage'"):
        wage(curriculum=lambda key, generation: {"wages": 1})
    with pytest.raises(TypeError, match="no environment"):
        el.evaluate(el.FunctionProblem(jnp.sum, [0], direction="minimize"), [0], env_params={})


def test_gymnax_plays_with_the_params_that_are_drawn():
    def returns(env_params, changes=None):
        problem = el.GymnaxProblem("Pendulum-v1", el.MLP(()), env_params=env_params, max_steps=210)
        return el.evaluate(problem, problem.init(KEY), repeats=2, env_params=changes)

    drawn = returns(lambda key: {"m": 3 + 0 * jax.random.uniform(key), "g": 1.0}, {"g": 2.0})
    np.testing.assert_allclose(drawn, returns({"m": 3.0, "g": 2.0}), rtol=1e-3)


@pytest.mark.parametrize(
    "strategy", [el.LowRankES(pop_size=4, sigma=1e-3), el.SurrogateCMAES(sigma=1e-3)]
)
@pytest.mark.slow
def test_the_search_follows_the_curriculum_and_the_winner_is_judged_without(strategy, tmp_path):
    problem = wage(
        curriculum=lambda key, generation: {"wage": 10.0 * generation},
        reward_shaping=lambda reward, observation, action: reward + 100,
    )
    still = jax.tree.map(jnp.zeros_like, problem.init(KEY))
    result = assert_resumes(
        strategy, problem, tmp_path, (2, 4), init=still, validate_every=3, target=50
    )
    assert result.history["best"] == pytest.approx([200, 220, 240, 260], abs=0.1)
    assert result.history["value"] == pytest.approx([2] * 4, abs=0.1)
    assert result.history["steps"].tolist() == (2 * result.history["evaluations"]).tolist()
    assert el.Evaluator(problem)(KEY, np.zeros((1, 2)), generation=5).fitness == 300


@pytest.mark.slow
def test_an_edited_curriculum_is_seen():
    level = 1.0
    problem = wage(curriculum=lambda key, generation: {"wage": level})
    for level in 10.0, 20.0:
        assert el.evolve(el.GA(), problem, generations=1).history["best"][0] > 2 * level - 1


def test_a_curriculum_that_grows_harder_is_not_stuck():
    problem = wage(curriculum=lambda key, generation: {"wage": -1.0 * generation})
    assert el.evolve(el.GA(), problem, generations=20).history["best"][-1] < -37  # with no warning
    plain = wage()
    assert plain.in_search(0) is plain and problem.in_search(0) is not problem


class Ladder(el.Problem):
    """A member's fitness is how many of the others it beats. Alone, it is judged by its size."""

    direction, stochastic = "maximize", False

    def init(self, key):
        return jnp.zeros(2)

    def score(self, key, params, stats):
        return el.Evaluation(params[0])

    def score_together(self, key, params, stats):
        params.reshape(-1, 2, 2)  # They must pair off.
        return el.Evaluation(jnp.sum(params[:, :1] > params[:, 0], axis=1))


@pytest.mark.slow
def test_members_all_meet_on_any_devices_and_in_any_chunks(monkeypatch):
    monkeypatch.setattr(placement, "_CPU_CHUNK_BYTES", 1)
    rows = gaussian(10, 2)
    for devices in 1, 2:
        ranks = el.Evaluator(Ladder(), devices=devices)(KEY, rows).fitness
        assert ranks.tolist() == rows[:, 0].argsort().argsort().tolist()
    strategy = el.OpenES(pop_size=10)
    one, two = (el.evolve(strategy, Ladder(), generations=5, devices=x) for x in (1, 2))
    assert_same(one.history, two.history)
    assert set(one.history["best"]) == {9} and one.value == one.solution.params[0] > 0
    swept = el.sweep(strategy, Ladder(), seeds=2, generations=5)[0]
    assert swept.value == pytest.approx(one.value)
    assert "meet each other" in el.explain(el.LowRankES(pop_size=10), Ladder())
    el.testing.check_problem(Ladder())


def test_members_that_meet_need_a_judge_and_a_whole_generation():
    with pytest.raises(TypeError, match="Write score too"):
        el.Evaluator(type("Unjudged", (Ladder,), {"score": el.Problem.score})())
    with pytest.raises(ValueError, match="must all meet"):
        el.evolve(el.SurrogateCMAES(), Ladder(), generations=1)


@pytest.mark.slow
def test_self_play_finds_the_perfect_game_and_lowers_for_accelerators():
    recipe = el.experiments.get("self-play")
    result = el.evolve(recipe.strategy, recipe.problem, **recipe.options)
    assert result.history["value"][0] < 0.5 and result.value == 1
    assert_lowers(recipe.strategy, recipe.problem)
