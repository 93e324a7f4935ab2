"""Variables inside options, ranges with steps, `Binary` and `Fixed`."""

import itertools
import math

import jax
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.core.genome import Layout

KERNEL = el.Choice(["rbf", ("poly", el.Integer(2, 3))])
FINITE = {
    "model": el.Choice(
        [
            {"kind": "svm", "C": el.Real(0.1, 0.3, step=0.1), "kernel": KERNEL},
            {"kind": "forest", "depth": el.Choice([None, el.Integer(2, 6, step=2)])},
            ["order", el.Permutation(2), el.Fixed(abs)],
            "none",
        ]
    ),
    "bias": el.Binary(),
    "data": el.Fixed("digits"),
}


def points_of(layout, genomes):
    member = layout.members_of(layout.unflatten(genomes))
    return [member(i) for i in range(len(genomes))]


def genes(count, layout):
    return np.random.default_rng(0).uniform(-1, 1, (count, layout.dim)).astype(np.float32)


def all_finite_points():
    kernels = ["rbf", ("poly", 2), ("poly", 3)]
    models = [{"kind": "svm", "C": c, "kernel": k} for c in (0.1, 0.2, 0.3) for k in kernels]
    models += [{"kind": "forest", "depth": depth} for depth in (None, 2, 4, 6)]
    models += [["order", np.array(order), abs] for order in ([0, 1], [1, 0])]
    pairs = itertools.product([False, True], [*models, "none"])
    return [{"bias": bias, "data": "digits", "model": model} for bias, model in pairs]


def test_each_point_has_one_index_and_one_snapped_genome():
    layout = Layout.on_host(FINITE)
    variables = layout.variables
    expected = sorted(map(repr, all_finite_points()))
    indices = np.arange(len(expected))
    assert variables.count == len(expected)
    assert sorted(map(repr, points_of(layout, variables.at(indices)))) == expected
    np.testing.assert_array_equal(variables.index(variables.at(indices)), indices)

    at = genes(2000, layout)
    snapped = variables.snap(at)
    assert len(np.unique(snapped, axis=0)) == len(expected)
    assert repr(points_of(layout, snapped)) == repr(points_of(layout, at))
    for x in jax.jit(lambda x: (variables.at(variables.index(x)), variables.snap(x)))(at):
        np.testing.assert_allclose(x, snapped, atol=1e-6)


def test_a_gene_is_active_only_where_its_option_is_chosen():
    inner = el.Choice([None, el.Real(0, 1)])
    layout = Layout.on_host([0.5, el.Choice([el.Real(0, 1), (inner, el.Binary())])])
    assert layout.variables.count == math.inf
    kinds = [type(x) for x, _ in layout.variables]
    assert kinds == [el.Choice, el.Real, el.Choice, el.Real, el.Integer]
    at = genes(50, layout)
    expected = []
    for _, x in points_of(layout, at):
        is_pair = isinstance(x, tuple)
        has_float = is_pair and x[0] is not None
        expected.append([True, True, True, not is_pair, is_pair, is_pair, has_float, is_pair])
    assert layout.variables.is_active(at).tolist() == expected
    assert jax.jit(layout.variables.is_active)(at).tolist() == expected
    assert layout.variables.is_active(at[0]).tolist() == expected[0]


def test_filled_options_are_read_back_alone_listed_or_stacked():
    size = el.Choice([el.Real(0, 2), el.Integer(1, 2), [el.Real(1e-3, 1, log=True, shape=2)]])
    layout = Layout.on_host(FINITE | {"size": size})
    at = genes(60, layout)
    points = points_of(layout, at)
    for given in (layout.unflatten(at), points):
        np.testing.assert_array_equal(layout.read(given, "init"), layout.snap(at))
    np.testing.assert_array_equal(layout.read(points[3], "init"), layout.snap(at[3:4]))
    for value in (1, 1.0):
        (point,) = points_of(layout, layout.read(points[0] | {"size": value}, "init"))
        assert repr(point["size"]) == repr(value)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model": {"kind": "forest", "depth": 8}}, r"\['depth'\].*8 lies outside"),
        ({"model": {"kind": "forest", "depth": 3}}, "3 is not a whole number of steps"),
        ({"model": {"kind": "forest"}}, "is none of its options"),
        ({"bias": 0.5}, "must be True or False"),
        ({"data": "iris"}, "'iris' is not its value"),
    ],
)
def test_wrong_values_are_refused_by_their_path(change, complaint):
    with pytest.raises(ValueError, match=rf"init\['{next(iter(change))}'\].*{complaint}"):
        Layout.on_host(FINITE).read(FINITE | change, "init")


