"""Rules for the operations that take each number by itself.

Where ONNX leaves a result open or defines another than JAX's, a rule spells out JAX's.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from jax import lax

from evojax_lab.accel.onnx_writer.graph import (
    Equation,
    Graph,
    Operand,
    Rule,
    Value,
    is_float,
    unsupported,
)

# The primitives that mean the same as one operator.
_OPERATORS = {
    "abs": "Abs",
    "add": "Add",
    "ceil": "Ceil",
    "cos": "Cos",
    "erf": "Erf",
    "exp": "Exp",
    "floor": "Floor",
    "log": "Log",
    "mul": "Mul",
    "neg": "Neg",
    "pow": "Pow",
    "sign": "Sign",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_COMPARISONS = {
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
}
_LOGIC = {"and": "And", "not": "Not", "or": "Or", "xor": "Xor"}
_ERFC_TAIL = 2.0  # Beyond this, 1 - erf(x) has fewer than five right digits.
_ERFC_TERMS = 12


def where(
    graph: Graph, which: Operand, if_true: Operand, if_false: Operand, dtype: np.dtype
) -> Value:
    """Return `jnp.where`. Runtimes do not select among booleans."""
    if dtype != np.bool_:
        return graph.op("Where", which, if_true, if_false)
    chosen = graph.op("Where", which, graph.cast(if_true, int), graph.cast(if_false, int))
    return graph.cast(chosen, bool)


def extreme(graph: Graph, kind: str, a: Operand, b: Operand, dtype: np.dtype) -> Value:
    """Return the `"Max"` or the `"Min"` of `a` and `b`."""
    if dtype == np.bool_:
        return graph.op("Or" if kind == "Max" else "And", a, b)
    return graph.op(kind, a, b)


def _operator(kind: str, graph: Graph, eqn: Equation, *inputs: Operand) -> Value:
    return graph.op(kind, *inputs)


def _compare(kind: str, graph: Graph, eqn: Equation, a: Operand, b: Operand) -> Value:
    if _dtype(eqn) == np.bool_:  # ONNX does not order booleans.
        return graph.op(kind, graph.cast(a, int), graph.cast(b, int))
    return graph.op(kind, a, b)


def _not_equal(graph: Graph, eqn: Equation, a: Operand, b: Operand) -> Value:
    return graph.op("Not", graph.op("Equal", a, b))


def _logic(kind: str, graph: Graph, eqn: Equation, *inputs: Operand) -> Value:
    return graph.op(kind if _dtype(eqn) == np.bool_ else f"Bitwise{kind}", *inputs)


def _extreme(kind: str, graph: Graph, eqn: Equation, a: Operand, b: Operand) -> Value:
    return extreme(graph, kind, a, b, _dtype(eqn))


def _clamp(graph: Graph, eqn: Equation, low: Operand, x: Operand, high: Operand) -> Value:
    raised = extreme(graph, "Max", x, low, _dtype(eqn))
    return extreme(graph, "Min", raised, high, _dtype(eqn))


def _select(graph: Graph, eqn: Equation, which: Operand, *cases: Operand) -> Value:
    if _dtype(eqn) != np.bool_ or len(cases) != 2:
        raise unsupported("a selection by an integer", "Use jnp.where")
    return where(graph, which, cases[1], cases[0], eqn.output.dtype)


def _divide(graph: Graph, eqn: Equation, a: Operand, b: Operand) -> Value:
    if is_float(_dtype(eqn)):
        return graph.op("Div", a, b)
    # An integer divided by 0 is -1 in XLA. In a runtime that can end the process, and so can the
    # smallest integer divided by -1. So neither divisor may reach `Div`.
    is_zero = graph.op("Equal", b, 0)
    is_minus_one = graph.op("Equal", b, -1)
    divisor = graph.op("Where", graph.op("Or", is_zero, is_minus_one), 1, b)
    quotient = graph.op("Where", is_minus_one, graph.op("Neg", a), graph.op("Div", a, divisor))
    return graph.op("Where", is_zero, -1, quotient)


def _remainder(graph: Graph, eqn: Equation, a: Operand, b: Operand) -> Value:
    if is_float(_dtype(eqn)):
        return graph.op("Mod", a, b, fmod=1)
    return graph.op("Sub", a, graph.op("Mul", b, _divide(graph, eqn, a, b)))


def _integer_power(graph: Graph, eqn: Equation, x: Value) -> Value:
    """Multiply, as XLA does. `Pow` takes integers through floats, and so loses their low bits."""
    exponent = eqn.params["y"]
    power = graph.batched(np.ones(eqn.output.shape, _dtype(eqn)))
    for bit in f"{abs(exponent):b}":
        power = graph.op("Mul", power, power)
        if bit == "1":
            power = graph.op("Mul", power, x)
    return graph.op("Reciprocal", power) if exponent < 0 else power


def _square(graph: Graph, eqn: Equation, x: Value) -> Value:
    return graph.op("Mul", x, x)


def _rsqrt(graph: Graph, eqn: Equation, x: Value) -> Value:
    return graph.op("Reciprocal", graph.op("Sqrt", x))


def _logistic(graph: Graph, eqn: Equation, x: Value) -> Value:
    """onnxruntime's `Sigmoid` gives 0 for small values, whose logarithm a loss may take."""
    return graph.op("Reciprocal", graph.op("Add", graph.op("Exp", graph.op("Neg", x)), 1.0))


