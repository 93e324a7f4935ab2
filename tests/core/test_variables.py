import functools
import itertools
import math
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.core.genome import Layout, as_params
from evojax_lab.core.variables import nesting


def layout_of(x0):
    return Layout.of(as_params(x0, "x0"))


def genes(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("variable", "complaint"),
    [
        (el.Real(1, 0), "empty"),
        (el.Integer(3, 2), "empty"),
        (el.Real([0, 2], [1, 1]), "empty"),
        (el.Real(0, 1, log=True), "log scale"),
        (el.Integer(-1, 5, log=True), "log scale"),
        (el.Real(1, 2, log="yes"), "True or False"),
        (el.Real(0, 1, start=2), "start lies outside"),
        (el.Integer(0, 4, start=1.5), "start must be whole"),
        (el.Real(0, math.nan), "upper must be a finite"),
        (el.Real(-math.inf, 0), "lower must be a finite"),
        (el.Real(None, 0), "lower must be a finite"),
        (el.Real("0", "1"), "lower must be a finite"),
        (el.Integer(0.5, 4), "lower must be whole"),
        (el.Integer(0, 2**31 - 1), "cannot tell"),
        (el.Integer(2**40, 2**40 + 3), "cannot tell"),
        (el.Real(0, 1, shape=(0,)), "shape"),
        (el.Real([0, 0], 1, shape=3), "do not fit"),
        (el.Choice([]), "no options"),
        (el.Choice("abc"), "must be a list"),
        (el.Choice({"a", "b"}), "must be a list"),
        (el.Choice(3), "must be a list"),
        (el.Choice(["a", "b", "a"]), "'a' is repeated"),
        (el.Choice([[1, 2], [1, 2]]), "repeated"),
        (el.Choice([np.ones(2), np.ones(2)]), "repeated"),
        (el.Choice([1, np.int64(1)]), "repeated"),
        (el.Choice([0.0, math.nan]), "NaN"),
        (el.Choice([None, {"a": el.Real(1, 0)}]), r"options\[1\]\['a'\] is Real.*empty"),
        (el.Choice([el.Choice([el.Integer(0, 2**31 - 1)])]), r"options\[0\].*cannot tell"),
        (el.Choice([[el.Real(0, 1)], [el.Real(0, 1)]]), "repeated"),
        (el.Choice([functools.partial(max, el.Real(0, 1))]), "variable in a partial"),
        (el.Choice([types.SimpleNamespace(a=el.Real(0, 1))]), "variable in a SimpleNamespace"),
        (el.Choice([{abs: el.Real(0, 1)}]), "keys must be text"),
        (el.Choice([None, el.Real(0, 1)], start=2), "start does not fit.*2 lies outside"),
        (el.Integer(0, 10, step=3), "Make it 9 or 12"),
        (el.Real(0, 1, step=0.3), "Make it 0.9 or 1.2"),
        (el.Real(0, 1, step=0), "above 0"),
        (el.Real(0, 1, step=1e-9), "cannot tell"),
        (el.Real(0, 1, step=0.1, start=0.25), "start is not a whole number of steps"),
        (el.Integer(0, 3, step=1.5), "step must be whole"),
        (el.Integer(2, 8, step=2, log=True), "do not suit a log scale"),
        (el.Binary(start=2), "start must be True or False"),
        (el.Binary(shape=3, start=[True, False]), "does not fit"),
        (el.Fixed([el.Real(0, 1)]), "holds a variable"),
        (el.Choice(["a"], start=None), "none of its options"),
        (el.Permutation(0), "n must be"),
        (el.Permutation(["a", "b"]), "n must be"),
        (el.Permutation(3, start=[0, 1, 1]), "each of 0 to 2 once"),
    ],
)
def test_a_wrong_variable_is_refused_by_its_path(variable, complaint):
    with pytest.raises(ValueError, match=rf"x0\['net'\]\[1\] is \w+\(.*{complaint}"):
        el.HostProblem(len, {"net": [el.Real(0, 1), variable]}, direction="minimize")


