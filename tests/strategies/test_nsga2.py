import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pymoo.indicators.hv import HV
from pymoo.operators.survival.rank_and_crowding.metrics import calc_crowding_distance
from pymoo.problems import get_problem
from pymoo.util.nds.non_dominated_sorting import NonDominatedSorting

import evojax_lab as el
from benchmarks import dtlz
from evojax_lab.strategies.operators import pareto
from tests.helpers import KEY, gaussian, is_finite

fronts, crowding = jax.jit(pareto.fronts), jax.jit(pareto.crowding)
NSGA2 = el.NSGA2(pop_size=21)


class Tradeoff(el.Problem):
    """A cost and a gain, which conflict for `x[0]` in [0, 2]. The gain is NaN above a limit."""

    direction, stochastic = ("minimize", "maximize"), False

    def __init__(self, limit=np.inf, scale=1):
        self.numbers = jax.device_put(np.float32([limit, scale]))

    def init(self, key):
        return jnp.full(2, -1.0)

    def score(self, key, x, stats):
        limit, scale = self.numbers
        gain = jnp.where(x[0] > limit, jnp.nan, -((x[0] - 2) ** 2) - x[1] ** 2)
        return el.Evaluation(scale * jnp.stack([x @ x, gain]))


@given(arrays(np.float32, (30, 3), elements=st.integers(-2, 2), fill=st.nothing()))
def test_fronts_are_pymoos_with_ties_too(fitness):
    _, ranks = NonDominatedSorting().do(-fitness.astype(float), return_rank=True)
    is_twin = ~np.isin(np.arange(30), np.unique(fitness + 0, axis=0, return_index=True)[1])
    np.testing.assert_array_equal(fronts(fitness), ranks + 30 * is_twin)


def test_crowding_is_pymoos():
    fitness = gaussian(30, 3) * np.float32([1, 1e30, 1e-3])
    front = np.asarray(fronts(fitness))
    found = np.asarray(crowding(fitness, front))
    for i in range(2):
        expected = 3 * calc_crowding_distance(fitness[front == i].astype(float))
        np.testing.assert_allclose(found[front == i], expected, rtol=1e-4)


def test_operators_have_their_papers_distributions():
    zeros = np.zeros((200, 200), np.float32)
    children = np.asarray(el.operators.simulated_binary(KEY, zeros - 1, zeros + 1, eta=3))
    beta = np.abs(children[children != -1])
    assert beta.size / zeros.size == pytest.approx(0.5, abs=0.01)
    assert np.mean(children > 0) == pytest.approx(0.25, abs=0.01)
    assert np.mean(beta < 0.8) == pytest.approx(0.8**4 / 2, abs=0.01)
    assert np.mean(beta > 1.5) == pytest.approx(1.5**-4 / 2, abs=0.01)
    steps = np.asarray(el.operators.polynomial(KEY, zeros, sigma=0.2, probability=0.5, eta=3))
    steps = steps[steps != 0]
    assert steps.size / zeros.size == pytest.approx(0.5, abs=0.01)
    assert np.mean(np.abs(steps)) == pytest.approx(0.2, abs=0.005) and np.abs(steps).max() <= 1
    assert np.mean(steps > 0.3) == pytest.approx(0.7**4 / 2, abs=0.01)


def test_finds_the_front_with_each_objective_in_its_direction(tmp_path, capsys):
    result = el.evolve(NSGA2, Tradeoff(), generations=150, show_progress=True)
    x, value = np.asarray(result.elites.params), result.elites.value
    assert len(x) > 15 and np.abs(x[:, 1]).max() < 0.3
    np.testing.assert_allclose(x[[0, -1], 0], [0, 2], atol=0.05)
    assert (np.diff(value, axis=0) >= 0).all()
    np.testing.assert_allclose(value[:, 0], np.sum(x**2, axis=1), rtol=1e-5)
    assert float(result.solution.params[0]) == pytest.approx(1, abs=0.15)
    assert np.abs(value - result.value).sum(axis=1).min() < 1e-5
    best, mean = result.history["best"], result.history["mean"]
    assert best.shape == mean.shape == (150, 2) and ((best - mean) * [-1, 1] > 0).all()
    assert "best (" in capsys.readouterr().err and "value=(" in repr(result)

    dots = el.plot.front(result, tmp_path / "front.png").axes[0].collections[0]
    np.testing.assert_array_equal(dots.get_offsets(), value)
    assert len(el.plot.history(result, tmp_path / "history.png").axes[0].lines) == 4
    result.save(tmp_path / "run")
    loaded = el.load_elites(tmp_path / "run")
    assert loaded.hypervolume([4, -4]) == result.elites.hypervolume([4, -4]) > 12.5
    np.testing.assert_array_equal(loaded[3].params, x[3])
    np.testing.assert_allclose(el.reevaluate(Tradeoff(), loaded).value, value, atol=1e-5)
    assert el.evolve(NSGA2, Tradeoff(), generations=1, init=loaded).elites.value[0, 0] < 0.01


def test_one_failed_objective_fails_the_member():
    with pytest.warns(RuntimeWarning, match="NaN"):
        result = el.evolve(NSGA2, Tradeoff(limit=1), generations=100)
    assert result.history["failed"].sum() > 0 and np.isfinite(result.history["mean"]).all()
    assert 0.9 < result.elites.params[:, 0].max() <= 1 and is_finite(result.state)
    with pytest.warns(RuntimeWarning), pytest.raises(el.EvolutionError, match="NaN") as error:
        el.evolve(NSGA2, Tradeoff(limit=-np.inf), generations=100)
    assert len(error.value.result.elites) == 0 and np.isnan(error.value.result.value).all()


