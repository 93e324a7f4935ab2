"""`result.trials` is every call that was made, and `result.constraints` are the winner's."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import evojax_lab as el
from evojax_lab.engine.optimizer import files
from evojax_lab.io import checkpoint_files, storage
from evojax_lab.problems.host import call_log

pytestmark = pytest.mark.filterwarnings("ignore:Some values or behaviours were NaN")

CMAES = el.CMAES(pop_size=8)


def limits(x):
    return np.array([x[0] - 0.5, -2 - x[1]])


class Simulator:
    """Keeps a plain list of its calls. It fails at the start, and wherever `x[1]` is over 1."""

    def __init__(self):
        self.calls = []

    def __call__(self, x, seed=None):
        number = len(self.calls)
        if not x.any() or x[1] > 1:
            self.calls.append(el.Trial(number, x, "failed", seed=seed))
            return np.nan
        noise = 0 if seed is None else seed % 7 / 100
        value = np.sum((x - 1) ** 2) + noise
        self.calls.append(el.Trial(number, x, "complete", value, limits(x) + noise, seed=seed))
        return el.Evaluation(value, constraints=limits(x) + noise)


def host(fn, **options):
    return el.HostProblem(fn, np.zeros(2), direction="minimize", **options)


def drop_new_arrays(path, kind):
    """Rewrite a file as it was before it held trials and the winner's constraints."""
    trees, info = storage.read(path, kind)
    for name in trees.keys() & {"run", "scorer"}:
        trees[name] = {
            key: array
            for key, array in trees[name].items()
            if not key.startswith("trials.")
            and not (key.startswith("carry.validation") and key.endswith(".constraints"))
        }
    storage.write(path, trees, info, kind.version, kind)


def test_the_trials_are_the_calls_in_order_also_in_a_callback():
    simulator = Simulator()
    seen = []
    result = el.evolve(CMAES, host(simulator), generations=40, callback=seen.append)
    assert result.trials == simulator.calls and len(result.trials) == result.calls > 256
    assert seen[0].trials == simulator.calls[: seen[0].calls] != result.trials
    assert result.trials[-2:] == simulator.calls[-2:]
    assert pickle.loads(pickle.dumps(result.trials)) == simulator.calls
    table = pd.DataFrame(result.trials)
    assert table["state"].tolist() == [x.state for x in simulator.calls]
    assert np.array_equal(result.constraints, limits(result.solution.params))


def test_under_noise_trials_have_seeds_and_constraints_are_means_over_the_last():
    simulator = Simulator()
    result = el.evolve(CMAES, host(simulator, stochastic=True), max_calls=150, repeats=3)
    assert result.trials == simulator.calls and len(result.trials) == result.calls <= 150
    last = result.trials[-3:]
    assert len({x.seed for x in last}) == 3
    assert result.value == pytest.approx(np.mean([x.value for x in last]))
    assert result.constraints == pytest.approx(np.mean([x.constraints for x in last], axis=0))


@pytest.mark.parametrize("workers", [0, 1])
def test_trials_survive_an_error_and_resuming(workers, tmp_path):
    simulator = Simulator()

    def fragile(x):
        if len(simulator.calls) == 20:
            simulator.calls.append(el.Trial(20, x, "failed"))
            raise RuntimeError("diverged")
        return simulator(x)

    with ThreadPoolExecutor(1) as pool:
        problem = host(fragile, executor=pool if workers else None)
        with pytest.raises(el.EvolutionError) as caught:
            el.evolve(CMAES, problem, generations=5, checkpoint_dir=tmp_path)
        assert caught.value.result.trials == simulator.calls
        result = el.evolve(CMAES, problem, generations=5, checkpoint_dir=tmp_path)
    assert result.trials == simulator.calls and len(result.trials) == result.calls


def test_the_calls_of_a_run_that_failed_stay_listed_once_it_is_mended(tmp_path):
    with pytest.raises(el.EvolutionError) as caught:
        el.evolve(CMAES, host(lambda x: np.nan), generations=55, checkpoint_dir=tmp_path)
    failed = caught.value.result.trials
    result = el.evolve(CMAES, host(np.sum), generations=55, checkpoint_dir=tmp_path)
    assert result.trials[: len(failed)] == failed and len(result.trials) == result.calls


