import jax
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from evojax_lab.core import random
from tests.helpers import KEY

pytestmark = pytest.mark.default_flags


def test_the_cipher_is_jaxs():
    key, counts = np.uint32([7, 2**31 + 5]), np.arange(8, dtype=np.uint32)
    ours = jax.jit(random.threefry)(key, counts[:4], counts[4:])
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(key, counts))


def test_draws_are_box_and_mullers_on_jaxs_cipher():
    counts = np.indices((50, 400), np.uint32)
    u, v = ((np.asarray(threefry_2x32(jax.random.key_data(KEY), counts)) >> 1) + 0.5) / 2**31
    np.testing.assert_allclose(random.uniform(KEY, (50, 400)), u, rtol=2e-7)
    expected = np.sqrt(-2 * np.log(u)) * np.sin(np.pi * (v - 0.5))
    twice = random.normal(KEY, (100, 400), copies=2)
    np.testing.assert_allclose(twice, np.repeat(expected, 2, axis=0), atol=3e-5)


def test_normals_are_normal_and_independent():
    z = np.asarray(random.normal(KEY, (1000, 1000)), float)
    assert stats.kstest(z.ravel(), "norm").pvalue > 0.01
    assert 30 < np.sum(np.abs(z) > 4) < 100  # 63 are expected.
    other = random.normal(jax.random.key(1), (1000, 1000))
    for a, b in (z[1:], z[:-1]), (z[:, 1:], z[:, :-1]), (z, other):
        assert abs(np.mean(a * b)) < 0.004


def test_uniforms_are_uniform():
    assert stats.kstest(random.uniform(KEY, (100_000,)), "uniform").pvalue > 0.01


def test_streams_and_seeds_never_share_a_key():
    seeds = [0, 1, 2**32, 2**70]
    keys = {tuple(random.stream_key(seed, stream)) for seed in seeds for stream in random.Stream}
    assert len(keys) == len(seeds) * len(random.Stream)
