"""lq-CMA-ES (Hansen 2019, "A global surrogate assisted CMA-ES").

A model of the latest real scores ranks the members. They are scored, best first, until it ranks
those well too. CMA-ES then learns from the model's scores, and its optimum joins the next members.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.core import checks, constraints, devices, schedules
from evojax_lab.core.bounds import Bounds
from evojax_lab.core.node import Default, keep_if
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, Strategy, Traits
from evojax_lab.core.variables import Choice, Integer, Permutation, Variables
from evojax_lab.strategies import quadratic
from evojax_lab.strategies.adaptive import num_members
from evojax_lab.strategies.cma_es import CMAES
from evojax_lab.strategies.operators.neighbors import are_equal
from evojax_lab.strategies.operators.ranks import count_rivals
from evojax_lab.strategies.quadratic import Quadratic

_MAX_DIM = 500
_COPIES = 4  # of the regression's matrix, during a fit

_ARCHIVE = 1.6  # points for each term of the largest model
_KEPT = 0.75  # the share of them, the best, that a fit uses
_SURPLUS = 1.1  # of those for each term, before a model is used
_TOP_WEIGHT = 20.0  # that of the best; the worst has 1
_MIN_TAU = 0.85
_MIN_TAU_DISCRETE = 0.7  # No quadratic follows the steps between choices or integers closely.
_MIN_TESTED = 15  # of the newest points, for tau


class Archive(NamedTuple):
    """The latest distinct points that were scored and did not fail, the newest first."""

    genomes: Array  # [capacity, dim]
    outputs: Array  # [capacity, 1 + constraints]: the negated fitness, then the constraints
    size: Array

    @property
    def is_filled(self) -> Array:
        return jnp.arange(len(self.genomes)) < self.size

    def matches(self, genomes: Array) -> Array:
        """Return which of `genomes` equals which of its own, `[n, capacity]`."""
        return are_equal(genomes, self.genomes) & self.is_filled

    def adding(self, genomes: Array, scores: Scores) -> "Archive":
        """Return it with a generation's scored members, of which the best counts as the newest."""
        is_twin = jnp.tril(are_equal(genomes, genomes), -1)
        is_new = jnp.isfinite(scores.fitness)
        is_new &= ~(is_twin & is_new).any(axis=1)
        stays = self.is_filled & ~(self.matches(genomes) & is_new[:, None]).any(axis=0)
        outputs = -scores.fitness[:, None]
        if self.outputs.shape[1] > 1:
            outputs = jnp.column_stack([outputs, jnp.asarray(scores.constraints)])
        outputs = jnp.where(is_new[:, None], outputs, 0).astype(self.outputs.dtype)
        first = jnp.argsort(_loss(outputs))
        is_kept = jnp.concatenate([is_new[first], stays])
        rows = jnp.argsort(~is_kept)[: len(stays)]
        return Archive(
            jnp.concatenate([genomes[first], self.genomes])[rows],
            jnp.concatenate([outputs[first], self.outputs])[rows],
            jnp.minimum(is_kept.sum(dtype=jnp.int32), len(rows)),
        )

    def model(self, is_tested: Array) -> tuple[Quadratic, Array]:
        """Fit the largest model that the best points can bear, with weights that fall by rank.

        Also return its `tau`.
        """
        linear, diagonal, full = quadratic.sizes(self.genomes.shape[1])
        usable = _KEPT * self.size / _SURPLUS
        terms = jnp.where(usable >= full, full, jnp.where(usable >= diagonal, diagonal, linear))
        used = jnp.minimum(jnp.maximum(terms + 2, (_KEPT * (self.size + 1)) // 1), self.size)
        most_used = max(full + 2, int(_KEPT * (len(self.genomes) + 1)))
        rows = jnp.argsort(jnp.where(self.is_filled, _loss(self.outputs), jnp.inf))[:most_used]
        rank = jnp.arange(len(rows), dtype=self.outputs.dtype)
        weights = 1 + (_TOP_WEIGHT - 1) * (1 - rank / jnp.maximum(used - 1, 1)) ** 2
        weights = jnp.where(rank < used, weights, 0).astype(rank.dtype)
        x = self.genomes[rows].astype(rank.dtype)
        y = self.outputs[rows]
        if y.shape[1] > 1:
            return (model := Quadratic.fit(x, y, weights, terms)), self.tau(model, is_tested)
        # Values that span powers of ten fit no quadratic, where their ranks may.
        ranks, _ = count_rivals(jnp.where(rank < self.size, y[:, 0], jnp.inf))
        both = Quadratic.fit(x, jnp.column_stack([y, ranks.astype(y.dtype)]), weights, terms)
        of_values, of_ranks = ((one, self.tau(one, is_tested)) for one in map(both.only, (0, 1)))
        return keep_if(of_values[1] >= of_ranks[1], of_values, of_ranks)

    def tau(self, model: Quadratic, is_tested: Array) -> Array:
        """Return how well the model ranks some of the newest points, by Kendall's tau.

        The mask `is_tested` covers only the newest, as the work grows with its length squared.
        """
        newest = slice(len(is_tested))
        real = self.outputs[newest]
        modelled = model(self.genomes[newest])
        is_tested &= self.is_filled[newest]
        tau = kendall_tau(real[:, 0], modelled[:, 0], is_tested)
        if real.shape[1] > 1:
            tau = jnp.minimum(tau, kendall_tau(_loss(real), _loss(modelled), is_tested))
        return jnp.where(self.size > 3, tau, 0)


class SurrogateState(NamedTuple):
    search: Any  # the state of CMA-ES
    archive: Archive
    model: Quadratic  # of that archive; it picks the first members of the next generation
    optimum: Array  # [dim], the model's
    has_optimum: Array  # whether it is to be tried
    tau: Array
    box: Bounds | None
    variables: Variables | None


class SurrogateCMAES(Strategy):
    """CMA-ES that has only as many members scored as a model of the objective needs.

    The model is linear at first, then has squares, and then, up to 50 parameters, all products.
    It is fitted to the values or to their ranks, whichever it orders better. Each constraint gets
    one too. It takes at most 500 parameters.

    Attributes:
        pop_size, sigma, active: as in `CMAES`. The default sigma is smaller, as few calls must do.
        min_batch: the least number of members that are scored together. A generation is scored in
            rounds, and most rounds have one member; with an executor, give its number of workers.

    >>> problem = el.HostProblem(lambda x: x @ x, [1, 2], direction="minimize")
    >>> el.evolve(el.SurrogateCMAES(), problem, max_evaluations=20).value < 1e-9
    True
    """

    pop_size: int | None = None
    sigma: float | Array = Default(0.3)
    active: bool = True
    min_batch: int = 1

    def __post_init__(self) -> None:
        schedules.refuse(self, "sigma", "adapts its own sigma")
        search = self._search
        self.set_fields(pop_size=search.pop_size, sigma=search.sigma)
        self.set_fields(min_batch=checks.count("min_batch", self.min_batch))

    @property
    def _search(self) -> CMAES:
        search = CMAES(pop_size=self.pop_size, sigma=self.sigma, active=self.active)
        search.inherit_default("sigma", self)
        return search

    def traits(self) -> Traits:
        return Traits(chooses_rows=True, handles_constraints=True)

    def init(self, key: Array, space: Space) -> SurrogateState:
        if space.dim > _MAX_DIM:
            raise ValueError(
                f"SurrogateCMAES takes at most {_MAX_DIM} parameters, got {space.dim:,}. Use CMAES "
                "or SepCMAES, or fewer parameters."
            )
        terms = quadratic.sizes(space.dim)[2]
        dtype = jnp.result_type(float)
        capacity = max(int(_ARCHIVE * terms), num_members(self.pop_size, space.dim), _MIN_TESTED)
        devices.require_memory(
            f"SurrogateCMAES with {capacity:,} points of {space.dim} parameters",
            _COPIES * capacity * (capacity + terms) * dtype.itemsize,
            "Lower pop_size.",
        )
        archive = Archive(
            jnp.zeros((capacity, space.dim), space.x0.dtype),
            jnp.zeros((capacity, 1 + space.num_constraints), dtype),
            size=jnp.int32(0),
        )
        search = self._search.init(key, space)
        return SurrogateState(
            search=search,
            archive=archive,
            model=Quadratic.zero(space.dim, 1 + space.num_constraints, dtype),
            optimum=space.x0,
            has_optimum=jnp.array(False),
            tau=jnp.float32(0),
            box=space.bounds,
            variables=space.variables,
        )

    def ask(self, state: SurrogateState) -> tuple[Array, SurrogateState]:
        population, search = self._search.ask(state.search)
        last = jnp.where(state.has_optimum, state.optimum, population[-1])
        state = state._replace(search=search, has_optimum=jnp.array(False))
        return population.at[-1].set(last), state

    def to_score(self, state: SurrogateState, population: Array, scores: Scores) -> Array:
        points = _points(state, population)
        is_scored = jnp.asarray(scores.is_scored)
        done = is_scored.sum()
        successes = jnp.isfinite(scores.fitness).sum()
        # Until a member has succeeded, the archive is the one that the last `tell` has fitted.
        archive, model, tau = lax.cond(
            successes > 0,
            lambda: self._fitted(state, points, scores),
            lambda: (state.archive, state.model, jnp.zeros((), state.archive.outputs.dtype)),
        )
        is_discrete = state.variables and state.variables.mask(Integer, Choice, Permutation).any()
        least = _MIN_TAU_DISCRETE if is_discrete else _MIN_TAU
        # The model knows nothing of failures, so it has no say where they are common.
        is_trusted = (tau >= least) & (2 * successes > done)
        first = 1 + jnp.maximum(len(points) // 50, 4 - archive.size)
        batch = jnp.maximum(jnp.where(done == 0, first, (done + 1) // 2), self.min_batch)
        is_known = archive.matches(points).any(axis=1)
        order = jnp.lexsort([_loss(model(points)), is_known, is_scored])
        return (jnp.argsort(order) < batch) & ~is_trusted

    def tell(self, state: SurrogateState, population: Array, scores: Scores) -> SurrogateState:
        if scores.is_scored is None:
            scores = scores._replace(is_scored=jnp.ones(len(population), bool))
        points = _points(state, population)
        is_scored = jnp.asarray(scores.is_scored)
        archive, model, tau = self._fitted(state, points, scores)
        modelled = model(points)
        is_real = is_scored.all() | (is_scored & ~jnp.isfinite(scores.fitness))
        told = Scores(jnp.where(is_real, scores.fitness, -modelled[:, 0]), noise=scores.noise)
        if scores.constraints is not None:
            limits = jnp.where(is_real[:, None], scores.constraints, modelled[:, 1:])
            told = told._replace(constraints=limits)
        search = self._search.tell(state.search, population, told)
        optimum = _optimum(state, model, self._search.recommend(search))
        is_new = jnp.isfinite(optimum).all() & ~archive.matches(_points(state, optimum[None])).any()
        optimum = jnp.where(is_new, optimum, state.optimum)
        return state._replace(
            search=search,
            archive=archive,
            model=model,
            optimum=optimum,
            has_optimum=is_new,
            tau=tau,
        )

    def asked_noise(self, state: SurrogateState) -> Array:
        # The last row is the model's optimum.
        return self._search.asked_noise(state.search).at[-1].set(jnp.nan)

    def recommend(self, state: SurrogateState) -> Array:
        return self._search.recommend(state.search)

    def metrics(self, state: SurrogateState) -> dict[str, Array]:
        return self._search.metrics(state.search) | {"tau": state.tau}

    def converged(self, state: SurrogateState) -> Array:
        return self._search.converged(state.search)

    def _fitted(
        self, state: SurrogateState, points: Array, scores: Scores
    ) -> tuple[Archive, Quadratic, Array]:
        """Return the archive with what has been scored so far, its model, and that model's tau."""
        constraints.require_count(self, scores, state.archive.outputs.shape[1] - 1)
        archive = state.archive.adding(points, scores)
        done = jnp.sum(jnp.asarray(scores.is_scored))
        most_tested = min(max(_MIN_TESTED, 3 * len(points) // 4), len(archive.genomes))
        is_tested = jnp.arange(most_tested) < jnp.maximum(_MIN_TESTED, 6 * done // 5)
        return archive, *archive.model(is_tested)


def kendall_tau(a: Array, b: Array, is_used: Array) -> Array:
    """Return the rank correlation tau-b of the used entries; 0 if those of one are all equal."""
    both = is_used[:, None] & is_used
    a, b = (jnp.where(both, jnp.sign(x[:, None] - x), 0) for x in (a, b))
    return jnp.sum(a * b) / jnp.sqrt(jnp.maximum(jnp.sum(a * a) * jnp.sum(b * b), 1))


def _loss(outputs: Array) -> Array:
    """Return a number `[n]` to sort by, the best first: the feasible, then the least violation."""
    limits = outputs[:, 1:] if outputs.shape[1] > 1 else None
    return -constraints.ordered(Scores(-outputs[:, 0], constraints=limits))


def _points(state: SurrogateState, genomes: Array) -> Array:
    """Return what the objective sees of `genomes`: an integer's cell, and not a place in it."""
    return genomes if state.variables is None else state.variables.snap(genomes)


def _optimum(state: SurrogateState, model: Quadratic, mean: Array) -> Array:
    """Return the model's optimum, with the choices and the orders of the search's `mean`."""
    if state.variables is None or state.box is None:
        return model.minimum(state.box).astype(mean.dtype)
    variables = state.variables
    lower, upper = state.box

    def fixing(is_fixed: Any, genome: Array) -> Array:
        point = variables.snap(genome)
        box = jnp.where(is_fixed, point, lower), jnp.where(is_fixed, point, upper)
        return jnp.where(is_fixed, genome, model.minimum(box).astype(mean.dtype))

    is_key = variables.mask(Choice, Permutation)
    is_integer = variables.mask(Integer)
    optimum = fixing(is_key, mean)
    if not is_integer.any():
        return optimum
    # A step within a cell changes nothing, and would teach CMA-ES a wrong scale.
    optimum = jnp.where(
        is_integer & (variables.snap(optimum) == variables.snap(mean)), mean, optimum
    )
    return fixing(is_key | is_integer, optimum)
