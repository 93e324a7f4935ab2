"""Goes through the equations of a trace, and has each translated by the rule for its primitive."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn

from evojax_lab.accel.onnx_writer import arithmetic, indexing, reductions
from evojax_lab.accel.onnx_writer.graph import (
    Equation,
    Graph,
    Operand,
    Value,
    is_float,
    unsupported,
)
from evojax_lab.accel.replay import replay, scan_inputs

RULES = arithmetic.RULES | indexing.RULES | reductions.RULES

_MAX_UNROLLED = 1024
_INTEGERS = "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"
_DTYPES = "bool", "bfloat16", "float16", "float32", "float64", *_INTEGERS
# Each result of these is one of their operands, so it fits the type with no rounding or overflow.
_SELECTING = {"clamp", "max", "min", "reduce_max", "reduce_min", "select_n", *indexing.RULES}


def translate(graph: Graph, traced: ClosedJaxpr, args: Sequence[Operand]) -> list[Operand]:
    """Add the nodes that compute a trace, and return its outputs."""
    outputs = replay(traced, args, Value, functools.partial(_translated, graph))
    return list(map(_operand, outputs, traced.out_avals))


def _operand(x: Any, aval: ShapedArray) -> Operand:
    return x if isinstance(x, Value) else np.asarray(x, aval.dtype)


def _translated(graph: Graph, traced: JaxprEqn, inputs: list[object]) -> list[Operand]:
    name = traced.primitive.name
    if name not in RULES and name != "scan":
        raise unsupported(name)
    eqn = Equation(traced)
    for aval in (*eqn.inputs, *eqn.outputs):
        if aval.dtype.name not in _DTYPES:
            raise unsupported(f"the type {aval.dtype}", "Use float32 or int32")
    operands = list(map(_operand, inputs, eqn.inputs))
    if name == "scan":
        return _unrolled(graph, traced, operands)
    outputs = RULES[name](graph, eqn, *operands)
    if isinstance(outputs, Value):
        outputs = [outputs]
    return [_fitted(graph, name, x, aval) for x, aval in zip(outputs, eqn.outputs, strict=True)]


def _fitted(graph: Graph, primitive: str, x: Value, aval: ShapedArray) -> Operand:
    """Return what JAX's type makes of an output, which the model computed in a wider one."""
    if not aval.size:  # Later nodes could not tell the size of the batch from an empty array.
        return np.zeros(aval.shape, aval.dtype)
    if primitive in _SELECTING:
        return x
    if aval.dtype.name in _INTEGERS:
        return graph.narrowed(x, aval.dtype)
    if is_float(aval.dtype) and aval.dtype.itemsize < 4 and primitive != "convert_element_type":
        # XLA is free to round after each step or to keep more digits, so no file can match it.
        raise unsupported(f"arithmetic in {aval.dtype} ({primitive})", "Compute in float32")
    return x


def _unrolled(graph: Graph, eqn: JaxprEqn, operands: list[Operand]) -> list[Operand]:
    constants, carry, xs = scan_inputs(eqn, operands)
    length = eqn.params["length"]
    has_stacks = len(carry) < len(eqn.outvars)
    if length > _MAX_UNROLLED or has_stacks or any(isinstance(x, Value) for x in xs):
        raise unsupported("a scan that is long, or that reads or stacks what it computes")
    steps = reversed(range(length)) if eqn.params["reverse"] else range(length)
    for i in steps:
        carry = translate(graph, eqn.params["jaxpr"], [*constants, *carry, *(x[i] for x in xs)])
    return list(carry)
