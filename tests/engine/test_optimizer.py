"""Ask and tell: results in any order, late, twice or never, and across a file."""

import dataclasses
import pathlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import evojax_lab as el
from tests.helpers import assert_same

CMAES = el.CMAES(pop_size=8)
FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "optimizer-v1.npz"
MIXED = {"n": el.Integer(1, 9), "kind": el.Choice(["a", None]), "x": np.zeros(2)}
MIXED_BOUNDS = {"n": None, "kind": None, "x": [-1, -2]}, None


def bowl(x):
    return float(np.sum((x - 1) ** 2))


def new(strategy=CMAES, **options):
    return el.Optimizer(strategy, np.zeros(4), **{"direction": "minimize"} | options)


def tell_mixed(optimizer, trial):
    n, kind, x = (trial.params[name] for name in MIXED)
    optimizer.tell(trial.id, abs(n - 3) + (kind == "a") + bowl(x), constraints=x[0] - 0.5)


def keep_busy(optimizer, calls, tell=None, workers=8, lost=0.0, seed=0):
    """Have some trials outstanding all the time, and finish a random one of them."""
    rng = np.random.default_rng(seed)
    jobs = [x for x in optimizer.trials if x.state == "pending"]
    for _ in range(calls):
        jobs += optimizer.ask(max(workers - len(jobs), 0))
        trial = jobs.pop(rng.integers(len(jobs)))
        if rng.random() >= lost:
            tell(optimizer, trial) if tell else optimizer.tell(trial, bowl(trial.params))
    return optimizer.result


def mixed():
    options = {"direction": "minimize", "bounds": MIXED_BOUNDS, "restarts": el.IPOP(factor=1)}
    return el.Optimizer(CMAES, MIXED, seed=3, init=MIXED | {"n": 8}, **options)


@pytest.mark.parametrize(
    "strategy",
    [CMAES, *(pytest.param(x, marks=pytest.mark.slow) for x in (el.SurrogateCMAES(), el.GA()))],
    ids=lambda x: type(x).__name__,
)
def test_whole_generations_in_any_order_are_the_run_of_evolve(strategy):
    optimizer = new(strategy, seed=2)
    while optimizer.result.generations < 6:
        for trial in optimizer.ask()[::-1]:
            optimizer.tell(trial, bowl(trial.params))
    problem = el.HostProblem(bowl, np.zeros(4), direction="minimize")
    run, result = el.evolve(strategy, problem, generations=6, seed=2), optimizer.result
    assert_same((run.history, run.state), (result.history, result.state))
    assert result.value == min(x.value for x in optimizer.trials) == bowl(result.solution.params)
    assert result.calls == result.evaluations == run.evaluations


def test_a_generation_that_is_always_outstanding_costs_under_half_as_much_again():
    def calls(seed, is_late):
        optimizer, jobs = new(seed=seed), []
        while True:
            jobs += optimizer.ask(8 - len(jobs)) if is_late or not jobs else []
            optimizer.tell(trial := jobs.pop(0), value := bowl(trial.params))
            if value < 1e-8:
                return len(optimizer.trials)

    waiting, late = (sum(calls(seed, x) for seed in range(4)) for x in (False, True))
    assert late < 1.5 * waiting


def test_lost_and_failed_trials_do_not_stall_it():
    def tell(optimizer, trial):
        optimizer.tell(trial, None if trial.id % 7 == 0 else bowl(trial.params))

    optimizer = new()
    result = keep_busy(optimizer, 900, tell, lost=0.3)
    table = pd.DataFrame(optimizer.trials)
    assert result.value == table["value"].min() < 1e-4
    assert set(table["state"]) == {"pending", "complete", "failed"}
    assert 0 < result.history["failed"].sum() <= (table["state"] == "failed").sum()


