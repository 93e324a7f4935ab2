"""An `Optimizer` books each value on the point that gave it, and loses no result."""

import dataclasses
import os
import pathlib
import pickle
import signal
import stat

import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.engine.optimizer.search import Search
from tests.engine.test_optimizer import CMAES, MIXED, bowl, mixed, new

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "optimizer-v2.npz"


def in_batches(optimizer, *sizes, one_at_a_time=False):
    for size in sizes:
        trials = optimizer.ask(0 if one_at_a_time else size)
        trials += [optimizer.ask(1)[0] for _ in range(size - len(trials))]
        for trial in trials:
            optimizer.tell(trial, bowl(trial.params))
    return optimizer.result


def test_a_trial_from_before_a_crash_is_not_booked_on_the_new_holder_of_its_id(tmp_path):
    optimizer = new()
    first = optimizer.ask(8)
    optimizer.save(tmp_path / "state")
    for trial in first:
        optimizer.tell(trial, bowl(trial.params))
    (lost,) = optimizer.ask(1)
    loaded = el.Optimizer.load(tmp_path / "state")
    assert loaded.ask(1)[0].id == lost.id
    with pytest.raises(ValueError, match="newer than the file"):
        loaded.tell(lost, -1)
    added = loaded.add(lost.params, -1)
    assert (added.id, added.state, loaded.trials[lost.id].state) == (9, "complete", "pending")
    np.testing.assert_array_equal(loaded.result.solution.params, lost.params)


@pytest.mark.slow
def test_popping_pickling_and_json_are_no_edits():
    optimizer = mixed()
    popped, pickled, listed, edited = optimizer.ask(4)
    popped.params.pop("n")
    as_json = listed.params | {"x": listed.params["x"].tolist()}
    for trial in popped, pickle.loads(pickle.dumps(pickled)), el.Trial(listed.id, as_json):
        optimizer.tell(trial, 1.0)
    assert optimizer.trials[0].params.keys() == MIXED.keys()
    optimizer.trials[edited.id].params["kind"] = "b"
    with pytest.raises(ValueError, match=r"params\['kind'\] = .*, but now has 'b'"):
        optimizer.tell(edited.id, 1.0)
    with pytest.raises(ValueError, match="outside the"):
        optimizer.add(popped.params | {"n": 10}, 1.0)
    assert len(optimizer.trials) == 4


def test_added_results_alone_move_the_search():
    optimizer = new()
    for point in 1 + 0.1 * np.random.default_rng(0).normal(size=(80, 4)):
        optimizer.add(point, bowl(point))
    assert optimizer.result.generations == 10 and bowl(optimizer.result.state.mean) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("one_at_a_time", [False, True])
def test_a_default_population_follows_the_batch_up_and_down(one_at_a_time, tmp_path):
    optimizer = new(el.CMAES())
    in_batches(optimizer, 1, 8)
    assert in_batches(optimizer, *[60] * 20, one_at_a_time=one_at_a_time).value < 1e-4
    assert optimizer.result.strategy.pop_size == 60
    optimizer.save(tmp_path / "state")
    assert el.Optimizer.load(tmp_path / "state").ask(60) == optimizer.ask(60)
    for trial in optimizer.trials[-60:]:
        optimizer.tell(trial, bowl(trial.params))
    result = in_batches(optimizer, *[1] * 140)
    assert result.strategy.pop_size == 8
    assert np.diff(result.history["evaluations"])[[5, -1]].tolist() == [60, 8]


@pytest.mark.slow
def test_only_a_default_population_follows_the_batch():
    assert in_batches(new(CMAES), 32).generations == 4
    for strategy in el.DifferentialEvolution(), el.NSGA2():
        assert in_batches(new(strategy), 200, 200).generations == 2


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 100])
def test_one_large_batch_does_not_slow_the_trials_that_follow_it(lost):
    optimizer = new(el.CMAES())
    for trial in optimizer.ask(300)[lost:]:
        optimizer.tell(trial, bowl(trial.params))
    result = in_batches(optimizer, *[1] * 300)
    assert result.generations > 35 and result.value < 1e-2


def test_a_save_never_erases_what_another_holder_has_saved(tmp_path):
    path = tmp_path / "state"
    optimizer = new()
    optimizer.ask(2)
    optimizer.save(path)
    first, second = el.Optimizer.load(path), el.Optimizer.load(path)
    first.tell(0, 1.0)
    first.save(path)
    content = path.read_bytes()
    second.tell(0, 2.0)
    for other in second, optimizer, new():
        with pytest.raises(FileExistsError, match="load it again"):
            other.save(path)
    assert path.read_bytes() == content and os.listdir(tmp_path) == ["state"]
    path.chmod(0o640)
    first.tell(1, None)
    first.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert el.Optimizer.load(path).trials == first.trials


@pytest.mark.parametrize(
    "change", [{"n": el.Integer(1, 5)}, {"n": el.Real(1, 9)}, {"kind": el.Choice(["a", "b"])}]
)
def test_another_space_in_like_is_refused(change):
    with pytest.raises(ValueError, match="A search keeps its space"):
        el.Optimizer.load(FIXTURE.with_name("optimizer-v1.npz"), like=MIXED | change)


def test_a_released_file_from_a_large_start_offers_the_rows_that_it_held():
    optimizer = el.Optimizer.load(FIXTURE.with_name("optimizer-v1-large.npz"))
    firsts = [trial.params[0] for trial in optimizer.ask(3)]
    np.testing.assert_allclose(firsts, [499.72171, 500.17831, 499.91907], rtol=1e-6)


def test_ctrl_c_waits_for_the_end_of_a_change(monkeypatch):
    def interrupted(search, row, more_follow):
        if row.trial == 3:
            signal.raise_signal(signal.SIGINT)
        add(search, row, more_follow)

    add = Search.add
    optimizer = new()
    *trials, last = optimizer.ask(8)
    for trial in trials:
        optimizer.tell(trial, 1.0)
    monkeypatch.setattr(Search, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        optimizer.tell(last, 0.0)
    assert (optimizer.result.generations, optimizer.result.value) == (1, 0)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.slow
def test_the_file_of_version_2_loads():
    """It was made by `new(el.CMAES())`, `in_batches` of 8 and 16, and adding the optimum."""
    optimizer = el.Optimizer.load(FIXTURE)
    assert dataclasses.astuple(optimizer.trials[-1])[2:4] == ("complete", 0)
    assert in_batches(optimizer, 15).history["evaluations"].tolist() == [8, 24, 40]
