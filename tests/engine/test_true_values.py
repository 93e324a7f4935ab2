"""Every value that a run reports belongs to its point, and to the function as it is now."""

import json
import pathlib
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.io import host_code

NSGA2 = el.NSGA2(pop_size=8)
TWO = "minimize", "minimize"
GRID = {"a": el.Integer(0, 3), "b": el.Integer(0, 3)}
FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "checkpoint-v5"


def costs(toll):
    """Only the end of the front where `x > 0.8` pays the toll, and the winner is in the middle."""
    return lambda x: (x**2 + toll * (x > 0.8), (x - 1) ** 2)


def front_of(fn, folder, kind=el.HostProblem, **options):
    problem = kind(fn, 0.5, direction=TWO, bounds=(0, 1))
    return el.evolve(NSGA2, problem, checkpoint_dir=folder, **options)


@pytest.mark.parametrize("more", [0, 2])
def test_a_front_holds_no_value_from_before_a_setting_changed(more, tmp_path):
    front_of(costs(0), tmp_path, generations=6)
    for _ in range(2):  # The second resume finds no change, and must remember the first.
        with pytest.warns(RuntimeWarning, match="elites now have other values"):
            front = front_of(costs(5), tmp_path, generations=6 + more).elites
        assert front.value.tolist() == [list(costs(5)(x)) for x in front.params]


@pytest.mark.slow
def test_a_compiled_front_holds_no_value_from_before_an_edit(tmp_path):
    def edited(x):
        return x**2 + 0.001 * (x > 0.8), (x - 1) ** 2

    front_of(lambda x: (x**2, (x - 1) ** 2), tmp_path, el.FunctionProblem, generations=6)
    with pytest.warns(RuntimeWarning, match="elites now have other values"):
        front = front_of(edited, tmp_path, el.FunctionProblem, generations=6).elites
    np.testing.assert_allclose(front.value.T, edited(front.params), atol=1e-6)


def test_old_elites_are_not_reported_for_want_of_calls(tmp_path):
    front_of(costs(0), tmp_path, max_calls=50)
    with pytest.raises(ValueError, match="Raise max_calls by"):
        front_of(costs(5), tmp_path, max_calls=50)
    assert len(front_of(costs(0), tmp_path, max_calls=50).elites) == 8


def test_a_space_that_was_exhausted_is_searched_again_after_an_edit(tmp_path):
    def run(fn):
        problem = el.HostProblem(fn, GRID, direction="minimize")
        return el.evolve(el.GA(pop_size=8), problem, generations=99, checkpoint_dir=tmp_path)

    assert run(lambda x: x["a"] + x["b"]).stop_reason == "exhausted"
    result = run(lambda x: x["a"] + x["b"] - 9 * (x["a"] == 3))
    assert (result.stop_reason, result.value) == ("exhausted", -6)


def test_mending_a_crash_keeps_the_calls_of_the_unfinished_generation(tmp_path):
    def run(fn):
        problem = el.HostProblem(fn, np.zeros(3), direction="minimize")
        return el.evolve(el.GA(pop_size=6), problem, generations=1, checkpoint_dir=tmp_path)

    before, after = [], []
    with pytest.raises(el.EvolutionError):
        run(lambda x: before.append(x) or x @ x + 0 / (5 - len(before)))
    run(lambda x: after.append(x) or x @ x)
    assert len(after) == 1 + 2  # One call tests the remembered ones.


SCRIPT = """
import functools, json, types, numpy as np, evojax_lab as el
from evojax_lab.io import host_code
RATE, calls, log = 2, 0, []
TERMS, WEIGHTS = [lambda x: 4 * x], [0.5]
config = types.SimpleNamespace(size=3)
class Model:
    def __init__(self): self.table = np.arange(9.0)
    def __call__(self, x): return self.inner(x) * self.table[0]
    def inner(self, x): return helper(x) + (x in {"a", "b", "c"})
@functools.cache
def helper(x):
    global calls
    calls += 1
    log.append(x)
    return RATE * config.size + 7 + sum(term(x) for term in TERMS) + WEIGHTS[0]
digest = host_code.digest(el.HostProblem(functools.partial(Model()), 0.0, direction="minimize"))
"""


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("+ 7", "+ 8", "code"),
        ("helper(x) +", "helper(x) -", "code"),
        ("= 2, 0", "= 3, 0", "settings"),
        ("4 * x", "5 * x", "code"),
        ("[0.5]", "[0.6]", "settings"),
        ("size=3", "size=4", "settings"),
        ("arange(9.0)", "ones(9)", "settings"),
        ("0, []", "5, [1]", None),
        ("    global", "    # A comment moves the lines.\n    global", None),
    ],
)
def test_what_counts_as_an_edit(old, new, changed):
    def digest(text):
        exec(text, scope := {"__name__": "__main__"})
        return scope["digest"]

    pairs = zip(host_code.Digest._fields, digest(SCRIPT), digest(SCRIPT.replace(old, new)))  # noqa: B905
    assert [name for name, a, b in pairs if a != b] == ([changed] if changed else [])


