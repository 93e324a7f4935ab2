import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import evojax_lab as el
from evojax_lab.core.bounds import flatten_bounds, mirror
from evojax_lab.core.genome import Layout
from tests.helpers import KEY

LAYOUT = Layout.of({"a": np.zeros(2, np.float32), "b": np.zeros((), jnp.bfloat16)})
mirror = jax.jit(mirror)
reals = st.floats(-(2.0**100), 2.0**100, width=32, allow_subnormal=False)


@given(reals, reals, reals)
def test_mirror_lands_inside_and_leaves_the_inside_alone(x, a, b):
    lower, upper = sorted([a, b])
    y = float(mirror(x, lower, upper))
    assert lower <= y <= upper
    assert y == x or not lower <= x <= upper


def test_mirror_reflects():
    x = np.float32([-0.25, 1.25, 2.25, 3.25, -3, 9, 4])
    lower, upper = np.float32([[0, 0, 0, 0, 0, -np.inf, 2], [1, 1, 1, 1, np.inf, 1, 2]])
    np.testing.assert_array_equal(mirror(x, lower, upper), [0.25, 0.75, 0.25, 0.75, 3, -7, 2])


def test_bounds_in_every_form():
    lower, upper = flatten_bounds(({"a": [0, None], "b": None}, 2), LAYOUT)
    np.testing.assert_array_equal([lower, upper], [[0, -np.inf, -np.inf], [2, 2, 2]])


def test_no_dtype_rounds_a_point_out_of_the_box():
    for side in flatten_bounds((-0.1, 0.1), LAYOUT):
        for leaf in jax.tree.leaves(LAYOUT.unflatten(side)):
            assert (np.abs(leaf.astype(float)) <= 0.1).all()
            assert (np.abs(leaf.astype(float)) > 0.099).all()


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ((1, -1), "lower=1 and upper=-1"),
        ((np.nan, 1), "lower <= upper"),
        (([0, 0], 1), "shaped like x0"),
        ([(0, 1)] * 2, r"\(lower, upper\)"),
        ((1, 2), "x0 lies outside"),
    ],
)
def test_bad_bounds(bounds, message):
    with pytest.raises(ValueError, match=message):
        el.FunctionProblem(jnp.sum, [0, 0, 0], direction="minimize", bounds=bounds)


def test_samples_fill_a_box_and_stay_near_x0_on_open_axes():
    space = el.Space([0, 0], lower=[-2, 0], upper=[6, np.inf])
    closed, one_sided = np.asarray(jax.jit(jax.vmap(space.sample))(jax.random.split(KEY, 4000))).T
    np.testing.assert_allclose(np.percentile(closed, [0, 25, 75, 100]), [-2, 0, 4, 6], atol=0.2)
    assert one_sided.min() >= 0 and one_sided.mean() == pytest.approx(np.sqrt(2 / np.pi), abs=0.05)


def test_a_start_outside_the_bounds_is_named():
    x0 = {"b": [0.0, 0.0], "a": 0.0, "c": 2.0}
    with pytest.raises(ValueError, match=r"parameter 3, in \['c'\], is 2"):
        el.Evaluator(el.FunctionProblem(lambda x: x["a"], x0, direction="minimize", bounds=(0, 1)))