@pytest.mark.parametrize(
    "variable",
    [
        el.Real(1e9, 1e9 + 1),
        el.Real(1e-60, 1, log=True),
        el.Integer(1, 10**6, log=True),
        el.Choice([1, 2**40]),
        el.Choice([1, 1.0]),
    ],
)
def test_what_float32_cannot_hold_is_refused_for_a_traced_function_alone(variable):
    layout_of({"a": variable})
    with pytest.raises(ValueError, match=r"x0\['a'\] is .*(float|int)32"):
        el.FunctionProblem(len, {"a": variable}, direction="minimize")


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("log", [False, True])
def test_reals_follow_their_scale_and_reach_both_ends(xp, log):
    at = np.float32([-1, -0.99999994, -0.5, 0, 0.5, 0.99999994, 1])
    values = np.float64(el.Real(0.1, 0.7, log=log).decode(xp.asarray(at[:, None])))
    share = (np.float64(at) + 1) / 2
    np.testing.assert_allclose(values, 0.1 * 7**share if log else 0.1 + 0.6 * share, 1e-6)
    assert values.min() >= 0.1
    assert values.max() <= 0.7
    assert xp is jnp or (values[0], values[-1]) == (0.1, 0.7)


def test_integers_have_equal_cells_or_cells_on_a_log_scale():
    grid = np.linspace(-1, 1, 80_001)[:, None]
    shares = np.bincount(el.Integer(-3, 4).decode(grid) + 3) / len(grid)
    np.testing.assert_allclose(shares, np.full(8, 1 / 8), atol=1e-4)
    shares = np.bincount(el.Integer(1, 8, log=True).decode(grid))[1:] / len(grid)
    np.testing.assert_allclose(shares, np.diff(np.log(np.arange(0.5, 9))) / np.log(17), atol=1e-4)


@pytest.mark.parametrize(
    ("variable", "is_traced"),
    [
        (el.Integer(-(2**19), 2**19 - 1), True),
        (el.Integer(2**31 - 9, 2**31 - 1), True),
        (el.Integer(1, 80_000, log=True), True),
        (el.Integer(1, 2**24), False),
        (el.Integer(1, 10**6, log=True), False),
    ],
)
def test_the_finest_integers_that_are_allowed_survive_float32(variable, is_traced):
    variable._require_precision(np.dtype(np.float32), is_traced)
    values = np.arange(max(variable.lower, variable.upper - 10**5), variable.upper + 1)
    encoded = np.float32(variable.encode(values))
    decode = jax.jit(variable.decode) if is_traced else variable.decode
    np.testing.assert_array_equal(decode(encoded), values)


def test_a_cell_ends_where_the_value_changes():
    x0 = [el.Integer([0, 5], [3, 9]), el.Real(0, 1), el.Integer(1, 50, log=True)]
    layout, at = layout_of(x0), genes(200, 4)
    below, above = layout.variables.cell(np.float64(at))
    assert np.isinf([below[:, 2], above[:, 2]]).all()
    for edge, inward, end in ((below, 1, [0, 5, 1]), (above, -1, [3, 9, 50])):
        own, inner, outer = (
            np.column_stack(layout.unflatten(x.clip(-1, 1))[::2])
            for x in (at, edge + inward * 1e-5, edge - inward * 1e-5)
        )
        np.testing.assert_array_equal(inner, own)
        np.testing.assert_array_equal(np.isinf(edge[:, [0, 1, 3]]), own == end)
        np.testing.assert_array_equal(outer, np.where(own == end, own, own - inward))
    np.testing.assert_allclose(jax.jit(layout.variables.cell)(at), (below, above), atol=1e-6)