@pytest.mark.slow
def test_the_digest_is_the_same_in_any_process():
    command = [sys.executable, "-c", SCRIPT + "print(json.dumps(digest))"]
    exec(SCRIPT, scope := {"__name__": "__main__"})
    assert json.loads(subprocess.check_output(command)) == list(scope["digest"])


@pytest.mark.slow
@pytest.mark.parametrize("budget", [{"generations": 60}, {"max_calls": 2000}])
def test_a_noisy_front_reports_values_that_hold(budget):
    def true(x):
        return jnp.stack([x**2, (x - 1) ** 2])

    def noisy(x, key):
        noise = jax.random.normal(jax.random.fold_in(key, x.view(jnp.uint32)), (3,))
        return el.Evaluation(true(x) + 0.3 * noise[:2], constraints=x - 0.7 + 0.05 * noise[2])

    problem = el.FunctionProblem(noisy, 0.5, direction=TWO, bounds=(0, 1), stochastic=True)
    result = el.evolve(el.NSGA2(pop_size=32), problem, **budget)
    front = result.elites
    assert abs(np.mean(front.value - true(front.params).T)) < 0.15  # Luck alone gives 0.6.
    assert front.params.max() < 0.76 and result.calls <= budget.get("max_calls", np.inf)
    dominated = (front.value[:, None] < front.value).all(axis=2)
    assert len(front) == result.history["front_size"][-1] > 2 and not dominated.any()


@pytest.mark.slow
def test_a_finished_noisy_run_gives_the_same_front_again_within_max_calls(tmp_path):
    def fn(x, seed):
        calls.append(x)
        return np.add(costs(0)(x), 0.01 * np.random.default_rng(seed).normal())

    calls = []
    problem = el.HostProblem(fn, 0.5, direction=TWO, bounds=(0, 1), stochastic=True)
    first, again = (el.evolve(NSGA2, problem, max_calls=200, checkpoint_dir=tmp_path) for _ in "12")
    assert len(first.elites) > 2 and len(calls) <= 200 + 1
    np.testing.assert_array_equal(first.elites.value, again.elites.value)
    np.testing.assert_array_equal(first.value, again.value)


class Centred(el.Problem):
    """A member's value depends on running statistics, as it does under `normalize_obs`."""

    direction, stochastic, stats_move_objective = "minimize", False, False

    def init(self, key):
        return jnp.zeros(2)

    def init_stats(self):
        return jnp.zeros(())

    def update_stats(self, stats, observed):
        return stats + 0.1

    def score(self, key, x, stats):
        return el.Evaluation(jnp.sum((x - stats) ** 2), behavior=jnp.tanh(x[:1]))


@pytest.mark.slow
def test_elites_have_the_values_that_their_own_statistics_give():
    elites = el.evolve(el.MAPElites(pop_size=8), Centred(), generations=5).elites
    assert len(elites) > 3 and elites[0].stats == pytest.approx(0.5)
    np.testing.assert_allclose(elites.value, np.sum((elites.params - 0.5) ** 2, axis=1), 1e-5)


def test_the_checkpoint_of_version_5_resumes_with_its_size(tmp_path):
    """It was made with `max_calls=30`."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    problem = el.HostProblem(np.linalg.norm, np.ones(3), direction="minimize")
    result = el.evolve(el.GA(), problem, generations=5, checkpoint_dir=tmp_path)
    assert result.history["pop_size"].tolist() == [8] * 5