def test_a_long_run_keeps_its_latest_calls(monkeypatch, tmp_path):
    monkeypatch.setattr(call_log, "MAX_BYTES", 20 * (2 * 8 + 4 + 3 * 8))
    simulator = Simulator()
    for generations in 8, 9:
        result = el.evolve(CMAES, host(simulator), generations=generations, checkpoint_dir=tmp_path)
        assert result.trials == simulator.calls[-20:]
        assert result.trials[-1].id == result.calls - 1


def test_the_calls_that_retest_a_front_are_trials():
    calls = []

    def costs(x, seed):
        calls.append(seed)
        return x @ x, (x - 1) @ (x - 1)

    problem = el.HostProblem(costs, np.zeros(2), direction=("minimize",) * 2, stochastic=True)
    result = el.evolve(el.NSGA2(pop_size=4), problem, generations=2, repeats=2)
    assert [x.seed for x in result.trials] == calls and result.calls == len(calls)
    assert result.constraints is None


def test_an_optimizers_result_has_the_trials_told_and_an_older_file_its_constraints(tmp_path):
    optimizer = el.Optimizer(CMAES, np.zeros(2), direction="minimize")
    *trials, late = optimizer.ask(10)
    for trial in trials[::-1]:
        optimizer.tell(trial, trial.params.sum(), constraints=limits(trial.params))
    result = optimizer.result
    optimizer.tell(late, None)
    assert result.trials == optimizer.trials[:9] and result.calls == 9
    assert np.array_equal(result.constraints, limits(result.solution.params))

    optimizer.save(tmp_path / "old.npz")
    drop_new_arrays(tmp_path / "old.npz", files.FORMAT)
    loaded = el.Optimizer.load(tmp_path / "old.npz").result
    assert np.array_equal(loaded.constraints, result.constraints)


def test_a_resumed_winner_has_the_constraints_of_the_function_as_it_is_now(tmp_path):
    def run(slack):
        problem = host(lambda x: x @ x, constraints=lambda x: [-slack, -1])
        return el.evolve(CMAES, problem, generations=2, checkpoint_dir=tmp_path)

    assert run(2).constraints.tolist() == [-2, -1]
    assert run(3).constraints.tolist() == [-3, -1]
    for path in tmp_path.glob("*.npz"):
        drop_new_arrays(path, checkpoint_files.FORMAT)
    assert run(3).constraints.tolist() == [-3, -1]


def test_a_compiled_sweep_has_constraints_and_no_trials_also_from_an_older_file(tmp_path):
    problem = el.FunctionProblem(
        lambda x: jnp.sum((x - 1) ** 2),
        jnp.zeros(2),
        direction="minimize",
        constraints=lambda x: jnp.array([x[0] - 0.5, -2 - x[1]]),
    )
    for _ in range(2):
        for result in el.sweep(CMAES, problem, seeds=2, generations=10, checkpoint_dir=tmp_path):
            params = jax.device_get(result.solution.params)
            assert result.constraints == pytest.approx(limits(params), abs=1e-6)
            assert len(result.trials) == 0
        for path in tmp_path.rglob("*.npz"):
            drop_new_arrays(path, checkpoint_files.FORMAT)


def test_a_users_scorer_lists_its_calls():
    class Bowl(el.Scorer):
        made = ()

        def __call__(self, key, members, stats):
            values = np.sum(members.params() ** 2, axis=1)
            for params, value in zip(members.params(), values, strict=True):
                self.made += (el.Trial(len(self.made), params, "complete", value),)
            return el.Evaluation(values)

        def list_calls(self):
            return self.made

    class Outside(el.HostProblem):
        def scorer(self):
            return Bowl()

    result = el.evolve(CMAES, Outside(np.sum, np.ones(2), direction="minimize"), generations=2)
    assert len(result.trials) == result.calls
    assert min(x.value for x in result.trials) == result.value
