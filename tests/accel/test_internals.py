"""What the fast paths assume of JAX and XLA. A failure here means that a new version changed it."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.lax import linalg
from jax.extend import core

from evojax_lab.accel import lapack, low_rank, replay
from evojax_lab.accel.episodes import lanes, scalars, unroll
from tests.accel.programs import doubled, shifted

X = np.ones((3, 3), np.float32)


def test_every_primitive_in_a_table_exists():
    known = {x.name for x in gc.get_objects() if issubclass(type(x), core.Primitive)}
    tables = lanes._ELEMENTWISE, lanes._FUSIBLE, lanes._RULES, low_rank._RULES, replay.CALLS
    assert set().union(*tables, scalars.RULES, unroll._RULES, lapack._LAPACK) - known == set()


def test_every_primitive_of_linear_algebra_is_accounted_for():
    names = {x.name for x in vars(linalg).values() if isinstance(x, core.Primitive)}
    without_lapack = {"cholesky_update", "lu_pivots_to_permutation", "symmetric_product"}
    assert names - without_lapack == lapack._LAPACK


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
    # XLA gives the mark to a tiny loop that it makes one kernel of, but not to one of our size.
    assert mark in entry(loop, X[0, 0]) and mark not in entry(loop, large)
    ours = entry(lambda x: lanes.in_one_kernel(loop, x), large)
    assert mark in ours and " while(" not in ours
