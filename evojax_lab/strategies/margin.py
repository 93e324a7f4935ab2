"""A margin on integers and choices, so that they never freeze (Hamano et al. 2022).

However far the search has converged, a member leaves each such value with a chance of about
`alpha = 1 / (dim * pop_size)` or more.
"""

from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import bounds
from evojax_lab.core.bounds import Bounds
from evojax_lab.core.variables import Choice, Integer, Variables
from evojax_lab.strategies.operators.ranks import tolerance

_LEAST_SPREAD = 0.02  # of the lead of one option's gene over another's
_SETTLED = 0.3  # cells; a little over the least sigma that a margin leaves

# `(sigma, partner) -> [dim]`: the standard deviation of each gene minus its partner
Spreads = Callable[[Array, Array], Array]


class Margin(NamedTuple):
    """The margin's state.

    A search with a margin never collapses, so only its best fitness tells when it has stopped.
    """

    variables: Variables
    level: Array  # the best fitness when that last changed
    since_change: Array

    @classmethod
    def begin(cls, variables: Variables | None) -> "Margin | None":
        if variables is None or not variables.mask(Integer, Choice).any():
            return None
        return cls(variables, jnp.zeros((), jnp.result_type(float)), jnp.int32(0))

    @property
    def is_held(self) -> np.ndarray:
        """Which genes `[dim]` the margin keeps from collapsing."""
        return self.variables.mask(Integer, Choice)

    def observe(self, best: Array, has_collapsed: Array) -> "Margin":
        """Note a generation's best fitness. Floats that have collapsed add only noise to it."""
        gain = best - self.level
        least = tolerance(best)
        is_flat = jnp.where(has_collapsed, gain, jnp.abs(gain)) <= least
        level = jnp.where(is_flat, self.level, best).astype(self.level.dtype)
        return Margin(self.variables, level, jnp.where(is_flat, self.since_change + 1, 0))

    def is_settled(self, mean: Array, sigma: Array, box: Bounds) -> Array:
        """Which genes `[dim]` are integers that hardly leave their cell."""
        return sigma < _SETTLED * _widths(*self.variables.cell(bounds.mirror(mean, *box)))

    def kept(
        self, mean: Array, sigma: Array, box: Bounds, members: int, spreads: Spreads
    ) -> tuple[Array, Array]:
        """Return the mean and the sigmas `[dim]`, changed as little as the margin allows."""
        alpha = min(1 / (len(mean) * members), 0.25)
        point = bounds.mirror(mean, *box)
        moved = point
        if self.variables.mask(Integer).any():
            moved, sigma = _on_integers(self.variables, moved, sigma, alpha)
        if self.variables.mask(Choice).any():
            # Beyond a wall, a gene's noise counts in reverse.
            side = jnp.where(jnp.floor((mean + 1) / 2) % 2 == 0, 1, -1)
            moved, sigma = _on_choices(
                self.variables, moved, sigma, alpha, lambda x, others: spreads(side * x, others)
            )
        return jnp.where(moved == point, mean, bounds.unmirror(moved, mean, *box)), sigma


def _widths(below: Array, above: Array) -> Array:
    """Return the width of each cell, or 0 for a gene that has no other."""
    has_edge = jnp.isfinite(below) | jnp.isfinite(above)
    return jnp.where(has_edge, above.clip(max=1) - below.clip(min=-1), 0)


def _on_integers(
    variables: Variables, mean: Array, sigma: Array, alpha: float
) -> tuple[Array, Array]:
    """Keep an edge of each cell within reach. The first cell and the last have only one."""
    reach = NormalDist().inv_cdf(1 - alpha / 2)
    below, above = variables.cell(mean)
    width = _widths(below, above)
    sigma = jnp.maximum(sigma, width / (2 * reach))
    has_edge = width > 0
    mean = jnp.where(has_edge & jnp.isinf(below), jnp.maximum(mean, above - reach * sigma), mean)
    mean = jnp.where(has_edge & jnp.isinf(above), jnp.minimum(mean, below + reach * sigma), mean)
    return mean, sigma


def _on_choices(
    variables: Variables, mean: Array, sigma: Array, alpha: float, spreads: Spreads
) -> tuple[Array, Array]:
    """Keep each option within reach of the one that leads."""
    dim = len(mean)
    gene = np.arange(len(mean))
    group = gene.copy()
    reach = np.zeros(dim, mean.dtype)
    for variable, genes in variables:
        if isinstance(variable, Choice) and variable.size > 1:
            group[genes] = genes.start
            reach[genes] = NormalDist().inv_cdf(1 - alpha / (variable.size - 1))
    top = jax.ops.segment_max(mean, group, dim)[group]
    leader = jax.ops.segment_min(jnp.where(mean == top, gene, dim), group, dim)[group]
    # Two genes can learn to move as one. Unequal sigmas part them, whatever their correlation.
    is_stuck = (leader != gene) & (spreads(sigma, leader) < _LEAST_SPREAD)
    sigma = jnp.where(is_stuck, jnp.maximum(sigma, sigma[leader] + _LEAST_SPREAD), sigma)
    return jnp.maximum(mean, top - reach * spreads(sigma, leader)), sigma
