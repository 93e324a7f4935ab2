"""Arithmetic on single numbers, recorded in the few operations that Mosaic GPU gets right.

Each of JAX's elementwise primitives is spelled in those. Where XLA defines a result that LLVM
leaves undefined, as for a division by zero or a shift by 32, it is spelled out too.
"""

import itertools
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

F32, I32, U32, BOOL = DTYPES = tuple(map(np.dtype, ("float32", "int32", "uint32", "bool")))

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in (*_COMPARISONS, "add", "sub", "mul", "neg")},
    **{f"bitwise_{name}": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    "max": np.maximum,
    "min": np.minimum,
    "abs": np.abs,
}
_serial = itertools.count()


class Scalar:
    """The result of `lax.<name>(*args)`, or an `"input"` or a `"constant"`, which has a `value`."""

    __slots__ = "args", "dtype", "name", "serial", "value"

    def __init__(self, name: str, dtype: np.dtype, *args: "Scalar", value: Any = None) -> None:
        self.name = name
        self.dtype = dtype
        self.args = args
        self.value = value
        self.serial = next(_serial)

    def __add__(self, other: Any) -> "Scalar":
        return apply("add", self, other)

    def __sub__(self, other: Any) -> "Scalar":
        return apply("sub", self, other)

    def __mul__(self, other: Any) -> "Scalar":
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> "Scalar":
        return apply("div", self, other)

    def __and__(self, other: Any) -> "Scalar":
        return apply("bitwise_and", self, other)

    def __or__(self, other: Any) -> "Scalar":
        return apply("bitwise_or", self, other)

    def __xor__(self, other: Any) -> "Scalar":
        return apply("bitwise_xor", self, other)

    def __lt__(self, other: Any) -> "Scalar":
        return apply("lt", self, other)

    def __gt__(self, other: Any) -> "Scalar":
        return apply("gt", self, other)

    def __neg__(self) -> "Scalar":
        return apply("neg", self)

    def __abs__(self) -> "Scalar":
        return apply("abs", self)

    def equals(self, other: Any) -> "Scalar":
        return apply("eq", self, other)


def constant(value: Any, dtype: np.dtype) -> Scalar:
    return Scalar("constant", dtype, value=np.asarray(value).astype(dtype)[()])


def apply(name: str, *operands: Any) -> Scalar:
    """Record an operation on scalars and Python numbers, or do it now if all are constants."""
    args = _alike(operands)
    if args[0].dtype == BOOL and not name.startswith("bitwise"):
        return convert(apply(name, *(convert(x, I32) for x in args)), BOOL)
    dtype = BOOL if name in _COMPARISONS else args[0].dtype
    if name in _FOLDS and all(x.name == "constant" for x in args):
        with np.errstate(all="ignore"):
            return constant(_FOLDS[name](*(x.value for x in args)), dtype)
    return Scalar(name, dtype, *args)


def where(condition: Scalar, *cases: Any) -> Scalar:
    yes, no = _alike(cases)
    if condition.name == "constant":
        return yes if condition.value else no
    if yes.dtype == BOOL:
        return (condition & yes) | ((condition ^ True) & no)
    return yes if yes is no else Scalar("select", yes.dtype, condition, yes, no)


def choose(index: Scalar, *cases: Scalar) -> Scalar:
    """Return `cases[index]`, or the nearest case if there is none."""
    if index.dtype == BOOL:
        return where(index, cases[-1], cases[0])
    chosen = cases[0]
    for i, case in enumerate(cases[1:]):
        chosen = where(index > i, case, chosen)
    return chosen


def convert(x: Scalar, dtype: np.dtype) -> Scalar:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return apply("ne", x, 0)
    if x.dtype == BOOL:
        return where(x, constant(1, dtype), 0)
    if x.dtype != F32 and x.name == "constant":
        return constant(x.value, dtype)
    cast = Scalar("convert_element_type", dtype, x)
    if x.dtype != F32:
        return cast
    low = np.iinfo(dtype).min
    high = np.iinfo(dtype).max
    inside = where(x > low, cast, where(x.equals(x), constant(low, dtype), 0))
    return where(apply("ge", x, high + 1), high, inside)


def bitcast(x: Scalar, dtype: np.dtype) -> Scalar:
    if (x.dtype == F32) == (dtype == F32):  # Mosaic's own would keep an integer's signedness.
        return convert(x, dtype)
    if x.name == "constant":
        return constant(x.value.view(dtype), dtype)
    return Scalar("bitcast_convert_type", dtype, x)


def threefry(key: Any, count: Scalar) -> list[Scalar]:
    """Return the two words of Threefry-2x32 (Salmon et al. 2011) for the counter `(0, count)`."""
    keys = key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA
    x = keys[0]
    y = count + keys[1]
    for i in range(1, 6):
        for bits in (13, 15, 26, 6) if i % 2 else (17, 29, 16, 24):
            x = x + y
            y = x ^ (apply("shift_left", y, bits) | apply("shift_right_logical", y, 32 - bits))
        x = x + keys[i % 3]
        y = y + keys[(i + 1) % 3] + i
    return [x, y]


