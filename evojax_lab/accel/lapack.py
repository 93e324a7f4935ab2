"""Keeps a CPU from factorising a stack of matrices in one call, which can deadlock.

jaxlib 0.10 hands a batch of LAPACK calls to XLA's threads, and waits on one of them. When every
thread does so at once, as with a device for each core, they wait for ever.

A call for each matrix is slow for the tiny ones of a physics engine, so those need no LAPACK.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend import core
from jax.interpreters import partial_eval as pe
from jax.scipy.linalg import solve_triangular

from evojax_lab.accel import plain
from evojax_lab.accel.replay import bind, equations

_LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve""".split()  # noqa: SIM905
)
_MAX_TINY = 8  # rows
_MAX_SMALL = 32


def one_matrix_at_a_time(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, with a loop on a CPU in place of each LAPACK call on a stack of matrices.

    That holds at any depth, and under any `vmap` around the result. `fn` is traced once in each
    call and must return arrays. What they do not need is dropped, inside rollouts too.
    """

    def guarded(*args: Any, **kwargs: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        jaxpr = closed.jaxpr
        opened = jaxpr.replace(
            constvars=[], invars=jaxpr.constvars, debug_info=jaxpr.debug_info.with_unknown_names()
        )
        jaxpr, _ = pe.dce_jaxpr(opened, [True] * len(jaxpr.outvars), instantiate=True)
        outputs = core.jaxpr_as_fun(core.ClosedJaxpr(_rewritten(jaxpr), ()))(*closed.consts)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return guarded


def unbatched_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, which under `vmap` on a CPU runs as a loop."""
    return lambda *args: lax.platform_dependent(*args, cpu=sequential_vmap(fn), default=fn)


def cholesky(a: Array) -> Array:
    """Return the lower root of a matrix, from its lower triangle; NaN if it has none."""

    def in_a_loop(a: Array) -> Array:
        rows = jnp.arange(len(a))

        def take_column(j: Array, a: Array) -> Array:
            column = jnp.where(rows >= j, _at(a.T, j), 0) / jnp.sqrt(_at(_at(a, j), j))
            return jnp.where(rows == j, column[:, None], a - column[:, None] * column * (rows > j))

        root = lax.fori_loop(0, len(a), take_column, a)
        return jnp.where(root[-1, -1] > 0, root, jnp.nan)

    return _small_or(in_a_loop, partial(lax.linalg.cholesky, symmetrize_input=False), a)


def solve_lower(root: Array, b: Array) -> Array:
    """Return `x` `[n]` with `root @ x == b`, for a lower triangular `root`."""

    def in_a_loop(root: Array, b: Array) -> Array:
        rows = jnp.arange(len(b))

        def take_row(i: Array, b: Array) -> Array:
            column = _at(root.T, i)
            x = _at(b, i) / _at(column, i)
            return jnp.where(rows == i, x, jnp.where(rows > i, b - x * column, b))

        return lax.fori_loop(0, len(b), take_row, b)

    return _small_or(in_a_loop, partial(solve_triangular, lower=True), root, b)


def _at(x: Array, i: Array) -> Array:
    return lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False)


def _small_or(small: Callable[..., Array], other: Callable[..., Array], *args: Array) -> Array:
    """A CPU's first call of LAPACK imports SciPy, which takes longer than most small searches."""
    if len(args[0]) > _MAX_SMALL or plain.is_on():
        return unbatched_on_cpu(other)(*args)
    return lax.platform_dependent(*args, cpu=small, default=other)


def _rewritten(x: Any) -> Any:
    """Rewrite a jaxpr, or those in an equation's parameter. No type changes, so no caller does."""
    if isinstance(x, tuple):  # the branches of a `cond`, or the parts of a linear solve
        return getattr(x, "_make", tuple)(map(_rewritten, x)) if any(map(_has_lapack, x)) else x
    if not _has_lapack(x):
        return x
    jaxpr = getattr(x, "jaxpr", x)
    jaxpr = jaxpr.replace(eqns=[_rewritten_equation(eqn) for eqn in jaxpr.eqns])
    return core.ClosedJaxpr(jaxpr, x.consts) if hasattr(x, "consts") else jaxpr


def _has_lapack(x: Any) -> bool:
    is_jaxpr = isinstance(x, core.Jaxpr | core.ClosedJaxpr)
    return is_jaxpr and any(e.primitive.name in _LAPACK for e in equations(getattr(x, "jaxpr", x)))


def _rewritten_equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
    if eqn.params.get("name") == "_each_matrix":  # It has been rewritten before.
        return eqn
    if eqn.primitive.name not in _LAPACK:
        return eqn.replace(params={name: _rewritten(x) for name, x in eqn.params.items()})

    def _each_matrix(*arrays: Array) -> list[Array]:
        # Single matrices get this too, for the sake of a later `vmap`.
        fn, first = unbatched_on_cpu(partial(bind, eqn)), arrays[0]
        is_tiny = 0 < first.shape[-1] <= _MAX_TINY and jnp.issubdtype(first.dtype, jnp.floating)
        if is_tiny and eqn.primitive.name in _WRITTEN_OUT and not plain.is_on():
            own = partial(_WRITTEN_OUT[eqn.primitive.name], **eqn.params)
            fn = partial(lax.platform_dependent, cpu=own, default=partial(bind, eqn))
        for _ in range(max(x.ndim for x in arrays) - 2):
            fn = jax.vmap(fn)
        return fn(*arrays)

    with eqn.ctx.manager:
        (call,) = jax.make_jaxpr(jax.jit(_each_matrix))(*(atom.aval for atom in eqn.invars)).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _cholesky(a: Array) -> list[Array]:
    """Take a column off at a time. As LAPACK does, it reads the lower triangle."""
    columns, rows = [], jnp.arange(len(a))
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
        a, lower = a.T, not lower
    b, x = b if left_side else b.T, dict[int, Array]()
    for i in range(len(a))[:: 1 if lower else -1]:
        rest = b[i] - sum(a[i, j] * known for j, known in x.items())
        x[i] = rest if unit_diagonal else rest / a[i, i]
    return [jnp.stack([x[i] for i in range(len(a))], axis=0 if left_side else 1)]


_WRITTEN_OUT: dict[str, Any] = {"cholesky": _cholesky, "triangular_solve": _substituted}
