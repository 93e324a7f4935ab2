"""Cholesky factors and triangular solves of small matrices, as plain arithmetic on a CPU.

The LAPACK guard makes a call for each matrix, which is slow for the tiny ones of a physics engine.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel import internals, plain, replay
from evojax_lab.core import lapack

_MAX_TINY = 8  # rows


def streamlined(fn: Callable[[], Any]) -> Any:
    """Return `fn()` under the LAPACK guard, with no dead code, and tiny matrices written out."""
    if plain.is_on():
        return lapack.one_matrix_at_a_time(fn)()
    return replay.pruned(lapack.one_matrix_at_a_time(fn, rule))


def rule(eqn: core.JaxprEqn) -> Callable[..., list[Array]]:
    """A rule for the LAPACK guard, under which a CPU needs no LAPACK for a tiny matrix."""
    matrix: Any = eqn.invars[0].aval
    is_tiny = 0 < matrix.shape[-1] <= _MAX_TINY and jnp.issubdtype(matrix.dtype, jnp.floating)
    if not is_tiny or eqn.primitive.name not in _WRITTEN_OUT:
        return lapack.by_lapack(eqn)
    written_out = partial(_WRITTEN_OUT[eqn.primitive.name], **eqn.params)
    return partial(lax.platform_dependent, cpu=written_out, default=partial(internals.bind, eqn))


def _cholesky(a: Array) -> list[Array]:
    """Take a column off at a time. As LAPACK does, it reads the lower triangle."""
    columns = []
    rows = jnp.arange(len(a))
    for j in range(len(a)):
        columns.append(jnp.where(rows >= j, a[:, j], 0) / jnp.sqrt(a[j, j]))
        a -= columns[-1][:, None] * columns[-1]
    # A pivot that is not positive makes every later one NaN.
    return [jnp.where(columns[-1][-1] > 0, jnp.stack(columns, axis=1), jnp.nan)]


def _substituted(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> list[Array]:
    if transpose_a == left_side:  # `x a = b` is `a.T x.T = b.T`.
        a = a.T
        lower = not lower
    b = b if left_side else b.T
    x = dict[int, Array]()
    for i in range(len(a))[:: 1 if lower else -1]:
        rest = b[i] - sum(a[i, j] * known for j, known in x.items())
        x[i] = rest if unit_diagonal else rest / a[i, i]
    return [jnp.stack([x[i] for i in range(len(a))], axis=0 if left_side else 1)]


_WRITTEN_OUT: dict[str, Any] = {"cholesky": _cholesky, "triangular_solve": _substituted}
