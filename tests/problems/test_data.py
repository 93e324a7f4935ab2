"""Tables and awkward numbers, from a problem through its solution to a file."""

import pathlib

import numpy as np
import pandas as pd
import pytest

import evojax_lab as el
from evojax_lab.io import storage
from evojax_lab.io.solution import on_device
from tests.helpers import gaussian

LINEAR = el.MLP(())
X = pd.DataFrame(gaussian(20, 2), columns=["a", "b"])
Y = (X.a > 0).astype(int)
SECONDS = 1_700_000_000 + np.arange(20)


def problem_of(x=X, y=Y):
    return el.SupervisedProblem(LINEAR, x, y, loss="binary_cross_entropy")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A file whose solution answers with column `a`."""
    path = tmp_path_factory.mktemp("data") / "solution"
    el.Evaluator(problem_of()).solution([0, 1, 0]).save(path)
    return path


def test_a_row_is_read_by_its_names(path):
    solution, row = el.load(path), {"b": 5, "a": 2}
    nullable = pd.DataFrame([row]).astype("Int64")
    for x in row, pd.Series(row), pd.DataFrame([row]), nullable, [2, 5], pd.Series([2, 5]):
        assert solution(x) == 2 and solution.step(None, x)[1] == 2
    with pytest.raises(ValueError, match=r"\['a', 'c'\], but the search had \['a', 'b'\]"):
        solution({"a": 2, "c": 5})


def test_other_data_is_read_by_its_names_or_refused(path):
    solution, swapped = el.load(path), X[["b", "a"]]
    assert el.accuracy(problem_of(), solution, swapped, Y) == 1
    for x in swapped, X.rename(columns={"b": "c"}):
        with pytest.raises(ValueError, match="columns"):
            el.evaluate(problem_of(x), solution)


def test_a_solution_reads_awkward_numbers_rightly_or_refuses(path):
    solution = el.load(path)
    assert solution(np.array([3 * 10**9, 0])) == solution([3 * 10**9, 0]) == 3e9
    with pytest.raises(ValueError, match="masked"):
        solution(np.ma.masked_array([1.0, 2.0], [1, 0]))
    with pytest.raises(ValueError, match="dates"):
        solution(pd.Series({"a": pd.Timestamp(0), "b": 1.0}))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ma.masked_greater(X.to_numpy(), 1), "masked"),
        (list(np.ma.masked_greater(X.to_numpy(), 1)), "masked"),
        (SECONDS, "1700000000 and 1700000001.*Subtract"),
        (SECONDS * 10**9, "same number in float32"),
        (X.assign(t=SECONDS + 0.5), "Column 2"),
        (SECONDS.astype("datetime64[s]"), "dates"),
        (X.assign(t=pd.to_datetime(SECONDS)), "dates"),
        (X.astype("Float64").mask(X > 1), "missing|NaN"),
        (X[::-1], r"y\.loc\[x\.index\]"),
    ],
)
def test_data_that_would_be_misread_is_refused(x, message):
    with pytest.raises(ValueError, match=message):
        problem_of(x)


@pytest.mark.parametrize("x", [np.arange(20) * 10**9 + 7, np.linspace(0.1, 1e12, 20), SECONDS % 99])
def test_large_numbers_that_stay_apart_are_read(x):
    np.testing.assert_allclose(problem_of(x).x[:, 0], x, rtol=1e-7)


def test_arrays_that_change_later_change_nothing():
    memory = np.ones(64, np.float32)
    x = memory[-memory.ctypes.data % 64 // 4 :][:20]  # A CPU device shares only aligned memory.
    problem = problem_of(x)
    start = el.FunctionProblem(sum, x, direction="minimize").x0
    solutions = el.Solution({"w": x}).params["w"], on_device(x)
    x[:] = 0
    assert all(np.all(held == 1) for held in (problem.x, start, *solutions))


def test_a_tree_that_lacks_a_leaf_is_blamed_on_its_file(tmp_path):
    fixtures, path = pathlib.Path(__file__).parents[1] / "fixtures", tmp_path / "cut"
    trees, info = storage.read(fixtures / "elites-v1.npz")
    storage.write(path, {**trees, "elites": {**trees["elites"], "params": {}}}, info)
    with pytest.raises(ValueError, match=r"has no 'x'.*save it again"):
        el.load_elites(path)
    trees, info = storage.read(fixtures / "solution-v1.npz")
    del trees["stats"]["observations"]["mean"]
    storage.write(path, trees, info)
    with pytest.raises(ValueError, match="has no 'observations/mean'"):
        el.load(path)
