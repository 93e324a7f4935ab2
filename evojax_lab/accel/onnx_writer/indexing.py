"""Rules for the operations that only move numbers: shapes, slices, padding and indices."""

import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from evojax_lab.accel.internals import bind
from evojax_lab.accel.onnx_writer.arithmetic import where
from evojax_lab.accel.onnx_writer.graph import Equation, Graph, Operand, Rule, Value, ints

Shape = tuple[int, ...]
Padding = Sequence[tuple[int, int, int]]  # for each axis: before, after and between the numbers


def padded(graph: Graph, x: Operand, shape: Shape, filler: Operand, padding: Padding) -> Operand:
    """Return `lax.pad` of `x`, which has `shape`."""
    amounts = np.reshape(padding, (-1, 3))
    before, after, between = amounts.T
    if not amounts.any():
        return x
    if isinstance(filler, Value) or between.any() or amounts.min() < 0:  # `Pad` cannot do these.
        places = lax.pad(_places(shape), np.int32(math.prod(shape)), padding)
        return _picked(graph, x, shape, np.asarray(places), filler)
    return graph.op("Pad", x, [0, *before, 0, *after], filler)


def _places(shape: Shape) -> np.ndarray:
    """Return each number's place in the flat array.

    An operation that JAX applies to these tells where each number of its output comes from.
    """
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _picked(
    graph: Graph, x: Operand, shape: Shape, places: np.ndarray, filler: Operand | None = None
) -> Value:
    """Return the numbers of `x` at flat `places`. The place after the last is that of `filler`."""
    flat = graph.reshaped(graph.batched(x), [math.prod(shape)])
    if filler is not None:
        flat = graph.op("Concat", flat, graph.reshaped(graph.batched(filler), [1]), axis=1)
    return graph.op("Gather", flat, places, axis=1)


def _same(graph: Graph, eqn: Equation, x: Value) -> Value:
    return x


def _reshape(graph: Graph, eqn: Equation, x: Value) -> Value:
    if (order := eqn.params["dimensions"]) is not None:
        x = graph.transposed(x, order)
    return graph.reshaped(x, eqn.output.shape)


def _squeeze(graph: Graph, eqn: Equation, x: Value) -> Value:
    return graph.reshaped(x, eqn.output.shape)


def _broadcast(graph: Graph, eqn: Equation, x: Value) -> Value:
    shape = eqn.params["shape"]
    sizes = dict(zip(eqn.params["broadcast_dimensions"], eqn.inputs[0].shape, strict=True))
    x = graph.reshaped(x, [sizes.get(axis, 1) for axis in range(len(shape))])
    return graph.op("Expand", x, [1, *shape])


def _tile(graph: Graph, eqn: Equation, x: Value) -> Value:
    return graph.op("Tile", x, [1, *eqn.params["reps"]])


def _transpose(graph: Graph, eqn: Equation, x: Value) -> Value:
    return graph.transposed(x, eqn.params["permutation"])


def _concatenate(graph: Graph, eqn: Equation, *parts: Operand) -> Value:
    filled = [x for x, aval in zip(parts, eqn.inputs, strict=True) if aval.size]
    return graph.op("Concat", *map(graph.batched, filled), axis=eqn.params["dimension"] + 1)


def _stack(graph: Graph, eqn: Equation, *parts: Operand) -> Value:
    axis = eqn.params["axis"] + 1
    layers = [graph.op("Unsqueeze", graph.batched(x), [axis]) for x in parts]
    return graph.op("Concat", *layers, axis=axis)


def _unstack(graph: Graph, eqn: Equation, x: Value) -> list[Value]:
    return [graph.op("Gather", x, i, axis=eqn.params["axis"] + 1) for i in range(len(eqn.outputs))]


def _split(graph: Graph, eqn: Equation, x: Value) -> list[Value]:
    sizes = eqn.params["sizes"]
    axis = eqn.params["axis"] + 1
    return [
        graph.op("Slice", x, [end - size], [end], [axis])
        for size, end in zip(sizes, np.cumsum(sizes), strict=True)
    ]