def _log1p(graph: Graph, eqn: Equation, x: Value) -> Value:
    """The sum `1 + x` drops the digits of a small `x`. The factor `x / (sum - 1)` mends that."""
    total = graph.op("Add", x, 1.0)
    return _restored(graph, x, graph.op("Log", total), seen=graph.op("Sub", total, 1.0))


def _expm1(graph: Graph, eqn: Equation, x: Value) -> Value:
    """Near 1, `exp(x)` drops the digits of `x`. The factor `x / log(exp(x))` mends that."""
    power = graph.op("Exp", x)
    return _restored(graph, x, graph.op("Sub", power, 1.0), seen=graph.op("Log", power))


def _restored(graph: Graph, x: Value, result: Value, seen: Value) -> Value:
    """Correct the `result` of a function that is near `x` at 0, for which `x` became `seen`."""
    scaled = graph.op("Mul", result, graph.op("Div", x, seen))
    near_zero = graph.op("Where", graph.op("Equal", seen, 0.0), x, scaled)
    return graph.op("Where", graph.op("Less", graph.op("Abs", x), 0.5), near_zero, result)


def _erfc(graph: Graph, eqn: Equation, x: Value) -> Value:
    """In the tail, where `1 - erf(x)` cancels, use Laplace's continued fraction."""
    fraction = x
    for term in range(_ERFC_TERMS, 0, -1):
        fraction = graph.op("Add", x, graph.op("Div", term / 2, fraction))
    bell = graph.op("Exp", graph.op("Neg", graph.op("Mul", x, x)))
    tail = graph.op("Div", bell, graph.op("Mul", fraction, math.sqrt(math.pi)))
    middle = graph.op("Sub", 1.0, graph.op("Erf", x))
    return graph.op("Where", graph.op("Greater", x, _ERFC_TAIL), tail, middle)


def _round(graph: Graph, eqn: Equation, x: Value) -> Value:
    even = graph.op("Round", x)
    if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return even
    is_tie = graph.op("Equal", graph.op("Abs", graph.op("Sub", x, even)), 0.5)
    away = graph.op("Add", x, graph.op("Mul", graph.op("Sign", x), 0.5))
    return graph.op("Where", is_tie, away, even)


def _is_finite(graph: Graph, eqn: Equation, x: Value) -> Value:
    return graph.op("Less", graph.op("Abs", x), math.inf)


def _convert(graph: Graph, eqn: Equation, x: Value) -> Value:
    dtype = eqn.params["new_dtype"]
    if is_float(_dtype(eqn)) and dtype.kind in "iu":
        return _saturated(graph, x, np.iinfo(dtype))
    x = graph.cast(x, dtype)
    return graph.narrowed(x, dtype) if is_float(dtype) and dtype.itemsize < 4 else x


def _saturated(graph: Graph, x: Value, limits: np.iinfo) -> Value:
    """Return floats as integers: NaN is 0, and a number out of range is the nearest limit."""
    # Both bounds are 0 or a power of 2, which float32 holds exactly.
    is_above_low = graph.op("Greater", x, float(limits.min))
    is_high = graph.op("GreaterOrEqual", x, float(limits.max + 1))
    is_inside = graph.op("And", is_above_low, graph.op("Not", is_high))
    whole = graph.cast(graph.op("Where", is_inside, x, 0.0), int)
    whole = graph.op("Where", is_high, limits.max, whole)
    return graph.op("Where", graph.op("LessOrEqual", x, float(limits.min)), limits.min, whole)


def _dtype(eqn: Equation) -> np.dtype:
    """Return the type of an equation's first operand."""
    return eqn.inputs[0].dtype


def _broadcasting(rule: Callable[..., Value]) -> Rule:
    """A scalar broadcasts in JAX. In ONNX, its axis for the batch would meet the others' last."""

    def with_aligned_operands(graph: Graph, eqn: Equation, *inputs: Operand) -> Value:
        rank = eqn.output.ndim
        aligned = []
        for x, aval in zip(inputs, eqn.inputs, strict=True):
            if isinstance(x, Value) and aval.ndim < rank:
                x = graph.reshaped(x, [1] * rank)
            aligned.append(x)
        return rule(graph, eqn, *aligned)

    return with_aligned_operands


_RULES: dict[str, Callable[..., Value]] = {
    **{name: functools.partial(_operator, kind) for name, kind in _OPERATORS.items()},
    **{name: functools.partial(_compare, kind) for name, kind in _COMPARISONS.items()},
    **{name: functools.partial(_logic, kind) for name, kind in _LOGIC.items()},
    "clamp": _clamp,
    "convert_element_type": _convert,
    "div": _divide,
    "erfc": _erfc,
    "expm1": _expm1,
    "integer_pow": _integer_power,
    "is_finite": _is_finite,
    "log1p": _log1p,
    "logistic": _logistic,
    "max": functools.partial(_extreme, "Max"),
    "min": functools.partial(_extreme, "Min"),
    "ne": _not_equal,
    "rem": _remainder,
    "round": _round,
    "rsqrt": _rsqrt,
    "select_n": _select,
    "square": _square,
}
RULES = {name: _broadcasting(rule) for name, rule in _RULES.items()}