def test_each_point_of_a_finite_space_has_one_index():
    x0 = [
        el.Integer(1, [2, 3], log=True),
        el.Choice(["a", "b"]),
        el.Permutation(4),
        el.Real(2, 2),
    ]
    layout = layout_of(x0)
    variables, indices = layout.variables, np.arange(2 * 3 * 2 * 24)
    assert variables.count == len(indices)
    numbers, letters, orders, _ = layout.unflatten(variables.at(indices))
    points = {(*a, b, tuple(c)) for a, b, c in zip(numbers, letters, orders, strict=True)}
    assert points == set(
        itertools.product([1, 2], [1, 2, 3], "ab", itertools.permutations(range(4)))
    )
    np.testing.assert_array_equal(variables.index(variables.at(indices)), indices)

    at = np.r_[genes(100, layout.dim), np.zeros((1, layout.dim), np.float32)]
    found, snapped = jax.jit(lambda x: (variables.at(variables.index(x)), variables.snap(x)))(at)
    for x in (found, snapped):
        np.testing.assert_allclose(x, variables.snap(at), atol=1e-6)


def test_any_free_float_makes_a_space_infinite():
    assert layout_of([el.Permutation(200), el.Real(0, 1)]).variables.count == math.inf
    assert layout_of([el.Integer(0, 1), 0.5]).variables.count == math.inf
    with pytest.raises(ValueError, match="fewer than 2"):
        layout_of(el.Permutation(13)).variables.index(np.zeros(13))


OPTIONS = [None, (64, 64), [64, 64], {"b": 1, 2: 3}, np.eye(2), abs, True, 1, 1.0, "1"]
MIXED = {
    "rate": el.Real(1e-6, 1, log=True, start=3e-4),
    "weights": el.Real(-7, 100, shape=3),
    "layers": el.Integer(1, 8, start=2),
    "kind": el.Choice(OPTIONS, start=1),
    "order": el.Permutation(3, start=[2, 0, 1]),
    "plain": 0.5,
}


def test_the_start_is_exactly_as_it_was_written():
    layout = layout_of(MIXED)
    start = layout.member(layout.unflatten(layout.read(MIXED, "x0")), 0)
    assert repr(start) == (
        "{'kind': 1, 'layers': 2, 'order': array([2, 0, 1]), 'plain': 0.5, 'rate': 0.0003, "
        "'weights': array([46.5, 46.5, 46.5])}"
    )


def test_params_are_read_back_exactly_alone_listed_or_stacked():
    layout = layout_of(MIXED)
    at = genes(300, layout.dim) * np.float32(10.0) ** -(np.arange(300) % 6)[:, None].astype("f4")
    stacked = layout.unflatten(at)
    members = [layout.member(stacked, i) for i in range(len(at))]
    assert {id(x["kind"]) for x in members} == set(map(id, OPTIONS))
    for given in (stacked, members):
        np.testing.assert_array_equal(layout.read(given, "init"), layout.variables.snap(at))
    np.testing.assert_array_equal(layout.read(members[7], "init"), layout.variables.snap(at[7:8]))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"rate": 2.0}, r"init(\[1\])?\['rate'\] is for Real.*2.0 lies outside"),
        ({"layers": 2.5}, r"\['layers'\] is for Integer.*whole"),
        ({"kind": "gelu"}, r"\['kind'\] is for Choice.*'gelu' is none of its options"),
        ({"order": [0, 0, 1]}, r"\['order'\] is for Permutation.*once"),
        ({"weights": [0, 0]}, r"\['weights'\] is for Real.*shape \(3,\)"),
        ({"plain": math.nan}, r"\['plain'\] must be a finite"),
        ({"plain": [1, 2]}, "does not fit"),
        ({"extra": 1}, "does not fit"),
    ],
)
def test_wrong_params_are_refused_by_their_path(change, complaint):
    for given in (MIXED | change, [MIXED, MIXED | change]):
        with pytest.raises(ValueError, match=complaint if "fit" not in complaint else "not fit"):
            layout_of(MIXED).read(given, "init")


