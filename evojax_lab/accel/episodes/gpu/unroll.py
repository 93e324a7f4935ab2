"""Unrolls a step into straight-line code on single numbers, which one GPU thread can run.

Each array becomes a NumPy array of `Scalar`s, so reshapes and slices cost nothing, and a key has
a last axis for its two words. Products and reductions are unrolled by the rules of `lanes`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from evojax_lab.accel import internals
from evojax_lab.accel.episodes import lanes
from evojax_lab.accel.episodes.gpu import scalars
from evojax_lab.accel.episodes.gpu.scalars import I32, U32, Scalar, constant
from evojax_lab.accel.replay import CALLS, Values, closed, needed, scan_inputs

_MAX_NUMBERS = 50_000  # in all of a step's arrays, beyond which it is not even unrolled


class Declined(Exception):
    """Its message says what keeps a step out of the kernel."""


class Instruction(NamedTuple):
    """A `Scalar` whose `args` are places in the code. A constant's `value` is its bits."""

    name: str
    dtype: np.dtype
    args: tuple[int, ...]
    value: int | None


class Code(NamedTuple):
    """A step's instructions, and the places of its results. All inputs and results are int32.

    Inputs and results count through the flattened arguments and outputs, one number at a time.
    """

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


def unroll(step: core.ClosedJaxpr) -> Code:
    """Return the code of a step, with nothing in it twice and nothing unused."""
    if obstacle := lanes.obstacle(step.jaxpr):
        raise Declined(obstacle)
    evaluator = _Evaluator()
    args = []
    count = 0
    evaluator.admit(step.in_avals)
    for shape, dtype in map(stored_as, step.in_avals):
        places = count + np.arange(math.prod(shape)).reshape(shape)
        args.append(_each(partial(_input, dtype), places))
        count += places.size
    results = [
        (scalars.bitcast if x.dtype == scalars.F32 else scalars.convert)(x, I32)
        for output in evaluator.run(step, args)
        for x in output.flat
    ]
    used = set()
    waiting = list(results)
    while waiting:
        if (x := waiting.pop()) not in used:
            used.add(x)
            waiting += x.args
    code: dict[Instruction, int] = {}
    place: dict[Scalar, int] = {}
    for x in sorted(used, key=lambda x: x.serial):
        value = x.value
        if x.name == "constant":
            value = int(value if x.dtype == scalars.BOOL else value.view(I32))
        instruction = Instruction(x.name, x.dtype, tuple(place[y] for y in x.args), value)
        place[x] = code.setdefault(instruction, len(code))
    return Code(tuple(code), tuple(place[x] for x in results))


