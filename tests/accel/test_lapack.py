import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import evojax_lab as el
from evojax_lab.accel import placement, plain, programs, small_matrices
from evojax_lab.core.lapack import one_matrix_at_a_time
from tests.helpers import KEY, gaussian

MATRICES = gaussian(2, 5, 3, 3) + 4 * np.eye(3, dtype=np.float32)


def ranks(fn, *args, platform="cpu"):
    """Return the most axes of a result of each call of LAPACK, in the lowered program."""
    text = jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    results = re.findall(r"custom_call @(?:lapack|cu)\w+.*-> (.*)", text)
    return [max(x.count("x") for x in re.findall(r"tensor<([\dx]*)", line)) for line in results]


def solve(a):
    return jnp.linalg.solve(a, a.mT)


@jax.custom_jvp
def root(a):
    return jnp.linalg.cholesky(a @ a.mT)


root.defjvp(lambda primals, tangents: (root(*primals), *tangents))


def in_rollout(a):
    return el.rollout(lambda c: c[0] < 2, lambda c: (c[0] + 1, solve(c[1]) + a), (0, a))[1]


def nested(a):
    scanned = lax.scan(lambda c, _: (root(c), None), a, length=2)[0]
    looped = lax.while_loop(lambda c: c[0] < 1, lambda c: (c[0] + 1, solve(c[1])), (0, a))[1]
    chosen = lax.cond(a.sum() > 0, jax.checkpoint(jnp.linalg.inv), jnp.negative, a)
    slope = jax.grad(lambda a: jnp.linalg.slogdet(a)[1].sum())(a)
    return scanned + looped + chosen + slope + in_rollout(a)


def each_kind(a):
    packed, scales = jnp.linalg.qr(a, mode="raw")
    return (
        lax.linalg.qr(a, pivoting=True),
        jnp.linalg.eigh(a),
        jnp.linalg.eig(a),
        jnp.linalg.svd(a),
        lax.linalg.schur(a),
        lax.linalg.hessenberg(a),
        lax.linalg.tridiagonal(a),
        lax.linalg.householder_product(packed, scales),
        lax.linalg.ormqr(packed, scales, a),
        lax.linalg.tridiagonal_solve(a[..., 0], a[..., 1], a[..., 2], a),
    )


@pytest.mark.parametrize("fn", [nested, each_kind])
def test_no_call_takes_a_stack_even_under_a_later_vmap(fn):
    assert max(ranks(jax.vmap(fn), MATRICES)) == 4
    assert set(ranks(jax.vmap(one_matrix_at_a_time(fn)), MATRICES)) == {2}


def test_single_matrices_stay_single_under_a_later_vmap_and_in_plain_mode(monkeypatch):
    monkeypatch.setenv(plain.VARIABLE, "1")
    assert set(ranks(jax.vmap(one_matrix_at_a_time(in_rollout)), MATRICES[0])) == {2}


def test_a_rollout_guards_its_own_step():
    assert set(ranks(jax.vmap(in_rollout), MATRICES)) == {2}


@pytest.mark.parametrize("is_plain", ["", "1"])
@pytest.mark.parametrize("strategy", [el.GA(), el.DifferentialEvolution(), el.MAPElites()])
def test_orthogonal_initialisers_are_guarded(strategy, is_plain, monkeypatch):
    monkeypatch.setenv(plain.VARIABLE, is_plain)
    space = el.Evaluator(el.GymnaxProblem("CartPole-v1", el.GRU())).space
    assert set(ranks(lambda key: strategy.init(key, space), KEY)) == {2}


class Whitening(el.SimpleES):
    def ask(self, state):
        population, state = super().ask(state)
        return jax.vmap(jnp.linalg.inv)(population.reshape(-1, 3, 3)).reshape(-1, 9), state


def test_a_users_strategy_is_guarded():
    strategy = Whitening(pop_size=4)
    state = jax.eval_shape(lambda key: strategy.init(key, jnp.zeros(9)), KEY)
    assert set(ranks(strategy.ask, state)) == {2}


@pytest.mark.parametrize("is_plain", ["", "1"])
def test_whatever_else_the_engine_compiles_is_guarded(is_plain, monkeypatch):
    monkeypatch.setenv(plain.VARIABLE, is_plain)
    own = programs.Programs(placement.make_mesh(jax.devices("cpu")))
    np.testing.assert_allclose(own(solve, MATRICES), solve(MATRICES), atol=1e-5)
    (program,) = own._found.values()
    calls = re.findall(r"= (.*) custom-call.*lapack", program.executable.result().as_text())
    assert calls and not any("[2,5," in x or "[10," in x for x in calls)


def test_accelerators_keep_their_batches():
    assert max(ranks(one_matrix_at_a_time(solve), MATRICES, platform="cuda")) == 4


def test_results_are_numpys():
    def fn(a, *, name):
        return {name: (solve(a), root(a))}

    actual = jax.jit(jax.vmap(lambda a: one_matrix_at_a_time(fn)(a, name="x")))(MATRICES)["x"]
    turned = MATRICES.swapaxes(-1, -2)
    expected = np.linalg.solve(MATRICES, turned), np.linalg.cholesky(MATRICES @ turned)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_function_without_lapack_is_traced_once_and_left_as_it_is():
    calls = []

    def fn(x):
        calls.append(x)
        return jnp.tanh(x @ x)

    guarded = jax.make_jaxpr(one_matrix_at_a_time(fn))(MATRICES)
    assert len(calls) == 1 and str(guarded) == str(jax.make_jaxpr(fn)(MATRICES))


@pytest.mark.default_flags
def test_tiny_matrices_are_written_out_and_give_what_lapack_does():
    a, b = np.random.default_rng(0).normal(size=(2, 5, 4, 4)).astype(np.float32)
    positive = a @ a.mT + np.eye(4, dtype=np.float32)
    positive[0, 1, 1], positive[1, 3, 3], positive[2, 0, 3] = -1, 0, np.nan
    flags = list(itertools.product([False, True], repeat=4))

    def solve(a, b, positive):
        names = "left_side", "lower", "transpose_a", "unit_diagonal"
        solved = [
            jax.lax.linalg.triangular_solve(a, b, **dict(zip(names, x, strict=True))) for x in flags
        ]
        return jax.lax.linalg.cholesky(positive, symmetrize_input=False), solved

    program = jax.jit(lambda *args: small_matrices.streamlined(lambda: solve(*args)))
    program = program.lower(a, b, positive)
    assert "lapack" not in program.as_text()
    found, expected = program.compile()(a, b, positive), jax.jit(solve)(a, b, positive)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-3, atol=1e-5)
