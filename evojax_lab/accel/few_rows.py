"""The product of a few rows with a large matrix `[out, in]`, as when members write a token each.

A CPU's matrix library first rearranges the right operand of a product. For `x @ W.T` that is all of
`W`, which takes half as long as multiplying 32 rows by it. For `W @ x.T` it is only `x`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel.sharding import apart

_MAX_ROWS = 64  # With more, transposing the rows costs what it saves.
_LEAST_WEIGHTS = 2**16


def suits(eqn: core.JaxprEqn, x: Array, matrix: Array) -> bool:
    """Whether a `dot_general` is `x @ matrix.T`, for a large matrix and one member's few rows."""
    is_transposed = eqn.params["dimension_numbers"] == (((x.ndim - 1,), (1,)), ((), ()))
    return is_transposed and matrix.ndim == 2 and matrix.size >= _LEAST_WEIGHTS and _are_few(x)


def product(eqn: core.JaxprEqn, x: Array, matrix: Array) -> Array:
    """Return what the equation gives. Under `vmap`, the rows of all members are counted."""
    options = {name: eqn.params[name] for name in ("precision", "preferred_element_type")}

    def plainly(x: Array, matrix: Array) -> Array:
        return jnp.inner(x, matrix, **options)

    @jax.custom_batching.custom_vmap
    def of_rows(x: Array, matrix: Array) -> Array:
        if not _are_few(x):
            return plainly(x, matrix)
        # XLA would fold the two transposes back into the product, unless they are kept apart.
        columns = apart(jnp.transpose, x.reshape(-1, x.shape[-1]))
        outputs = apart(jnp.transpose, lax.dot(matrix, columns, **options))
        return outputs.reshape(*x.shape[:-1], len(matrix))

    @of_rows.def_vmap
    def of_members(size: int, is_batched: Sequence[bool], x: Array, matrix: Array) -> Any:
        if is_batched[1]:  # The runs of a sweep each have their own matrix.
            return jax.vmap(plainly, (0 if is_batched[0] else None, 0))(x, matrix), True
        return of_rows(x, matrix), True

    return of_rows(x, matrix)


def _are_few(x: Array) -> bool:
    return x.size <= _MAX_ROWS * x.shape[-1]
