import jax
import numpy as np
import pytest

from evojax_lab.policy import normalizer
from tests.helpers import gaussian


def moments(*groups):
    rows = [{"count": len(x), "mean": x.mean(0), "m2": x.var(0) * len(x)} for x in groups]
    return jax.tree.map(lambda *x: np.float32(x), *rows)


def test_pooling_equals_numpy_far_from_zero_and_skips_nan():
    a, b = gaussian(5, 2) + 1e4, 3 * gaussian(50, 2, seed=1) + 1e4
    shift, scale = normalizer.affine(normalizer.pool(moments(a, a * np.nan, b)))
    both = np.concatenate([a, b]).astype(float)
    np.testing.assert_allclose(shift, both.mean(0), rtol=1e-6)
    np.testing.assert_allclose(1 / scale, both.std(0), rtol=1e-3)


def test_stays_right_past_two_to_the_31_steps():
    count = np.float32([3e9, 3e9])
    pooled = normalizer.pool({"count": count, "mean": np.float32([[0], [2]]), "m2": count[:, None]})
    assert pooled["count"] == pytest.approx(6e9)
    np.testing.assert_allclose(normalizer.affine(pooled), [[1], [2**-0.5]], rtol=1e-6)


def test_a_constant_feature_is_not_blown_up():
    constant = {"count": np.float32([3, 7]), "mean": np.full((2, 1), 1234.567, np.float32)}
    _, scale = normalizer.affine(normalizer.pool(constant | {"m2": np.zeros((2, 1), np.float32)}))
    assert scale == 1
