"""Keeps a CPU from factorising a stack of matrices in one call, which can deadlock.

jaxlib 0.10 and 0.11 hand a batch of LAPACK calls to XLA's threads, and wait for them on one of
those threads. When every thread does so at once, they wait for ever. A hang cannot be caught, so
every program that the library compiles goes through this guard, on the plain paths too.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.extend import core

LAPACK = frozenset(
    """cholesky eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur svd
    triangular_solve tridiagonal tridiagonal_solve""".split()  # noqa: SIM905
)

# Maps an equation to the function that computes it for single matrices.
Rule = Callable[[core.JaxprEqn], Callable[..., list[Array]]]


def by_lapack(eqn: core.JaxprEqn) -> Callable[..., list[Array]]:
    """Return the equation as a function, which under `vmap` on a CPU runs as a loop."""

    def call(*arrays: Array) -> list[Array]:
        return jax.tree.leaves(eqn.primitive.bind(*arrays, **eqn.params))

    return unbatched_on_cpu(call)


def one_matrix_at_a_time(fn: Callable[..., Any], rule: Rule = by_lapack) -> Callable[..., Any]:
    """Return `fn`, with a loop on a CPU in place of each LAPACK call on a stack of matrices.

    That holds at any depth, and under any `vmap` around the result. `fn` is traced once in each
    call, and must return arrays.
    """

    def guarded(*args: Any, **kwargs: Any) -> Any:
        traced, shapes = jax.make_jaxpr(lambda: fn(*args, **kwargs), return_shape=True)()
        outputs = core.jaxpr_as_fun(_rewritten(traced, rule))()
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return guarded


def unbatched_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, which under `vmap` on a CPU runs as a loop."""
    return lambda *args: lax.platform_dependent(*args, cpu=sequential_vmap(fn), default=fn)


def needs_guard(x: object) -> bool:
    """Whether `x` is a jaxpr with a call of LAPACK, at any depth, that is not guarded yet."""
    if not isinstance(x, core.Jaxpr | core.ClosedJaxpr):
        return False
    for eqn in getattr(x, "jaxpr", x).eqns:
        if _is_guarded(eqn):
            continue
        if eqn.primitive.name in LAPACK or any(map(needs_guard, core.jaxprs_in_params(eqn.params))):
            return True
    return False


def _is_guarded(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is the call that `_rewritten_equation` makes, known by its name."""
    return eqn.params.get("name") == "_each_matrix"


def _rewritten(x: Any, rule: Rule) -> Any:
    """Rewrite a jaxpr, or those in an equation's parameter. No type changes, so no caller does."""
    if isinstance(x, tuple) and any(map(needs_guard, x)):
        # These are the branches of a `cond`, or the named parts of a linear solve.
        return getattr(x, "_make", tuple)(_rewritten(part, rule) for part in x)
    if not needs_guard(x):
        return x
    if not isinstance(x, core.Jaxpr):  # Before jax 0.11, a closed jaxpr wraps an open one.
        return x.replace(jaxpr=_rewritten(x.jaxpr, rule))
    return x.replace(eqns=[_rewritten_equation(eqn, rule) for eqn in x.eqns])


def _rewritten_equation(eqn: core.JaxprEqn, rule: Rule) -> core.JaxprEqn:
    if _is_guarded(eqn):
        return eqn
    if eqn.primitive.name not in LAPACK:
        return eqn.replace(params={name: _rewritten(x, rule) for name, x in eqn.params.items()})

    def _each_matrix(*arrays: Array) -> list[Array]:
        # Single matrices get the rule too, for the sake of a later `vmap`.
        fn = rule(eqn)
        for _ in range(max(x.ndim for x in arrays) - 2):
            fn = jax.vmap(fn)
        return fn(*arrays)

    types: list[Any] = [atom.aval for atom in eqn.invars]
    # The equation may lie in a `shard_map`, whose mesh its types then carry.
    with jax.sharding.use_abstract_mesh(types[0].sharding.mesh):
        (call,) = jax.make_jaxpr(jax.jit(_each_matrix))(*types).eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)
