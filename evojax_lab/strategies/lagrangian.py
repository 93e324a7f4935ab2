"""An augmented Lagrangian whose coefficients adapt (after Dufossé and Hansen 2021).

Members are ranked by `f + sum(multiplier g + penalty g^2 / 2)`. With the right multipliers, that
is smooth and least at the constrained optimum, so CMA-ES converges there as on any bowl.

Unlike the paper's, these rules measure `g` in the population's own spread, so they need no call at
the mean and no unit. A penalty is the least that keeps the search on its boundary.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from evojax_lab.core.algebra import dot
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies.operators.ranks import by_rank, log_weights

# Lengths are in spreads. On a corner of k boundaries, only one member in 2^k would be feasible.
_INSET = 0.5
_TOLERATED = 0.25  # the offset from a boundary beyond which its penalty grows
_FARTHEST = 2.0  # the largest offset that one generation counts
_OFFSET_RATE = 0.2
_MULTIPLIER_RATE = 0.2
_PENALTY_RATE = 0.6  # for one parameter; the search itself is slower with more, and so is this
# A multiplier fades in each generation that lies wholly so far inside its constraint. Nearer, a
# converging search swings in and out, and needs its multiplier to stay.
_FAR_INSIDE = 6.0
_FADE = 0.5
# Penalties are in units of the balanced one, which weighs a spread of `g` as one of `f`. A soft
# start lets the objective choose among the feasible regions, before a constraint walls one in.
_SOFTEST = 0.01
_STIFFEST = 1e8  # Beyond it, the objective would be lost in rounding.


class Lagrangian(NamedTuple):
    """Each field is `[constraints]`."""

    multiplier: Array
    penalty: Array  # 0 until the search has come near the constraint
    offset: Array  # of the search from the boundary, averaged over generations

    @classmethod
    def begin(cls, count: int) -> "Lagrangian":
        return cls(*jnp.zeros((3, count)))

    def weighed(self, scores: Scores, dim: int) -> tuple["Lagrangian", Array]:
        """Return the next coefficients, and the fitness `[pop]` to rank this generation by."""
        multiplier, penalty, offset = self
        is_usable = jnp.isfinite(scores.fitness)
        top = jnp.argmax(scores.fitness)
        # All is relative to one member, so that no large common part rounds the differences away.
        f = jnp.where(is_usable, scores.fitness[top] - scores.fitness, 0).astype(penalty.dtype)
        g = jnp.asarray(scores.constraints, penalty.dtype)
        g = jnp.where(is_usable[:, None], g, g[top])
        spread = _spread(g)
        unit = _spread(f)
        g += _INSET * spread

        balanced = jnp.where(unit > 0, unit, 1) / spread / spread
        is_due = (penalty == 0) & (g > 0).any(axis=0) & jnp.isfinite(balanced)
        penalty = jnp.where(is_due, _SOFTEST * balanced, jnp.fmin(penalty, _STIFFEST * balanced))
        held = jnp.maximum(g, -multiplier / jnp.where(penalty > 0, penalty, 1))
        terms = (held - held[top]) * (multiplier + penalty * (held + held[top]) / 2)
        fitness = jnp.where(is_usable, -jnp.nan_to_num(f + terms.sum(axis=1)), -jnp.inf)

        at_mean = dot(by_rank(fitness, log_weights(len(f)), g.dtype), g)
        multiplier = jnp.maximum(multiplier + _MULTIPLIER_RATE * penalty * at_mean, 0)
        # A multiplier that was learnt where a constraint is nearly flat is far too large elsewhere.
        # By the rule above it would take hundreds of generations to fall, and would meanwhile drive
        # the search across the other constraints.
        is_far_inside = g.max(axis=0) < -_FAR_INSIDE * spread
        multiplier *= jnp.where(is_far_inside, _FADE, 1)
        is_active = (multiplier > 0) & (spread > 0)
        now = jnp.where(is_active, jnp.clip(at_mean / spread, -_FARTHEST, _FARTHEST), 0)
        offset += _OFFSET_RATE * (now - offset)
        change = _PENALTY_RATE / dim * (jnp.abs(offset) - _TOLERATED)
        penalty *= jnp.exp(change * is_active)
        return Lagrangian(*jnp.nan_to_num(jnp.stack([multiplier, penalty, offset]))), fitness


def _spread(x: Array) -> Array:
    """Return what is the standard deviation of normal numbers, but without squaring any."""
    x -= x[0]  # The mean of equal numbers may round to another.
    return math.sqrt(math.pi / 2) * jnp.abs(x - x.mean(axis=0)).mean(axis=0)
