"""`init=` takes the solutions of a space that has changed since."""

import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.core.changed_space import carried_over
from evojax_lab.core.genome import Layout
from evojax_lab.engine.given import given_members

SVM = {"kind": "svm", "C": el.Real(1, 10)}
FOREST = {"kind": "forest", "depth": el.Integer(1, 5)}


def carried(params, old_x0, x0):
    new = Layout.on_host(x0)
    genome = carried_over(params, Layout.on_host(old_x0), new, new.read(x0, "x0")[0])
    return None if genome is None else new.member(new.unflatten(genome[None]), 0)


@pytest.mark.parametrize(
    ("value", "variable", "expected"),
    [
        (7.5, el.Real(0, 10), 7.5),
        (7.5, el.Real(0, 5), 5.0),
        (0.27, el.Real(0, 1, step=0.1), 0.3),
        (2.6, el.Integer(0, 9), 3),
        (40, el.Integer(0, 64, step=32), 32),
        (None, el.Integer(1, 9, start=2), 2),
        (48, el.Choice([None, 16, 64, 256]), 64),
        ("relu", el.Choice(["gelu", "relu"], start="gelu"), "relu"),
        ("relu", el.Choice(["gelu", "tanh"], start="tanh"), "tanh"),
        (25, el.Choice([None, el.Integer(1, 5), el.Integer(10, 20)]), 20),
        (1, el.Binary(start=False), True),
        ("digits", el.Fixed("iris"), "iris"),
        (3, 0.5, 3.0),
        ("relu", 0.5, 0.5),
        (SVM | {"C": 20.0}, el.Choice([FOREST, SVM]), SVM | {"C": 10.0}),
        (SVM | {"C": 2.0, "gone": 1}, el.Choice([FOREST, SVM]), SVM | {"C": 2.0}),
        (
            SVM | {"C": 2.0},
            el.Choice([SVM | {"kind": "line"}, SVM | {"new": el.Binary(start=False)}]),
            SVM | {"C": 2.0, "new": False},
        ),
        (SVM | {"C": 2.0}, el.Choice([None, FOREST], start=FOREST), FOREST | {"depth": 3}),
        (SVM | {"C": 2.0}, {"C": el.Real(3, 4)}, {"C": 3.0}),
    ],
)
def test_a_value_moves_to_the_nearest_that_is_allowed(value, variable, expected):
    old_x0 = {"a": el.Choice([value]), "gone": el.Binary()}
    x0 = {"a": variable, "new": el.Integer(0, 9, start=7)}
    found = carried({"a": value, "gone": True}, old_x0, x0)
    assert repr(found) == repr({"a": expected, "new": 7})


@pytest.mark.parametrize(
    "x0",
    [
        {"w": np.ones(3), "n": el.Integer(1, 5)},
        {"w": el.Real(0, 1, shape=3), "n": el.Integer(1, 5)},
        {"w": np.ones(2), "v": np.ones(2), "n": el.Integer(1, 5)},
        {"n": el.Integer(1, 5)},
    ],
)
def test_other_arrays_mean_another_problem(x0):
    old_x0 = {"w": np.ones(2), "n": el.Integer(1, 5)}
    assert carried(old_x0 | {"n": 2}, old_x0, x0) is None


def test_params_that_share_no_path_mean_another_problem():
    for x0 in ({"b": el.Real(0, 1)}, el.Real(0, 1), [el.Real(0, 1)]):
        assert carried({"a": 0.5}, {"a": 0.5}, x0) is None


def test_a_run_goes_on_from_a_result_a_file_or_elites_but_not_from_bare_params(tmp_path):
    strategy = el.GA(pop_size=4)
    x0 = {"n": el.Integer(6, 9), "shift": 5.0, "gone": el.Choice([SVM, FOREST])}
    first = el.HostProblem(lambda x: x["n"], x0, direction="minimize")
    result = el.evolve(strategy, first, generations=1)
    result.save(tmp_path / "first")

    seen = []
    x0 = {"n": el.Integer(7, 20), "shift": 0.0, "new": 0.25}
    bounds = (None, {"n": None, "shift": 1, "new": None})
    problem = el.HostProblem(lambda x: seen.append(x) or 0, x0, direction="minimize", bounds=bounds)
    el.evolve(strategy, problem, generations=1, init=result)
    assert seen[0] == {"n": max(result.solution.params["n"], 7), "shift": 1.0, "new": 0.25}

    bound = el.Evaluator(problem)._bound
    for init, sizes in [
        (el.load(tmp_path / "first"), [result.solution.params["n"]]),
        (result.population, sorted(result.population.params["n"])),
    ]:
        found = bound.layout.unflatten(given_members(bound, init, "init").genomes)
        assert found["n"].tolist() == [max(n, 7) for n in sizes]
        assert (set(found["shift"]), set(found["new"])) == ({1.0}, {0.25})

    with pytest.raises(ValueError, match="init does not fit"):
        el.evolve(strategy, problem, generations=1, init=result.solution.params)
    with pytest.raises(ValueError, match="solution does not fit"):
        el.evaluate(problem, result)
    with pytest.raises(ValueError, match="init does not fit"):
        el.evolve(strategy, problem, generations=1, init=el.Solution({"other": 1.0}))
