"""What quality-diversity strategies share: an archive of the fittest member in each cell."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from evojax_lab.core import bounds, checks, constraints, random
from evojax_lab.core.node import Default, DefaultSize, keep_if, static
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import (
    Scores,
    Strategy,
    Traits,
    checked_behavior,
    needs_behavior,
    no_score,
)
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables import Variables
from evojax_lab.strategies import cells as table
from evojax_lab.strategies.archives import Archive, CVTArchive, GridArchive
from evojax_lab.strategies.cells import Cells, locate
from evojax_lab.strategies.operators import sigma as step_size
from evojax_lab.strategies.operators.start import INITIALIZERS, first_population
from evojax_lab.strategies.tally import DEPTH, Tally

_MAX_GRID_AXES = 4  # A default grid over more would have under four cells on each.
_FENCE = 10  # times as far below the best fitness as the upper quartile, and it is an outlier


class QDState(NamedTuple):
    key: Array
    cells: Cells
    starts: Array  # [k, pop, dim], the first generations
    generation: Array
    box: tuple[Array, Array]  # of the genomes
    min_fitness: Array
    out_of_range: Array  # members of the last generation
    scale: Array  # the unit of sigma
    search: Any  # what the subclass adds
    variables: Variables | None = None
    tally: Tally | None = None  # if members are scored again


class QualityDiversity(Strategy):
    """A subclass breeds a population from the archive, and has `_archived` store its members."""

    pop_size: int = DefaultSize(128)
    archive: Archive | None = None
    sigma: float | Array = Default(0.1)
    min_fitness: float | None = None
    initializer: str = "problem"
    rescore_fraction: float = static(default=0.25)

    def __post_init__(self) -> None:
        self.set_fields(
            pop_size=checks.count("pop_size", self.pop_size, minimum=2),
            sigma=checks.scales("sigma", self.sigma),
            initializer=checks.one_of("initializer", self.initializer, INITIALIZERS),
            rescore_fraction=checks.real(
                "rescore_fraction", self.rescore_fraction, minimum=0, maximum=0.9
            ),
        )
        if self.archive is not None:
            example = "GridArchive(shape=(50, 50), lower=-1, upper=1) or CVTArchive(num_cells=500)"
            checks.instance("archive", self.archive, Archive, example)
        if self.min_fitness is not None:
            self.set_fields(min_fitness=checks.real("min_fitness", self.min_fitness))

    def recommend(self, state: QDState) -> Array:
        return jnp.clip(state.cells.genome[jnp.argmax(state.cells.fitness)], *state.box)

    def metrics(self, state: QDState) -> dict[str, Array]:
        filling = _filling(state, state.cells.fitness, state.cells.size)
        return filling | {"out_of_range": state.out_of_range}

    def elites(self, state: QDState) -> tuple[Any, Scores]:
        """Return the elite of each cell that has one, the fittest first."""
        genome, fitness, behavior = jax.device_get(state.cells[:3])
        best = _elite_rows(state)
        return genome[best], Scores(fitness[best], behavior[best])

    def elite_cells(self, state: QDState, scores: Scores) -> np.ndarray | None:
        """Return the cell that each behaviour falls in; see `Elites.cell`."""
        if scores.behavior is None:  # A wrapper may report elites of its own.
            return None
        behavior = np.asarray(scores.behavior)
        best = _elite_rows(state)
        if np.array_equal(behavior, np.asarray(state.cells.behavior)[best]):
            # These are the archive's own elites, whose cells are known without compiling a search.
            cell = best if state.tally is None else np.asarray(state.tally.cell)[best]
        else:
            cell = self._located(state, behavior)
        size = behavior.shape[1]
        return self._archive(size)._indices(cell.astype(np.intp), size)

    def keep_elites(self, state: QDState, scores: Scores) -> tuple[Any, dict[str, Any]]:
        """Keep the fittest for each cell that their mean behaviours fall in."""
        fitness, behavior = map(np.asarray, scores)
        cell = self._located(state, behavior)
        order = np.argsort(-fitness, kind="stable")
        order = order[np.isfinite(fitness + behavior.sum(axis=1))[order]]
        kept = order[np.sort(np.unique(cell[order], return_index=True)[1])]
        return kept, _filling(jax.device_get(state), fitness[kept], len(kept))

    def traits(self) -> Traits:
        warnings = {}
        # Only members that are worth nothing lie beyond a range that grows.
        if self.archive is not None and self.archive.lower is not None:
            warnings["out_of_range"] = (
                "Some behaviours were beyond the archive's bounds. They compete in the outermost "
                "cells, and are counted in history['out_of_range']. Widen the bounds to tell them "
                "apart."
            )
        return Traits(
            needs_behavior=True,
            behavior_size=None if self.archive is None else self.archive._behavior_size(),
            handles_failures=True,
            validates_elites=self.rescore_fraction > 0,
            no_restarts="would lose its archive",
            warnings=warnings,
        )

    def _start(self, key: Array, space: Space, groups: int = 1) -> QDState:
        """Return the first state, but for its `search`. Each group keeps at least two children."""
        size = space.behavior_size
        if size is None:
            raise needs_behavior(self)
        archive = self._archive(size)
        key, start_key = jax.random.split(key)
        count, layout = archive._layout(size)
        dtype = no_score().dtype
        tally = None
        members = self.pop_size // groups
        again = groups * min(int(self.rescore_fraction * members), members - 2)
        if space.stochastic and again:
            count *= DEPTH
            tally = Tally.empty(count, again, dtype)
        cells = Cells(
            # An empty archive, should every start fail, breeds from `x0`.
            genome=jnp.broadcast_to(space.x0, (count, space.dim)),
            fitness=jnp.full(count, no_score()),
            behavior=jnp.zeros((count, size), dtype),
            filled=jnp.zeros(count, jnp.int32),
            size=jnp.int32(0),
            range=jnp.zeros((2, size), dtype) if archive.lower is None else archive._box(size),
            layout=layout,
        )
        # A whole archive of starting members is scored over as many generations as that takes.
        rounds = 1 if space.members is None else -(-len(space.members) // self.pop_size)
        starts = first_population(
            start_key,
            space,
            pop_size=rounds * self.pop_size,
            initializer=self.initializer,
            sigma=step_size.first(self, space),
        ).reshape(rounds, self.pop_size, space.dim)
        floor = jnp.asarray(0 if self.min_fitness is None else self.min_fitness, dtype)
        return QDState(
            key=key,
            cells=cells,
            starts=starts,
            generation=jnp.int32(0),
            box=space.finite_bounds(self.sigma),
            min_fitness=floor,
            out_of_range=jnp.int32(0),
            scale=step_size.scale(self, space),
            search=None,
            variables=space.variables,
            tally=tally,
        )

    def _next(self, state: QDState, children: Array) -> tuple[Array, QDState]:
        """Return the `children`, or else starting members while there are any left.

        The last rows give way to members that are scored again.
        """
        is_starting = state.generation < len(state.starts)
        tally = state.tally
        if tally is not None:
            chosen = tally.choose(
                jax.random.fold_in(state.key, 0),
                state.cells.fitness > no_score(state.cells.fitness.dtype),
            )
            state = state._replace(tally=keep_if(is_starting, tally, chosen))
            children = self._with_members(state, children)
        population = lax.cond(is_starting, lambda: state.starts[state.generation], lambda: children)
        # Differences between mirror images would mean nothing, so all rows lie in the box.
        population = bounds.mirror(population, *state.box)
        return population, state._replace(generation=state.generation + 1)

    def _with_members(self, state: QDState, children: Array) -> Array:
        """Return a whole population that ends on the members which the tally asks for."""
        if state.tally is None:
            return children
        asked = state.tally.asked
        genome = state.cells.genome
        if len(children) < self.pop_size:  # They fill in where there are too few members.
            children = jnp.resize(children, (self.pop_size, children.shape[1]))
        last = jnp.where((asked < len(genome))[:, None], genome[asked], children[-len(asked) :])
        return children.at[-len(asked) :].set(last)

    def _draw(self, key: Array, state: QDState, shape: tuple[int, ...]) -> Array:
        """Return cells that have an elite, all with the same chance."""
        return state.cells.filled[random.index(key, shape, jnp.maximum(state.cells.size, 1))]

    def _archived(
        self, state: QDState, population: Array, scores: Scores, as_asked: bool
    ) -> tuple[QDState, Array, Array]:
        """Store the members that beat their cell's elite. Also return all cells and fitness.

        An infeasible member is never stored, and its fitness comes back as `-inf`.
        """
        cells = state.cells
        behavior = checked_behavior(self, scores, cells.range.shape[1]).astype(cells.range.dtype)
        is_usable = jnp.isfinite(scores.fitness) & jnp.isfinite(behavior).all(axis=1)
        if scores.constraints is not None:
            is_usable &= constraints.is_feasible(scores.fitness)
            cells = table.seeded(cells, population, scores.fitness)
        fitness = jnp.where(is_usable, scores.fitness, -jnp.inf).astype(cells.fitness.dtype)
        behavior = jnp.where(is_usable[:, None], behavior, cells.range[0])
        floor = state.min_fitness
        if self.min_fitness is None:
            is_first = (cells.size == 0) & is_usable.any()
            floor = lax.cond(is_first, lambda: jnp.minimum(low_end(fitness), 0), lambda: floor)

        archive = self._archive(behavior.shape[1])
        tally = state.tally
        if archive.lower is None:
            # A range that followed ever worse members outwards would fold the good into one cell.
            counts = is_usable & ((fitness >= floor) | (cells.size == 0))
            wanted = table.widened(cells, behavior, counts)
            cells, tally = table.with_range(archive, cells, tally, wanted)
        lower, upper = cells.range
        error = table.rounding(behavior, *cells.range)
        is_outside = ((behavior < lower - error) | (behavior > upper + error)).any(axis=1)
        cell = locate(archive, cells, behavior)
        if tally is None:
            cells = table.insert(cells, cell, population, fitness, behavior)
        else:
            newcomers = cell, population, fitness, behavior
            cells, tally = table.insert_noisy(archive, cells, tally, *newcomers, as_asked)
        outside = jnp.where(is_usable.any(), is_outside.sum(dtype=jnp.int32), 0)
        state = state._replace(cells=cells, tally=tally, min_fitness=floor, out_of_range=outside)
        return state, cell, fitness

    def _located(self, state: QDState, behavior: np.ndarray) -> np.ndarray:
        """Return the cell `[n]` of each of `behavior` `[n, b]`, on the host."""
        count, size = behavior.shape
        # One program serves any number of elites.
        padded = np.resize(behavior, (max(count, num_cells(state)), size))
        return np.asarray(jax.jit(locate)(self._archive(size), state.cells, padded))[:count]

    def _archive(self, size: int) -> Archive:
        return self.archive or (GridArchive() if size <= _MAX_GRID_AXES else CVTArchive())


def num_cells(state: QDState) -> int:
    return len(state.cells.fitness) // (1 if state.tally is None else DEPTH)


def _elite_rows(state: QDState) -> np.ndarray:
    """Return the rows that hold an elite, the fittest first."""
    return np.argsort(-np.asarray(state.cells.fitness), kind="stable")[: int(state.cells.size)]


def _filling(state: QDState, fitness: Numbers, size: ArrayLike) -> dict[str, Any]:
    qd_score = (fitness - state.min_fitness).clip(min=0).sum()
    return {"coverage": size / num_cells(state), "qd_score": qd_score, "archive_size": size}


def low_end(fitness: Array) -> Array:
    """Return the lowest of the finite `fitness`, but for outliers such as a problem's penalties."""
    ordered = -jnp.sort(-fitness)
    count = jnp.isfinite(fitness).sum()
    best = ordered[0]
    quartile = ordered[count // 4]
    worst = ordered[count - 1]
    fence = best - _FENCE * (best - quartile)
    return jnp.where(quartile < best, jnp.maximum(fence, worst), worst)