def _slice(graph: Graph, eqn: Equation, x: Value) -> Value:
    starts = eqn.params["start_indices"]
    if not starts:
        return x
    axes = np.arange(len(starts)) + 1
    steps = eqn.params["strides"] or [1] * len(starts)
    return graph.op("Slice", x, ints(starts), ints(eqn.params["limit_indices"]), axes, ints(steps))


def _reverse(graph: Graph, eqn: Equation, x: Value) -> Value:
    shape = eqn.inputs[0].shape
    return _picked(graph, x, shape, np.flip(_places(shape), eqn.params["dimensions"]))


def _pad(graph: Graph, eqn: Equation, x: Operand, filler: Operand) -> Value:
    shape = eqn.inputs[0].shape
    return graph.batched(padded(graph, x, shape, filler, eqn.params["padding_config"]))


def _dynamic_slice(graph: Graph, eqn: Equation, x: Operand, *starts: Operand) -> Value:
    shape = eqn.inputs[0].shape
    sizes = eqn.params["slice_sizes"]
    if not any(isinstance(start, Value) for start in starts):
        (places,) = bind(eqn.traced, _places(shape), *starts)
        return _picked(graph, x, shape, np.asarray(places))
    first_window = _places(shape)[tuple(map(slice, sizes))]
    on_axes = {
        axis: graph.reshaped(graph.batched(start), [1] * len(shape))
        for axis, start in enumerate(starts)
    }
    return _windows(graph, eqn, x, first_window, on_axes)[0]


def _gather(graph: Graph, eqn: Equation, x: Operand, indices: Operand) -> Value:
    """An index out of range gives a filler in the mode "fill", and is clipped in the others."""
    source = eqn.inputs[0]
    is_filled = eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    filler = np.asarray(eqn.params["fill_value"], source.dtype) if is_filled else None
    if not isinstance(indices, Value):
        (places,) = bind(eqn.traced, _places(source.shape), indices, fill_value=source.size)
        return _picked(graph, x, source.shape, np.asarray(places), filler)

    index = eqn.inputs[1]
    numbers = eqn.params["dimension_numbers"]
    zeros = np.zeros(index.shape, index.dtype)
    (first_windows,) = bind(eqn.traced, _places(source.shape), zeros, fill_value=0)
    # One index serves a whole window, whose axes in the output are the `offset_dims`.
    spread = [1 if i in numbers.offset_dims else n for i, n in enumerate(first_windows.shape)]
    starts = {
        axis: graph.reshaped(graph.op("Gather", indices, column, axis=index.ndim), spread)
        for column, axis in enumerate(numbers.start_index_map)
    }
    found, is_inside = _windows(graph, eqn, x, np.asarray(first_windows), starts)
    if filler is None:
        return found
    return where(graph, is_inside, found, filler, source.dtype)


def _windows(
    graph: Graph, eqn: Equation, x: Operand, first_places: np.ndarray, starts: dict[int, Value]
) -> tuple[Value, Operand]:
    """Return the windows of `x` that begin at `starts`, and whether each lay inside `x`.

    A window that would stick out is moved back in. `first_places` are the flat places that the
    output has if all starts are 0.
    """
    shape = eqn.inputs[0].shape
    places = graph.batched(first_places)
    is_inside: Operand = np.array(True)
    for axis, start in starts.items():
        last_start = shape[axis] - eqn.params["slice_sizes"][axis]
        moved = graph.op("Where", graph.op("Less", start, 0), 0, start)
        moved = graph.op("Where", graph.op("Greater", moved, last_start), last_start, moved)
        is_inside = graph.op("And", is_inside, graph.op("Equal", moved, start))
        stride = math.prod(shape[axis + 1 :])
        places = graph.op("Add", places, graph.op("Mul", moved, stride))
    if not isinstance(x, Value):
        return graph.op("Gather", x.ravel(), places), is_inside
    flat = graph.reshaped(x, [math.prod(shape)])
    found = graph.op("GatherElements", flat, graph.reshaped(places, [first_places.size]), axis=1)
    return graph.reshaped(found, first_places.shape), is_inside


RULES: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "copy": _same,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "pad": _pad,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "stop_gradient": _same,
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
}
