"""A float32 sine that vectorises: XLA's CPU backend calls libm once for every element."""

import math

import jax.numpy as jnp
from jax import Array, lax

# pi / 2 in three parts, the first two so short that their multiples are exact (Cody and Waite).
_HALF_PI = (1.5703125, 4.837512969970703125e-4, 7.549789954891882e-8)
_EXACT_UP_TO = 4096.0


def sine(x: Array, *, cosine: bool = False) -> Array:
    """Return `sin(x)` or `cos(x)` to within 1.2e-7."""
    exact = jnp.cos if cosine else jnp.sin
    near = _series(x, cosine)
    return lax.cond(
        jnp.any(jnp.abs(x) > _EXACT_UP_TO),
        lambda: jnp.where(jnp.abs(x) > _EXACT_UP_TO, exact(x), near),
        lambda: near,
    )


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