def test_choices_are_equal_only_if_either_may_stand_for_the_other():
    assert el.Choice(["a", (1, 2), None]) == el.Choice(("a", (1, 2), None))
    assert el.Choice([1, 2]) != el.Choice([1.0, 2.0])
    assert el.Choice([[1], [2]]) != el.Choice([[1], [2]])
    assert el.Real(0, 1) != el.Integer(0, 1)


def test_a_choice_finds_a_repeat_wherever_comparing_all_pairs_does():
    loop = []
    loop.append(loop)

    def options():
        numbers = [1, 1.0, True, np.int8(1), np.float32(1), -1, -2, "1", np.str_("1"), None]
        rows = [[1, 2], (1, 2), (1, 2.0), (np.int64(1), 2), (float("nan"),), [[1], 2], loop]
        dicts = [{"a": 1, "b": [2]}, {"b": [2], "a": 1}, {"a": 1, "b": [3]}]
        arrays = [np.arange(99), np.arange(99, dtype=np.int8), np.arange(100), jnp.arange(99)]
        others = [{1, 2}, types.SimpleNamespace(a=1), abs, el.Real(0, 1), (el.Integer(0, 1),)]
        return numbers + rows + dicts + arrays + others

    for pair in itertools.product(options(), options()):
        is_refused = "is repeated" in el.Choice(pair)._fault
        assert is_refused == nesting.is_same(*pair, strictly=True), pair


@pytest.mark.parametrize("option", [lambda i: (i, "a"), lambda i: {"a": [i]}, np.atleast_1d])
def test_a_choice_does_not_compare_all_pairs_of_its_options(option):
    options = [option(i) for i in range(3000)]
    with mock.patch.object(nesting, "is_same", wraps=nesting.is_same) as is_same:
        assert el.Choice(options).size == 3000
    assert is_same.call_count < 3000
    with pytest.raises(ValueError, match="is repeated"):
        layout_of(el.Choice([*options, option(1234)]))


def mixed_variables(rounds):
    variables = []
    for i in range(rounds):
        variables += [
            el.Real(0.1, 2 + i, log=bool(i % 2)),
            el.Integer(1, 9 + i, log=bool(i % 2), shape=(2, 2) if i == 1 else ()),
            el.Choice(range(2 + i % 2)),
            el.Real(0, 1 + i, step=0.5),
            el.Real(i, i),
            el.Permutation(3),
            el.Binary(),
        ]
    return variables


def test_variables_give_together_what_each_gives_alone():
    variables = mixed_variables(4)
    layout = layout_of(variables)
    genomes = genes(20, layout.dim)
    params = layout.unflatten(genomes)
    snapped = layout.snap(genomes)
    below, above = layout.variables.cell(genomes)
    for variable, values, span in zip(variables, params, layout.spans, strict=True):
        at = np.s_[:, slice(*span)]
        alone = variable._given(genomes[at])
        np.testing.assert_array_equal(values, alone, strict=True)
        searched = variable._searched()
        if searched.count < math.inf:
            expected = searched.encode(searched.decode(genomes[at])).astype(np.float32)
            np.testing.assert_array_equal(snapped[at], expected)
        else:
            np.testing.assert_array_equal(snapped[at], genomes[at])
        if isinstance(searched, el.Integer):
            edges = below[at].clip(min=-1), above[at].clip(max=1)
            np.testing.assert_allclose(edges, searched.cell(genomes[at]), rtol=1e-6)
    np.testing.assert_allclose(jax.jit(layout.snap)(genomes), snapped, atol=1e-6)


def test_more_variables_take_no_more_operations():
    def operations(rounds):
        layout = layout_of(mixed_variables(rounds))
        return len(jax.make_jaxpr(layout.snap)(genes(5, layout.dim)).eqns)

    assert operations(40) == operations(4)