def test_a_result_counts_at_once_however_late_it_is():
    optimizer, without = new(), new()
    (early,), _ = optimizer.ask(1), without.ask(1)
    assert np.isnan(optimizer.result.value)
    for x in optimizer, without:
        for trial in [y for _ in range(3) for y in x.ask(8)]:
            x.tell(trial, bowl(trial.params))
    before = optimizer.result
    optimizer.tell(early, -1)
    assert optimizer.result.value == -1 and optimizer.result.generations == before.generations
    np.testing.assert_array_equal(optimizer.result.solution.params, early.params)
    for x in optimizer, without:
        for trial in x.ask(8):
            x.tell(trial, bowl(trial.params))
    informed, other = (bowl(x.result.state.mean - early.params + 1) for x in (optimizer, without))
    assert informed < other


def test_a_wrong_tell_changes_nothing(tmp_path):
    optimizer = new()
    done, failed, pending = optimizer.ask(3)
    optimizer.tell(done, 1.0)
    optimizer.tell(failed, np.nan)
    optimizer.save(tmp_path / "before")
    optimizer.tell(np.int64(done.id), np.float32(1))
    optimizer.tell(float(failed.id), None)
    for args, options, complaint in [
        *(((x, 1), {}, "Unknown trial id") for x in (3, -1, "0", 0.5, True, None, np.nan)),
        ((done, 2), {}, "Trial 0 was told the value 1.0 before"),
        ((done, None), {}, "differs"),
        ((failed, 2), {}, "Trial 1 was told a failure before"),
        ((pending, [1, 2]), {}, "tell needs a value of real numbers"),
        ((pending, "1"), {}, "tell needs a value"),
        ((pending, 1), {"constraints": [0]}, "1 constraint"),
        ((pending, 1), {"behavior": [0]}, "had no behavior"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            optimizer.tell(*args, **options)
    with pytest.raises(ValueError, match="n must be a whole number"):
        optimizer.ask(-1)
    loaded = el.Optimizer.load(tmp_path / "before")
    assert optimizer.trials == loaded.trials and optimizer.ask(9) == loaded.ask(9)


def test_a_trials_params_are_a_copy_and_an_edit_is_refused():
    optimizer = new()
    (trial,) = optimizer.ask(1)
    kept = trial.params.copy()
    trial.params[:] = 99
    for told in trial, trial.id:
        with pytest.raises(ValueError, match=r"but now has .*add\(trial.params"):
            optimizer.tell(told, 0)
    optimizer.tell(optimizer.trials[0], 0)
    for params in optimizer.trials[0].params, optimizer.result.solution.params:
        np.testing.assert_array_equal(params, kept)


def test_threads_may_share_it():
    optimizer = new()

    def work(_):
        (trial,) = optimizer.ask(1)
        optimizer.tell(trial, bowl(trial.params))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(80)))
    assert (optimizer.result.generations, optimizer.result.calls) == (10, 80)


@pytest.mark.slow
def test_a_loaded_optimizer_goes_on_as_the_saved_one_does(tmp_path):
    optimizer = mixed()
    for calls in 0, 13, 1500, 5:  # Before any result, within a generation, and after a restart.
        keep_busy(optimizer, calls, tell_mixed)
        optimizer.save(tmp_path / "state")
        loaded = el.Optimizer.load(tmp_path / "state")
        results = [keep_busy(x, 30, tell_mixed) for x in (optimizer, loaded)]
        assert optimizer.trials == loaded.trials
        assert_same(*((x.history, x.state, np.array(x.value)) for x in results))
    result, params = results[1], results[1].solution.params
    assert result.history["restarts"][-1] > 0 and result.violation == 0
    assert (params["n"], params["kind"]) == (3, None) and result.value == pytest.approx(0.25, 1e-3)
    assert all((x.params["x"] >= [-1, -2]).all() for x in loaded.trials)


