"""NSGA-II (Deb et al. 2002): a genetic algorithm for several objectives."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.accel import rows
from evojax_lab.core import checks
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, Strategy, Traits, no_score
from evojax_lab.strategies import operators
from evojax_lab.strategies.operators import pareto
from evojax_lab.strategies.operators import sigma as step_size
from evojax_lab.strategies.operators.crossover import CROSSOVERS, gather
from evojax_lab.strategies.operators.mutation import MUTATIONS
from evojax_lab.strategies.operators.start import INITIALIZERS, first_population

_OPEN_SIGMA = 0.1


class NSGA2State(NamedTuple):
    key: Array
    members: Array  # [pop, dim], by front, and within one the least crowded first
    fitness: Array  # [pop, m]; the lowest float for a member with no score
    front_size: Array
    sigma: Array
    box: tuple[Array, Array]
    is_first: Array


class NSGA2(Strategy):
    """Keeps the best half of parents and children: by Pareto front, then by the room around them.

    Of members with the same fitness, the newest holds the place, and its twins rank after all the
    others. A member keeps its scores until it is displaced, so on a noisy problem luck stays in
    the front.

    Attributes:
        pop_size: members in a generation, and the most that the front can hold.
        crossover, mutation, initializer: as in `GA`.
        crossover_eta, mutation_eta: the distribution indices of the default operators. Higher
            ones keep a child nearer to its parents.
        mutation_probability: the chance that a gene is mutated; by default `1 / dim`.
        sigma: the mean length of a mutation; a number, or one for each parameter. By default that
            of the paper, `(upper - lower) / (mutation_eta + 2)`, and 0.1 without two bounds.

    >>> strategy = el.NSGA2(pop_size=50, mutation_eta=10)
    >>> problem = el.FunctionProblem(lambda x: (x**2, (x - 2) ** 2), 0, direction=("minimize",) * 2)
    >>> front = el.evolve(strategy, problem, generations=50).elites
    """

    pop_size: int = 100
    crossover: str | Callable[..., Array] | None = "simulated_binary"
    crossover_eta: float = 15.0
    mutation: str | Callable[..., Array] = "polynomial"
    mutation_eta: float = 20.0
    mutation_probability: float | None = None
    sigma: float | Array | None = None
    initializer: str = "problem"

    def __post_init__(self) -> None:
        self._set(
            pop_size=checks.count("pop_size", self.pop_size, minimum=2),
            crossover_eta=checks.real("crossover_eta", self.crossover_eta, minimum=0),
            mutation_eta=checks.real("mutation_eta", self.mutation_eta, minimum=0),
            initializer=checks.one_of("initializer", self.initializer, INITIALIZERS),
        )
        if (chance := self.mutation_probability) is not None:
            chance = checks.real("mutation_probability", chance, minimum=0, maximum=1)
            self._set(mutation_probability=chance)
        if self.sigma is not None:
            self._set(sigma=checks.real("sigma", self.sigma, above=0, vector=True))
        self._operators()

    def init(self, key: Array, space: Space) -> NSGA2State:
        key, start_key = jax.random.split(key)
        sigma: Any = _OPEN_SIGMA if self.sigma is None else self.sigma
        if self.sigma is None and space.lower is not None and space.upper is not None:
            width = space.upper - space.lower
            is_range = width <= 2 * space.scale  # unlike bounds that stand for no limit
            sigma = jnp.where(is_range, width / (self.mutation_eta + 2), sigma)
        sigma = step_size.initial(sigma, space)
        members = first_population(
            start_key, space, pop_size=self.pop_size, initializer=self.initializer, sigma=sigma
        )
        unscored = jnp.full((self.pop_size, space.num_objectives), no_score())
        box = _just_inside(*space.finite_bounds(sigma), sigma)
        return NSGA2State(key, members, unscored, jnp.int32(0), sigma, box, jnp.array(True))

    def ask(self, state: NSGA2State) -> tuple[Array, NSGA2State]:
        cross, mutate = self._operators()
        state = state._replace(members=rows.whole(state.members))
        key, mating_key, crossover_key, mutation_key = jax.random.split(state.key, 4)
        # The members are in the order of the crowded comparison, so a place is a fitness.
        is_scored = state.fitness[:, 0] > jnp.finfo(state.fitness.dtype).min
        standing = jnp.where(is_scored, -jnp.arange(self.pop_size), -jnp.inf)
        choose = partial(operators.tournament, fitness=standing, size=2)
        couples = jax.vmap(choose)(jax.random.split(mating_key))
        children = cross(crossover_key, *gather(state.members, couples))

        chance = self.mutation_probability
        chance = 1 / children.shape[1] if chance is None else chance
        children = mutate(mutation_key, children, sigma=state.sigma, probability=chance)
        # Fronts often lie on a bound, which clipping reaches at once. A GA has no mean to drift.
        population = jnp.clip(jnp.where(state.is_first, state.members, children), *state.box)
        return population, state._replace(key=key, is_first=jnp.array(False))

    def tell(self, state: NSGA2State, population: Array, scores: Scores) -> NSGA2State:
        # Children come first, and so replace equal parents: the search can cross a plateau.
        fitness = scores.fitness.reshape(state.fitness.shape).astype(state.fitness.dtype)
        fitness = jnp.concatenate([fitness.clip(jnp.finfo(fitness.dtype).min), state.fitness])
        is_scored = fitness[:, 0] > jnp.finfo(fitness.dtype).min
        front = jnp.where(is_scored, pareto.fronts(fitness), 2 * len(fitness) - 1)
        kept = jnp.lexsort((-pareto.crowding(fitness, front), front))[: self.pop_size]
        survives = jnp.zeros(len(fitness), bool).at[kept].set(True)[: self.pop_size]
        return state._replace(
            members=rows.whole(
                jnp.concatenate([rows.only(population, survives), state.members])[kept]
            ),
            fitness=fitness[kept],
            front_size=jnp.sum(front[kept] == 0, dtype=jnp.int32),
        )

    def recommend(self, state: NSGA2State) -> Array:
        """Return the member whose worst objective, scaled to the front's range, is the best."""
        is_in_front = jnp.arange(self.pop_size) < state.front_size
        fitness = jnp.where(is_in_front[:, None], state.fitness, state.fitness[0]) / 16
        span = jnp.ptp(fitness, axis=0)
        shortfall = (fitness.max(axis=0) - fitness) / jnp.where(span > 0, span, 1)
        return jnp.clip(state.members[jnp.argmin(shortfall.max(axis=1))], *state.box)

    def metrics(self, state: NSGA2State) -> dict[str, Array]:
        return {"front_size": state.front_size, "sigma": state.sigma.mean()}

    def elites(self, state: NSGA2State) -> tuple[Any, Scores]:
        """Return the first front, each genome once, from the best in the first objective."""
        members, fitness, size = jax.device_get((state.members, state.fitness, state.front_size))
        distinct = {member.tobytes(): i for i, member in enumerate(members[:size])}.values()
        best = sorted(distinct, key=lambda i: -fitness[i, 0])
        return members[best], Scores(fitness[best].reshape(len(best), *self.fitness_shape(state)))

    def fitness_shape(self, state: NSGA2State) -> tuple[int, ...]:
        return state.fitness.shape[1:] if state.fitness.shape[1] > 1 else ()

    def traits(self) -> Traits:
        return Traits(no_restarts="would lose its front")

    def _operators(self) -> list[Callable[..., Array]]:
        cross = {"simulated_binary": partial(operators.simulated_binary, eta=self.crossover_eta)}
        mutate = {"polynomial": partial(operators.polynomial, eta=self.mutation_eta)}
        return [
            checks.lookup("crossover", self.crossover or "none", CROSSOVERS | cross),
            checks.lookup("mutation", self.mutation, MUTATIONS | mutate),
        ]


def _just_inside(lower: Array, upper: Array, sigma: Array) -> tuple[Array, Array]:
    """Return the bounds, each moved inwards by a rounding error. The paper's never reach them.

    On a bound, a factor that should vanish may round to the wrong sign: in float32, cos(pi / 2) is
    below 0. The worse such a member is, the better that objective, so that nothing dominates it.
    """
    eps, most = jnp.finfo(lower.dtype).eps, upper / 1024 - lower / 1024
    low, high = (jnp.minimum(eps * (jnp.abs(x) + eps * sigma), most) for x in (lower, upper))
    return lower + low, upper - high
