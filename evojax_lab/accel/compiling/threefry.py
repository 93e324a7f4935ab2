"""JAX's random numbers, bit for bit, as one operation in a CPU's program.

JAX lowers each draw and each new key to a loop of several kernels, which are slow to run and a
large part of the time to compile a search. XLA neither copies nor splits a `map`.
"""

import functools
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo as hlo
from jax.extend.random import threefry2x32_p
from jax.interpreters import mlir

from evojax_lab.core.random import Arithmetic, threefry


def lowered(traced: Any) -> Any:
    """Return `traced.lower()`, with this rule in place of JAX's."""
    rules: Any = ((threefry2x32_p, _as_map),)
    return traced.lower(_private_parameters=mlir.LoweringParameters(override_lowering_rules=rules))


def _as_map(ctx: mlir.LoweringRuleContext, *operands: Any) -> list[Any]:
    """A `map` has one result, so the two words of the cipher travel as one of 64 bits."""
    aval: Any = ctx.avals_out[0]
    words, axes = _tensor(aval.shape, 32), list(range(aval.ndim))
    spread = [
        hlo.broadcast_in_dim(words, x, mlir.dense_int_array(axes[aval.ndim - x.type.rank :]))
        for x in operands
    ]
    pairs = hlo.MapOp(_tensor(aval.shape, 64), spread, mlir.dense_int_array(axes))
    body = pairs.computation.blocks.append(*[_tensor((), 32)] * len(operands))
    with ir.InsertionPoint(body):
        word = functools.cache(lambda x: _filled((), 32, x))
        on_words = Arithmetic(
            word, hlo.add, hlo.xor, hlo.or_, hlo.shift_left, hlo.shift_right_logical
        )
        *key, a, b = body.arguments
        high, low = (hlo.convert(_tensor((), 64), x) for x in threefry(key, a, b, on_words))
        hlo.return_([hlo.or_(hlo.shift_left(high, _filled((), 64, 32)), low)])
    high = hlo.shift_right_logical(pairs.result, _filled(aval.shape, 64, 32))
    return [hlo.convert(words, high), hlo.convert(words, pairs.result)]


def _tensor(shape: tuple[int, ...], bits: int) -> Any:
    return ir.RankedTensorType.get(shape, ir.IntegerType.get_unsigned(bits))


def _filled(shape: tuple[int, ...], bits: int, value: int) -> Any:
    scalar = _tensor((), bits)
    number = ir.DenseElementsAttr.get_splat(scalar, ir.IntegerAttr.get(scalar.element_type, value))
    if not shape:
        return hlo.constant(number)
    return hlo.broadcast_in_dim(
        _tensor(shape, bits), hlo.constant(number), mlir.dense_int_array([])
    )
