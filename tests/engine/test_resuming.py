"""A resumed run is the same run or is refused, and no finished call is made again."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import evojax_lab as el
from evojax_lab.io.checkpoint_files import Directory
from tests.engine.test_checkpoints import FIXTURE, contents, steps
from tests.helpers import Landscape, assert_same, gaussian
from tests.lasting import whole

GA = el.GA(pop_size=6)


def host(fn, **options):
    return el.HostProblem(fn, np.zeros(3), direction="minimize", **options)


def run(problem, folder, generations=12, strategy=GA, **options):
    return el.evolve(strategy, problem, generations=generations, checkpoint_dir=folder, **options)


class Simulator:
    """It notes the calls that finish, and raises `error` in the place of call number `fails_at`."""

    def __init__(self, fails_at=None, error=RuntimeError, target=1):
        self.calls, self.fails_at, self.error, self.target = [], fails_at, error, target

    def __call__(self, x, seed=0):
        if len(self.calls) + 1 == self.fails_at:
            raise self.error
        self.calls.append((*x, seed))
        return np.sum((x - self.target) ** 2) + seed % 7 / 100


@pytest.mark.parametrize("more", [0, 8])
def test_a_moved_optimum_never_gives_the_old_value(more, tmp_path):
    old, moved = run(host(Simulator()), tmp_path), Simulator(target=-2)
    with pytest.warns(RuntimeWarning, match=f"had the value {old.value:.9g} in .*, and now gets"):
        new = run(host(moved), tmp_path, 12 + more)
    assert new.value == moved(new.solution.params) > 5


def test_a_function_behind_a_callback_is_scored_again(tmp_path):
    def outside(x):
        return np.sum((x - 1) ** 2, axis=-1) + np.float32(penalty) * (np.sum(x, axis=-1) > 1)

    def fn(x):
        return jax.pure_callback(outside, x[0], x, vmap_method="expand_dims")

    penalty, problem = 0, el.FunctionProblem(fn, np.zeros(3), direction="minimize")
    old, penalty = run(problem, tmp_path, devices=1), 0.25
    with pytest.warns(RuntimeWarning, match="had the value"):
        assert run(problem, tmp_path, devices=1).value == pytest.approx(old.value + 0.25)


def test_an_edit_that_the_first_generation_does_not_meet(tmp_path):
    def before(x):
        return jnp.sum((x - 1) ** 2)

    def after(x):
        return before(x) + jnp.where(x.sum() > 1, 0.25, 0)

    old, new = (el.FunctionProblem(f, np.zeros(3), direction="minimize") for f in (before, after))
    options = {"seeds": 2, "generations": 20, "checkpoint_dir": tmp_path}
    first = el.sweep(GA, old, **options)
    with pytest.warns(RuntimeWarning, match="had the value"):
        values = [x.value for x in el.sweep(GA, new, **options)]
    assert values == pytest.approx([x.value + 0.25 for x in first])


def test_renamed_functions_resume(tmp_path):
    def one(x):
        return jnp.sum((x - 1) ** 2)

    def nudge(key, population, *, sigma, probability):
        return population + sigma

    def push(key, population, *, sigma, probability):
        """The same."""
        return population + sigma

    def pull(key, population, *, sigma, probability):
        return population - sigma

    for i, kind in enumerate((el.FunctionProblem, el.HostProblem)):
        old, new = (kind(f, np.zeros(3), direction="minimize") for f in (one, lambda x: one(x)))
        run(old, tmp_path / str(i), 3, GA.replace(mutation=nudge))
        assert run(new, tmp_path / str(i), 5, GA.replace(mutation=push)).generations == 5
    with pytest.raises(ValueError, match="mutation was push, and is now pull"):
        run(new, tmp_path / "1", 7, GA.replace(mutation=pull))


def test_another_behaviour_is_refused_where_it_matters(tmp_path):
    def problem(behavior):
        return el.FunctionProblem(jnp.sum, np.zeros(3), direction="minimize", behavior=behavior)

    search = el.NoveltySearch(GA, num_neighbors=2)
    run(problem(lambda x: x[:2]), tmp_path, 2, search)
    with pytest.raises(ValueError, match="first generation's novelty"):
        run(problem(lambda x: jnp.exp(9 * x[:2])), tmp_path, 4, search)


class Private(Landscape):
    def __init__(self, table):
        super().__init__()
        self._table = table


def supervised(table):
    return el.SupervisedProblem(el.Polynomial(), table, table, loss="mse", batch_size=4)


def closure(table):
    def fn(x, key):
        return (x - jax.random.choice(key, table)) ** 2

    return el.FunctionProblem(fn, 0, direction="minimize", stochastic=True)


@pytest.mark.parametrize("make", [supervised, closure, Private])
def test_one_number_of_much_data_counts(make, tmp_path):
    table = gaussian(200_001)
    run(make(table.copy()), tmp_path, 2, repeats=2)
    assert run(make(table.copy()), tmp_path, 3, repeats=2).generations == 3
    files, table[100_001] = contents(tmp_path), np.nextafter(table[100_001], 9)
    with pytest.raises(ValueError, match=r"checksum|an array that the problem reads"):
        run(make(table), tmp_path, 4, repeats=2)
    assert contents(tmp_path) == files


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("fails_at", [[6], [0, 31, 3, 26]])
def test_only_what_is_missing_is_called(fails_at, error, stochastic, tmp_path):
    def attempt(fn, folder):
        return run(host(fn, stochastic=stochastic), folder, repeats=2)

    calls, undisturbed = [], Simulator()
    expected = attempt(undisturbed, None)
    for fn in *(Simulator(n + 2, error) for n in fails_at), Simulator():
        try:
            result = attempt(fn, tmp_path)
        except (el.EvolutionError, KeyboardInterrupt):
            assert fn.fails_at
        checks = int(bool(calls))
        assert set(fn.calls[:checks]) <= set(calls)
        calls += fn.calls[checks:]
    assert calls == undisturbed.calls and len(set(calls)) == len(calls)
    assert_same(whole(result), whole(expected))
    again = Simulator()
    assert attempt(again, tmp_path).value == result.value and len(again.calls) == 1


@pytest.mark.filterwarnings("ignore:Some values")
@pytest.mark.parametrize("start", [0, np.nan])
def test_a_mended_function_never_wins_with_an_old_call(start, tmp_path):
    def before(x):
        calls.append(x)
        return (-np.abs(x).sum() if x.any() else start) + 0 / (len(calls) < 6)

    def after(x):
        return 100.0 if x.any() else start

    calls = []
    with pytest.raises(el.EvolutionError):
        run(host(before), tmp_path, 3)
    result = run(host(after), tmp_path, 3)
    assert result.value == after(result.solution.params)


def test_a_metric_that_was_added_or_dropped_is_nan_where_it_is_unknown(tmp_path):
    class Named(el.SimpleES):
        def metrics(self, state):
            return {name: jnp.int32(7)}

    for name, generations in ("old", 2), ("new", 5):  # noqa: B007
        history = run(Landscape(), tmp_path, generations, Named(pop_size=4)).history
    np.testing.assert_array_equal(history["old"], [7, 7, np.nan, np.nan, np.nan])
    np.testing.assert_array_equal(history[name], [np.nan, np.nan, 7, 7, 7])


def test_a_table_with_text_is_hashed(tmp_path):
    def problem(last):
        table = pd.DataFrame({"name": list("abcd"), "x": [1, 2, 3, last]})
        return host(partial(lambda x, table: np.sum(x), table=table))

    run(problem(4), tmp_path, 1)
    run(problem(4), tmp_path, 2)
    with pytest.raises(ValueError, match="checksum"):
        run(problem(5), tmp_path, 3)


def test_calls_that_are_under_way_when_one_fails_are_kept(tmp_path):
    def fn(x):
        started.append(tuple(x))
        if len(started) == 7 and is_broken:
            time.sleep(0.05)
            raise RuntimeError
        time.sleep(0.1 * (len(started) > 7))
        finished.append(tuple(x))
        return np.sum(x**2)

    started, finished, is_broken = [], [], True
    with ThreadPoolExecutor(3) as pool:
        with pytest.raises(el.EvolutionError):
            run(host(fn, executor=pool), tmp_path, 2)
        kept, is_broken = len(finished), False
        run(host(fn, executor=pool), tmp_path, 2)
    assert kept >= 8 and len(finished) == len(set(finished)) + 1 == 6 + 5 + 1


def test_a_function_that_gave_only_nan_can_be_mended(tmp_path):
    def fn(x):
        calls.append(x)
        return np.sum(x**2) if len(calls) < limit else np.nan

    calls, limit, es = [], 20, el.SimpleES(pop_size=6)
    with pytest.warns(RuntimeWarning), pytest.raises(el.EvolutionError, match="50 generations"):
        run(host(fn), tmp_path, 99, es)
    limit = np.inf
    assert run(host(fn), tmp_path, 99, es).stop_reason == "generations"


def released_bounded():
    problem = el.FunctionProblem(
        el.functions.rosenbrock, np.full(7, 2.0), direction="minimize", bounds=(-10, 30)
    )
    return problem, {"init": np.linspace(0, 1, 7)}


def test_version_1_keeps_its_sigma_and_checksums_through_later_saves(tmp_path):
    shutil.copytree(FIXTURE.with_name("checkpoint-v1-bounded"), tmp_path, dirs_exist_ok=True)
    problem, options = released_bounded()
    with pytest.raises(ValueError, match=r"init was of shape \(1, 7\) and checksum"):
        run(problem, tmp_path, 14, el.GA(pop_size=6), init=np.linspace(1, 0, 7))
    for generations in 14, 16:
        result = run(problem, tmp_path, generations, el.GA(pop_size=6), **options)
    expected = run(problem, None, 16, el.GA(pop_size=6, sigma=0.1), **options)
    assert steps(tmp_path) == [12, 14, 16]
    np.testing.assert_allclose(result.history["mean"], expected.history["mean"], rtol=1e-4)
    today = run(problem, None, 16, el.GA(pop_size=6), **options)
    assert today.history["sigma"][-1] > 2 * result.history["sigma"][-1]


def test_a_released_run_from_a_large_start_keeps_its_sigma(tmp_path):
    """Today's default sigma is larger there, and its limits are one for each parameter."""
    shutil.copytree(FIXTURE.with_name("checkpoint-v4-large"), tmp_path, dirs_exist_ok=True)
    start = np.full(3, 500.0)
    problem = el.FunctionProblem(lambda x: ((x - 1) ** 2).sum(), start, direction="minimize")
    for generations in 6, 8:
        result = run(problem, tmp_path, generations, el.CMAES())
    as_released = [740641.7, 727735.94]
    np.testing.assert_allclose(result.history["mean"][[4, 7]], as_released, rtol=1e-5)


