"""MAP-Elites (Mouret and Clune 2015): mutate elites, and keep the best in each cell."""

from collections.abc import Callable
from functools import partial

import jax
from jax import Array

from evojax_lab.core import checks, random
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies import operators
from evojax_lab.strategies.operators import sigma as step_size
from evojax_lab.strategies.operators import variation
from evojax_lab.strategies.operators.crossover import CROSSOVERS, gather
from evojax_lab.strategies.quality_diversity import QDState, QualityDiversity


class MAPElites(QualityDiversity):
    """Breeds each generation from elites that are drawn at random from the archive.

    Attributes:
        pop_size: members in a generation.
        archive: a `GridArchive` or a `CVTArchive`. By default, about a thousand cells over
            a range that grows with the behaviours.
        crossover: as in `GA`; it comes before the noise. `"line"` moves an elite along the line to
            another, for iso-line variation (Vassiliades and Mouret 2018). `"none"` leaves the
            Gaussian noise alone.
        sigma: the scale of the noise; a number, one for each parameter, or a pytree. By default
            0.1, times half the range on an axis with two bounds.
        crossover_sigma: the scale of the move, as a share of the distance to the other elite.
        min_fitness: the fitness at which an elite adds nothing to the QD score; when minimising,
            minus the worst value of interest. By default 0, or the low end of the first
            generation's if that is negative.
        rescore_fraction: on a stochastic problem, the share of each generation that scores members
            of the archive again. With 0, a cell keeps its luckiest score.
        initializer, permutation_crossover, permutation_mutation: as in `GA`. Discrete variables
            get its mutations in place of the noise.

    >>> strategy = el.MAPElites(archive=el.GridArchive(shape=(20, 20), lower=-1, upper=1))
    >>> problem = el.FunctionProblem(jnp.sum, [0, 0], direction="maximize", behavior=jnp.tanh)
    >>> elites = el.evolve(strategy, problem, generations=100).elites
    """

    crossover: str | Callable[..., Array] | None = "line"
    crossover_sigma: float = 0.2
    permutation_crossover: str | Callable[..., Array] | None = None
    permutation_mutation: str | Callable[..., Array] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.set_fields(
            crossover_sigma=checks.real("crossover_sigma", self.crossover_sigma, minimum=0)
        )
        variation.check(self)
        self._crossover()

    def init(self, key: Array, space: Space) -> QDState:
        return self._start(key, space)._replace(search=step_size.initial(self.sigma, space))

    def ask(self, state: QDState) -> tuple[Array, QDState]:
        key, mating_key, crossover_key, noise_key = jax.random.split(state.key, 4)
        cross = self._crossover()
        sigma = state.search * state.scale
        is_alone = cross is operators.no_crossover and self.permutation_crossover is None
        couples = self._draw(mating_key, state, (1 if is_alone else 2, self.pop_size))
        parents = gather(state.cells.genome, couples)
        variables = state.variables
        mothers = parents[0]
        fathers = parents[-1]
        children = variation.crossed(self, variables, cross, crossover_key, mothers, fathers)
        mutants = children + sigma * random.normal(noise_key, children.shape, children.dtype)
        children = variation.mutated(self, variables, noise_key, children, mutants, sigma)
        return self._next(state._replace(key=key), children)

    def tell(self, state: QDState, population: Array, scores: Scores) -> QDState:
        return self._archived(state, population, scores, as_asked=False)[0]

    def tell_as_asked(self, state: QDState, population: Array, scores: Scores) -> QDState:
        return self._archived(state, population, scores, as_asked=True)[0]

    def metrics(self, state: QDState) -> dict[str, Array]:
        return super().metrics(state) | {"sigma": step_size.average(state.search, state.scale)}

    def _crossover(self) -> Callable[..., Array]:
        crossovers = CROSSOVERS | {"line": partial(operators.line, sigma=self.crossover_sigma)}
        return checks.lookup("crossover", self.crossover or "none", crossovers)
