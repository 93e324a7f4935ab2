"""Rules for the operations that combine many numbers: sums, extremes, products and pooling."""

import functools
import string

import numpy as np
from jax.extend.core import JaxprEqn

from evojax_lab.accel.onnx_writer.arithmetic import extreme
from evojax_lab.accel.onnx_writer.graph import (
    Graph,
    Operand,
    Rule,
    Value,
    ints,
    is_float,
    unsupported,
)
from evojax_lab.accel.onnx_writer.indexing import padded

_MAX_CONVOLVED_AXES = 3


def _along(graph: Graph, eqn: JaxprEqn, kind: str, x: Value) -> Value:
    """Reduce `x` along the equation's axes."""
    axes = ints(eqn.params["axes"]) + 1
    return graph.op(kind, x, axes, keepdims=0, noop_with_empty_axes=1)


def _sum(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return _along(graph, eqn, "ReduceSum", x)


def _extreme(kind: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    dtype = eqn.invars[0].aval.dtype
    if dtype == np.bool_:
        return graph.cast(_along(graph, eqn, kind, graph.cast(x, float)), bool)
    found = _along(graph, eqn, kind, x)
    if not is_float(dtype):
        return found
    return graph.op("Where", _has_nan(graph, eqn, x), np.nan, found)  # Runtimes skip a NaN.


def _logical(kind: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    if eqn.invars[0].aval.dtype != np.bool_:
        raise unsupported(f"{eqn.primitive.name} on the bits of integers")
    return _extreme(kind, graph, eqn, x)


def _place_of_extreme(kind: str, graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    """Ties go to the first, in both. In JAX, the first NaN beats every number."""
    dtype = eqn.invars[0].aval.dtype
    axis = eqn.params["axes"][0] + 1
    if dtype == np.bool_:
        x = graph.cast(x, float)
    place = graph.op(kind, x, axis=axis, keepdims=0)
    if not is_float(dtype):
        return place
    first_nan = graph.op("ArgMax", graph.cast(graph.op("IsNaN", x), float), axis=axis, keepdims=0)
    return graph.op("Where", _has_nan(graph, eqn, x), first_nan, place)


def _has_nan(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    flags = graph.cast(graph.op("IsNaN", x), float)
    return graph.cast(_along(graph, eqn, "ReduceMax", flags), bool)


def _dot(graph: Graph, eqn: JaxprEqn, a: Operand, b: Operand) -> Value:
    dtype = eqn.outvars[0].aval.dtype
    if not is_float(dtype) and any(is_float(x.aval.dtype) for x in eqn.invars):
        raise unsupported("a product of floats whose result is an integer", "Cast them first")
    # The operands may be of other types than the result. ONNX does not multiply booleans.
    computed = float if is_float(dtype) else int
    left, right = (
        x if variable.aval.dtype == dtype != np.bool_ else graph.cast(x, computed)
        for x, variable in zip((a, b), eqn.invars, strict=True)
    )
    subscripts = _subscripts(eqn, a, b)
    summed, shared = (tuple(map(tuple, axes)) for axes in eqn.params["dimension_numbers"])
    is_by_matrix = not isinstance(b, Value) and b.ndim == 2 and shared == ((), ())
    if is_by_matrix and summed == ((eqn.invars[0].aval.ndim - 1,), (0,)):
        product = graph.op("MatMul", left, right)  # Every runtime has this, and few have Einsum.
    else:
        product = graph.op("Einsum", left, right, equation=subscripts)
    return graph.cast(product, bool) if dtype == np.bool_ else product


def _subscripts(eqn: JaxprEqn, a: Operand, b: Operand) -> str:
    """Return a product in the notation of `einsum`, where "a" is the axis of the batch."""
    summed, shared = eqn.params["dimension_numbers"]
    letters = iter(string.ascii_lowercase[1:])
    left, right = ([next(letters) for _ in x.aval.shape] for x in eqn.invars)
    for i, j in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
        right[j] = left[i]
    unpaired = [x for x in left + right if (x in left) != (x in right)]
    output = ["a", *(left[i] for i in shared[0]), *unpaired]
    for operand, axes in (a, left), (b, right):
        if isinstance(operand, Value):
            axes.insert(0, "a")
    return f"{''.join(left)},{''.join(right)}->{''.join(output)}"


def _convolve(graph: Graph, eqn: JaxprEqn, x: Operand, kernel: Operand) -> Value:
    """ONNX's `Conv` takes `[examples, features, *places]`, so the batch joins the examples."""
    params = eqn.params
    source = eqn.invars[0].aval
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
        padding = np.pad(np.column_stack([sides, gaps]), ((2, 0), (0, 0)))
        x = padded(graph, x, shape, np.zeros((), np.float32), padding.tolist())
        shape = tuple(shape + padding[:, :2].sum(axis=1) + padding[:, 2] * np.subtract(shape, 1))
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
    output_shape = [eqn.outvars[0].aval.shape[axis] for axis in output_order]
    return graph.transposed(graph.reshaped(convolved, output_shape), np.argsort(output_order))


def _pool(kind: str, graph: Graph, eqn: JaxprEqn, x: Operand) -> Value:
    """Combine shifted slices, an axis at a time. ONNX's own pooling loses NaN and -inf."""
    params = eqn.params
    source = eqn.invars[0].aval
    padding = [
        (before, after, dilation - 1)
        for (before, after), dilation in zip(
            params["padding"], params["base_dilation"], strict=True
        )
    ]
    x = padded(graph, x, source.shape, _neutral(kind, source.dtype), padding)
    for axis, count in enumerate(eqn.outvars[0].aval.shape):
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
