"""Translates the equations of a trace into ONNX nodes.

Whatever follows from constants alone is computed now. Every other value gets a first axis, for a
batch of inputs.
"""

import dataclasses
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from evojax_lab.accel.internals import bind
from evojax_lab.accel.replay import replay, scan_inputs

_MAX_UNROLLED = 1024
_ARITHMETIC = "abs", "add", "ceil", "div", "floor", "max", "min", "mul", "neg", "pow", "sign", "sub"
_FUNCTIONS, _LOGIC = ("cos", "erf", "exp", "log", "sin", "sqrt", "tanh"), ("and", "not", "or")
_ELEMENTWISE = {
    **{x: x.capitalize() for x in (*_ARITHMETIC, *_FUNCTIONS, *_LOGIC)},
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
    "copy": "Identity",
    "stop_gradient": "Identity",
}
_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_and": "ReduceMin",
}


@dataclasses.dataclass(frozen=True)
class Value:
    name: str


def _dtype(dtype: Any) -> np.dtype:
    """Runtimes do most operations on these alone."""
    return np.dtype({"b": bool, "i": np.int64, "u": np.int64}.get(np.dtype(dtype).kind, np.float32))


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(_dtype(dtype))


class Graph:
    """Collects nodes. The method `_of_pad` translates the primitive `pad`, and so on."""

    def __init__(self, first_input: str) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._batch = self.op("Shape", Value(first_input), end=1)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        names, output = [self._named(x) for x in inputs], f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], **attributes))
        return Value(output)

    def batched(self, x: Any) -> Value:
        if isinstance(x, Value):
            return x
        return self.op("Expand", x, self.op("Concat", self._batch, _ints(np.shape(x)), axis=0))

    def translate(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        outputs = zip(self._nodes_for(eqn, inputs), eqn.outvars, strict=True)
        return [self._wrapped(x, var.aval.dtype) for x, var in outputs]

    def _wrapped(self, x: Any, dtype: np.dtype) -> Any:
        """Have a narrow or unsigned integer overflow, as it does in JAX."""
        if dtype.kind not in "iu" or dtype == np.int32 or not isinstance(x, Value):
            return x
        return self._cast(self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype)), np.int64)

    def _nodes_for(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
        dtypes = [x.aval.dtype for x in eqn.invars]
        inputs = [
            x if isinstance(x, Value) else np.asarray(x, y)
            for x, y in zip(inputs, dtypes, strict=True)
        ]
        if name == "scan":
            return self._scan(eqn, inputs)
        if name == "split":
            sizes, axis = eqn.params["sizes"], eqn.params["axis"]
            starts = np.cumsum([0, *sizes])
            return [
                self.op("Slice", inputs[0], [a], [a + n], [axis + 1])
                for a, n in zip(starts, sizes, strict=False)
            ]
        if name in _REDUCTIONS:
            x = self._cast(inputs[0], np.int64) if dtypes[0].kind == "b" else inputs[0]
            axes = _ints(eqn.params["axes"]) + 1
            x = self.op(_REDUCTIONS[name], x, axes, keepdims=0, noop_with_empty_axes=1)
            return [self._cast(x, eqn.outvars[0].aval.dtype)]
        if (
            name in ("reshape", "squeeze")
            and eqn.params.get("dimensions" if name == "reshape" else "") is None
        ):
            return [self._reshaped(inputs[0], shape)]
        is_bitwise = name in _LOGIC and dtypes[0].kind != "b"
        method: Callable[..., Any] | None = getattr(self, f"_of_{name}", None)
        if name in _ELEMENTWISE and not is_bitwise:
            return [self.op(_ELEMENTWISE[name], *self._aligned(eqn, inputs))]
        if method is None:
            raise _unsupported(name)
        return [method(eqn, *inputs, **eqn.params)]

    def _named(self, x: Any) -> str:
        if isinstance(x, Value):
            return x.name
        array, name = np.asarray(x), f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype(_dtype(array.dtype)), name))
        return name

    def _cast(self, x: Any, dtype: Any) -> Value:
        return self.op("Cast", x, to=element_type(dtype))

    def _reshaped(self, x: Value, shape: Sequence[int]) -> Value:
        return self.op("Reshape", x, [-1, *shape])

    def _aligned(self, eqn: Any, inputs: Sequence[Any]) -> list[Any]:
        """A scalar broadcasts in JAX, but with an axis for the batch it would meet the last one."""
        rank = eqn.outvars[0].aval.ndim
        return [
            self._reshaped(x, [1] * rank) if isinstance(x, Value) and var.aval.ndim < rank else x
            for x, var in zip(inputs, eqn.invars, strict=True)
        ]

    def _scan(self, eqn: Any, inputs: list[Any]) -> list[Any]:
        constants, carry, xs = scan_inputs(eqn, inputs)
        length, has_stacks = eqn.params["length"], len(carry) < len(eqn.outvars)
        if length > _MAX_UNROLLED or has_stacks or any(isinstance(x, Value) for x in xs):
            raise _unsupported("a scan that is long, or that reads or stacks what it computes")
        for i in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            args = [*constants, *carry, *(x[i] for x in xs)]
            carry = replay(eqn.params["jaxpr"], args, Value, self.translate)
        return list(carry)

    def _of_convert_element_type(self, eqn: Any, x: Any, *, new_dtype: Any, **_: Any) -> Value:
        return self._cast(x, new_dtype)

    def _of_ne(self, eqn: Any, *inputs: Any) -> Value:
        return self.op("Not", self.op("Equal", *self._aligned(eqn, inputs)))

    def _of_integer_pow(self, eqn: Any, x: Any, *, y: int) -> Value:
        return self.op("Pow", x, y)

    def _of_square(self, eqn: Any, x: Any) -> Value:
        return self.op("Mul", x, x)

    def _of_rsqrt(self, eqn: Any, x: Any, **_: Any) -> Value:
        return self.op("Reciprocal", self.op("Sqrt", x))

    def _of_log1p(self, eqn: Any, x: Any, **_: Any) -> Value:
        return self.op("Log", self.op("Add", x, 1.0))

    def _of_expm1(self, eqn: Any, x: Any, **_: Any) -> Value:
        return self.op("Sub", self.op("Exp", x), 1.0)

    def _of_select_n(self, eqn: Any, *inputs: Any) -> Value:
        if eqn.invars[0].aval.dtype.kind != "b":
            raise _unsupported("a selection among more than two")
        which, if_false, if_true = self._aligned(eqn, inputs)
        if eqn.outvars[0].aval.dtype.kind == "b":
            if_false, if_true = (self._cast(x, np.int64) for x in (if_false, if_true))
        chosen = self.op("Where", which, self.batched(if_true), if_false)
        return self._cast(chosen, eqn.outvars[0].aval.dtype)

    def _of_broadcast_in_dim(
        self, eqn: Any, x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any
    ) -> Value:
        sizes = dict(zip(broadcast_dimensions, eqn.invars[0].aval.shape, strict=True))
        return self.op(
            "Expand", self._reshaped(x, [sizes.get(i, 1) for i in range(len(shape))]), [1, *shape]
        )

    def _of_transpose(self, eqn: Any, x: Any, *, permutation: Any) -> Value:
        return self.op("Transpose", x, perm=[0, *(i + 1 for i in permutation)])

    def _of_concatenate(self, eqn: Any, *inputs: Any, dimension: int) -> Value:
        return self.op("Concat", *map(self.batched, inputs), axis=dimension + 1)

    def _of_stack(self, eqn: Any, *inputs: Any, axis: int) -> Value:
        parts = [self.op("Unsqueeze", self.batched(x), [axis + 1]) for x in inputs]
        return self.op("Concat", *parts, axis=axis + 1)

    def _of_slice(
        self, eqn: Any, x: Any, *, start_indices: Any, limit_indices: Any, strides: Any
    ) -> Value:
        axes, steps = np.arange(len(start_indices)) + 1, strides or [1] * len(start_indices)
        return self.op("Slice", x, *map(_ints, (start_indices, limit_indices, axes, steps)))

    def _of_dynamic_slice(self, eqn: Any, x: Any, *indices: Any, **_: Any) -> Value:
        """Indices that are known pick the same numbers each time, whatever the primitive."""
        if any(isinstance(i, Value) for i in indices):
            raise _unsupported("an index that depends on the observation")
        aval = eqn.invars[0].aval
        places = np.arange(aval.size, dtype=np.int32).reshape(aval.shape)
        (picked,) = bind(eqn, places, *indices)
        return self.op("Gather", self._reshaped(x, [aval.size]), np.asarray(picked), axis=1)

    _of_rev = _of_dynamic_slice

    def _of_gather(self, eqn: Any, x: Any, indices: Any, **_: Any) -> Value:
        if isinstance(x, Value):
            return self._of_dynamic_slice(eqn, x, indices)
        numbers, shape = eqn.params["dimension_numbers"], eqn.outvars[0].aval.shape
        if numbers.start_index_map != (0,) or eqn.params["slice_sizes"] != (1, *x.shape[1:]):
            raise _unsupported("an index that depends on the observation, other than of a row")
        return self._reshaped(self.op("Gather", x, indices), shape)

    def _of_pad(self, eqn: Any, x: Any, value: Any, *, padding_config: Any) -> Value:
        low, high, between = zip(*padding_config, strict=True)
        if any(between) or isinstance(value, Value):
            raise _unsupported("padding between numbers")
        return self.op("Pad", x, [0, *low, 0, *high], value)

    def _of_argmax(self, eqn: Any, x: Any, *, axes: Any, **_: Any) -> Value:
        return self.op("ArgMax", x, axis=axes[0] + 1, keepdims=0)

    def _of_dot_general(
        self, eqn: Any, a: Any, b: Any, *, dimension_numbers: Any, **_: Any
    ) -> Value:
        (summed, shared), letters = dimension_numbers, iter(string.ascii_lowercase[1:])
        left, right = ([next(letters) for _ in x.aval.shape] for x in eqn.invars)
        if (
            isinstance(a, Value)
            and not isinstance(b, Value)
            and b.ndim == 2
            and tuple(map(tuple, (*summed, *shared))) == ((len(left) - 1,), (0,), (), ())
        ):
            return self.op("MatMul", a, b)  # Every runtime has this, and few have Einsum.
        for i, j in (*zip(*summed, strict=True), *zip(*shared, strict=True)):
            right[j] = left[i]
        kept = [left[i] for i in shared[0]] + [
            x for x in left + right if (x in left) != (x in right)
        ]
        left_text, right_text = (
            "a" * isinstance(x, Value) + "".join(y) for x, y in ((a, left), (b, right))
        )
        return self.op("Einsum", a, b, equation=f"{left_text},{right_text}->a{''.join(kept)}")

    def _of_reduce_window_max(self, eqn: Any, x: Any, **params: Any) -> Value:
        shape, window = eqn.invars[0].aval.shape, params["window_dimensions"]
        axes = [i for i, size in enumerate(window) if size > 1]
        others = [i for i in range(len(shape)) if i not in axes]
        is_plain = all(
            x == 1
            for x in (
                *params["base_dilation"],
                *params["window_dilation"],
                *(params["window_strides"][i] for i in others),
            )
        )
        if not is_plain or not 0 < len(axes) <= 3:
            raise _unsupported("this kind of pooling")
        order, pads = [0, *(i + 1 for i in others + axes)], np.array(params["padding"])[axes].T
        x = self.op(
            "Reshape", self.op("Transpose", x, perm=order), [-1, 1, *(shape[i] for i in axes)]
        )
        x = self.op(
            "MaxPool",
            x,
            kernel_shape=[window[i] for i in axes],
            strides=[params["window_strides"][i] for i in axes],
            pads=pads.ravel().tolist(),
        )
        x = self._reshaped(x, [eqn.outvars[0].aval.shape[i] for i in others + axes])
        return self.op("Transpose", x, perm=np.argsort(order).tolist())


def _ints(x: Any) -> np.ndarray:
    return np.array(x, np.int64)


def _unsupported(what: str) -> ValueError:
    return ValueError(
        f"The network or its observe function uses {what}, which cannot be exported. The built-in "
        "networks all can. For another, try the package jax2onnx on the solution."
    )
