import pathlib
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import evojax_lab as el
from evojax_lab.engine.runs import stopping
from evojax_lab.strategies import quadratic, surrogate_cma_es
from tests.helpers import KEY, assert_same, gaussian
from tests.lasting import assert_resumes, whole

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"
STRATEGY = el.SurrogateCMAES()


def valley(x):
    return np.sum((np.cumsum(x - 1) * [1, 10, 100]) ** 2)


def problem_of(fn, **options):
    return el.HostProblem(fn, np.zeros(3), direction="minimize", **options)


def test_its_tau_is_scipys():
    a, b = np.round(gaussian(2, 20))
    tau = surrogate_cma_es.kendall_tau(a, b, np.arange(20) < 15)
    assert tau == pytest.approx(stats.kendalltau(a[:15], b[:15]).statistic, abs=1e-6)


def test_its_model_is_weighted_least_squares():
    x, y, weights, new = gaussian(30, 2), gaussian(30, 1), np.arange(30.0), gaussian(5, 2, seed=1)

    def terms(x):
        return np.column_stack([np.ones(len(x)), x, x**2, x.prod(axis=1)])

    for count in quadratic.sizes(2):
        found = jax.jit(lambda n: quadratic.Quadratic.fit(x, y, weights, n)(new))(count)
        fitted = np.linalg.lstsq(weights[:, None] * terms(x)[:, :count], weights[:, None] * y)[0]
        np.testing.assert_allclose(found, terms(new)[:, :count] @ fitted, atol=1e-4)


def test_evaluations_are_real_calls_and_a_quadratic_takes_few():
    calls = []
    result = el.evolve(
        STRATEGY, problem_of(lambda x: calls.append(x) or valley(x)), max_evaluations=41
    )
    assert result.value == valley(result.solution.params) < 1e-6
    assert result.evaluations == result.history["evaluations"][-1] == 41
    assert result.calls == len(calls) <= 43 < 7 * result.generations


def test_the_first_member_that_is_scored_is_the_best_by_the_last_model():
    state = STRATEGY.init(KEY, np.zeros(3))
    for _ in range(3):  # Then the model is a full quadratic, as the valley is.
        population, state = STRATEGY.ask(state)
        state = STRATEGY.tell(state, population, [-valley(x) for x in np.asarray(population)])
    size = len(population)
    nothing = el.Scores(np.full(size, np.nan), is_scored=np.zeros(size, bool))
    for seed in range(3):
        members = gaussian(size, 3, seed=seed)
        is_wanted = STRATEGY.to_score(state, members, nothing)
        assert np.flatnonzero(is_wanted) == [np.argmin([valley(x) for x in members])]


def test_a_checkpoint_without_a_model_goes_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "checkpoint-v4-surrogate", tmp_path / "run")
    result = el.evolve(STRATEGY, problem_of(optimize.rosen), generations=30, checkpoint_dir=folder)
    # That release saved the run after 10 generations, with these numbers.
    assert result.history["evaluations"][9] == 45
    assert result.history["best"][9] == pytest.approx(0.744074458)
    assert result.value < 0.5


@pytest.mark.parametrize("budget", [{"max_calls": 57}, {"max_evaluations": 57}])
def test_long_blocks_end_where_blocks_of_one_generation_do(budget, monkeypatch):
    def run(block_seconds):
        monkeypatch.setattr(stopping, "_PYTHON_SECONDS", block_seconds)
        return el.evolve(STRATEGY, problem_of(optimize.rosen), **budget)

    assert_same(whole(run(0)), whole(run(1000)))


@pytest.mark.slow
def test_it_resumes_and_is_the_same_on_an_executor(tmp_path):
    resumed = assert_resumes(STRATEGY, problem_of(optimize.rosen), tmp_path)
    with ThreadPoolExecutor(2) as pool:
        pooled = el.evolve(STRATEGY, problem_of(optimize.rosen, executor=pool), generations=23)
    assert_same(whole(pooled), whole(resumed))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some values")
def test_failures_ties_and_huge_values_leave_it_sound():
    def run(fn):
        return el.evolve(STRATEGY, problem_of(fn), max_evaluations=600).value

    assert run(lambda x: np.nan if x[0] > 1.1 else valley(x)) < 1e-6
    assert run(lambda x: 1e200 * valley(x)) < 1e194
    assert run(lambda x: 1.0) == 1


@pytest.mark.slow
def test_bounds_constraints_and_restarts():
    problem = problem_of(
        lambda x: np.sum((x - 1) ** 2), bounds=(-1, [0.5, 2, 2]), constraints=lambda x: x[1]
    )
    result = el.evolve(STRATEGY, problem, max_evaluations=800, restarts=el.IPOP(factor=1))
    assert result.violation == 0 and result.value == pytest.approx(1.25, abs=1e-4)
    assert result.history["restarts"][-1] > 0


@pytest.mark.slow
def test_min_batch_fills_an_executor():
    result = el.evolve(STRATEGY.replace(min_batch=4), problem_of(valley), generations=12)
    assert np.diff(result.history["evaluations"]).min() == 4


@pytest.mark.slow
def test_it_keeps_the_contract():
    el.testing.check_strategy(STRATEGY)


def test_too_many_parameters_are_refused():
    with pytest.raises(ValueError, match="at most 500 parameters, got 501"):
        STRATEGY.init(KEY, np.zeros(501))
