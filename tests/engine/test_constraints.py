import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.core import constraints

GA = el.GA(pop_size=16, sigma=0.3)


class Fenced(el.Problem):
    """The bowl around 0, where the first parameter must be at least `least`."""

    direction, stochastic = "minimize", False

    def __init__(self, least=1.0, most=9.0, noise=0.0):
        self.numbers, self.stochastic = jnp.array([least, most, noise]), noise > 0

    def init(self, key):
        return jnp.zeros(2)

    def score(self, key, x, stats):
        least, most, noise = self.numbers
        value = jnp.sum(x**2) + noise * jax.random.normal(key)
        return el.Evaluation(value, constraints=jnp.stack([least - x[0], x[0] - most]))


class OnHost(Fenced):
    """The same, but its first calls fail, and so say nothing of constraints."""

    least, failing = 1.0, 0

    def scorer(self):
        problem = self

        class Plain(el.Scorer):
            def __call__(self, key, members, stats):
                x = members.params().astype(float)
                problem.failing -= 1
                if problem.failing >= 0:
                    return el.Evaluation(np.full(len(x), np.nan))
                return el.Evaluation(np.sum(x**2, axis=1), constraints=problem.least - x[:, 0])

        return Plain()


def test_released_code_unpacks_as_before():
    evaluation = el.Evaluation(1.0, constraints=2.0)
    scores = el.Scores(1.0, constraints=2.0)
    assert tuple(evaluation) == (1.0, None, None) and tuple(scores) == (1.0, None)
    for x in evaluation, scores:
        assert x._replace(behavior=3).constraints == pickle.loads(pickle.dumps(x)).constraints == 2
        assert jax.tree.map(lambda x: 2 * x, x).constraints == 4
    with pytest.raises(TypeError):
        el.Scores(1.0, None, 2.0)


def test_ordered_fitness_is_constrained_domination():
    fitness = np.float32([5, -1e20, 9, 9, 9, 9, -np.inf])
    excess = np.float32([-1, 0, 1e-30, 1, 1.001, 1e30, 0])
    ranked = constraints.ordered(el.Scores(fitness, constraints=excess[:, None]))
    assert (np.diff(ranked) < 0).all() and np.isfinite(ranked[:-1]).all()
    assert constraints.is_feasible(ranked).tolist() == [True] * 2 + [False] * 5


def test_the_winner_is_feasible_and_its_value_has_no_penalty():
    result = el.evolve(GA, Fenced(), generations=60)
    x, history = result.solution.params, result.history
    assert result.violation == 0 and 1 <= x[0] < 1.05
    assert (
        result.value
        == pytest.approx(float(x @ x))
        == history["best"][history["feasible"] > 0].min()
    )
    assert history["violation"][0] > 0 == history["feasible"][0] == history["violation"][-1]
    assert el.tabulate(result)[0]["violation"] == 0

    # The start has the value 0, but it is not feasible.
    assert el.evolve(GA, Fenced(), generations=60, target=0.5).stop_reason == "generations"
    assert el.evolve(GA, Fenced(), generations=60, target=1.5).stop_reason == "target"

    with pytest.warns(RuntimeWarning, match="No feasible member"):
        result = el.evolve(GA, Fenced(least=2.0, most=1.0), generations=60)
    assert result.violation == pytest.approx(1) and "violation=1" in repr(result)


@pytest.mark.slow
def test_noisy_sweeps_validate_feasibility():
    for result in el.sweep(GA, Fenced(noise=1.0), seeds=2, generations=40, repeats=4):
        assert result.violation == 0 and 1 <= result.solution.params[0] < 1.2


def test_constraints_that_appear_after_failures_and_across_a_checkpoint(tmp_path):
    def run(generations, failing, **options):
        problem = OnHost()
        problem.failing = failing
        return el.evolve(GA, problem, generations=generations, **options)

    with pytest.warns(RuntimeWarning, match="NaN"):
        late = run(40, failing=3)
    assert late.violation == 0 and 1 <= late.solution.params[0] < 1.1
    assert np.isnan(late.history["violation"][:2]).all()

    whole, _ = run(30, 0), run(15, 0, checkpoint_dir=tmp_path)
    resumed = run(30, 0, checkpoint_dir=tmp_path)
    assert (resumed.value, resumed.violation) == (whole.value, 0)

    edited = type("OnHost", (OnHost,), {"least": 3.0})()
    edited.failing = 0
    with pytest.warns(RuntimeWarning, match="with a violation of"):
        assert el.evolve(GA, edited, generations=30, checkpoint_dir=tmp_path).violation > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        el.DifferentialEvolution(pop_size=32),
        el.OpenES(pop_size=32, shaping="raw"),
        el.ARS(pop_size=32),
        el.SNES(),
        el.NoveltySearch(el.GA(pop_size=32), fitness_weight=0.8, archive_capacity=8),
        el.MAPElites(pop_size=32),
        el.CMAMAE(pop_size=32),
    ],
    ids=lambda x: type(x).__name__,
)
def test_other_strategies_leave_an_infeasible_start_and_keep_only_the_feasible(strategy):
    options = {"behavior": lambda x: x[1], "constraints": lambda x: 3 - x[0]}
    problem = el.FunctionProblem(lambda x: x @ x, [0, 0], direction="minimize", **options)
    result = el.evolve(strategy, problem, generations=300)
    assert result.violation == 0 and 9 <= result.value < 9.5
    assert result.elites is None or result.elites.params[:, 0].min() >= 3


@pytest.mark.slow
def test_cma_es_finds_the_lightest_tension_spring():
    """In the middle of the box, the constraint on deflection is violated, and all but flat."""

    def spring(x):
        wire, coil, turns = x
        twisting = (4 * coil**2 - wire * coil) / (12566 * (coil * wire**3 - wire**4))
        limits = {
            "deflection": 1 - coil**3 * turns / (71785 * wire**4),
            "stress": twisting + 1 / (5108 * wire**2) - 1,
            "surge": 1 - 140.45 * wire / (coil**2 * turns),
            "diameter": (wire + coil) / 1.5 - 1,
        }
        return el.Evaluation((turns + 2) * coil * wire**2, constraints=limits)

    x0 = el.Real([0.05, 0.25, 2], [2, 1.3, 15])
    problem = el.FunctionProblem(spring, x0, direction="minimize")
    results = el.sweep(el.CMAES(), problem, seeds=20, max_evaluations=5000)
    assert sum(result.value < 1.01 * 0.012665 for result in results) >= 19


@pytest.mark.slow
def test_a_search_that_collapses_where_nothing_is_feasible_says_so():
    def island(x):
        """Only a speck around the start is feasible, and the violation is least far from it."""
        return jnp.where(x @ x < 1e-12, -1, 1 + (x - 3) @ (x - 3))

    class FromTheStart(el.CMAES):
        def ask(self, state):
            population, state = super().ask(state)
            return population.at[0].multiply(state.model.generation > 0), state

    problem = el.FunctionProblem(jnp.sum, [0, 0], direction="minimize", constraints=island)
    with pytest.warns(RuntimeWarning, match="collapsed where nothing is feasible"):
        el.evolve(FromTheStart(), problem, generations=400)
