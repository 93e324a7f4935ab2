"""`vmap` with the batch as the last axis of every intermediate, for tiny programs.

`jax.vmap` moves the batch to the front, so the innermost loop of a 4-16-2 network runs over
4, 16 or 2 numbers, and each layer is a library call. With the batch last, one member sits in each
SIMD lane and layers fuse with the physics around them. `map_lanes` gets there by replaying a
function's jaxpr. A primitive without a rule here goes through `jax.vmap`, so any function works.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel import internals
from evojax_lab.accel.episodes.trig import sine, tanh
from evojax_lab.accel.internals import bind
from evojax_lab.accel.replay import CALLS, equations, replay, rescan, scan_inputs

# Longer sums cost more to compile unrolled than they save.
_MAX_UNROLL = 64
# XLA hands a reduction to a library from a few thousand numbers on.
_MAX_REDUCED = 1024

_ELEMENTWISE = frozenset(
    """abs add and atan2 ceil clamp convert_element_type copy cos div eq erf erf_inv exp expm1 floor
    ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round
    rsqrt select_n sign sin sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)

# What XLA can emit inside one kernel; sorts, scatters and library calls it cannot.
_FUSIBLE = frozenset(
    """bitcast_convert_type cond dynamic_slice gather iota pad random_bits random_fold_in
    random_seed random_split random_unwrap random_wrap rev scan shift_left shift_right_logical
    slice split transpose unstack while""".split()  # noqa: SIM905
)


class Lanes(NamedTuple):
    """A value for each member of the batch, `[..., lanes]`."""

    array: Array


def map_lanes(fn: Callable[..., Any], is_cpu: bool = True) -> Callable[..., Any]:
    """Like `jax.vmap(fn, in_axes=-1, out_axes=-1)`, and equal to it up to rounding."""

    def mapped(*args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        width = leaves[0].shape[-1]
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), args)
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*one)
        rule = partial(apply, width=width, is_cpu=is_cpu)
        values = replay(closed, [Lanes(x) for x in leaves], Lanes, rule)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), [in_every_lane(v, width) for v in values]
        )

    return mapped


def obstacle(jaxpr: core.Jaxpr) -> str | None:
    """Say what makes a program too large to gain from lanes, or keeps it out of one kernel."""
    if foreign := foreign_operations(jaxpr):
        return f"the step uses `{foreign[0]}`, which has no place in one kernel"
    for eqn in equations(jaxpr):
        if not can_unroll(eqn):
            name = eqn.primitive.name
            shapes = " and ".join(atom.aval.str_short() for atom in eqn.invars)
            limit = "a vector times a matrix, with" if name == "dot_general" else "reductions of"
            limit += f" {_MAX_UNROLL} terms at most"
            return f"the step has a `{name}` of {shapes} (lanes take {limit})"
    return None


def foreign_operations(jaxpr: core.Jaxpr) -> list[str]:
    """Name the operations that have no place in one kernel at any size, such as a sort."""
    known = {*_ELEMENTWISE, *_FUSIBLE, *CALLS, *_RULES, internals.MARK}
    return [eqn.primitive.name for eqn in equations(jaxpr) if eqn.primitive.name not in known]


def needs_library(mapped: core.Jaxpr) -> bool:
    """Whether XLA may call a library for a batched product or reduction. One kernel cannot."""
    for eqn in equations(mapped):
        if eqn.primitive.name == "dot_general":
            if not _is_matrix_times_vector(eqn):
                return True
        elif eqn.primitive.name in UNROLLED:
            reduced: Any = eqn.invars[0].aval
            if reduced.size > _MAX_REDUCED and reduced.dtype != np.bool_:
                return True
    return False


def _is_matrix_times_vector(eqn: core.JaxprEqn) -> bool:
    """Whether a product is that, for each index of its batch, in float32 or float64."""
    contracted, batch = eqn.params["dimension_numbers"]
    types: list[Any] = [atom.aval for atom in eqn.invars]
    free_sizes = [
        math.prod(size for axis, size in enumerate(x.shape) if axis not in (*summed, *batched))
        for x, summed, batched in zip(types, contracted, batch, strict=True)
    ]
    is_float = all(x.dtype.name in ("float32", "float64") for x in types)
    return is_float and min(free_sizes) == 1 < max(free_sizes)


def has_rule(eqn: core.JaxprEqn) -> bool:
    """Whether `apply` computes an equation by a rule of its own, and not through `jax.vmap`."""
    name = eqn.primitive.name
    return (name in _ELEMENTWISE or name in _RULES) and can_unroll(eqn)


def unrolled(eqn: core.JaxprEqn, *arrays: Array) -> Array:
    """Apply one of the `UNROLLED` primitives by slices and elementwise operations alone."""
    return _RULES[eqn.primitive.name](eqn, *(x[..., None] for x in arrays))[..., 0]


def can_unroll(eqn: core.JaxprEqn) -> bool:
    inputs: list[Any] = [atom.aval for atom in eqn.invars]
    if eqn.primitive.name == "dot_general":
        x, kernel = inputs
        is_dense = eqn.params["dimension_numbers"] == (((0,), (0,)), ((), ())) and x.ndim == 1
        return is_dense and 0 < x.size <= _MAX_UNROLL and kernel.size <= _MAX_UNROLL**2
    if eqn.primitive.name.startswith(("reduce_", "argmax")):
        shape = inputs[0].shape
        return 0 < math.prod(shape[axis] for axis in eqn.params["axes"]) <= _MAX_UNROLL
    return True


