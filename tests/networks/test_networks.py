import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, gaussian


@pytest.mark.parametrize(
    ("activation", "f"),
    [
        ("relu", lambda x: np.maximum(x, 0)),
        ("sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        ("tanh", np.tanh),
        (jnp.sin, np.sin),
    ],
)
def test_mlp_equals_its_equations(activation, f):
    network, x = el.MLP([5, 4], activation, out_features=2), gaussian(2, 3)
    params = jax.tree.map(lambda x: gaussian(*x.shape), jax.eval_shape(network.init, KEY, x))
    expected = x.ravel()
    for i, layer in enumerate(params["params"].values()):
        expected = (f(expected) if i else expected) @ layer["kernel"] + layer["bias"]
    np.testing.assert_allclose(jax.jit(network.apply)(params, x), expected, rtol=1e-4)


def test_equal_mlps_are_equal_however_they_were_written():
    assert el.MLP(8, jnp.tanh) == el.MLP([8]) == el.MLP(np.array([8]), "tanh")


def test_polynomial():
    params = {"params": {"coefficients": np.float32([1, 2, 0, 3])}}
    assert el.Polynomial(3).apply(params, 2) == 1 + 2 * 2 + 3 * 8


def test_bad_arguments():
    with pytest.raises(ValueError, match="Did you mean 'relu'"):
        el.MLP(activation="ReLU")
    with pytest.raises(ValueError, match="hidden_sizes"):
        el.MLP((16, 0))
    with pytest.raises(ValueError, match="out_features"):
        el.MLP().init(KEY, np.zeros(2))
    with pytest.raises(ValueError, match="one number"):
        el.Polynomial().init(KEY, np.zeros(2))