def test_the_file_of_version_1_loads():
    optimizer = el.Optimizer.load(FIXTURE)
    assert repr(optimizer) == "Optimizer(CMAES, trials=27, pending=7)"
    best = min(x.value for x in optimizer.trials if x.value and x.constraints[0] <= 0)
    assert optimizer.result.value == best > keep_busy(optimizer, 200, tell_mixed).value
    with pytest.raises(ValueError, match=r"holds no solution. Read it with Optimizer.load"):
        el.load(FIXTURE)
    with pytest.raises(ValueError, match=r"strategy.pop_size was 8, and is now 9"):
        el.Optimizer.load(FIXTURE, strategy=el.CMAES(pop_size=9))


@pytest.mark.slow
def test_a_file_asks_for_what_it_cannot_hold(tmp_path):
    strategy = el.GA(pop_size=4, selection=lambda key, fitness: (-fitness).argsort())
    x0 = el.Choice([min, max, abs])
    optimizer, path = el.Optimizer(strategy, x0, direction="maximize"), tmp_path / "state"
    trials = optimizer.ask(2)
    optimizer.save(path)
    with pytest.raises(ValueError, match="Pass it as strategy="):
        el.Optimizer.load(path, like=x0)
    with pytest.raises(ValueError, match="Pass like="):
        el.Optimizer.load(path, strategy=strategy)
    assert el.Optimizer.load(path, strategy=strategy, like=x0).trials == trials


@pytest.mark.slow
def test_a_finite_space_is_handed_out_once_and_then_exhausted():
    x0 = [el.Integer(0, 9), el.Choice(list("abcde"))]
    optimizer = el.Optimizer(CMAES, x0, direction="minimize")
    for _ in range(50):
        assert optimizer.result.stop_reason is None
        (trial,) = optimizer.ask(1)
        optimizer.tell(trial, trial.params[0] + ord(trial.params[1]))
    assert len({tuple(x.params) for x in optimizer.trials}) == 50
    assert (optimizer.result.stop_reason, optimizer.result.solution.params) == (
        "exhausted",
        [0, "a"],
    )
    assert len(optimizer.ask(3)) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "strategy",
    [
        el.SurrogateCMAES(),
        el.CRFMNES(),
        el.DifferentialEvolution(pop_size=8),
        el.OpenES(pop_size=8),
        el.LowRankES(pop_size=8, sigma=0.1, learning_rate=0.05),
        el.NoveltySearch(el.CMAES(), fitness_weight=0.9, archive_capacity=8),
        el.MAPElites(pop_size=8, archive=el.GridArchive(shape=(3, 2))),
    ],
    ids=lambda x: type(x).__name__,
)
def test_other_strategies_learn_from_late_results_and_are_saved(strategy, tmp_path):
    def tell(optimizer, trial):
        value = None if trial.id < 12 else bowl(trial.params)
        optimizer.tell(trial, value, behavior=trial.params[:2])

    optimizer = new(strategy)
    calls = 103 if strategy.traits().chooses_rows else 603
    assert keep_busy(optimizer, calls, tell).value < 0.5
    optimizer.save(tmp_path / "state")
    loaded = el.Optimizer.load(tmp_path / "state")
    assert loaded.result.value == optimizer.result.value and loaded.ask(20) == optimizer.ask(20)


@pytest.mark.slow
def test_a_front_holds_every_result_so_far():
    optimizer = new(el.NSGA2(pop_size=8), direction=("minimize", "maximize"))
    for count in 3, 8:
        for trial in optimizer.ask(count):
            optimizer.tell(trial, [bowl(trial.params), bowl(trial.params)])
        result = optimizer.result
        assert len(result.elites) == count and result.value.tolist() in result.elites.value.tolist()
        assert result.value[0] == bowl(result.solution.params)


def test_an_archive_refuses_a_result_without_a_behaviour():
    optimizer = new(el.MAPElites(pop_size=4))
    (trial,) = optimizer.ask(1)
    with pytest.raises(ValueError, match="Pass behavior="):
        optimizer.tell(trial, 1)
    assert optimizer.trials == [trial] != [dataclasses.replace(trial, value=1)]
