"""Calls any JAX function on params whose matrices are `W + U V^T`, without adding that up.

A product `x (W + U V^T)` becomes `x W + (x U) V^T`, so that under `vmap` all members share the
large product (Sarkar et al. 2025). This works on the function's trace, and so on any module of any
library. An operation that has no rule here gets the matrix built.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel import plain
from evojax_lab.accel.episodes.rollout import roll_again
from evojax_lab.accel.replay import bind, replay, rescan, scan_inputs
from evojax_lab.core.factors import Factors, outer_sum
from evojax_lab.core.genome import Layout, Params


@dataclasses.dataclass(frozen=True)
class _Sum:
    center: Array
    offset: Factors


def call_factored(
    fn: Callable[[Params], Any], mean: Array, layout: Layout, offsets: Sequence[Array | Factors]
) -> Any:
    """Return `fn(params)` for one member: the genome `mean`, plus an offset for each leaf."""
    # Leaves get their own dtypes only once the offset is in, as those of a whole genome do.
    wide = dataclasses.replace(layout, dtypes=(layout.dtype,) * len(layout.dtypes))
    centers = jax.tree.leaves(wide.unflatten(mean))

    def on_leaves(*leaves: Array) -> Any:
        return fn(jax.tree.unflatten(layout.treedef, map(jnp.astype, leaves, layout.dtypes)))

    sums = [
        _Sum(center, offset) if isinstance(offset, Factors) else center + offset
        for center, offset in zip(centers, offsets, strict=True)
    ]
    if plain.is_on():
        return on_leaves(*map(_built, sums))
    closed, shapes = jax.make_jaxpr(on_leaves, return_shape=True)(*centers)
    return jax.tree.unflatten(jax.tree.structure(shapes), _run(closed, sums))


def _run(closed: core.ClosedJaxpr, args: Sequence[Any]) -> list[Array]:
    return [_built(x) for x in replay(closed, args, _Sum, _apply)]


def _built(x: Any) -> Array:
    return x.center + x.offset.product() if isinstance(x, _Sum) else x


def _apply(eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    rule = _RULES.get(eqn.primitive.name)
    return (rule and rule(eqn, *inputs)) or bind(eqn, *map(_built, inputs))


def _dot(eqn: core.JaxprEqn, lhs: Any, rhs: Any) -> list[Array] | None:
    (lhs_axes, rhs_axes), (batch_axes, _) = eqn.params["dimension_numbers"]
    is_right = isinstance(rhs, _Sum)
    x, matrix = (_built(lhs), rhs) if is_right else (rhs, lhs)
    x_axes, axes = (lhs_axes, rhs_axes) if is_right else (rhs_axes, lhs_axes)
    near, far = matrix.offset
    if min(axes, default=0) > 0:
        near, far, axes = far, near, [axis - (near.ndim - 1) for axis in axes]
    if batch_axes or sorted(axes) != list(range(near.ndim - 1)):
        return None
    if _is_narrow(x, near, far):
        return None
    (shared,) = bind(eqn, *((x, matrix.center) if is_right else (matrix.center, x)))
    # In this order, the members' axis comes out first, and nothing has to be transposed.
    thin = jnp.tensordot(near, x, (axes, x_axes), precision=eqn.params["precision"])
    thin = jnp.moveaxis(thin, 0, -1)
    own = outer_sum(thin, far) if is_right else outer_sum(far, thin)
    return [shared + own.astype(shared.dtype)]


def _is_narrow(x: Array, near: Array, far: Array) -> bool:
    """Whether the matrix is so small beside a member's own `x` that it pays to build it.

    An output layer on a batch often is. Building it saves the second pass over `x`.
    """
    is_own = getattr(x, "batch_dim", None) is not None  # under the members' vmap
    return is_own and 8 * math.prod(near.shape[:-1] + far.shape[:-1]) <= x.size


def _take_rows(eqn: core.JaxprEqn, table: _Sum, indices: Array) -> list[Array] | None:
    """Look rows up in an embedding."""
    numbers, (left, right) = eqn.params["dimension_numbers"], table.offset
    if eqn.params["slice_sizes"] != (1, len(right)) or numbers != lax.GatherDimensionNumbers(
        offset_dims=(indices.ndim - 1,), collapsed_slice_dims=(0,), start_index_map=(0,)
    ):
        return None
    (shared,) = bind(eqn, table.center, indices)
    (thin,) = bind(eqn, left, indices, slice_sizes=(1, left.shape[1]), fill_value=0)
    return [shared + outer_sum(thin, right)]


def _transpose(eqn: core.JaxprEqn, x: _Sum) -> list[_Sum] | None:
    is_swap = tuple(eqn.params["permutation"]) == (1, 0)
    return [_Sum(x.center.T, Factors(*x.offset[::-1]))] if is_swap else None


def _convert(eqn: core.JaxprEqn, x: _Sum) -> list[_Sum] | None:
    """A narrower float would round the parts otherwise than their sum."""
    dtype = eqn.params["new_dtype"]
    if dtype not in (x.center.dtype, jnp.float64):
        return None
    return [_Sum(x.center.astype(dtype), Factors(*(side.astype(dtype) for side in x.offset)))]


def _scan(eqn: core.JaxprEqn, *inputs: Any) -> list[Array]:
    """Pass the loop's constants, among them a recurrent network's weights, to its body."""
    consts, carry, xs = scan_inputs(eqn, inputs)
    carry, xs = ([_built(x) for x in group] for group in (carry, xs))
    return rescan(eqn, lambda body, args: _run(body, [*consts, *args]), carry, xs)


def _rollout(eqn: core.JaxprEqn, *inputs: Any) -> list[Array]:
    """Pass on to the step those of its constants that all the episodes of a member share."""
    count = len(eqn.params["step"].out_avals)
    operands = [
        _built(x) if i < count or eqn.params["axes"][i] else x for i, x in enumerate(inputs)
    ]
    return roll_again(eqn, _run, operands)


_RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot,
    "gather": _take_rows,
    "transpose": _transpose,
    "convert_element_type": _convert,
    "scan": _scan,
    "rollout": _rollout,
}
