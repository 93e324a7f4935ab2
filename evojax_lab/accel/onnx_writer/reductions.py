"""Rules for the operations that combine many numbers: sums, extremes, products and pooling."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from evojax_lab.accel.onnx_writer.arithmetic import extreme
from evojax_lab.accel.onnx_writer.graph import (
    Equation,
    Graph,
    Operand,
    Rule,
    Value,
    ints,
    is_float,
    unsupported,
)
from evojax_lab.accel.onnx_writer.indexing import Shape, padded

_MAX_CONVOLVED_AXES = 3


def _along(graph: Graph, eqn: Equation, kind: str, x: Value) -> Value:
    """Reduce `x` along the equation's axes."""
    axes = ints(eqn.params["axes"]) + 1
    return graph.op(kind, x, axes, keepdims=0, noop_with_empty_axes=1)


def _sum(graph: Graph, eqn: Equation, x: Value) -> Value:
    return _along(graph, eqn, "ReduceSum", x)


def _extreme(kind: str, graph: Graph, eqn: Equation, x: Value) -> Value:
    dtype = eqn.inputs[0].dtype
    if dtype == np.bool_:
        return graph.cast(_along(graph, eqn, kind, graph.cast(x, float)), bool)
    found = _along(graph, eqn, kind, x)
    if not is_float(dtype):
        return found
    return graph.op("Where", _has_nan(graph, eqn, x), np.nan, found)  # Runtimes skip a NaN.


def _logical(kind: str, graph: Graph, eqn: Equation, x: Value) -> Value:
    if eqn.inputs[0].dtype != np.bool_:
        raise unsupported(f"{eqn.traced.primitive.name} on the bits of integers")
    return _extreme(kind, graph, eqn, x)


def _place_of_extreme(kind: str, graph: Graph, eqn: Equation, x: Value) -> Value:
    """Ties go to the first, in both. In JAX, the first NaN beats every number."""
    dtype = eqn.inputs[0].dtype
    axis = eqn.params["axes"][0] + 1
    if dtype == np.bool_:
        x = graph.cast(x, float)
    place = graph.op(kind, x, axis=axis, keepdims=0)
    if not is_float(dtype):
        return place
    first_nan = graph.op("ArgMax", graph.cast(graph.op("IsNaN", x), float), axis=axis, keepdims=0)
    return graph.op("Where", _has_nan(graph, eqn, x), first_nan, place)


def _has_nan(graph: Graph, eqn: Equation, x: Value) -> Value:
    flags = graph.cast(graph.op("IsNaN", x), float)
    return graph.cast(_along(graph, eqn, "ReduceMax", flags), bool)


def _dot(graph: Graph, eqn: Equation, a: Operand, b: Operand) -> Value:
    """Use `MatMul`. Few runtimes have `Einsum`, and onnxruntime's crashes on an empty batch."""
    dtype = eqn.output.dtype
    if not is_float(dtype) and any(is_float(x.dtype) for x in eqn.inputs):
        raise unsupported("a product of floats whose result is an integer", "Cast them first")
    (left_summed, right_summed), (left_shared, right_shared) = eqn.params["dimension_numbers"]
    left_type, right_type = eqn.inputs
    left_kept = [i for i in range(left_type.ndim) if i not in (*left_summed, *left_shared)]
    right_kept = [i for i in range(right_type.ndim) if i not in (*right_summed, *right_shared)]
    left_groups = [left_shared, left_kept, left_summed]
    right_groups = [right_shared, right_summed, right_kept]
    if not left_shared:  # Runtimes are fastest with plain matrices.
        del left_groups[0], right_groups[0]
    left = _merged(graph, a, left_type.shape, left_groups)
    right = _merged(graph, b, right_type.shape, right_groups)
    # The operands may be of other types than the result, and ONNX does not multiply booleans.
    computed = float if is_float(dtype) else int
    product = graph.op("MatMul", graph.cast(left, computed), graph.cast(right, computed))
    return graph.cast(graph.reshaped(product, eqn.output.shape), dtype)


def _merged(graph: Graph, x: Operand, shape: Shape, groups: list[Sequence[int]]) -> Operand:
    """Return `x`, which has `shape`, with one axis for each group of its axes."""
    order = [axis for group in groups for axis in group]
    sizes = [math.prod(shape[axis] for axis in group) for group in groups]
    if isinstance(x, Value):
        return graph.reshaped(graph.transposed(x, order), sizes)
    return x.transpose(order).reshape(sizes)


