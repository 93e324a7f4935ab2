"""The inverse Hessian that BFGS learns (Nocedal and Wright 2006, section 6.1).

BFGS soon corrects steps that are too long, but takes many gradients to lengthen those that are too
short. The first steps follow the steepest axes, and would leave all others with steps that are far
too short. So the matrix is scaled up whenever a step shows that it is too small (Al-Baali 1998),
and the directions that no step has explored yet keep a step of a useful length.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from evojax_lab.core.algebra import dot
from evojax_lab.core.node import keep_if

_UNEXPLORED_STEP = 0.1  # sigmas
_MAX_RISE = 100.0  # of the guess, in one update
_GROWTH = 4.0  # of the steps, where the loss does not curve up


class Curvature(NamedTuple):
    """`inverse_hessian = size * unexplored + what the steps have taught`."""

    inverse_hessian: Array  # [dim, dim]
    unexplored: Array  # [dim, dim]; what the updates have left of the identity
    size: Array  # the guess at the inverse curvature there
    updates: Array

    @classmethod
    def guess(cls, dim: int, size: Array) -> "Curvature":
        identity = jnp.eye(dim, dtype=size.dtype)
        return cls(size * identity, identity, size, jnp.int32(0))

    @classmethod
    def for_step(cls, gradient: Array, reach: float) -> "Curvature":
        """Return the guess that steps down the gradient, by `reach` on an average axis."""
        dim = len(gradient)
        slope = length(gradient)
        return cls.guess(dim, jnp.nan_to_num(reach * dim**0.5 / jnp.where(slope > 0, slope, 1)))

    def updated(self, s: Array, y: Array) -> "Curvature":
        """Learn from the step `s`, over which the gradient changed by `y`."""
        shortfall = jnp.maximum(dot(s, y) / dot(y, dot(self.inverse_hessian, y)), 1)
        scaled = self._scaled(shortfall)
        learnt = Curvature(
            inverse_hessian=_without(scaled.inverse_hessian, s, y) + jnp.outer(s / dot(s, y), s),
            unexplored=_without(self.unexplored, s, y),
            size=scaled.size,
            updates=self.updates + 1,
        )  # (6.17)
        is_curved = dot(s, y) > 1e-10 * length(s) * length(y)
        grown = self._scaled(_GROWTH)
        return keep_if(is_curved & learnt._is_finite(), learnt, self._unless_infinite(grown))

    def _scaled(self, factor: Array | float) -> "Curvature":
        return self._replace(inverse_hessian=factor * self.inverse_hessian, size=factor * self.size)

    def exploring(self, gradient: Array) -> "Curvature":
        """Lengthen the step along the unexplored directions, for as long as there can be any."""
        slope = jnp.sqrt(jnp.abs(dot(gradient, dot(self.unexplored, gradient))))
        size = jnp.clip(_UNEXPLORED_STEP / slope, self.size, _MAX_RISE * self.size)
        size = jnp.where(self.updates <= len(gradient), size, self.size)
        inverse_hessian = self.inverse_hessian + (size - self.size) * self.unexplored
        return self._unless_infinite(self._replace(inverse_hessian=inverse_hessian, size=size))

    def _is_finite(self) -> Array:
        return jnp.stack([jnp.isfinite(part).all() for part in self]).all()

    def _unless_infinite(self, changed: "Curvature") -> "Curvature":
        return keep_if(changed._is_finite(), changed, self)


def length(v: Array) -> Array:
    """Return the Euclidean norm, also where the squares would overflow."""
    largest = jnp.max(jnp.abs(v))
    return largest * jnp.linalg.norm(v / jnp.where(largest > 0, largest, 1))


def _without(h: Array, s: Array, y: Array) -> Array:
    """Return `(I - s y^T / s^T y) h (I - y s^T / s^T y)`, which maps `y` to zero."""
    y = y / length(y)  # Its length makes no difference, but its square might overflow.
    t = s / dot(s, y)
    hy = dot(h, y)
    cross = jnp.outer(hy, t)
    return h - cross - cross.T + dot(y, hy) * jnp.outer(t, t)
