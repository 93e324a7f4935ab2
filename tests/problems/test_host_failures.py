"""Calls that raise, never return or kill their worker. No test here depends on being quick."""

import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import DIM, KEY, assert_same
from tests.problems import simulators
from tests.problems.test_host import ES, bowl, host


def fragile(x):
    if x[0] > 0.1:
        raise ZeroDivisionError("the solver diverged")
    return bowl(x)


def scored(fn, points, **options):
    """Return the values of one-number members, and the scorer."""
    problem = el.HostProblem(fn, [0.0], direction="minimize", **options)
    scorer = problem.scorer()
    members = el.Members(rows=np.c_[points], center=None, _box=None, _layout=problem._layout)
    return scorer(KEY, members, None).value, scorer


def spawned(workers):
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))


def test_a_call_that_raises_fails_as_nan_does_with_one_warning():
    with pytest.warns(RuntimeWarning, match="NaN"):
        plain = el.evolve(ES, host(lambda x: np.nan if x[0] > 0.1 else bowl(x)), generations=9)
    with ThreadPoolExecutor(2) as pool:
        for executor in None, pool:
            with pytest.warns(RuntimeWarning, match="ZeroDivisionError: the solver") as caught:
                problem = host(fragile, on_error="fail", executor=executor)
                result = el.evolve(ES, problem, generations=9)
            assert len(caught) == 1 and "in fragile" in str(caught[0].message)
            assert result.history["failed"].sum() > 0
            assert_same(result.history, plain.history)


def test_if_every_call_fails_the_error_names_the_exception():
    problem = host(lambda x: sys.exit("no licence"), on_error="fail")
    with pytest.warns(RuntimeWarning), pytest.raises(el.EvolutionError, match="no licence"):
        el.evolve(ES, problem, generations=2)


def test_mistakes_of_setting_up_are_not_failures():
    with pytest.raises(ValueError, match="real numbers"):
        scored(lambda x: "1", [0], on_error="fail")
    with spawned(1) as pool, pytest.raises(el.EvolutionError, match="top of a file"):
        scored(lambda x: 0, [0], on_error="fail", executor=pool)
    for name, bad in ("on_error", "skip"), ("timeout", 0), ("timeout", "1m"), ("constraints", 0):
        with pytest.raises((ValueError, TypeError), match=name):
            host(bowl, **{name: bad})


def test_one_crash_does_not_wipe_the_memory_and_every_call_is_counted():
    def fn(x):
        calls.append(x)
        return 1 / (len(calls) not in (2, 4))

    calls = []
    problem = host(fn, on_error="fail")
    scorer = problem.scorer()
    members = el.Members(rows=np.eye(3, DIM), center=None, _box=None, _layout=problem._layout)
    with pytest.warns(RuntimeWarning, match="ZeroDivision"):
        for _ in range(2):
            scorer.restore(scorer.save())
            np.testing.assert_equal(scorer(KEY, members, None).value, [1, np.nan, 1])
    assert scorer.objective_calls == len(calls) == 3 + 2


@pytest.mark.parametrize("workers", [0, 1])
def test_calls_that_never_return_fail_and_those_that_waited_do_not(workers):
    def fn(x):
        if x[0] == 1:
            release.wait()
        try:
            while x[0] == 2:
                time.sleep(0.01)
        except BaseException:
            stopped.set()
            raise
        return x[0]

    release, stopped = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        options = {"timeout": 0.4, "executor": pool if workers else None}
        with pytest.warns(RuntimeWarning, match="longer than timeout=0.4"):
            values, _ = scored(fn, [1, 2, 3], on_error="fail", **options)
        with pytest.raises(el.EvolutionError, match="on_error='fail'") as caught:
            scored(fn, [3, 1], **options)
    np.testing.assert_equal(values, [np.nan, np.nan, 3])
    assert isinstance(caught.value.__cause__, TimeoutError) and caught.value.params == 1
    assert stopped.wait(60)
    release.set()


def test_a_call_that_never_returns_lets_python_exit_and_workers_load_no_jax():
    script = (
        "import sys, threading; from evojax_lab.problems.host.worker import Objective\n"
        "print(Objective(threading.Event().wait, None, 0.01, True, False)([], None).summary)\n"
        "assert 'jax' not in sys.modules"
    )
    assert b"TimeoutError" in subprocess.check_output([sys.executable, "-c", script], timeout=60)


@pytest.mark.slow
def test_a_worker_process_outlives_a_timeout_and_an_error_that_cannot_be_pickled():
    with spawned(1) as pool, pytest.warns(RuntimeWarning, match="Timeout"):
        options = {"on_error": "fail", "timeout": 1, "executor": pool}
        values, _ = scored(simulators.moody, [simulators.SLEEPS, simulators.RAISES, 7], **options)
        assert pool.submit(abs, -1).result() == 1
    np.testing.assert_equal(values, [np.nan, np.nan, 7])


@pytest.mark.slow
def test_a_worker_that_dies_or_heeds_no_signal_fails_its_own_member_alone():
    points = [7, simulators.DIES, 8, simulators.IS_DEAF, 9]
    with spawned(2) as pool:
        with pytest.raises(el.EvolutionError, match="If a worker died"):
            scored(simulators.moody, points[:3], executor=pool)
        with pytest.warns(RuntimeWarning, match="WorkerDied"):
            options = {"on_error": "fail", "timeout": 0.5, "executor": pool}
            values, scorer = scored(simulators.moody, points, **options)
    np.testing.assert_equal(values, [7, np.nan, 8, np.nan, 9])
    assert scorer.objective_calls == 5


@pytest.mark.slow
def test_a_function_that_kills_its_worker_on_arrival_is_an_error():
    with spawned(1) as pool, pytest.raises(el.EvolutionError, match="top of a file"):
        scored(simulators.Unloadable(), [7], on_error="fail", executor=pool)


@pytest.mark.slow
def test_on_dask_a_late_call_gives_its_slot_back():
    from dask.distributed import Client

    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with Client(processes=False, **options) as client, pytest.warns(RuntimeWarning):
        points = [simulators.SLEEPS, simulators.RAISES, 7]
        executor = client.get_executor()
        values, _ = scored(simulators.moody, points, on_error="fail", timeout=1, executor=executor)
    np.testing.assert_equal(values, [np.nan, np.nan, 7])
