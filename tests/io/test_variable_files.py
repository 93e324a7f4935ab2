"""Params with variables in solution files, and in a run's identity."""

import collections
import enum
import functools
import math
import pathlib

import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.core.genome import Layout
from evojax_lab.io import identity, storage, variables

FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures/variables-v3.npz"
Pair = collections.namedtuple("Pair", ["size", "kind"])
Mode = enum.Enum("Mode", ["FAST", "SLOW"])


class Model:
    def __init__(self, depth):
        self.depth = depth

    def __repr__(self):
        return f"Model({self.depth})"


def solution_at(x0, params):
    layout = Layout.on_host(x0)
    stacked = layout.unflatten(layout.read(params, "params"))
    return el.Solution(layout.member(stacked, 0), _layout=layout)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved"


def test_scalars_and_options_that_json_holds_load_as_they_were(path):
    options = [None, True, 1, 1.0, "1", 2**70, math.inf, (8, (4,)), [8], {1: {"a": ()}}, ()]
    options += [np.float32(0.1), np.int8(3), np.str_("é")]
    x0 = {"each": [el.Choice([*options, abs]) for _ in options], "n": el.Integer(1, 8)}
    x0 |= {"a": el.Real(0, 1), "b": el.Real(0, 1, shape=2), "c": el.Permutation(2), "d": 0.5}
    saved = solution_at(x0, x0 | {"each": options, "a": 0.3, "c": [1, 0]})
    assert repr(saved.params["each"]) == repr(options)
    for _ in range(2):
        saved.save(path)
        loaded = el.load(path)
        assert (repr(loaded.params), repr(loaded)) == (
            repr(saved.params),
            "Solution(21 parameters)",
        )
        saved = loaded


def test_other_options_and_containers_come_from_like(path):
    options = [np.sin, lambda: 0, lambda: 1, Model(1), Model(2), Mode.SLOW, np.eye(2)]
    x0 = [el.Choice(options) for _ in options]
    solution_at(x0, options).save(path)
    with pytest.raises(ValueError, match=r"params\[0\] has the option <ufunc 'sin'>.*Pass like="):
        el.load(path)
    assert list(map(id, el.load(path, like=x0).params)) == list(map(id, options))

    x0 = Pair(el.Integer(1, 8), el.Choice([Model(1), Model(2), np.sin]))
    solution_at(x0, Pair(3, x0.kind.options[1])).save(path)
    with pytest.raises(ValueError, match=r"held in Pair. Pass like="):
        el.load(path)
    moved, fitted = [Model(2), Model(1)], [Model(5), Model(6)]
    assert el.load(path, like=Pair(0, el.Choice(moved))).params == Pair(3, moved[0])
    assert el.load(path, like=Pair(0, el.Choice(fitted))).params == Pair(3, fitted[1])
    with pytest.raises(ValueError, match=r"params.kind has the option Model\(2\).*no such option"):
        el.load(path, like=Pair(0, el.Choice([np.cos, np.tan, np.sin])))
    with pytest.raises(ValueError, match=r"leaves \['kind', 'size'\], but like= has \['kind'\]"):
        el.load(path, like={"kind": x0.kind})


def test_an_x0_is_stored_whole(path):
    x0 = {
        "a": el.Real([[1], [2]], 5, log=True, start=3),
        "b": el.Integer(-2, 2, shape=2),
        "c": el.Choice([None, np.sin, 1], start=np.sin),
        "d": el.Choice(["a", None], start=None),
        "e": el.Permutation(3, start=[2, 0, 1]),
    }
    storage.write(path, {"x0": x0}, {})
    assert b'"version": 3' in path.read_bytes()
    saved = storage.read(path)[0]["x0"]
    assert variables.restored(saved, x0, path) == x0
    with pytest.raises(ValueError, match=r"params\['c'\].*Pass like="):
        variables.restored(saved, None, path)


def test_what_is_no_option_is_refused_before_the_file_is_touched(path):
    solution = solution_at({"kind": el.Choice(["a", "b"])}, {"kind": "b"})
    solution.save(path)
    solution.params["kind"] = "c"
    with pytest.raises(ValueError, match=r"params\['kind'\] is 'c', which is none of the options"):
        solution.save(path)
    with pytest.raises(ValueError, match="options of a Choice"):
        el.Solution({"kind": "c"}).save(path)
    assert el.load(path).params == {"kind": "b"}

    trees, info = storage.read(path)
    storage.write(path, trees | {"params": {"kind": np.array(-1)}}, info)
    with pytest.raises(ValueError, match="damaged"):
        el.load(path)


def test_version_3_opens_whole():
    like = dict.fromkeys(["layers", "order", "rate"], 0) | {"kind": el.Choice([abs])}
    elites = el.load_elites(FIXTURE, like=like)
    winner = (
        "{'kind': None, 'layers': 3, 'order': array([1, 0, 2]), 'rate': 3.5914915103032117e-06}"
    )
    assert repr(el.load(FIXTURE).params) == repr(elites[1:][0].params) == winner
    assert elites.params["kind"].tolist() == ["relu", None, abs]
    with pytest.raises(ValueError, match=r"built-in function abs.*Pass like="):
        el.load_elites(FIXTURE)


