"""What the fast paths assume of JAX and XLA. A failure here means that a new version changed it."""

import gc
import pathlib
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax import linalg
from jax.extend import core

import evojax_lab as el
from evojax_lab.accel import internals, low_rank, replay
from evojax_lab.accel.episodes import lanes, layouts
from evojax_lab.accel.episodes.gpu import scalars, unroll
from evojax_lab.core import lapack
from tests.accel.programs import doubled, shifted
from tests.helpers import gaussian

X = np.ones((3, 3), np.float32)


def test_every_primitive_in_a_table_exists():
    known = {x.name for x in gc.get_objects() if issubclass(type(x), core.Primitive)}
    tables = lanes._ELEMENTWISE, lanes._FUSIBLE, lanes._RULES, low_rank._RULES, replay.CALLS
    assert (
        set().union(*tables, scalars.RULES, unroll._RULES, lapack.LAPACK, [internals.MARK]) - known
        == set()
    )


def test_every_primitive_of_linear_algebra_is_accounted_for():
    names = {x.name for x in vars(linalg).values() if isinstance(x, core.Primitive)}
    without_lapack = {"cholesky_update", "lu_pivots_to_permutation", "symmetric_product"}
    assert names - without_lapack == lapack.LAPACK


@pytest.mark.parametrize("fn", [jax.jit(jnp.exp), jax.checkpoint(jnp.exp), doubled, shifted])
def test_calls_hold_their_function_where_replay_looks(fn):
    (eqn,) = jax.make_jaxpr(fn)(X).eqns
    assert isinstance(eqn.params[replay.CALLS[eqn.primitive.name]], core.Jaxpr | core.ClosedJaxpr)


def test_a_scans_inputs_are_constants_then_carry_then_slices():
    def fn(constant, carry, xs):
        return lax.scan(lambda c, x: (c * constant + x, c), carry, xs)

    (eqn,) = jax.make_jaxpr(fn)(X[0, 0], X[0], X).eqns
    groups = replay.scan_inputs(eqn, [x.aval.shape for x in eqn.invars])
    assert groups == ([()], [(3,)], [(3, 3)])


def test_a_value_under_vmap_tells_its_batch_dim():
    seen = []
    jax.vmap(lambda *xs: seen.extend(getattr(x, "batch_dim", None) for x in xs), (1, None))(X, X)
    assert seen == [1, None]


@pytest.mark.default_flags
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Lanes are for CPUs.")
def test_xla_still_makes_one_kernel_of_a_marked_call():
    def loop(x):
        return lax.while_loop(lambda x: x.ravel()[0] < 100, lambda x: x * x + 1, x)

    def entry(fn, x):
        return jax.jit(fn).lower(x).compile().as_text().split("\nENTRY")[1]

    mark, large = 'xla_cpu_small_call="true"', np.ones((64, 48), np.float32)
    # XLA gives the mark to a tiny loop that it makes one kernel of, and from jax 0.12 also to a
    # simple one of our size.
    assert mark in entry(loop, X[0, 0])
    assert (mark in entry(loop, large)) == (jax.__version_info__ >= (0, 12))
    ours = entry(lambda x: internals.in_one_kernel(loop, x), large)
    assert mark in ours and " while(" not in ours


@pytest.mark.default_flags
def test_a_kernel_may_hold_a_layer_that_xla_would_divide_among_threads(monkeypatch):
    def play(loop, weights, x):
        return loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.tanh(c[1] @ weights)), (0, x))[1]

    monkeypatch.setattr(layouts, "_has_tiny_network", lambda episodes: True)
    args = gaussian(48, 64, 64) / 8, gaussian(48, 64)
    ours, plain = (jax.jit(jax.vmap(partial(play, x))) for x in (el.rollout, lax.while_loop))
    np.testing.assert_allclose(ours(*args), plain(*args), atol=1e-5)


@pytest.mark.default_flags
@pytest.mark.slow
def test_an_operand_that_xla_simplifies_away_does_not_abort_the_process():
    code = """
import jax, jax.numpy as jnp, numpy as np, evojax_lab as el
def count(unread, nothing, x):
    step = lambda x: 1 + jnp.concatenate([unread, nothing, x[None]])[7]
    return el.rollout(lambda x: x < 100, step, x)
ends = jax.jit(jax.vmap(count))(np.ones((200, 7), int), np.ones((200, 0), int), np.arange(200))
assert ends.tolist() == [100] * 100 + list(range(100, 200))
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_one_module_uses_private_parts_of_jax():
    private = r"jax\._src|jax\.interpreters|xla_metadata|eqn\.ctx|batch_dim\b|_private_parameters"
    sources = pathlib.Path(el.__file__).parent.rglob("*.py")
    assert [x.name for x in sources if re.search(private, x.read_text())] == ["internals.py"]