def _convolve(graph: Graph, eqn: Equation, x: Operand, kernel: Operand) -> Value:
    """ONNX's `Conv` takes `[examples, features, *places]`, so the batch joins the examples."""
    params = eqn.params
    source = eqn.inputs[0]
    if isinstance(kernel, Value):
        raise unsupported("a convolution whose kernel depends on the observation")
    if not is_float(source.dtype):
        raise unsupported("a convolution of integers", "Cast them to float32 first")
    if params["batch_group_count"] > 1 or not 0 < source.ndim - 2 <= _MAX_CONVOLVED_AXES:
        raise unsupported("a convolution over groups of examples, or not along 1 to 3 axes")
    input_order, kernel_order, output_order = params["dimension_numbers"]
    shape = tuple(source.shape[axis] for axis in input_order)
    x = graph.transposed(graph.batched(x), input_order)

    sides = np.array(params["padding"])
    gaps = np.array(params["lhs_dilation"]) - 1
    if gaps.any() or sides.min() < 0:  # `Conv` cannot pad like this, as a transposed one needs.
        padding = [(0, 0, 0), (0, 0, 0)]  # for the examples and the features
        padding += [(*side, gap) for side, gap in zip(params["padding"], gaps, strict=True)]
        x = padded(graph, x, shape, np.zeros((), np.float32), padding)
        shape = tuple(
            before + size + after + gap * (size - 1)
            for size, (before, after, gap) in zip(shape, padding, strict=True)
        )
        sides = np.zeros_like(sides)

    convolved = graph.op(
        "Conv",
        graph.op("Reshape", x, [-1, *shape[1:]]),
        kernel.transpose(kernel_order),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        pads=sides.T.ravel().tolist(),
        group=params["feature_group_count"],
    )
    output_shape = [eqn.output.shape[axis] for axis in output_order]
    return graph.transposed(graph.reshaped(convolved, output_shape), np.argsort(output_order))


def _pool(kind: str, graph: Graph, eqn: Equation, x: Operand) -> Value:
    """Combine shifted slices, an axis at a time. ONNX's own pooling loses NaN and -inf."""
    params = eqn.params
    source = eqn.inputs[0]
    padding = [
        (before, after, dilation - 1)
        for (before, after), dilation in zip(
            params["padding"], params["base_dilation"], strict=True
        )
    ]
    x = padded(graph, x, source.shape, _neutral(kind, source.dtype), padding)
    for axis, count in enumerate(eqn.output.shape):
        stride = params["window_strides"][axis]
        starts = np.arange(params["window_dimensions"][axis]) * params["window_dilation"][axis]
        if len(starts) == stride == 1:
            continue
        length = (count - 1) * stride + 1
        x, *others = [graph.op("Slice", x, [i], [i + length], [axis + 1], [stride]) for i in starts]
        for other in others:
            if kind == "Add":
                x = graph.op(kind, x, other)
            else:
                x = extreme(graph, kind, x, other, source.dtype)
    return graph.batched(x)


def _neutral(kind: str, dtype: np.dtype) -> np.ndarray:
    """Return the number that changes no result of the operator `kind`."""
    if kind == "Add":
        return np.zeros((), dtype)
    if dtype == np.bool_:
        return np.array(kind == "Min")
    if is_float(dtype):
        return np.array(np.inf if kind == "Min" else -np.inf)
    return np.array(np.iinfo(dtype).max if kind == "Min" else np.iinfo(dtype).min)


RULES: dict[str, Rule] = {
    "argmax": functools.partial(_place_of_extreme, "ArgMax"),
    "argmin": functools.partial(_place_of_extreme, "ArgMin"),
    "conv_general_dilated": _convolve,
    "dot_general": _dot,
    "reduce_and": functools.partial(_logical, "ReduceMin"),
    "reduce_max": functools.partial(_extreme, "ReduceMax"),
    "reduce_min": functools.partial(_extreme, "ReduceMin"),
    "reduce_or": functools.partial(_logical, "ReduceMax"),
    "reduce_sum": _sum,
    "reduce_window_max": functools.partial(_pool, "Max"),
    "reduce_window_min": functools.partial(_pool, "Min"),
    "reduce_window_sum": functools.partial(_pool, "Add"),
}
