"""A population as `ask` gave it, whose rows need not be genomes."""

from typing import NamedTuple

import jax
from jax import Array

from evojax_lab.core.factors import Center
from evojax_lab.core.strategy import State, Strategy


class Proposal(NamedTuple):
    population: Array
    state: State

    def genomes(self, strategy: Strategy) -> Array:
        """Build every member, `[pop, dim]`."""
        return jax.vmap(strategy.genome, (None, 0))(self.state, self.population)

    def to_score(self, strategy: Strategy) -> tuple[Array, Center | None]:
        """Return low-rank rows and their centre, or else genomes."""
        centre = strategy.low_rank_center(self.state)
        return self.genomes(strategy) if centre is None else self.population, centre
