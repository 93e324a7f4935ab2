import errno
import os
import pathlib
import shutil
import signal
import threading
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from benchmarks import kills
from evojax_lab.io import storage
from evojax_lab.io.checkpoint_files import FORMAT
from tests.helpers import DIM, Landscape, assert_same, sphere
from tests.lasting import assert_resumes, whole

GA = el.GA(pop_size=21)
FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


def run(folder, generations=30, strategy=GA, problem=None, **options):
    problem = problem or Landscape()
    return el.evolve(strategy, problem, generations=generations, checkpoint_dir=folder, **options)


def often(folder, generations=30, callback=lambda result: None):
    return run(folder, generations, checkpoint_seconds=0, callback=callback)


def steps(folder):
    return sorted(int(x.stem.split("_")[-1]) for x in folder.glob("evojax_generation_*"))


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.mark.slow
def test_a_killed_run_ends_bit_identical(quick_children):
    is_same, torn = kills.survives("novelty", 2)
    assert is_same and torn


def test_keeps_the_last_three_and_nothing_else_is_touched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "generation_1").mkdir()
    often(".", 55)
    assert steps(tmp_path) == [40, 50, 55] and (tmp_path / "generation_1").exists()


def test_by_default_a_short_run_is_saved_once(tmp_path):
    run(tmp_path, callback=lambda result: None)
    assert steps(tmp_path) == [30]


def test_a_finished_run_is_returned_as_it_was(tmp_path):
    first, files = run(tmp_path, 1000, target=1), contents(tmp_path)
    again = run(tmp_path, 1000, target=1)
    assert again.stop_reason == "target" and contents(tmp_path) == files
    assert_same(whole(again), whole(first))
    with pytest.warns(RuntimeWarning, match="past this budget"):
        assert run(tmp_path, 2).generations == first.generations
    assert_same(whole(run(tmp_path, 1000, target=0.1)), whole(run(None, 1000, target=0.1)))


def test_restart_stages_are_resumed(tmp_path):
    restarts, stops = el.BIPOP(factor=1), (5, 24, 25, 26, 50, 110)
    result = assert_resumes(GA, Landscape(bowl=0), tmp_path, stops, restarts=restarts)
    assert result.history["restarts"][-1] >= 3


class Noisy(Landscape):
    """Its statistics have a narrow float, and an empty array."""

    stochastic = True

    def init_stats(self):
        return {"a/b": jnp.zeros((), jnp.bfloat16), "none": jnp.zeros((0, 2))}

    def update_stats(self, stats, observed):
        return stats | {"a/b": stats["a/b"] + 1}

    def score(self, key, params, stats):
        return el.Evaluation(sphere(params) + jax.random.normal(key) * params[0] + stats["a/b"] / 9)


def test_the_incumbent_the_shortlist_and_the_stats_are_resumed(tmp_path):
    assert assert_resumes(GA, Noisy(), tmp_path).stats["a/b"] == 23


def test_a_host_problem_repeats_no_call_and_its_crash_is_saved(tmp_path):
    calls, limit = [], 21 * 12

    def fn(x):
        calls.append(x)
        return np.sum(x**2) + 1000 if len(calls) < limit else 1 / 0

    problem = el.HostProblem(fn, np.ones(3), direction="minimize")
    with pytest.raises(el.EvolutionError, match="ZeroDivisionError"):
        run(tmp_path, 15, problem=problem)
    calls, limit = [], np.inf
    resumed = run(tmp_path, 15, problem=problem)
    # The incumbent is scored once more, and then only what is missing.
    assert len(calls) == 1 + 20 * 15 + 1 - (21 * 12 - 1)
    assert_same(whole(resumed), whole(run(None, 15, problem=problem)))


@pytest.mark.parametrize("counts", [(1, 2), (2, 1)])
def test_resumes_on_another_number_of_devices(counts, tmp_path):
    for count, generations in zip(counts, (10, 14), strict=True):
        seen = []
        result = run(
            tmp_path, generations, devices=jax.devices("cpu")[:count], callback=seen.append
        )
    assert {x.generations for x in seen} == {14}  # A run from the start would report at 10 too.
    assert result.hardware == f"{count} x cpu" and steps(tmp_path) == [10, 14]
    np.testing.assert_allclose(result.history["mean"], run(None, 14).history["mean"], rtol=1e-5)


def flip_a_bit(file):
    """Change a number of the population, which the manifest does not show."""
    data = bytearray(file.read_bytes())
    genomes = storage.read(file, FORMAT)[0]["run"]["carry.last_population.genomes"]
    data[data.index(genomes.tobytes()) + 100] ^= 1
    file.write_bytes(data)


def as_version(version, file):
    storage.write(file, *storage.read(file, FORMAT), version, FORMAT)


DAMAGE = {
    "cut": lambda file: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file: os.truncate(file, 0),
    "no-arrays": lambda file: storage.write(file, {}, storage.read(file, FORMAT)[1], 5, FORMAT),
    "one-bit": flip_a_bit,
    "manifest": lambda file: file.write_bytes(file.read_bytes().replace(b"stages", b"stagez")),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, tmp_path):
    expected = often(tmp_path)
    damage(tmp_path / "evojax_generation_30.npz")
    with pytest.warns(RuntimeWarning, match="30 is damaged.*from generation 20"):
        assert_same(whole(run(tmp_path)), whole(expected))
    assert len(list(tmp_path.glob("damaged_*/evojax_generation_30.npz"))) == 1
    assert_same(whole(run(tmp_path)), whole(expected))


