"""Which points of a small finite space have been scored, so that a run ends when all have.

A search that has converged would never reach the last ones. So while it proposes nothing new,
points that it has missed take the place of half its rows.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core.variables import Variables
from evojax_lab.engine.bound_problem import BoundProblem

_MAX_POINTS = 2**16
_PATIENCE = 5  # generations


class Coverage(NamedTuple):
    variables: Variables
    is_seen: Array  # [points]
    idle: Array  # generations since the strategy itself proposed a new point

    @classmethod
    def begin(cls, problem: BoundProblem) -> "Coverage | None":
        """Return None unless the points are few, and the value of each is final."""
        variables = problem.layout.variables
        if variables is None or variables.count > _MAX_POINTS:
            return None
        if problem.stochastic or jax.tree.leaves(problem.stats()):
            return None
        return cls(variables, jnp.zeros(int(variables.count), bool), jnp.int32(0))

    @property
    def is_complete(self) -> Array:
        return self.is_seen.all(axis=-1)

    def missed(self, key: Array, count: int) -> tuple[Array, Array]:
        """Return `count` genomes, and which of them should replace a strategy's rows."""
        half = count // 2  # The first rows stay, as a GA keeps its elites there.

        def draw() -> Array:
            unseen = jnp.cumsum(~self.is_seen, dtype=jnp.int32)
            # One from each of equal parts, so that no two are the same while enough are left.
            places = (jnp.arange(count - half) + jax.random.uniform(key)) / (count - half)
            ranks = jnp.minimum(places * unseen[-1], unseen[-1] - 1).astype(jnp.int32)
            return jnp.searchsorted(unseen, ranks, side="right").astype(jnp.int32)

        is_due = (self.idle >= _PATIENCE) & ~self.is_complete
        indices = jax.lax.cond(is_due, draw, lambda: jnp.zeros(count - half, jnp.int32))
        genomes = self.variables.at(jnp.pad(indices, (half, 0)))
        return genomes, is_due & (jnp.arange(count) >= half)

    def observe(
        self, genomes: Array, is_scored: Array | None, is_added: Array | None
    ) -> "Coverage":
        # The host decodes in float64, so the points at the edge of a cell must be read alike.
        indices = self.variables.index(genomes.astype(jnp.result_type(float)))
        is_scored = jnp.ones(len(indices), bool) if is_scored is None else is_scored
        is_own = is_scored if is_added is None else is_scored & ~is_added
        has_found = jnp.any(is_own & ~self.is_seen[indices])
        idle = jnp.where(has_found, 0, jnp.minimum(self.idle + 1, _PATIENCE))
        return self._replace(is_seen=self.is_seen.at[indices].max(is_scored), idle=idle)
