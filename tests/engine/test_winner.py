"""The winner is what was scored, on the objective as it stands."""

import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.problems.host import memory
from tests.helpers import KEY, assert_same


@pytest.mark.parametrize("x0", [[0, 0], np.zeros(2, np.float32), {"a": 0.0, "b": np.ones(2)}])
@pytest.mark.parametrize(
    "strategy", [el.GA(pop_size=6), el.LowRankES(pop_size=6)], ids=["ga", "lr"]
)
def test_a_host_winner_is_the_value_that_it_was_called_with(strategy, x0, tmp_path):
    def fn(params):
        seen.append(params)
        return np.sum((jax.tree.leaves(params)[-1] - [16, 0.25]) ** 2)

    seen, problem = [], el.HostProblem(fn, x0, direction="minimize", bounds=(-1, 1.01))
    result = el.evolve(strategy, problem, generations=5)
    best = min(seen[:], key=fn)
    result.save(tmp_path / "best")
    for params in result.solution.params, el.load(tmp_path / "best").params:
        assert fn(params) == result.value
        assert jax.tree.map(type, params) == jax.tree.map(type, best)
        assert_same(params, best)


def test_a_hosts_elites_are_what_it_scored(tmp_path):
    def fn(x):
        return np.sum((x - [16, 0.25]) ** 2), x

    problem = el.HostProblem(fn, [0, 0], direction="minimize", behavior_size=2)
    result = el.evolve(el.MAPElites(pop_size=6), problem, generations=3)
    result.save(tmp_path / "all")
    for elites in result.elites, el.load_elites(tmp_path / "all"):
        assert [fn(x.params)[0] for x in elites] == elites.value.tolist()


def test_no_point_is_called_twice_and_memory_is_bounded(monkeypatch):
    calls = []
    problem = el.HostProblem(
        lambda x: calls.append(tuple(x)) or x @ x, [1, 1], direction="minimize"
    )
    result = el.evolve(el.GA(pop_size=6, num_elites=3), problem, generations=25)
    assert len(calls) == len(set(calls)) == 6 + 24 * 3 and result.evaluations == 25 * 6

    monkeypatch.setattr(
        memory, "_MEMORY_BYTES", 20 * (memory._BYTES_PER_CALL + memory._BYTES_PER_NUMBER)
    )
    scorer, calls = problem.scorer(), []
    scorer.restore(scorer.save())
    for i in range(50):
        rows = np.float32([[0, 0], [1, i]])
        scorer(KEY, el.Evaluator(problem)._bound.members(rows), None)
    assert len(calls) == 51 and len(scorer.save()["points"]) == 20


def test_an_own_loop_sees_an_edited_host_function():
    score = el.Evaluator(el.HostProblem(lambda x: x[0] + shift, [0], direction="maximize"))
    for shift in 1, 2:
        assert score(KEY, [[0]]).fitness.tolist() == [shift]


class Curriculum(el.Problem):
    """The optimum goes from 0 to 3, and the best value from 0 to 3 as well."""

    direction = "minimize"

    def __init__(self, stochastic):
        self.stochastic = stochastic

    def init(self, key):
        return jnp.zeros(1)

    def init_stats(self):
        return 0.0

    def update_stats(self, stats, observed):
        return jnp.minimum(stats + 0.1, 3)

    def score(self, key, params, stats):
        noise = self.stochastic * 0.01 * jax.random.normal(key)
        return el.Evaluation((params[0] - stats) ** 2 + stats + noise)


@pytest.mark.parametrize("stochastic", [False, True])
def test_candidates_are_compared_under_the_newest_stats(stochastic):
    problem = Curriculum(stochastic)
    result = el.evolve(el.SimpleES(pop_size=16), problem, generations=55)
    assert result.solution.params[0] == pytest.approx(3, abs=0.1)
    assert result.solution.stats == result.stats == 3
    assert result.value == pytest.approx(el.evaluate(problem, result).mean(), abs=0.01)


def test_a_target_is_not_met_under_earlier_stats():
    result = el.evolve(el.SimpleES(pop_size=16), Curriculum(False), generations=25, target=0.01)
    assert (result.stop_reason, result.generations) == ("generations", 25)


@pytest.mark.filterwarnings("ignore:Some values")
def test_an_objective_that_breaks_down_is_not_taken_for_an_edge():
    def fn(x):
        calls.append(x)
        return np.sum(x) if len(calls) < 20 else np.nan

    calls, problem = [], el.HostProblem(fn, [1e6, 1e6], direction="minimize")
    with pytest.raises(el.EvolutionError, match="50 generations") as error:
        el.evolve(el.GA(pop_size=6, sigma=9, num_elites=0), problem, generations=120)
    assert error.value.result.value == min(map(np.sum, calls[:19]))


def test_a_host_evaluator_takes_raw_keys_and_threads_and_copies_no_simulator():
    class Owner(el.HostProblem):
        def __del__(self):
            closed.append(True)

    closed, problem = [], Owner(lambda x: x[0], [0], direction="maximize")
    score = el.Evaluator(problem)
    with ThreadPoolExecutor(4) as pool:
        values = pool.map(lambda i: score(jax.random.PRNGKey(0), [[i]]).fitness[0], range(40))
    assert list(values) == list(range(40)) and not closed
    score = problem = None
    gc.collect()
    assert closed == [True]


class Cliff(el.Problem):
    direction, stochastic = "minimize", False

    def init(self, key):
        return jnp.zeros(2)

    def score(self, key, params, stats):
        return el.Evaluation(jnp.where(params[0] > 1, jnp.nan, jnp.sum((params - 1) ** 2)))


class Overshoot(el.Strategy):
    """It scores the optimum, and from then on stays `gap` beyond it."""

    pop_size: int = 2
    gap: float = 1e-6

    def init(self, key, space):
        return jnp.ones(2)

    def ask(self, state):
        return jnp.stack([state, state]), jnp.full(2, 1 + self.gap)

    def tell(self, state, population, scores):
        return state

    def recommend(self, state):
        return state


@pytest.mark.filterwarnings("ignore:Some values")
def test_a_search_that_rounding_left_beyond_an_edge_keeps_its_winner():
    result = el.evolve(Overshoot(), Cliff(), generations=120)
    assert (result.value, result.stop_reason, result.generations) == (0, "generations", 120)
    restarted = el.evolve(Overshoot(), Cliff(), generations=60, restarts=el.IPOP(factor=1))
    assert restarted.history["restarts"][-1] == 1
    with pytest.warns(RuntimeWarning, match="1 of 2 runs failed"):
        near, far = el.sweep(
            Overshoot(), Cliff(), seeds=1, grid={"gap": [1e-6, 1]}, generations=120
        )
    assert (near.stop_reason, far.stop_reason) == ("generations", "failed")
