"""Differential evolution (Storn and Price 1997)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import bounds, checks, random
from evojax_lab.core.algebra import dot
from evojax_lab.core.node import Default
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, Strategy, no_score
from evojax_lab.strategies.operators import sigma as step_size
from evojax_lab.strategies.operators.crossover import gather
from evojax_lab.strategies.operators.start import INITIALIZERS, first_population


class DEState(NamedTuple):
    key: Array
    members: Array  # [pop, dim]
    fitness: Array  # [pop]; the lowest float for a member with no score
    is_first: Array
    box: tuple[Array, Array]
    limits: step_size.Limits


class DifferentialEvolution(Strategy):
    """Challenges each member with a trial built from the difference of two others.

    A member keeps its score until it is beaten, so on a noisy problem luck stays in the population.

    Attributes:
        pop_size: members in a generation, 4 or more.
        base: what the difference is added to: `"random"`, a third member (DE/rand/1/bin), or
            `"best"` (DE/best/1/bin).
        differential_weight: the paper's F, the difference's factor.
        crossover_probability: the paper's CR, the chance that a gene of the trial is new.
        sigma: the spread of the first population around `x0`, on axes without two bounds; a
            number, or one for each parameter.
        initializer: as in `GA`.
    """

    pop_size: int = 64
    base: str = "random"
    differential_weight: float = 0.6
    crossover_probability: float = 0.9
    sigma: float | Array = Default(1.0)
    initializer: str = "problem"

    def __post_init__(self) -> None:
        self._set(
            pop_size=checks.count("pop_size", self.pop_size, minimum=4),
            base=checks.one_of("base", self.base, ("random", "best")),
            differential_weight=checks.real(
                "differential_weight", self.differential_weight, above=0, maximum=2
            ),
            crossover_probability=checks.real(
                "crossover_probability", self.crossover_probability, minimum=0, maximum=1
            ),
            sigma=checks.real("sigma", self.sigma, above=0, vector=True),
            initializer=checks.one_of("initializer", self.initializer, INITIALIZERS),
        )

    def init(self, key: Array, space: Space) -> DEState:
        key, start_key = jax.random.split(key)
        sigma = step_size.first(self, space)
        members = first_population(
            start_key, space, pop_size=self.pop_size, initializer=self.initializer, sigma=sigma
        )
        box, unscored = space.finite_bounds(sigma), jnp.full(self.pop_size, no_score())
        _, limits = step_size.Limits.of(self, space)
        return DEState(key, bounds.mirror(members, *box), unscored, jnp.array(True), box, limits)

    def ask(self, state: DEState) -> tuple[Array, DEState]:
        key, partner_key, crossover_key, gene_key = jax.random.split(state.key, 4)
        members, dim = state.members.shape
        partners = _three_others(partner_key, members)
        if self.base == "best":
            partners = partners.at[0].set(jnp.argmax(state.fitness).astype(partners.dtype))
        base, plus, minus = gather(state.members, partners)
        mutants = base + self.differential_weight * (plus - minus)  # (2)
        # Differences between mirror images would mean nothing, so the members stay in the box.
        mutants = bounds.mirror(mutants.astype(base.dtype), *state.box)

        is_new = random.uniform(crossover_key, (members, dim)) <= self.crossover_probability
        is_new |= jnp.arange(dim) == random.index(gene_key, (members, 1), dim)  # (4)
        trials = jnp.where(is_new & ~state.is_first, mutants, state.members)
        return trials, state._replace(key=key, is_first=jnp.array(False))

    def tell(self, state: DEState, population: Array, scores: Scores) -> DEState:
        fitness = jnp.maximum(
            scores.fitness.astype(state.fitness.dtype), jnp.finfo(state.fitness.dtype).min
        )
        wins = fitness >= state.fitness
        return state._replace(
            members=jnp.where(wins[:, None], population, state.members),
            fitness=jnp.where(wins, fitness, state.fitness),
        )

    def recommend(self, state: DEState) -> Array:
        return state.members[jnp.argmax(state.fitness)]

    def metrics(self, state: DEState) -> dict[str, Array]:
        return {"sigma": self._spread(state).mean()}

    def converged(self, state: DEState) -> Array:
        return state.limits.has_collapsed(self._spread(state), self.recommend(state))

    def _spread(self, state: DEState) -> Array:
        """Return each parameter's mean distance `[dim]` from the best member's."""
        distances = jnp.abs(state.members - self.recommend(state))
        return dot(jnp.full(self.pop_size, 1 / self.pop_size, distances.dtype), distances)


def _three_others(key: Array, n: int) -> Array:
    """Return indices `[3, n]`. Those of a column differ from each other and from the column's."""
    a, b, c = random.index(key, (3, n), jnp.array([[n - 1], [n - 2], [n - 3]]))
    b += b >= a
    c += c >= jnp.minimum(a, b)
    c += c >= jnp.maximum(a, b)
    return (jnp.arange(n) + 1 + jnp.stack([a, b, c])) % n
