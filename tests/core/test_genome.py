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
    ],
)
def test_refusals_name_the_leaf(x0, message):
    with pytest.raises(ValueError, match=message):
        as_params(x0, "x0")
