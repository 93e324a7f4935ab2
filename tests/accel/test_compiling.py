"""What shortens compilation gives what the plain way does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.accel import lapack
from evojax_lab.accel.compiling import options, threefry
from evojax_lab.accel.compiling.options import Use
from tests.helpers import KEY, gaussian

pytestmark = pytest.mark.default_flags


@pytest.mark.parametrize("is_partitionable", [True, False])
def test_random_bits_are_jaxs_own_without_a_loop(is_partitionable):
    def draws(key):
        keys = jax.random.split(jax.random.fold_in(key, 2**31 + 1), 3)
        pairs = jax.vmap(jax.vmap(jax.random.fold_in, (None, 0)), (0, None))(keys, jnp.arange(2))
        return (
            jax.random.key_data(pairs),
            jax.vmap(lambda key: jax.random.bits(key, (5, 67)))(keys),
            jax.random.bits(key, (3,), jnp.uint8),
            jax.random.bits(key, (0, 2)),
        )

    with jax.threefry_partitionable(is_partitionable):
        traced = jax.jit(draws).trace(KEY)
        lowered, plain = threefry.lowered(traced), traced.lower()
    assert "stablehlo.while" in plain.as_text() and "stablehlo.while" not in lowered.as_text()
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(KEY), plain.compile()(KEY))


@pytest.mark.parametrize("n", [1, 7, 32])
def test_small_roots_and_solutions_are_numpys_and_need_no_lapack(n):
    half, b = gaussian(3, n, 2 * n + 3), gaussian(3, n, seed=1)
    a = half @ half.swapaxes(1, 2)
    a[2, -1, -1] = -1

    def both(a, b):
        root = lapack.cholesky(jnp.tril(a))
        return root, lapack.solve_lower(root, b)

    lowered = jax.jit(jax.vmap(both)).lower(a, b)
    assert "lapack_" not in lowered.as_text()
    roots, x = lowered.compile()(a, b)
    expected = np.linalg.cholesky(a[:2].astype(float))
    np.testing.assert_allclose(roots[:2], expected, atol=1e-5)
    np.testing.assert_allclose(x[:2], np.linalg.solve(expected, b[:2, :, None])[..., 0], atol=1e-5)
    assert np.isnan(roots[2]).all()


@pytest.mark.parametrize(
    ("fn", "is_small"),
    [
        (lambda x: x + 1, True),
        (lambda x: x @ x, False),
        (lambda x: jax.random.uniform(KEY, x.shape), False),
        (lambda x: jax.lax.fori_loop(0, 100, lambda _, x: x + 1, x), False),
        (lambda x: el.rollout(lambda y: y < 9, lambda y: y + 1, x[0, 0]), False),
    ],
)
def test_only_little_work_is_left_unoptimised(fn, is_small):
    jaxpr = jax.make_jaxpr(fn)(np.ones((100, 100))).jaxpr
    level = "xla_backend_optimization_level"
    assert (level in options.for_cpu(jaxpr, Use.BETWEEN_HOST_CALLS, False)) == is_small
    assert level not in options.for_cpu(jaxpr, Use.HOT, False)


def test_a_run_on_the_host_is_that_of_the_plain_paths(monkeypatch):
    problem = el.HostProblem(lambda x: np.sum((x - 1) ** 2), np.zeros(4), direction="minimize")
    quick = el.evolve(el.CMAES(), problem, generations=8).history
    monkeypatch.setenv("EVOJAX_LAB_PLAIN", "1")
    plain = el.evolve(el.CMAES(), problem, generations=8).history
    np.testing.assert_allclose(quick["mean"], plain["mean"], rtol=1e-4)


def test_a_large_mutation_draws_its_mask_only_if_it_must():
    genes, mutate = jnp.zeros((2, 2**15)), jax.jit(el.operators.gaussian)
    for probability in 1.0, 0.5:
        large, small = (
            mutate(KEY, x, sigma=1, probability=probability) for x in (genes, genes[:, :99])
        )
        np.testing.assert_allclose(large[:, :99], small, atol=1e-6)
        assert np.mean(large != 0) == pytest.approx(probability, abs=0.01)


def test_episodes_of_every_dtype_and_length_come_back_whole_from_their_tiles():
    def episode(length):
        def step(c):
            count, flag, bits, half, wide = c
            return count + 1, ~flag, bits * 3 + 1, half + 1, wide + length

        first = 0, False, jnp.uint32(2**31 + 1), jnp.float16(0), jnp.zeros(70, jnp.int32)
        return (lambda c: c[0] < length), step, first

    lengths = np.random.default_rng(0).permutation(np.r_[0:150, [400] * 60, 1500])
    ours = jax.jit(jax.vmap(lambda n: el.rollout(*episode(n))))(lengths)
    plain = jax.jit(jax.vmap(lambda n: jax.lax.while_loop(*episode(n))))(lengths)
    jax.tree.map(np.testing.assert_array_equal, ours, plain)
