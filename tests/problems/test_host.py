"""The process pool and the Dask cluster are in docs/simulator.md, whose code `make docs` runs."""

import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import DIM, KEY, Landscape, assert_same, gaussian

ES = el.CMAES(pop_size=21)


def bowl(x):
    return float(np.sum((x - 1) ** 2))


def host(fn, **options):
    return el.HostProblem(fn, np.zeros(DIM), **{"direction": "minimize"} | options)


def test_searches_as_the_device_does_and_calls_no_more_than_it_must():
    calls = []
    result = el.evolve(ES, host(lambda x: calls.append(x) or bowl(x)), generations=25)
    on_device = el.evolve(ES, Landscape(), generations=25)
    np.testing.assert_allclose(result.history["best"], on_device.history["best"], rtol=1e-3)
    assert result.value == min(map(bowl, calls)) == bowl(np.array(result.solution.params, float))
    # The start, two validations and the end.
    assert (len(calls), result.evaluations) == (25 * 21 + 4, 25 * 21)
    assert {(type(x), x.dtype.name) for x in calls} == {(np.ndarray, "float64")}


def test_values_keep_float64_and_another_function_compiles_nothing(compilations):
    el.evolve(ES, host(bowl), generations=1)
    with compilations() as compiled:
        result = el.evolve(ES, host(lambda x: 1000 + bowl(x)), target=1000 + 1e-9, generations=300)
    assert compiled == []
    assert result.stop_reason == "target" and 0 < result.value - 1000 <= 1e-9
    assert result.solution.params.dtype == np.float64


def test_the_function_runs_in_this_thread_and_may_use_jax_and_write_to_its_input():
    def fn(x):
        assert threading.current_thread() is thread and jnp.asarray(1.0).dtype == np.float32
        x -= 1
        return jnp.sum(x**2)

    thread = threading.current_thread()
    result = el.evolve(ES, host(fn), generations=5)
    assert result.value == pytest.approx(bowl(result.solution.params))


def test_an_executor_runs_members_at_once_and_changes_nothing():
    def fn(x):
        time.sleep(0.001 * (x[0] > 0))
        threads.add(threading.current_thread())
        return bowl(x)

    threads = set()
    with ThreadPoolExecutor(3) as pool:
        pooled = el.evolve(ES, host(fn, executor=pool), generations=12)
    assert len(threads) == 3 and threading.current_thread() not in threads
    assert_same(pooled.history, el.evolve(ES, host(bowl), generations=12).history)
    with pytest.raises(el.EvolutionError, match="after shutdown"):
        el.evolve(ES, host(fn, executor=pool), generations=1)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_its_member_and_keeps_the_run(workers):
    def fn(x):
        if bowl(x) < 0.5:
            x[:] = 0
            raise ZeroDivisionError("too close")
        return bowl(x)

    with ThreadPoolExecutor(2) as pool, pytest.raises(el.EvolutionError) as caught:
        el.evolve(ES, host(fn, executor=pool if workers else None), generations=99)
    error, result = caught.value, caught.value.result
    assert isinstance(error.__cause__, ZeroDivisionError) and bowl(error.params) < 0.5
    assert "too close" in str(error) and repr(error.params) in str(error)
    assert result.stop_reason == "failed" and 5 < result.generations == len(result.history["best"])
    assert 0.5 <= result.value <= result.history["best"].min()
    assert el.evolve(ES, host(bowl), init=result, generations=1).value <= result.value


def test_an_error_cancels_the_jobs_that_wait():
    def fn(x):
        calls.append(time.sleep(0.05))
        raise OSError

    calls = []
    with ThreadPoolExecutor(1) as pool, pytest.raises(el.EvolutionError):
        el.Evaluator(host(fn, executor=pool))(KEY, gaussian(50, DIM))
    assert len(calls) < 50


def test_a_function_with_the_wrong_arguments_is_not_told_to_hide_its_errors():
    problem = host(lambda x, seed: 0, stochastic=True, constraints=lambda x, seed: 0)
    with pytest.raises(el.EvolutionError, match=r"constraints takes \(params\) alone"):
        el.evolve(ES, problem, generations=1)


def test_a_function_that_a_worker_cannot_import_is_explained():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with pool, pytest.raises(el.EvolutionError, match="top of a file") as caught:
        el.evolve(ES, host(lambda x: 0, executor=pool), generations=1)
    assert (caught.value.result.generations, len(caught.value.result.history["best"])) == (0, 0)


def test_ctrl_c_in_the_function_ends_the_run_with_no_further_call():
    def fn(x):
        calls.append(x)
        if len(calls) >= 100:
            raise KeyboardInterrupt
        return bowl(x)

    calls = []
    result = el.evolve(ES, host(fn), generations=99)
    assert (result.stop_reason, result.generations, len(calls)) == ("interrupted", 4, 100)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, np.ma.masked])
def test_failed_values_rank_last(bad):
    with pytest.warns(RuntimeWarning, match="NaN or infinite"):
        result = el.evolve(ES, host(lambda x: bad if x[0] > 0.1 else bowl(x)), generations=20)
    assert result.history["failed"].sum() > 0 and result.solution.params[0] <= 0.1
    assert np.isfinite(result.history["mean"]).all()


@pytest.mark.parametrize("output", [None, "1.5", np.ones(1), [1, [2, 3]], 1j, {"loss": 1}])
def test_what_is_not_one_number_is_refused(output):
    with pytest.raises(ValueError, match=r"of shape \(\); got") as caught:
        el.evolve(ES, host(lambda x: output), generations=1)
    assert caught.value.result is not None


