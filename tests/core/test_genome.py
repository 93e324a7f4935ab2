import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evojax_lab.core.genome import Layout, as_params
from tests.helpers import assert_same, gaussian

leaves = st.builds(
    lambda shape, dtype: gaussian(*shape).astype(dtype),
    st.sampled_from([(), (1,), (3,), (2, 2)]),
    st.sampled_from([np.float32, np.float16, jnp.bfloat16]),
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2)
        | st.dictionaries(st.sampled_from(["a", "a/b"]), inner, min_size=1)
    ),
    max_leaves=4,
)


@given(trees)
def test_params_round_trip(params):
    layout = Layout.of(params)
    (genome,) = layout.stack(params, "params")
    assert genome.shape == (layout.dim,) and genome.dtype == np.float32
    assert_same(layout.unflatten(genome), params)


@pytest.mark.parametrize(
    "x0", [[1, 2], (1.0, 2), range(1, 3), np.array([1.0, 2.0]), np.array([1, 2]), pd.Series([1, 2])]
)
def test_plain_numbers_become_one_float_array(x0):
    assert_same(as_params(x0), np.float32([1, 2]))


@pytest.mark.parametrize(
    ("x0", "message"),
    [
        ({"a": [np.ones(2), np.arange(2)]}, r"x0\['a'\]\[1\] is int64"),
        ({"a": "text"}, r"x0\['a'\] is str"),
        ([1.0, np.nan], "NaN"),
        ([1e300], "float32"),
        ([], "no numbers"),
        (np.ma.masked_array([1.0, 2.0], [0, 1]), "masked"),
        ({"a": np.ma.masked_array([1.0, 2.0], [0, 1])}, r"x0\['a'\] has masked"),
        (np.array([1_700_000_001]), "1700000001, which is 1700000000"),
        ({"t": 2**24 + 1}, r"x0\['t'\] has the integer"),
        (np.array(["2020-01-01"], "datetime64[ns]"), "dates"),
        (pd.Series([1, None], dtype="Int64"), "NaN|missing"),
    ],
)
def test_refusals_name_the_leaf(x0, message):
    with pytest.raises(ValueError, match=message):
        as_params(x0, "x0")


def test_large_round_numbers_nullable_types_and_empty_masks_are_read():
    x0 = {"a": 10**12, "b": pd.Series([0.5], dtype="Float64"), "c": np.ma.masked_array([2.0])}
    assert_same(
        as_params(x0), {"a": np.float32(1e12), "b": np.float32([0.5]), "c": np.float32([2])}
    )
    assert_same(as_params(np.array([3 * 10**9, 10**18])), np.float32([3e9, 1e18]))


def test_a_missing_key_is_named():
    layout = Layout.of({"a": np.ones(2), "b": np.ones(1)})
    with pytest.raises(ValueError, match=r"init does not fit.*lacks \['b'\]"):
        layout.stack({"a": np.ones(2)}, "init")
