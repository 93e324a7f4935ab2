"""Optimisers that optax lacks."""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from evojax_lab.core import promotion
from evojax_lab.core.types import PyTree

if TYPE_CHECKING:
    import optax


def clipup(
    learning_rate: Any, *, momentum: float = 0.9, max_speed: float | None = None
) -> "optax.GradientTransformation":
    """Return ClipUp (Toklu et al. 2020): momentum on unit gradients, under a speed limit.

    `learning_rate` is the length that a gradient adds to the velocity, and `max_speed`, by default
    twice that, is the longest step. `momentum` is the share of the velocity that is kept.

    >>> strategy = el.PGPE(optimizer=el.operators.clipup(0.1, max_speed=0.15))
    """
    import optax  # Most users of the other operators need none of it.

    limit = 2 * learning_rate if max_speed is None else max_speed

    @promotion.relaxed
    def update(gradient: Any, velocity: Any, params: PyTree = None) -> tuple[Any, Any]:
        length = optax.tree.norm(gradient)
        push = learning_rate / jnp.where(length > 0, length, 1)
        velocity = jax.tree.map(lambda v, g: momentum * v - push * g, velocity, gradient)
        unit = limit / jnp.frexp(limit)[0]  # A power of two, which keeps the squares in range.
        speed = optax.tree.norm(optax.tree.scale(1 / unit, velocity)) * unit
        velocity = optax.tree.scale(jnp.minimum(1, limit / speed).astype(length.dtype), velocity)
        return velocity, velocity

    return optax.GradientTransformation(optax.tree.zeros_like, update)
