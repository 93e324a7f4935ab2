import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from evojax_lab.accel import internals
from evojax_lab.accel.episodes import lanes
from evojax_lab.accel.episodes.trig import sine, tanh
from tests.helpers import gaussian

pytestmark = pytest.mark.default_flags


def small(x, w):
    key = jax.random.fold_in(jax.random.key(0), jnp.argmax(x))
    return (
        nn.relu(x @ w) + nn.sigmoid(x[:3]),
        nn.softmax(w, axis=0).T.reshape(2, 6)[:, ::-2],
        jnp.stack([x, x * 2], axis=1) * x[:, None] + w.min() + jnp.any(w > 1),
        jnp.concatenate([jnp.sin(x), jnp.cos(w[0]), jnp.ones(2)]),
        jax.lax.reshape(w, (12,), dimensions=(1, 0)),
        w[jnp.argmax(x)] + jax.random.uniform(key, (3,)),
        jax.lax.cond(x[0] > 0, jnp.exp, jnp.negative, x),
        jax.lax.fori_loop(0, 3, lambda i, total: total + x[i], 0.0),
        *jax.lax.scan(lambda c, x: (c * x[0] + x[1], c[0] + x[1]), w[0], (w, jnp.arange(4.0))),
        jnp.float32(3),
    )


def awkward(x, w):
    return jnp.sort(x), w @ w.T, x.at[jnp.argmin(x)].set(0), jnp.tile(x, 100).sum()


@pytest.mark.parametrize(("fn", "suits"), [(small, True), (awkward, False)])
def test_equals_vmap(fn, suits):
    x, w = gaussian(4, 16), gaussian(4, 3, 16, seed=1)
    assert (lanes.obstacle(jax.make_jaxpr(fn)(x[..., 0], w[..., 0]).jaxpr) is None) == suits
    mapped = lanes.map_lanes(fn)
    actual = jax.jit((lambda *args: internals.in_one_kernel(mapped, *args)) if suits else mapped)(
        x, w
    )
    for a, b in zip(actual, jax.jit(jax.vmap(fn, -1, -1))(x, w), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_argmax_treats_ties_and_nan_as_numpy_does():
    x = np.float32([[1, 1, 0], [0, 2, 2], [np.nan, 5, np.nan], [0, np.nan, 9], [-np.inf] * 3]).T
    np.testing.assert_array_equal(jax.jit(lanes.map_lanes(jnp.argmax))(x), x.argmax(axis=0))


@pytest.mark.parametrize(("cosine", "exact"), [(False, np.sin), (True, np.cos)])
def test_sine_is_accurate_everywhere(cosine, exact):
    x = np.concatenate([gaussian(20_000) * scale for scale in (1e-3, 3, 1e3, 1e9)])
    fast = jax.jit(lambda x: sine(x, cosine=cosine))
    np.testing.assert_allclose(fast(x), exact(x.astype(float)), rtol=0, atol=1.2e-7)
    assert np.isnan(fast(np.full_like(x, np.inf))).all()


def test_tanh_is_accurate_odd_and_saturates_exactly():
    x = np.concatenate([gaussian(20_000) * scale for scale in (1e-20, 1e-3, 1, 5, 1e30)])
    fast = jax.jit(tanh)
    y = np.asarray(fast(x))
    np.testing.assert_allclose(y, np.tanh(x.astype(float)), rtol=4e-7)
    assert np.abs(y).max() == 1 and (np.abs(y[np.abs(x) > 8.01]) == 1).all()
    np.testing.assert_array_equal(fast(-x), -y)
    edges = np.resize(np.float32([np.inf, -np.inf, np.nan, 0]), len(x))
    np.testing.assert_array_equal(fast(edges), np.tanh(edges))