def test_a_released_run_from_a_small_start_keeps_its_sigma(tmp_path):
    """The objective was `(x - 1) ** 2`. Its first generation, if run again, would now differ."""
    shutil.copytree(FIXTURE.with_name("checkpoint-v5-small"), tmp_path, dirs_exist_ok=True)
    start = [2.0, 1e-3, 1e-3]
    problem = el.FunctionProblem(lambda x: ((1 - x) ** 2).sum(), start, direction="minimize")
    for generations in 6, 8:
        result = el.evolve(el.CMAES(), problem, generations=generations, checkpoint_dir=tmp_path)
    as_released = [1.6341344, 1.2811044]
    np.testing.assert_allclose(result.history["mean"][[4, 7]], as_released, rtol=1e-4)


def test_a_changed_objective_is_not_taken_for_stagnation(tmp_path):
    def resumed(offset, generations):
        problem = el.FunctionProblem(lambda x: offset(x @ x), np.ones(2), direction="minimize")
        result = run(problem, tmp_path, generations, el.CMAES(), restarts=el.IPOP())
        return result, Directory(tmp_path).read().arrays["carry.stagnation.record"]

    resumed(lambda value: value, 12)
    with pytest.warns(RuntimeWarning, match="The winner had the value"):
        result, record = resumed(lambda value: jnp.maximum(value, 0.01), 13)
    assert record[0] == pytest.approx(-result.history["best"][-1])


def test_a_released_sweep_goes_on_and_its_later_groups_begin_under_todays_rules(tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "group_0")
    strategy = el.NoveltySearch(el.CMAES(pop_size=6), archive_capacity=8, num_neighbors=2)
    options = {"generations": 14, "restarts": el.IPOP()}
    old, new = el.sweep(strategy, Landscape(), seeds=2, checkpoint_dir=tmp_path, **options)
    past = Directory(FIXTURE).read().arrays["history['mean']"][:, 0]
    assert_same(old.history["mean"][:12], past)
    assert_same(whole(new), whole(el.evolve(strategy, Landscape(), seed=1, **options)))


def test_version_2_resumes_with_its_finished_calls(tmp_path):
    shutil.copytree(FIXTURE.with_name("checkpoint-v2"), tmp_path, dirs_exist_ok=True)
    assert Directory(tmp_path).read().memory["outputs"].shape == (14, 1)
    fn, expected = Simulator(), run(host(Simulator()), None, 3)
    result = run(host(fn), tmp_path, 3)
    np.testing.assert_allclose(result.history["mean"], expected.history["mean"], rtol=1e-5)
    # It was saved in its third generation, whose points other hardware may round otherwise.
    assert 1 + 2 <= len(fn.calls) <= 1 + 5