@pytest.mark.slow
def test_a_noisy_pytree_inside_bounds_with_behaviors_and_restarts():
    def fn(params, seed):
        assert isinstance(params["c"], float) and params["w"].dtype == np.float32
        assert params["c"] <= 0.3 and params["w"].min() >= -1
        seeds.append(seed)
        noise = np.random.default_rng(seed).normal()
        return round(params["c"] + noise, 1), params["w"]

    seeds, x0 = [], {"c": 0, "w": np.zeros(2, np.float32)}
    problem = el.HostProblem(
        fn,
        x0,
        direction="maximize",
        bounds=({"c": None, "w": -1}, {"c": 0.3, "w": None}),
        behavior_size=2,
        stochastic=True,
    )
    de = el.DifferentialEvolution(pop_size=6)
    result = el.evolve(de, problem, generations=900, repeats=3, restarts=el.IPOP(factor=1))
    # The start is scored once on each seed, and then a generation shares one.
    assert len(set(seeds[:3])) == 3 and len(set(seeds[3:9])) == 1 and seeds[9] != seeds[8]
    assert result.solution.params["c"] > 0.2 and result.history["restarts"][-1] > 0
    assert result.state.fitness.dtype == np.float32 and de.recommend(result.state).shape == (3,)
    assert seeds.count(seeds[-1]) <= 2  # The keys behind the value chose nothing.
    assert el.evaluate(problem, result, repeats=400).mean() == pytest.approx(0.27, abs=0.2)

    scores = el.Evaluator(problem)(KEY, [[0, 1, -2]])
    assert scores.behavior.tolist() == [[1, 0]]
    with pytest.raises(TypeError, match="under jit"):
        jax.jit(el.Evaluator(problem))(KEY, np.zeros((1, 3)))
    with pytest.raises(ValueError, match=r"must return \(value, behavior\)"):
        host(bowl, behavior_size=2).score(KEY, np.zeros(DIM), None)


def test_a_parameter_that_its_bounds_fix_arrives_exactly():
    problem = el.HostProblem(lambda x: x, 0.1, direction="minimize", bounds=(0.1, 0.1))
    assert el.evaluate(problem, 0.1, repeats=1).tolist() == [0.1]


def test_bad_arguments():
    with pytest.raises(TypeError, match="executor must be"):
        host(bowl, executor=4)
    with pytest.raises(ValueError, match="outside the bounds"):
        host(bowl, bounds=(1, 2))
    with pytest.raises(TypeError, match="HostProblem"):
        el.Evaluator(el.FunctionProblem(bowl, [0], direction="minimize"))


def test_constraints_of_the_objective_come_first_and_are_remembered():
    def fn(x):
        calls.append(x)
        return np.nan if x[2] else el.Evaluation(bowl(x), constraints=[x[0], x[1:3]])

    calls, problem = [], host(fn, constraints=lambda x: np.nan if x[3] else 5 - x[0])
    members = el.Members(rows=np.eye(4, DIM), center=None, _box=None, _layout=problem._layout)
    saved = problem.scorer().save()
    for _ in range(2):
        (scorer := problem.scorer()).restore(saved)
        found, saved = scorer(KEY, members, None), scorer.save()
        np.testing.assert_equal(found.value, [DIM - 1, DIM - 1, np.nan, np.nan])
        np.testing.assert_equal(found.constraints[:2], [[1, 0, 0, 4], [0, 1, 0, 5]])
    assert len(calls) == 4 + 1  # One tests the memory.


def test_calls_that_were_saved_before_there_were_constraints_are_remembered():
    problem = host(bowl)
    members = el.Members(rows=np.eye(3, DIM), center=None, _box=None, _layout=problem._layout)
    (scorer := problem.scorer()).restore(scorer.save())
    scorer(KEY, members, None)
    old = {name: scorer.save()[name] for name in ("points", "outputs", "best")}
    (scorer := problem.scorer()).restore(old)
    assert scorer(KEY, members, None).constraints is None and scorer.objective_calls == 1


def test_a_constrained_run_resumes_as_if_it_had_not_stopped(tmp_path):
    problem = host(bowl, constraints=lambda x: x[0] + 0.5)
    whole = el.evolve(ES, problem, generations=8)
    el.evolve(ES, problem, generations=4, checkpoint_dir=tmp_path)
    resumed = el.evolve(ES, problem, generations=8, checkpoint_dir=tmp_path)
    assert_same(resumed.history, whole.history)
    assert resumed.violation == 0 and resumed.solution.params[0] <= -0.5
    assert resumed.value == bowl(resumed.solution.params)


@pytest.mark.parametrize(
    ("g", "complaint"),
    [
        (lambda x: x[0] < 1, "return a - b"),
        (lambda x: None, "real numbers"),
        (lambda x: x[: 1 + int(x[0])], "same number"),
    ],
)
def test_wrong_constraints_are_refused(g, complaint):
    problem = host(bowl, constraints=g, on_error="fail")
    with pytest.raises(ValueError, match=complaint):
        problem.score_batch(KEY, np.eye(2, DIM), None)


def test_variables_come_in_their_own_types_and_each_point_is_called_once():
    def fn(x):
        calls.append((x["n"], x["kind"], *x["order"]))
        return abs(x["n"] - 3) + (x["kind"] is not None) + x["order"][0]

    x0 = {"n": el.Integer(1, 8), "kind": el.Choice(["a", None]), "order": el.Permutation(2)}
    calls, problem = [], el.HostProblem(fn, x0, direction="minimize")
    result = el.evolve(el.GA(pop_size=21), problem, generations=6)
    assert len(set(calls)) == len(calls) == result.calls < result.evaluations
    assert {type(call[0]) for call in calls} == {int}
    assert fn(result.solution.params) == result.value == 0
