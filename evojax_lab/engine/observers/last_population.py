"""Keeps the members that the last generation scored, for `result.population`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import constraints
from evojax_lab.core.scorer import Members
from evojax_lab.core.strategy import Scores
from evojax_lab.engine.bound_problem import BoundProblem

MAX_BYTES = 2**22  # Keeping more would cost an evolution strategy time and memory.


class LastPopulation(NamedTuple):
    is_scored: Array  # [pop]; all false before the first generation
    genomes: Array  # [pop, dim]
    fitness: Array
    behavior: Array | None
    violation: Array | None

    @classmethod
    def begin(cls, problem: BoundProblem, pop_size: int, max_bytes: int) -> "LastPopulation | None":
        """Return empty places for a generation, or None if its genomes are too large to keep."""
        layout = problem.layout
        if pop_size * layout.dim * layout.dtype.itemsize > max_bytes:
            return None
        behavior_size = problem.behavior_size
        return cls(
            is_scored=jnp.zeros(pop_size, bool),
            genomes=jnp.zeros((pop_size, layout.dim), layout.dtype),
            fitness=jnp.zeros((pop_size, *problem.value_shape)),
            behavior=jnp.zeros((pop_size, behavior_size)) if behavior_size else None,
            violation=jnp.zeros(pop_size) if problem.num_constraints else None,
        )

    def observe(self, members: Members, scores: Scores) -> "LastPopulation":
        is_scored = scores.is_scored
        if is_scored is None:
            is_scored = jnp.ones(len(members), bool)
        behavior = None if self.behavior is None else scores.behavior
        violation = self.violation
        if violation is not None and scores.constraints is not None:
            violation = constraints.violation(scores.constraints)
        new = LastPopulation(is_scored, members.genomes(), scores.fitness, behavior, violation)
        return jax.tree.map(lambda x, old: x.astype(old.dtype).reshape(old.shape), new, self)