@pytest.mark.parametrize("scale", [0, 1e30])
def test_constant_and_huge_objectives(scale):
    result = el.evolve(NSGA2, Tradeoff(scale=scale), generations=1000)
    assert is_finite((result.state, result.history, result.value))


def test_a_noisy_host_problem_gets_a_fresh_mean():
    def objectives(x, seed):
        return np.array([x**2, (x - 2) ** 2]) + np.random.default_rng(seed).normal(0, 0.01, 2)

    both = ("minimize", "minimize")
    problem = el.HostProblem(objectives, 0.5, direction=both, bounds=(0, 2), stochastic=True)
    result = el.evolve(NSGA2, problem, generations=12)
    x = float(result.solution.params)
    np.testing.assert_allclose(result.value, [x**2, (x - 2) ** 2], atol=0.008)
    assert el.evaluate(problem, result, repeats=3).shape == (3, 2) and 0.7 < x < 1.3


def test_one_nan_fails_a_member_of_a_host_problem():
    def fn(x):
        return np.nan if x < 0 else ([x, x], [x])

    problem = el.HostProblem(fn, 0, direction=("minimize", "maximize"), behavior_size=1)
    scores = el.Evaluator(problem)(KEY, [[-1], [2]])
    assert scores.fitness.tolist() == [[-np.inf, -np.inf], [-2, 2]] and scores.behavior[1] == 2


@pytest.mark.parametrize("m", [2, 3, 4])
def test_hypervolume_is_pymoos(m, tmp_path):
    value, signs = gaussian(25, m).round(1), np.resize([-1, 1], m)
    elites = el.Elites(None, value, None, None, tuple(signs))
    expected = HV(ref_point=np.ones(m))(-signs * value.astype(float))
    assert elites.hypervolume(-signs) == pytest.approx(expected)
    assert elites.hypervolume(99 * signs) == 0
    axes = el.plot.front(elites, tmp_path / "front.png").axes
    assert (len(axes), len(axes[0].lines)) == {2: (1, 1), 3: (2, 1), 4: (1, 26)}[m]
    with pytest.raises(ValueError, match=f"{m} finite"):
        elites.hypervolume([1])


@pytest.mark.parametrize("number", [1, 2, 3])
def test_the_zdt_recipes_are_pymoos_problems(number):
    recipe, peer = el.experiments.get("zdt", number=number), get_problem(f"zdt{number}")
    x = np.random.default_rng(0).random((5, 30))
    np.testing.assert_allclose(jax.jit(jax.vmap(recipe.problem.fn))(x), peer.evaluate(x), 1e-4)
    # Its front is a hundred points, which leave thin gaps.
    volume = HV(ref_point=np.full(2, 1.1))(peer.pareto_front())
    assert volume < recipe.reference[1] < volume + 0.006


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_the_dtlz_problems_are_pymoos(number):
    peer = dtlz.of_pymoo(number, 5)
    x = np.random.default_rng(0).uniform(0.9, 1, (5, peer.n_var))
    np.testing.assert_allclose([dtlz.objectives(number, 5, y) for y in x], peer.evaluate(x), 1e-3)


def test_dtlz2_in_float32_ends_on_its_front():
    value = el.evolve(el.NSGA2(), dtlz.problem(2, 3), generations=200).elites.value
    distance, gap = dtlz.measures(2, value)  # pymoo has 0.009 and 0.072.
    assert len(value) == 100 and distance < 0.02 and gap < 0.09


def test_twins_give_way_to_distinct_members_but_not_to_failed_ones():
    space = el.Space([0.5], lower=0, upper=1, num_objectives=2)
    state = NSGA2.init(KEY, space)
    for generation in range(30):
        population, state = NSGA2.ask(state)
        fitness = np.repeat(population, 2, axis=1)  # The objectives agree, and peak on a bound.
        state = NSGA2.tell(state, population, fitness)
        assert NSGA2.metrics(state)["front_size"] == 1, generation
    assert len(np.unique(state.members)) == 21 and len(NSGA2.elites(state)[0]) == 1
    assert 1 - 1e-6 < NSGA2.recommend(state)[0] <= 1
    fitness = np.where(np.arange(21)[:, None] < 5, np.nan, np.ones((21, 2)))
    told = NSGA2.tell(NSGA2.init(KEY, space), population, fitness)
    assert told.front_size == 1 and (told.fitness[:16] == 1).all()


def test_bad_input():
    for options, message in ({"target": 1}, "one objective"), ({"restarts": el.IPOP()}, "front"):
        with pytest.raises(ValueError, match=message):
            el.evolve(NSGA2, Tradeoff(), generations=1, **options)
    for strategy in el.GA(), el.NoveltySearch(NSGA2), el.MAPElites():
        with pytest.raises(ValueError, match="Use NSGA2"):
            el.evolve(strategy, Tradeoff(), generations=1)
    population, state = NSGA2.ask(NSGA2.init(KEY, np.zeros(10)))
    with pytest.raises(ValueError, match="num_objectives"):
        NSGA2.tell(state, population, np.zeros((21, 2)))
