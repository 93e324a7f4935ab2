"""An archive under noise, after Extract-ME (Flageat et al. 2025).

A share of each generation scores members again, and they move to the cells of their mean
behaviours. Each cell keeps several, so that another is there when its elite proves lucky.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from evojax_lab.core import random

# A cell's places go to the best mean fitness, less so many standard errors. The elite must be sure,
# and the last place is open to any newcomer.
_CAUTIONS = 2, 1, 0
DEPTH = len(_CAUTIONS)
_MEMORY = 0.99  # of the estimate of the noise, in each generation
_RESERVE = 0.1  # how urgent a member is whose mean is below its elite's


class Tally(NamedTuple):
    """What is known of the member in each of an archive's places, which belong to no cell."""

    fitness: Array  # [places], its mean
    visits: Array  # [places], how often it was scored; 0 where a place is free
    cell: Array  # [places]
    noise: Array  # [2], decaying sums: of the squared errors of the fitness, and of their number
    asked: Array  # [k], the places that are being scored again; past the end for none

    @classmethod
    def empty(cls, places: int, asked: int, dtype: DTypeLike) -> "Tally":
        zeros = jnp.zeros(places, dtype)
        none = jnp.full(asked, places, jnp.int32)
        return cls(zeros, zeros, zeros.astype(jnp.int32), jnp.zeros(2, dtype), none)

    def choose(self, key: Array, is_elite: Array) -> "Tally":
        """Ask for the members of which least is known, and first for those that may be the best."""
        places = len(self.visits)
        wanted = len(self.asked)
        bar = jnp.zeros_like(self.fitness).at[self.cell].add(jnp.where(is_elite, self.fitness, 0))
        weight = jnp.where(self.fitness >= bar[self.cell], 1, _RESERVE)
        urgency = weight * random.uniform(key, (places,)) / jnp.sqrt(jnp.maximum(self.visits, 1))
        urgency = jnp.pad(jnp.where(self.visits > 0, urgency, 0), (0, max(wanted - places, 0)))
        urgency, asked = lax.top_k(urgency, wanted)
        return self._replace(asked=jnp.where(urgency > 0, asked, places).astype(jnp.int32))

    def add(self, fitness: Array) -> "Tally":
        """Take in the fitness `[k]` of those asked for. One that has failed is dropped."""
        is_usable = jnp.isfinite(fitness) & (self.asked < len(self.visits))
        count = self.visits[self.asked]
        mean = self.fitness[self.asked]
        error = jnp.where(is_usable, fitness / 2 - mean / 2, 0)  # Halves keep it in range.
        # A member's first score chose it, so its mean is that of the later ones.
        later = jnp.maximum(count, 1)
        squares = jnp.sum(4 * error**2 * jnp.maximum(later - 1, 1) / jnp.maximum(later, 2))
        return self._replace(
            fitness=self.fitness.at[self.asked].set(2 * (mean / 2 + error / later), mode="drop"),
            visits=self.visits.at[self.asked].set(jnp.where(is_usable, count + 1, 0), mode="drop"),
            noise=jnp.nan_to_num(_MEMORY * self.noise + jnp.stack([squares, is_usable.sum()])),
        )

    def admit(self, cell: Array, fitness: Array) -> tuple["Tally", Array, Array]:
        """Keep the best of each cell, among the members and newcomers `[n]`.

        Also return the newcomers' places, past the end for none, and which places hold an elite.
        """
        places = len(self.visits)
        cells = len(self.visits) // DEPTH
        count = jnp.concatenate([self.visits, jnp.isfinite(fitness)])
        mean = jnp.concatenate([self.fitness, fitness])
        cell = jnp.concatenate([self.cell, cell])
        # A single score is the luckiest of many, so it counts for a quarter of one.
        error = jnp.sqrt(
            self.noise[0] / jnp.maximum(self.noise[1], 1) / jnp.maximum(count - 1, 0.25)
        )
        is_left = count > 0
        winners = []
        for caution in _CAUTIONS:
            bound = jnp.nan_to_num(mean - caution * jnp.nan_to_num(error))
            winners.append(_best_of_each(cell, bound, is_left, cells))
            is_left &= ~winners[-1]
        is_kept = (count > 0) & ~is_left
        (free,) = jnp.nonzero(~is_kept[:places], size=len(fitness), fill_value=places)
        enters = is_kept[places:]
        place = jnp.where(enters, free[jnp.cumsum(enters) - 1], places).astype(jnp.int32)

        def placed(x: Array) -> Array:
            return x[:places].at[place].set(x[places:], mode="drop")

        count = placed(jnp.where(is_kept, count, 0))
        tally = self._replace(fitness=placed(mean), visits=count, cell=placed(cell))
        return tally, place, placed(winners[0])


def _best_of_each(cell: Array, value: Array, takes_part: Array, cells: int) -> Array:
    """Return which has the highest `value` in its cell; the first of equals."""
    value = jnp.where(takes_part, value, -jnp.inf)
    index = jnp.arange(len(cell), dtype=jnp.int32)
    best = jnp.full(cells, -jnp.inf, value.dtype).at[cell].max(value)
    candidates = jnp.where(takes_part & (value == best[cell]), index, len(cell))
    return jnp.full(cells, len(cell), jnp.int32).at[cell].min(candidates)[cell] == index
