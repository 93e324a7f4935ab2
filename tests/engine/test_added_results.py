"""`Optimizer.add` with a table, in the forms that users bring."""

import numpy as np
import pandas as pd
import pytest

import evojax_lab as el

BAKING = {"minutes": el.Integer(1, 60), "celsius": el.Real(20, 90)}  # not in sorted order
FRAME = pd.DataFrame(
    {"minutes": [40, 12, 5], "celsius": [37.5, 55.0, 72.5], "yield": [0.4, 0.9, np.nan]},
    index=["mon", "tue", "wed"],
)
POINTS = FRAME[["minutes", "celsius"]]
EXPECTED = [
    el.Trial(0, {"minutes": 40, "celsius": 37.5}, "complete", 0.4),
    el.Trial(1, {"minutes": 12, "celsius": 55.0}, "complete", 0.9),
    el.Trial(2, {"minutes": 5, "celsius": 72.5}, "failed"),
]


def new(x0=BAKING, **options):
    return el.Optimizer(el.CMAES(pop_size=8), x0, **{"direction": "maximize"} | options)


@pytest.mark.parametrize(
    ("params", "value"),
    [
        (POINTS, FRAME["yield"]),
        (POINTS[["celsius", "minutes"]], FRAME[["yield"]]),
        (POINTS.convert_dtypes(), FRAME["yield"].convert_dtypes()),
        (POINTS.to_dict("records"), [0.4, 0.9, None]),
        (POINTS.to_dict("list"), FRAME["yield"].to_numpy()),
        (POINTS.to_numpy(), el.Evaluation(FRAME["yield"].to_numpy())),
        (POINTS.to_records(index=False), (0.4, 0.9, np.nan)),
    ],
)
def test_every_form_of_a_table_gives_the_same_trials(params, value):
    optimizer = new()
    assert optimizer.add(params, value) == optimizer.trials == EXPECTED
    assert (optimizer.result.value, optimizer.result.calls) == (0.9, 3)
    assert optimizer.result.solution.params == EXPECTED[1].params


@pytest.mark.parametrize(
    ("params", "value", "message"),
    [
        (POINTS.assign(celsius=[30, 40, 95]), FRAME["yield"], "row 'wed'.*'celsius'.*outside"),
        (POINTS.assign(minutes=[1, None, 2]), FRAME["yield"], "row 'tue'.*no value.*'minutes'"),
        (POINTS[["minutes"]], FRAME["yield"], "row 'mon'.*lacks the column 'celsius'"),
        (FRAME, FRAME["yield"], "row 'mon'.*has the column 'yield'"),
        ([EXPECTED[0].params, {"celsius": 30}], [1, 2], "row 1.*lacks the column 'minutes'"),
        (POINTS, [0.1, 0.2, "n/a"], "row 'wed'.*value of real numbers"),
        (POINTS, [0.1, 0.2], "3 row.*value has 2"),
        (POINTS, 0.1, "an entry for each row"),
        (POINTS, FRAME["yield"][::-1], "another order"),
    ],
)
def test_a_wrong_row_is_named_and_nothing_is_added(params, value, message):
    optimizer = new()
    with pytest.raises(ValueError, match=message):
        optimizer.add(params, value, constraints=[-1] * len(params))
    assert optimizer.trials == []
    assert optimizer.add(POINTS, FRAME["yield"]) == EXPECTED  # It has not learnt of constraints.


@pytest.mark.parametrize(
    "x0",
    [
        np.zeros(3),
        {"w": np.zeros((2, 2)), "b": 0.0},
        [el.Integer(0, 9, shape=3), el.Permutation(3), el.Real(0, 1, step=0.25), el.Binary()],
        {"pair": el.Choice([[0, 1], [1, 0], 0, 1]), "data": el.Fixed("digits")},
        {"model": el.Choice([{"depth": el.Integer(1, 5)}, {"rate": el.Real(0.1, 1)}, None])},
    ],
)
@pytest.mark.parametrize("count", [2, 3, 7])
def test_a_table_holds_the_points_that_its_rows_do_alone(x0, count):
    points = [trial.params for trial in new(x0).ask(count)]
    in_turn = new(x0)
    expected = [in_turn.add(point, 1.0).params for point in points]
    np.testing.assert_equal([x.params for x in new(x0).add(points, [1.0] * count)], expected)


def test_a_boolean_among_numbers_is_named():
    with pytest.raises(ValueError, match=r"row 1.*'minutes'"):
        new().add({"minutes": [3, True], "celsius": [30, 40]}, [0.1, 0.2])


def test_objectives_constraints_and_behaviours_are_columns():
    table = pd.DataFrame(np.arange(21.0).reshape(3, 7), columns=list("xyfgcdb"))
    optimizer = el.Optimizer(el.NSGA2(pop_size=4), [0, 0], direction=("minimize", "maximize"))
    told = {"constraints": -table[["c", "d"]], "behavior": table["b"]}
    last = optimizer.add(table[["x", "y"]], table[["f", "g"]], **told)[-1]
    assert last == el.Trial(2, [14, 15], "complete", [16, 17], [-18, -19], [20])
    one = optimizer.add([1, 2], [3, 4], constraints=[0, 0], behavior=5)
    assert one == el.Trial(3, [1, 2], "complete", [3, 4], [0, 0], [5])


def test_the_trials_of_one_optimizer_go_into_another_through_pandas():
    x0 = {"oven": BAKING, "flour": el.Choice(["rye", None])}
    asked = [trial.params for trial in new(x0).ask(6)]
    added = new(x0).add(pd.json_normalize(asked), range(6))
    assert [trial.params for trial in added] == asked
    assert {params["flour"] for params in asked} == {"rye", None}


@pytest.mark.parametrize("count", [3, 101])
def test_the_next_trials_are_near_the_best_rows_also_after_loading(count, tmp_path):
    def distance(points):
        return np.linalg.norm((np.asarray(points) - [8, 82]) / [60, 70], axis=-1)

    def next_points(optimizer):
        trials = [trial for _ in range(8) for trial in optimizer.ask(8)]
        return [[x.params["minutes"], x.params["celsius"]] for x in trials]

    rows = np.random.default_rng(0).integers([1, 20], [60, 90], (count, 2))
    rows[0] = 8, 82
    optimizer = new()
    optimizer.add(rows, -distance(rows))
    optimizer.save(tmp_path / "oven.npz")
    loaded = el.Optimizer.load(tmp_path / "oven.npz")
    points = next_points(optimizer)
    assert points == next_points(loaded)
    assert distance(np.median(points, axis=0)) < 0.2  # The middle of the space is at 0.53.
    assert loaded.add([[40, 37.5]], [0.4])[0].params == EXPECTED[0].params