def test_a_start_may_fill_in_its_option():
    start = {"kind": "svm", "C": 0.3, "kernel": ("poly", 2)}
    x0 = [el.Choice(FINITE["model"].options[::-1], start=start), el.Binary(start=[False, True])]
    layout = Layout.on_host(x0)
    ((model, bits),) = points_of(layout, layout.read(x0, "x0"))
    assert (model, bits.tolist()) == (start, [False, True])


def test_a_function_may_change_the_option_that_it_gets():
    layout = Layout.on_host(el.Choice([{"kind": "a"}, {"kind": "b", "w": el.Binary(shape=2)}]))
    member = layout.members_of(layout.unflatten(np.float32([[1, 0, 1, 1], [0, 1, 1, 1]])))
    member(1)["w"][:] = False
    assert [member(i).pop("kind") for i in (0, 1, 0, 1)] == list("abab")
    assert member(1)["w"].all()


@pytest.mark.parametrize(
    ("variable", "values"),
    [
        (el.Real(0, 1, step=0.1), [i / 10 for i in range(11)]),
        (el.Real(-0.3, 0.15, step=0.15), [-0.3, -0.15, 0.0, 0.15]),
        (el.Real(0, 1, step=1 / 3), [0.0, 1 / 3, 2 / 3, 1.0]),
        (el.Integer(-16, 32, step=16), [-16, 0, 16, 32]),
        (el.Integer(2**30 + 1, 2**30 + 5, step=2), [2**30 + 1, 2**30 + 3, 2**30 + 5]),
    ],
)
def test_steps_give_exactly_the_values_that_one_would_write(variable, values):
    layout = Layout.on_host(variable)
    at = (2 * np.arange(len(values), dtype=np.float32)[:, None] + 1) / len(values) - 1
    assert repr(points_of(layout, at)) == repr(values)
    traced = jax.jit(layout.unflatten)(at)
    np.testing.assert_array_equal(traced, np.array(values, traced.dtype))
    np.testing.assert_allclose(layout.read(values, "init"), at, atol=1e-6)
    assert layout.variables.count == len(values)
    assert layout.variables.mask(el.Integer).all()


def test_steps_may_have_ends_for_each_place():
    variable = el.Real([0, 0.05], [0.3, 0.35], step=0.1, start=[0.3, 0.15])
    layout = Layout.on_host(variable)
    start = layout.read(variable, "x0")
    assert layout.unflatten(start).tolist() == [[0.3, 0.15]]
    np.testing.assert_allclose(jax.jit(layout.unflatten)(start), [[0.3, 0.15]], 1e-6)


def test_a_run_on_the_host_calls_each_point_once_and_then_ends():
    seen = []

    def objective(x):
        seen.append(repr(x))
        return float(x["model"] == {"kind": "svm", "C": 0.3, "kernel": ("poly", 3)}) - x["bias"]

    problem = el.HostProblem(objective, FINITE, direction="maximize")
    result = el.evolve(el.CMAES(), problem, generations=500)
    assert result.stop_reason == "exhausted"
    assert sorted(seen) == sorted(map(repr, all_finite_points()))
    assert result.value == 1
    assert result.solution.params["model"]["kernel"] == ("poly", 3)


def test_a_traced_function_gets_steps_bits_and_fixed_objects():
    def objective(x):
        assert (x["name"], x["bits"].dtype) == ("digits", bool)
        return x["scale"](x["share"] - 0.3) + x["bits"].sum() + x["scale"](x["batch"] - 48)

    x0 = {"name": el.Fixed("digits"), "scale": el.Fixed(abs), "bits": el.Binary(shape=2)}
    x0 |= {"share": el.Real(0, 1, step=0.1), "batch": el.Integer(16, 64, step=16)}
    problem = el.FunctionProblem(objective, x0, direction="minimize")
    result = el.evolve(el.GA(pop_size=32), problem, generations=50)
    assert result.value == 0
    best = result.solution.params
    assert (best["name"], best["share"], best["batch"]) == ("digits", 0.3, 48)


def test_a_traced_function_is_refused_variables_inside_options():
    with pytest.raises(ValueError, match=r"x0\['model'\].*Use a HostProblem"):
        el.FunctionProblem(len, FINITE, direction="minimize")