def described(variable):
    problem = el.HostProblem(len, x0 := {"a": variable}, direction="minimize")
    return identity.describe(
        identity.of_variables(Layout.on_host(x0)) | identity.of_problem(problem)
    )


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        (el.Real(1, 2), el.Real(1, 3), "x0['a'].upper was 2, and is now 3"),
        (el.Real(1, 2), el.Real(1, 2, log=True), "x0['a'].log was False, and is now True"),
        (el.Real(1, 2), el.Integer(1, 2), "x0['a'] was Real, and is now Integer"),
        (el.Real(1, 2), 1.5, "the list of variables was x0['a'], and is now empty; "),
        (el.Choice([1, 2]), el.Choice([1, "2"]), "x0['a'].options[1] was 2, and is now '2'"),
        (el.Choice([1, 2]), el.Choice([1, 2], start=2), "x0['a'].start was None, and is now "),
        (el.Choice([1, 2]), el.Choice([1, 2, 3]), "x0['a'] was a Choice of 2 options, and is "),
        (el.Choice([min, max]), el.Choice([max, min]), "x0['a'].options[0] was min, and is now "),
        (el.Choice([Mode.FAST]), el.Choice([Mode.SLOW]), "x0['a'].options[0] was <Mode.FAST"),
        (el.Choice([{"n": 1}]), el.Choice([{"n": 2}]), "x0['a'].options[0][n] was 1, and is now 2"),
    ],
)
def test_a_changed_variable_is_named(old, new, change):
    assert identity.differences(described(old), described(new)).startswith(change)


def test_variables_that_are_made_again_are_the_same():
    def made():
        return el.Choice([lambda: 0, Model(1), object(), functools.partial(max, 1), [8], np.eye(3)])

    assert not identity.differences(described(made()), described(made()))


def conditional(model=Model):
    """Return the `x0` of the fixtures `variables-v5.npz` and `optimizer-v3.npz`."""
    kernel = el.Choice([[64], abs, ("poly", el.Real(0, 1, shape=2))])
    options = [
        {"kind": "svm", "C": el.Real(1, 10, log=True), "kernel": kernel},
        {"make": model, "depth": el.Integer(2, 8, step=2), "prune": el.Binary()},
        None,
    ]
    return {"model": el.Choice(options), "share": el.Real(0, 1, step=0.1), "data": el.Fixed("a")}


def test_variables_inside_options_load_as_they_were(path):
    x0 = conditional() | {"bits": el.Binary(shape=2)}
    layout = Layout.on_host(x0)
    genomes = np.random.default_rng(0).uniform(-1, 1, (20, layout.dim)).astype(np.float32)
    stacked = layout.unflatten(genomes)
    needs_like = []
    for i in range(len(genomes)):
        saved = el.Solution(layout.member(stacked, i), _layout=layout)
        saved.save(path)
        needs_like.append("<" in repr(saved.params))
        if needs_like[-1]:
            with pytest.raises(ValueError, match=r"params\['model'\] has the option <.*like="):
                el.load(path)
        el.load(path, like=x0 if needs_like[-1] else None).save(path)
        assert repr(el.load(path, like=x0).params) == repr(saved.params)
    assert set(needs_like) == {False, True}
    assert storage.version_of(path, storage.SOLUTION) == 5

    trees, info = storage.read(path)
    trees["params"]["model"] = np.array([0, 2.5])
    storage.write(path, trees, info)
    with pytest.raises(ValueError, match="damaged"):
        el.load(path)


def test_a_file_without_recent_variables_has_no_new_field(path):
    solution_at(el.Integer(1, 8, step=1), 3).save(path)
    assert storage.version_of(path, storage.SOLUTION) == 3
    assert b"step" not in path.read_bytes()


def test_like_must_have_the_same_variables_inside_options(path):
    storage.write(path, {"x0": conditional() | {"data": el.Fixed(max)}}, {})
    saved = storage.read(path)[0]["x0"]
    like = conditional() | {"data": el.Fixed(max)}
    assert variables.restored(saved, like, path)["data"].value is max
    like["model"].options[1]["depth"] = el.Integer(2, 8)
    with pytest.raises(ValueError, match=r"x0\['model'\] is .*keeps its space"):
        variables.restored(saved, like, path)


def test_a_change_inside_an_option_is_named_at_any_depth():
    def deep(upper):
        variable = el.Real(0, upper)
        for _ in range(6):
            variable = el.Choice([None, {"a": variable}])
        return described(variable)

    assert not identity.differences(deep(1), deep(1))
    assert identity.differences(deep(1), deep(2)).endswith("[a].upper was 1, and is now 2")
    assert identity.differences(*(described([0.5, el.Fixed(x)]) for x in "ab"))
    before = {k: v for k, v in described(el.Integer(0, 4)).items() if not k.endswith("step")}
    assert identity.differences(before, described(el.Integer(0, 4, step=2)))


def test_version_5_opens_whole():
    path = FIXTURE.with_name("variables-v5.npz")
    model = {"kind": "svm", "C": 3.1622776601683795, "kernel": [64]}
    assert el.load(path).params == {"data": "a", "model": model, "share": 0.5}
    elites = el.load_elites(path, like=conditional())
    assert elites[5].params["model"] == {"make": Model, "depth": 2, "prune": True}
    assert elites[2].params["model"]["kernel"][1].tolist() == pytest.approx([0.3114068, 0.2718166])
    assert elites.params["share"].tolist() == [0.1, 0.1, 0.3, 0.0, 0.5, 0.9, 0.6, 0.9]


def test_an_optimizer_of_version_3_goes_on(path):
    optimizer = el.Optimizer.load(FIXTURE.with_name("optimizer-v3.npz"), like=conditional())
    added = {"data": "a", "model": {"kind": "svm", "C": 2.5, "kernel": [64]}, "share": 0.3}
    assert (optimizer.trials[6].params, optimizer.trials[6].value) == (added, 0.55)
    optimizer.tell(5, 0.1)
    optimizer.save(path)
    assert b'"version": 3' in path.read_bytes()
    assert el.Optimizer.load(path, like=conditional()).ask(2) == optimizer.ask(2)
