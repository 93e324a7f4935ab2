"""Float32 functions for a CPU's lanes.

XLA's sine calls libm once for every element, and its tanh takes half as many instructions again.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# pi / 2 in three parts, the first two so short that their multiples are exact (Cody and Waite).
_HALF_PI = (1.5703125, 4.837512969970703125e-4, 7.549789954891882e-8)
_EXACT_UP_TO = 4096.0
# tanh(x) / x as a ratio of polynomials in x * x: a minimax fit up to x = 8, highest power first.
_TANH_ABOVE = (1.529245e-08, 2.1939117e-05, 0.003574313, 0.13446794, 1.0)
_TANH_BELOW = (8.54769e-07, 0.00034157178, 0.026174802, 0.46780124, 1.0)


def sine(x: Array, *, cosine: bool = False) -> Array:
    """Return `sin(x)` or `cos(x)` to within 1.2e-7."""
    exact = jnp.cos if cosine else jnp.sin
    near = _series(x, cosine)
    return lax.cond(
        jnp.any(jnp.abs(x) > _EXACT_UP_TO),
        lambda: jnp.where(jnp.abs(x) > _EXACT_UP_TO, exact(x), near),
        lambda: near,
    )


def tanh(x: Array) -> Array:
    """Return `tanh(x)` to a relative 4e-7, as XLA does. It is exactly 1 from just after 8."""
    s = _at_most(lax.mul(x, x), 64)
    above, below = (_polynomial(terms, s) for terms in (_TANH_ABOVE, _TANH_BELOW))
    y = _at_most(lax.div(lax.mul(x, above), below), 1)
    return lax.select(y < -1, lax.full_like(y, -1), y)


def _polynomial(terms: tuple[float, ...], x: Array) -> Array:
    total: Any = np.float32(terms[0])
    for term in terms[1:]:
        total = lax.add(lax.mul(total, x), np.float32(term))
    return total


def _at_most(x: Array, limit: float) -> Array:
    """This is one instruction, and keeps a NaN."""
    return lax.select(x > limit, lax.full_like(x, limit), x)


def _series(x: Array, cosine: bool) -> Array:
    quarter_turns = jnp.floor(x * (2 / math.pi) + 0.5)
    r = x
    for part in _HALF_PI:
        r = r - quarter_turns * part
    # Taylor series on |r| <= pi / 4, where the first omitted terms are below 3e-8.
    s = r * r
    sin_r = r + r * s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880))))
    cos_r = 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * (1 / 40320))))
    quadrant = quarter_turns.astype(jnp.int32) + cosine
    value = jnp.where(quadrant & 1 == 0, sin_r, cos_r)
    return jnp.where(quadrant & 2 == 0, value, -value)