def integer_pow(x: Scalar, y: int) -> Scalar:
    if y < 0:
        return apply("div", 1, integer_pow(x, -y))
    if y < 2:
        return x if y else constant(1, x.dtype)
    return integer_pow(x * x, y // 2) * x if y % 2 else integer_pow(x * x, y // 2)


def round_away(x: Scalar) -> Scalar:
    whole = _floor(abs(x))
    return _sign(x) * where(abs(x) - whole < 0.5, whole, whole + 1)


def _alike(operands: Any) -> list[Scalar]:
    dtype = next(x.dtype for x in operands if isinstance(x, Scalar))
    return [x if isinstance(x, Scalar) else constant(x, dtype) for x in operands]


def _floor(x: Scalar) -> Scalar:
    nearest = apply("round", x)
    return where(nearest > x, nearest - 1, nearest)


def _sign(x: Scalar) -> Scalar:
    return where(x > 0, 1, where(x < 0, -1, x))


def _shift(name: str, x: Scalar, bits: Scalar) -> Scalar:
    return where(convert(bits, U32) < 32, apply(name, x, bits), 0)


def _divide(name: str, x: Scalar, y: Scalar) -> Scalar:
    """Return an integer `"div"` or `"rem"`."""
    is_undefined = y.equals(0)
    if x.dtype == I32:
        is_undefined |= y.equals(-1) & x.equals(-(2**31))
    result = apply(name, x, where(is_undefined, 1, y))
    return where(y.equals(0), x if name == "rem" else -1, result)


def _fmod(x: Scalar, y: Scalar) -> Scalar:
    """Exact while `x / y < 2**33`: long division, in digits so short that no product rounds."""
    rest = abs(x)
    y = abs(y)
    for scale in 2**22, 2**11, 1:
        divisor = y * scale
        high = bitcast(bitcast(divisor, U32) & 0xFFFFF000, F32)
        digit = apply("round", rest * apply("div", 1, divisor))
        left = rest - digit * high - digit * (divisor - high)
        rest = where(rest < divisor, rest, where(left < 0, left + divisor, left))
    rest = where((rest < 0) | (rest > y), 0, rest)
    return where(x < 0, -rest, rest)


def _log1p(x: Scalar) -> Scalar:
    s = x / (x + 2)  # The logarithm is 2 atanh(s), whose series is short near zero.
    t = s * s
    series = s * (t * (t * (t * (2 / 7) + 2 / 5) + 2 / 3) + 2)
    return where(abs(x) < 0.25, series, apply("log", x + 1))


def _expm1(x: Scalar) -> Scalar:
    return where(abs(x) < 0.5, apply("tanh", x * 0.5) * (apply("exp", x) + 1), apply("exp", x) - 1)


def _pow(x: Scalar, y: Scalar) -> Scalar:
    y = convert(y, F32)
    size = where(y.equals(0) | abs(x).equals(1), 1, apply("exp", y * apply("log", abs(x))))
    is_whole = _floor(y).equals(y)
    is_odd = is_whole & (_floor(y * 0.5) < y * 0.5)
    signed = where(is_odd & (bitcast(x, I32) < 0), -size, size)
    return where((x < 0) & (x > -np.inf) & (is_whole ^ True), np.nan, signed)


def _erf_inv(x: Scalar) -> Scalar:
    """Giles 2010, "Approximating the erfinv function", in single precision."""
    central = 2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4
    tail = -2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3
    pairs = zip(
        (*central, -1.25372503e-3, -4.17768164e-3, 0.246640727, 1.50140941),
        (*tail, -7.6224613e-3, 9.43887047e-3, 1.00167406, 2.83297682),
        strict=True,
    )
    w = -_log1p(-x * x)
    t = where(w < 5, w - 2.5, apply("sqrt", w) - 3)
    terms = (where(w < 5, constant(a, F32), b) for a, b in pairs)
    return x * where(abs(x).equals(1), np.inf, reduce(lambda p, term: p * t + term, terms))


_NATIVE = "abs add atan2 cos erf exp log max min mul neg rsqrt sin sqrt sub tanh"

# The elementwise primitives that have no parameters.
RULES: dict[str, Callable[..., Scalar]] = {
    **{name: partial(apply, name) for name in (*_NATIVE.split(), *_COMPARISONS)},
    **{name: partial(apply, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{name: partial(_shift, name) for name in ("shift_left", "shift_right_logical")},
    "ceil": lambda x: -_floor(-x),
    "clamp": lambda low, x, high: apply("min", apply("max", x, low), high),
    "copy": lambda x: x,
    "div": lambda x, y: x / y if x.dtype == F32 else _divide("div", x, y),
    "erf_inv": _erf_inv,
    "expm1": _expm1,
    "floor": _floor,
    "is_finite": lambda x: abs(x) < np.inf,
    "log1p": _log1p,
    "logistic": lambda x: apply("div", 1, apply("exp", -x) + 1),
    "not": lambda x: x ^ -1,
    "pow": _pow,
    "rem": lambda x, y: _fmod(x, y) if x.dtype == F32 else _divide("rem", x, y),
    "select_n": choose,
    "sign": _sign,
    "square": lambda x: x * x,
    "stop_gradient": lambda x: x,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
}