@pytest.mark.parametrize(
    ("harm", "message"), [(DAMAGE["cut"], "Every checkpoint"), (partial(as_version, 6), "Upgrade")]
)
def test_what_cannot_be_read_is_left_alone(harm, message, tmp_path):
    run(tmp_path)
    harm(tmp_path / "evojax_generation_30.npz")
    files = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path, 40)
    assert contents(tmp_path) == files


@cache
def bowl(centre=1.0, dim=DIM):
    return el.FunctionProblem(lambda x: sphere(x - centre), np.zeros(dim), direction="minimize")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"strategy": el.OpenES(pop_size=21)}, r"run: strategy was GA, and is now OpenES\. "),
        ({"strategy": GA.replace(sigma=0.3)}, "strategy.sigma was 0.1, and is now 0.3"),
        ({"problem": bowl(dim=3)}, "number of parameters was 10, and is now 3"),
        ({"problem": bowl(centre=2.0)}, r"best and mean were \(3.*, and are now \(8"),
        ({"init": np.ones(DIM)}, "init was None"),
    ],
)
def test_another_run_is_refused_by_name(change, message, tmp_path):
    run(tmp_path, problem=bowl())
    files = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        run(tmp_path, 40, **{"problem": bowl()} | change)
    assert contents(tmp_path) == files


LABELS = np.arange(100) % 2


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"c": 1.0}, {"c": 5.0}, r"problem\.fn\.c was 1, and is now 5"),
        ({"c": LABELS}, {"c": LABELS[::-1]}, "checksum"),
        ({"c": LABELS}, {"c": -LABELS}, "checksum"),
        ({"c": 1.0}, {"c": 1.0, "d": 2.0}, r"given \(c\), and is now .* given \(c, d\)"),
    ],
)
def test_the_arguments_of_a_partial_count(before, after, message, tmp_path):
    def problem(arguments):
        fn = partial(lambda x, c, d=0: x @ x + np.sum(c) + d, **arguments)
        return el.HostProblem(fn, np.ones(3), direction="minimize")

    run(tmp_path, 1, problem=problem(before))
    with pytest.raises(ValueError, match=message):
        run(tmp_path, 2, problem=problem(after))


def test_a_second_run_on_the_directory_is_refused(tmp_path):
    errors = []

    def second():
        with pytest.raises(BlockingIOError, match="Another run") as error:
            run(tmp_path)
        errors.append(error)

    def meanwhile(result):
        if result.stop_reason is None:
            (thread := threading.Thread(target=second)).start()
            thread.join()

    first = often(tmp_path, callback=meanwhile)
    assert len(errors) == 2
    assert_same(whole(run(tmp_path)), whole(first))


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    run(tmp_path, 10)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"whole.*No space") as error:
        patch.setattr(os, "fsync", full)
        run(tmp_path)
    assert error.value.result.generations == 30
    assert_same(whole(run(tmp_path)), whole(run(None)))
    assert steps(tmp_path) == [10, 30]


def sending(number):
    return lambda result: signal.raise_signal(number)


def test_ctrl_c_saves_and_returns(tmp_path):
    result = run(tmp_path, 1000, callback=sending(signal.SIGINT))
    assert result.stop_reason == "interrupted" and steps(tmp_path) == [result.generations]


def test_sigterm_saves_and_then_takes_its_course(tmp_path):
    with pytest.raises(SystemExit) as error:
        run(tmp_path, 1000, callback=sending(signal.SIGTERM))
    assert error.value.code == 143 and steps(tmp_path) == [10]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    found = []
    signal.signal(signal.SIGTERM, lambda *_: found.append(steps(tmp_path)))
    try:
        assert run(tmp_path, 1000, callback=sending(signal.SIGTERM)).stop_reason == "interrupted"
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert found == [[10, 20]]


@pytest.mark.parametrize(
    ("folder", "seconds", "message"),
    [
        ("gs://bucket/run", None, "mounted"),
        (True, None, "path of a directory"),
        (None, 5, "needs a checkpoint_dir"),
        ("x", -1, "checkpoint_seconds must be"),
        (__file__, None, "Cannot write"),
    ],
)
def test_bad_options(folder, seconds, message):
    with pytest.raises((ValueError, OSError), match=message):
        run(folder, checkpoint_seconds=seconds)


def test_version_1_resumes(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    strategy = el.NoveltySearch(el.CMAES(pop_size=6), archive_capacity=8, num_neighbors=2)
    options = {"restarts": el.IPOP(), "checkpoint_seconds": 3600}  # however slow the machine is
    result = run(tmp_path, 14, strategy, Landscape(), **options)
    expected = run(None, 14, strategy, Landscape(), restarts=el.IPOP())
    assert steps(tmp_path) == [12, 14]
    np.testing.assert_allclose(result.history["mean"], expected.history["mean"], rtol=1e-3)