def apply(eqn: core.JaxprEqn, inputs: list[Any], width: int, is_cpu: bool = True) -> list[Lanes]:
    """Compute one equation in every lane. An input that is no `Lanes` is the same in all."""
    name = eqn.primitive.name
    if is_cpu and name in _QUICKER and _output(eqn).dtype == jnp.float32:
        return [Lanes(_QUICKER[name](inputs[0].array))]
    rule: Any = _elementwise if name in _ELEMENTWISE else _RULES.get(name)
    if rule is _dense:  # A GPU would launch a kernel for each unrolled slice.
        rule = _dense_once if is_cpu else partial(_dense, is_unrolled=False)
    if rule is not None and can_unroll(eqn):
        return [Lanes(rule(eqn, *(in_every_lane(value, width) for value in inputs)))]
    # A counter in the carry is better left to `vmap`, which keeps it one number for all lanes.
    if name == "scan" and all(isinstance(x, Lanes) for x in scan_inputs(eqn, inputs)[1]):
        return _scan(eqn, inputs, width, is_cpu)
    axes = [-1 if isinstance(value, Lanes) else None for value in inputs]
    arrays = [value.array if isinstance(value, Lanes) else value for value in inputs]
    return [Lanes(x) for x in jax.vmap(partial(bind, eqn), axes, -1)(*arrays)]


def _scan(eqn: core.JaxprEqn, inputs: list[Any], width: int, is_cpu: bool) -> list[Lanes]:
    consts, carry, xs = scan_inputs(eqn, inputs)

    def run(body: core.ClosedJaxpr, args: list[Any]) -> list[Lanes]:
        outputs = replay(body, [*consts, *args], Lanes, partial(apply, width=width, is_cpu=is_cpu))
        return [Lanes(in_every_lane(value, width)) for value in outputs]

    return rescan(eqn, run, carry, xs)


def in_every_lane(value: Any, width: int) -> Array:
    """Return the array of a `Lanes`, or a copy of any other value for each lane."""
    if isinstance(value, Lanes):
        return value.array
    shape = np.shape(value)
    return lax.broadcast_in_dim(value, (*shape, width), tuple(range(len(shape))))


def _output(eqn: core.JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _elementwise(eqn: core.JaxprEqn, *arrays: Array) -> Array:
    shape = (*_output(eqn).shape, arrays[0].shape[-1])
    arrays = tuple(x if x.shape == shape else jnp.broadcast_to(x, shape) for x in arrays)
    return bind(eqn, *arrays)[0]


def _rows(x: Array, axis: int = 0) -> list[Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _dense(eqn: core.JaxprEqn, x: Array, kernel: Array, is_unrolled: bool = True) -> Array:
    """A vector times a matrix, as multiply-adds."""
    dtype = _output(eqn).dtype
    # XLA too sums narrow floats in float32, and rounds once.
    is_narrow = dtype.itemsize < 4 and jnp.issubdtype(dtype, jnp.floating)
    x, kernel = (side.astype(jnp.float32 if is_narrow else dtype) for side in (x, kernel))
    if not is_unrolled:
        products = jnp.expand_dims(x, range(1, kernel.ndim - 1)) * kernel
        return products.sum(axis=0, dtype=x.dtype).astype(dtype)
    add, times = (lax.bitwise_or, lax.bitwise_and) if dtype == np.bool_ else (lax.add, lax.mul)
    terms = (
        times(lax.broadcast(x_i, row.shape[:-1]), row)
        for x_i, row in zip(_rows(x), _rows(kernel), strict=True)
    )
    return reduce(add, terms).astype(dtype)


def _dense_once(eqn: core.JaxprEqn, x: Array, kernel: Array) -> Array:
    """XLA would compute a layer again for each leaf of the carry that depends on it."""
    return internals.unfused(partial(_dense, eqn), x, kernel)


def _argmax(eqn: core.JaxprEqn, x: Array) -> Array:
    (axis,) = eqn.params["axes"]
    best, *others = _rows(x, axis)
    index = jnp.zeros(best.shape, _output(eqn).dtype)
    for i, row in enumerate(others, start=1):
        # As in `jnp.argmax`, the first of equals wins, and so does the first NaN.
        wins = ~(row <= best) & (best == best)
        best = jnp.where(wins, row, best)
        index = jnp.where(wins, i, index)
    return index


def _reduction(combine: Callable[[Array, Array], Array], eqn: core.JaxprEqn, x: Array) -> Array:
    for axis in sorted(eqn.params["axes"], reverse=True):
        x = reduce(combine, _rows(x, axis))
    return x


def _broadcast(eqn: core.JaxprEqn, x: Array) -> Array:
    shape = _output(eqn).shape
    axes = (*eqn.params["broadcast_dimensions"], len(shape))
    return lax.broadcast_in_dim(x, (*shape, x.shape[-1]), axes)


def _reshape(eqn: core.JaxprEqn, x: Array) -> Array:
    if eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None:
        x = x.transpose(*eqn.params["dimensions"], x.ndim - 1)
    return x.reshape(*_output(eqn).shape, x.shape[-1])


_QUICKER: dict[str, Callable[..., Array]] = {
    "sin": sine,
    "cos": partial(sine, cosine=True),
    "tanh": tanh,
}
_RULES: dict[str, Callable[..., Array]] = {
    "dot_general": _dense,
    "argmax": _argmax,
    "reduce_sum": partial(_reduction, lax.add),
    "reduce_max": partial(_reduction, lax.max),
    "reduce_min": partial(_reduction, lax.min),
    "reduce_and": partial(_reduction, lax.bitwise_and),
    "reduce_or": partial(_reduction, lax.bitwise_or),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _reshape,
    "concatenate": lambda eqn, *xs: lax.concatenate(xs, eqn.params["dimension"]),
    "stack": lambda eqn, *xs: jnp.stack(xs, eqn.params["axis"]),
}
UNROLLED = frozenset(name for name in _RULES if name.startswith(("dot_", "argmax", "reduce_")))
