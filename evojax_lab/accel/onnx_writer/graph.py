"""The nodes of an ONNX model, as they are collected.

Whatever follows from constants alone is computed now, and stays an array. Everything else is a
`Value`, which has one axis more than in the trace: the first, for a batch of inputs.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.typing import DTypeLike
from onnx import helper, numpy_helper


@dataclasses.dataclass(frozen=True)
class Value:
    """An input of the model, or the output of a node."""

    name: str


class Equation:
    """A step of a trace, with the shapes and types of its inputs and outputs."""

    def __init__(self, traced: JaxprEqn) -> None:
        self.traced = traced
        self.params = traced.params
        self.inputs = [cast(ShapedArray, x.aval) for x in traced.invars]
        self.outputs = [cast(ShapedArray, x.aval) for x in traced.outvars]

    @property
    def output(self) -> ShapedArray:
        return self.outputs[0]


Operand = Value | np.ndarray
# A rule takes the graph, an equation and its operands, and returns the output, or a list of them.
Rule = Callable[..., Value | list[Value]]


class Graph:
    """Collects nodes, and the constants that they read."""

    def __init__(self, first_input: str) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._batch_size = self.op("Shape", Value(first_input), end=1)

    def op(self, kind: str, *inputs: Operand | Sequence[int] | float, **attributes: Any) -> Value:
        """Add a node, and return its output."""
        names = [self._name_of(x) for x in inputs]
        output = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return Value(output)

    def batched(self, x: Operand) -> Value:
        """Return `x` with an axis for the batch, which a constant lacks."""
        if isinstance(x, Value):
            return x
        return self.op("Expand", x, self.op("Concat", self._batch_size, ints(x.shape), axis=0))

    def cast(self, x: Operand, dtype: DTypeLike) -> Value:
        """Return `x` in the type that the model holds `dtype` in."""
        return self.op("Cast", x, to=element_type(dtype))

    def narrowed(self, x: Value, dtype: DTypeLike) -> Value:
        """Return what `dtype` keeps of `x`: the low bits of an integer, or the nearest float."""
        narrow = self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        return self.cast(narrow, dtype)

    def reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        """Return `x` with `shape` after the axis of the batch."""
        return self.op("Reshape", x, [-1, *shape])

    def transposed(self, x: Value, order: Iterable[int]) -> Value:
        """Return `x` with the axes after that of the batch in `order`."""
        axes = [0, *(int(axis) + 1 for axis in order)]
        return x if axes == sorted(axes) else self.op("Transpose", x, perm=axes)

    def _name_of(self, x: Operand | Sequence[int] | float) -> str:
        if isinstance(x, Value):
            return x.name
        array = np.asarray(x)
        if array.dtype == np.float64:  # A huge bound, such as the largest float, must stay finite.
            largest = np.finfo(np.float32).max
            array = np.where(np.isinf(array), array, np.clip(array, -largest, largest))
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype(_held_as(array.dtype)), name))
        return name


def is_float(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def element_type(dtype: DTypeLike) -> int:
    """Return ONNX's number for the type that the model holds `dtype` in."""
    return helper.np_dtype_to_tensor_dtype(_held_as(dtype))


def _held_as(dtype: DTypeLike) -> np.dtype:
    """Runtimes implement most operations for bool, int64 and float32 alone."""
    if np.dtype(dtype) == bool:
        return np.dtype(bool)
    return np.dtype(np.float32 if is_float(dtype) else np.int64)


def ints(x: Sequence[int]) -> np.ndarray:
    """Return an array of int64, even for an empty sequence."""
    return np.array(x, np.int64)


def unsupported(what: str, fix: str = "Write that step with other operations") -> ValueError:
    return ValueError(
        f"The network or its observe function uses {what}, which cannot be exported to ONNX. "
        f"{fix}, or move it out of the policy and into the program that runs the file."
    )
