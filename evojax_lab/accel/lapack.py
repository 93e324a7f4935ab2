"""Keeps a CPU from factorising a stack of matrices in one call, which can deadlock."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.custom_batching import sequential_vmap
from jax.extend import core

_LAPACK = {
    *("cholesky", "lu", "qr", "geqrf", "svd", "eig", "eigh", "schur", "hessenberg", "tridiagonal"),
    *("householder_product", "triangular_solve", "tridiagonal_solve"),
}


def unbatched_on_cpu(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Return `fn`, which under `vmap` on a CPU takes one matrix at a time.

    jaxlib 0.10 hands a batch of LAPACK calls to XLA's threads, and waits on one of them. When every
    thread does so at once, as with a device for each core, they wait for ever.
    """
    return lambda *args: lax.platform_dependent(*args, cpu=sequential_vmap(fn), default=fn)


def is_lapack_batch(eqn: core.JaxprEqn) -> bool:
    """Whether an equation factorises or solves a stack of matrices."""
    return eqn.primitive.name in _LAPACK and any(
        len(getattr(x.aval, "shape", ())) > 2 for x in eqn.invars
    )