def stored_as(aval: Any) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the dtype of the numbers that a value consists of."""
    if str(aval.dtype) == "key<fry>":
        return (*aval.shape, 2), U32
    if str(aval.dtype) not in map(str, scalars.DTYPES):
        raise Declined(f"the step has values of {aval.dtype} (the kernel takes 32 bits, and bool)")
    return aval.shape, aval.dtype


def _input(dtype: np.dtype, place: int) -> Scalar:
    word = Scalar("input", I32, value=int(place))
    return (scalars.bitcast if dtype == scalars.F32 else scalars.convert)(word, dtype)


def _each(fn: Callable[..., Any], *arrays: Any) -> np.ndarray:
    return np.asarray(np.frompyfunc(fn, len(arrays), 1)(*arrays), object)


def _as_scalars(x: Any, aval: Any) -> np.ndarray:
    if isinstance(x, np.ndarray) and x.dtype == object:
        return x
    if isinstance(x, jax.core.Tracer) or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        raise Declined("a function in the step holds a key or a traced value as a constant")
    return _each(partial(constant, dtype=stored_as(aval)[1]), np.asarray(x))


class _Evaluator:
    def __init__(self) -> None:
        self._numbers = 0

    def admit(self, avals: Sequence[Any]) -> None:
        self._numbers += sum(math.prod(stored_as(aval)[0]) for aval in avals)
        if self._numbers > _MAX_NUMBERS:
            raise Declined(f"the step handles over {_MAX_NUMBERS:,} numbers, too many for a thread")

    def run(self, jaxpr: Any, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        traced = closed(jaxpr)
        values = Values(traced, args)
        self.admit([x.aval for x in traced.jaxpr.constvars])

        def read(atoms: Sequence[Any]) -> list[np.ndarray]:
            return list(map(_as_scalars, values.read(atoms), [x.aval for x in atoms]))

        for eqn in needed(traced.jaxpr):
            self.admit([x.aval for x in eqn.outvars])
            outputs = self._apply(eqn, read(eqn.invars))
            outputs = outputs if isinstance(outputs, list) else [outputs]
            values.write(eqn, [np.asarray(x, object) for x in outputs])
        return read(traced.jaxpr.outvars)

    def _apply(self, eqn: core.JaxprEqn, inputs: list[np.ndarray]) -> Any:
        name = eqn.primitive.name
        params = eqn.params
        shape, dtype = stored_as(eqn.outvars[0].aval)
        if name in CALLS:
            return self.run(params[CALLS[name]], inputs)
        if name == "cond":  # The threads of a block take different branches, so all are run.
            branches = [self.run(branch, inputs[1:]) for branch in params["branches"]]
            return [_each(scalars.choose, inputs[0], *x) for x in zip(*branches, strict=True)]
        if name == "scan":
            return self._scan(eqn, inputs)
        if name in lanes.UNROLLED:
            types = [jax.ShapeDtypeStruct(*stored_as(x.aval)) for x in eqn.invars]
            return self.run(jax.make_jaxpr(partial(lanes.unrolled, eqn))(*types), inputs)
        if name.startswith("random_") and not internals.has_partitionable_keys(eqn):
            raise Declined("the step draws numbers with jax_threefry_partitionable off")
        if name == "select_n" and 0 < inputs[0].ndim < len(shape):  # It chooses among keys.
            inputs[0] = inputs[0][..., None]
        dtype_in = stored_as(eqn.invars[0].aval)[1] if inputs else None
        if name in scalars.RULES and params.get("out_dtype") in (None, dtype_in):
            return _each(scalars.RULES[name], *inputs)
        if name in _RULES:
            return _RULES[name](*inputs, **params | {"out": shape, "dtype": dtype})
        raise Declined(f"the step uses `{name}`, which the kernel cannot express")

    def _scan(self, eqn: core.JaxprEqn, inputs: list[np.ndarray]) -> list[np.ndarray]:
        consts, carry, xs = scan_inputs(eqn, inputs)
        ys = [np.empty(stored_as(y.aval)[0], object) for y in eqn.outvars[len(carry) :]]
        for i in range(eqn.params["length"])[:: -1 if eqn.params["reverse"] else 1]:
            outputs = self.run(eqn.params["jaxpr"], [*consts, *carry, *(x[i, ...] for x in xs)])
            carry = outputs[: len(carry)]
            for y, row in zip(ys, outputs[len(carry) :], strict=True):
                y[i, ...] = row
        return [*carry, *ys]


def _broadcast(x: Any, *, out: Any, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip((*broadcast_dimensions, len(shape)), x.shape, strict=False))
    order = np.argsort(list(sizes))
    x = x.transpose(order).reshape([sizes.get(axis, 1) for axis in range(len(out))])
    return np.broadcast_to(x, out)


def _transpose(x: Any, permutation: Any, **_: Any) -> Any:
    return x.transpose(*permutation, *range(len(permutation), x.ndim)) if permutation else x


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[(*map(slice, start_indices, limit_indices, strides or [1] * x.ndim), ...)]


def _pad(x: Any, fill: Any, *, out: Any, padding_config: Any, **_: Any) -> Any:
    padded = np.broadcast_to(fill, out).copy()
    for index in np.ndindex(x.shape[: len(padding_config)]):
        to = [low + i * (gap + 1) for i, (low, _, gap) in zip(index, padding_config, strict=True)]
        if all(0 <= i < size for i, size in zip(to, out, strict=False)):
            padded[tuple(to)] = x[index]
    return padded


def _dynamic_slice(x: Any, *starts: Any, slice_sizes: Any, **_: Any) -> Any:
    for axis, (start, size) in enumerate(zip(starts, slice_sizes, strict=True)):
        windows = [x.take(range(i, i + size), axis) for i in range(x.shape[axis] - size + 1)]
        # A ufunc takes only a few arguments, and a table may be long.
        x = windows[0]
        for i, window in enumerate(windows[1:]):
            x = _each(partial(scalars.where, np.asarray(start).item() > i), window, x)
    return x


def _gather(x: Any, indices: Any, *, out: Any, dtype: np.dtype, **params: Any) -> Any:
    dims = params["dimension_numbers"]
    sizes = params["slice_sizes"]
    if x.ndim != len(sizes) and params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        raise Declined("the step takes keys from an array with mode='fill'")
    if math.prod(indices.shape[:-1]) * x.size > _MAX_NUMBERS:
        raise Declined(f"the step looks up {indices.size:,} indices in {x.size:,} numbers")
    gathered = np.empty(out, object)
    batch_axes = [i for i in range(len(out) - x.ndim + len(sizes)) if i not in dims.offset_dims]
    by_batch = np.moveaxis(gathered, batch_axes, range(len(batch_axes)))
    for batch in np.ndindex(indices.shape[:-1]):
        starts = dict(zip(dims.start_index_map, indices[batch], strict=True))
        for axis, own in zip(
            dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True
        ):
            starts[axis] = constant(batch[own], I32)
        corner = [starts.get(axis, constant(0, I32)) for axis in range(len(sizes))]
        window = _dynamic_slice(x, *corner, slice_sizes=sizes)
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            for axis, start in starts.items():
                is_outside = (start < 0) | (start > x.shape[axis] - sizes[axis])
                fill = constant(params["fill_value"], dtype)
                window = _each(partial(scalars.where, is_outside, fill), window)
        by_batch[(*batch, ...)] = window.reshape(by_batch.shape[len(batch) :])
    return gathered


def _hash(keys: Any, counts: Any) -> np.ndarray:
    """Return the two words for each key and count, which broadcast, along a last axis."""
    first, second, counts = np.broadcast_arrays(keys[..., 0], keys[..., 1], counts)
    words = np.empty((*counts.shape, 2), object)
    for i in np.ndindex(counts.shape):
        words[i] = scalars.threefry((first[i], second[i]), scalars.convert(counts[i], U32))
    return words


def _split(keys: Any, *, shape: Any, **_: Any) -> np.ndarray:
    if keys.size * math.prod(shape) * 50 > _MAX_NUMBERS:
        raise Declined(f"the step draws {math.prod(shape):,} random numbers, too many for a thread")
    counts = _each(partial(constant, dtype=U32), np.arange(math.prod(shape)).reshape(shape))
    return _hash(keys.reshape(*keys.shape[:-1], *[1] * len(shape), 2), counts)


def _round(x: Any, *, rounding_method: Any, **_: Any) -> Any:
    is_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return _each(partial(scalars.apply, "round") if is_even else scalars.round_away, x)


# Each takes a primitive's inputs and parameters, and the shape `out` and `dtype` of its output.
_RULES: dict[str, Callable[..., Any]] = {
    "bitcast_convert_type": lambda x, dtype, **_: _each(partial(scalars.bitcast, dtype=dtype), x),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *xs, dimension, **_: np.concatenate(xs, dimension),
    "convert_element_type": lambda x, dtype, **_: _each(partial(scalars.convert, dtype=dtype), x),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "integer_pow": lambda x, y, **_: _each(partial(scalars.integer_pow, y=y), x),
    "iota": lambda out, dtype, dimension, **_: _each(
        partial(constant, dtype=dtype), np.indices(out)[dimension]
    ),
    "pad": _pad,
    "random_bits": lambda keys, **params: np.bitwise_xor.reduce(_split(keys, **params), axis=-1),
    "random_fold_in": lambda keys, data, **_: _hash(keys, data),
    "random_seed": lambda x, **_: np.stack(
        [np.full(x.shape, constant(0, U32)), _each(partial(scalars.convert, dtype=U32), x)], -1
    ),
    "random_split": _split,
    "random_unwrap": lambda x, **_: x,
    "random_wrap": lambda x, **_: x,
    "reshape": lambda x, out, dimensions, **_: _transpose(x, dimensions).reshape(out),
    "rev": lambda x, dimensions, **_: np.flip(x, dimensions),
    "round": _round,
    "slice": _slice,
    "split": lambda x, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, out, **_: x.reshape(out),
    "stack": lambda *xs, axis, **_: np.stack(xs, axis),
    "transpose": _transpose,
    "unstack": lambda x, axis, **_: list(np.moveaxis(x, axis, 0)),
}
