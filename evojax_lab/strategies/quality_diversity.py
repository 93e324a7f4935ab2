"""What quality-diversity strategies share: an archive of the fittest member in each cell."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.accel import rows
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
from evojax_lab.core.variables import Variables
from evojax_lab.strategies.archives import Archive, CVTArchive, GridArchive
from evojax_lab.strategies.operators import sigma as step_size
from evojax_lab.strategies.operators.start import INITIALIZERS, first_population
from evojax_lab.strategies.rescoring import DEPTH, Tally

_MAX_GRID_AXES = 4  # A default grid over more would have under four cells on each.
_FENCE = 10  # times as far below the best fitness as the upper quartile, and it is an outlier
_MARGIN = 0.25  # of a range's width, added to a side that it has outgrown


class Cells(NamedTuple):
    """A row for each cell; or, with a `Tally`, for each of its places."""

    genome: Array  # [cells, dim]
    fitness: Array  # [cells]; the lowest float where there is no elite
    behavior: Array  # [cells, b]
    filled: Array  # [cells], of which the first `size` are the cells that have one
    size: Array
    range: Array  # [2, b]
    layout: Any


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
        self._set(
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
            self._set(min_fitness=checks.real("min_fitness", self.min_fitness))

    def recommend(self, state: QDState) -> Array:
        return jnp.clip(state.cells.genome[jnp.argmax(state.cells.fitness)], *state.box)

    def metrics(self, state: QDState) -> dict[str, Array]:
        filling = _filling(state, state.cells.fitness, state.cells.size)
        return filling | {"out_of_range": state.out_of_range}

    def elites(self, state: QDState) -> tuple[Any, Scores]:
        """Return the elite of each cell that has one, the fittest first."""
        (genome, fitness, behavior), best = jax.device_get(state.cells[:3]), _elite_rows(state)
        return genome[best], Scores(fitness[best], behavior[best])

    def elite_cells(self, state: QDState, scores: Scores) -> np.ndarray | None:
        """Return the cell that each behaviour falls in; see `Elites.cell`."""
        if scores.behavior is None:  # A wrapper may report elites of its own.
            return None
        behavior, best = np.asarray(scores.behavior), _elite_rows(state)
        if np.array_equal(behavior, np.asarray(state.cells.behavior)[best]):  # Nothing compiles.
            cell = best if state.tally is None else np.asarray(state.tally.cell)[best]
        else:
            cell = self._located(state, behavior)
        return self._archive(size := behavior.shape[1])._indices(cell.astype(np.intp), size)

    def keep_elites(self, state: QDState, scores: Scores) -> tuple[Any, dict[str, Any]]:
        """Keep the fittest for each cell that their mean behaviours fall in."""
        fitness, behavior = map(np.asarray, scores)
        cell, order = self._located(state, behavior), np.argsort(-fitness, kind="stable")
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
        if (size := space.behavior_size) is None:
            raise needs_behavior(self)
        archive, (key, start_key) = self._archive(size), jax.random.split(key)
        count, layout = archive._layout(size)
        dtype, tally, members = no_score().dtype, None, self.pop_size // groups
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
        zero = jnp.int32(0)
        box, scale = space.finite_bounds(self.sigma), step_size.scale(self, space)
        return QDState(
            key, cells, starts, zero, box, floor, zero, scale, None, space.variables, tally
        )

    def _next(self, state: QDState, children: Array) -> tuple[Array, QDState]:
        """Return the `children`, or else starting members while there are any left.

        The last rows give way to members that are scored again.
        """
        is_starting = state.generation < len(state.starts)
        if (tally := state.tally) is not None:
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
        asked, genome = state.tally.asked, state.cells.genome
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
            cells = _seeded(cells, population, scores.fitness)
        fitness = jnp.where(is_usable, scores.fitness, -jnp.inf).astype(cells.fitness.dtype)
        behavior = jnp.where(is_usable[:, None], behavior, cells.range[0])
        floor = state.min_fitness
        if self.min_fitness is None:
            is_first = (cells.size == 0) & is_usable.any()
            floor = lax.cond(is_first, lambda: jnp.minimum(low_end(fitness), 0), lambda: floor)

        archive, tally = self._archive(behavior.shape[1]), state.tally
        if archive.lower is None:
            # A range that followed ever worse members outwards would fold the good into one cell.
            counts = is_usable & ((fitness >= floor) | (cells.size == 0))
            wanted = _widened(cells, behavior, counts)
            cells, tally = _moved(archive, cells, tally, wanted)
        (lower, upper), error = cells.range, _rounding(behavior, *cells.range)
        is_outside = ((behavior < lower - error) | (behavior > upper + error)).any(axis=1)
        cell = locate(archive, cells, behavior)
        if tally is None:
            cells = _insert(cells, cell, population, fitness, behavior)
        else:
            newcomers = cell, population, fitness, behavior
            cells, tally = _insert_noisy(archive, cells, tally, *newcomers, as_asked)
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


def _filling(state: QDState, fitness: Any, size: Any) -> dict[str, Any]:
    qd_score = (fitness - state.min_fitness).clip(min=0).sum()
    return {"coverage": size / num_cells(state), "qd_score": qd_score, "archive_size": size}


def locate(archive: Archive, cells: Cells, behavior: Array) -> Array:
    """Return the cell `[n]` of each of `behavior` `[n, b]`."""
    lower, upper = cells.range / 16  # So that any span, and its reciprocal, is in range.
    varies, behavior = upper > lower, jnp.asarray(behavior, lower.dtype)
    span = jnp.where(varies, upper - lower, 1)
    unit = jnp.where(varies, jnp.clip((behavior / 16 - lower) / span, 0, 1), 0.5)
    return archive._cell(cells.layout, unit, varies, _rounding(behavior, lower, upper) / span)


def _rounding(behavior: Array, lower: Array, upper: Array) -> Array:
    """Return a few rounding errors `[n, b]` at the scale of the range."""
    is_single = behavior == lax.reduce_precision(behavior, 8, 23)  # as float32 is, under x64 too
    eps = jnp.where(is_single, 2.0**-23, float(jnp.finfo(behavior.dtype).eps))
    return 6 * eps * jnp.maximum(-lower, upper)


def low_end(fitness: Array) -> Array:
    """Return the lowest of the finite `fitness`, but for outliers such as a problem's penalties."""
    ordered, count = -jnp.sort(-fitness), jnp.isfinite(fitness).sum()
    best, quartile, worst = ordered[0], ordered[count // 4], ordered[count - 1]
    fence = best - _FENCE * (best - quartile)
    return jnp.where(quartile < best, jnp.maximum(fence, worst), worst)


def _seeded(cells: Cells, population: Array, fitness: Array) -> Cells:
    """Have an archive that is still empty breed from the member that is nearest to feasible."""
    is_taken = (cells.size == 0) & jnp.isfinite(fitness).any()
    nearest = rows.take(population, jnp.argmax(fitness)).astype(cells.genome.dtype)
    seed = jnp.where(is_taken, nearest, cells.genome[0])
    return cells._replace(genome=cells.genome.at[0].set(seed))


def _insert(
    cells: Cells, cell: Array, genome: Array, fitness: Array, behavior: Array, put: Any = rows.put
) -> Cells:
    """Let the fittest member for each cell, and the first of equals, replace a worse elite."""
    n, count = len(cell), len(cells.fitness)
    held, member = cells.fitness[cell], jnp.arange(n, dtype=jnp.int32)
    best = cells.fitness.at[cell].max(fitness)
    is_best = (fitness == best[cell]) & (fitness > held)
    first = jnp.full(count, n, jnp.int32).at[cell].min(jnp.where(is_best, member, n))
    wins = first[cell] == member
    is_new = wins & (held == jnp.finfo(held.dtype).min)
    place = jnp.where(is_new, cells.size + jnp.cumsum(is_new, dtype=jnp.int32) - 1, count)
    won = jnp.where(wins, cell, count)
    return cells._replace(
        genome=put(cells.genome, won, genome.astype(cells.genome.dtype)),
        fitness=best,
        behavior=rows.put_here(cells.behavior, won, behavior),
        filled=cells.filled.at[place].set(cell, mode="drop"),
        size=cells.size + is_new.sum(dtype=jnp.int32),
    )


def _insert_noisy(
    archive: Archive,
    cells: Cells,
    tally: Tally,
    cell: Array,
    genome: Array,
    fitness: Array,
    behavior: Array,
    as_asked: bool,
) -> tuple[Cells, Tally]:
    """Add the scores of members that were asked for again to their means, and admit the others."""
    places, count = len(cells.fitness), len(tally.asked)
    row, is_there = jnp.arange(len(cell) - count, len(cell)), jnp.isfinite(fitness).any()
    if not as_asked:

        def search(member: Array) -> Array:
            is_it = jnp.all(genome == member, axis=1)
            return jnp.where(is_it.any(), len(cell) - 1 - jnp.argmax(is_it[::-1]), len(cell))

        members = cells.genome[tally.asked].astype(genome.dtype)
        is_in_order = jnp.all((genome[row] == members) | (tally.asked == places)[:, None])
        row = lax.cond(is_in_order, lambda: row, lambda: lax.map(search, members).astype(row.dtype))
    asked = jnp.where(is_there & (row < len(cell)), tally.asked, places)
    moved = cells.behavior[asked]
    moved += (behavior[row] - moved) / (tally.visits[asked, None] + 1)
    new = tally._replace(asked=asked).add(fitness[row])
    new = new._replace(cell=new.cell.at[asked].set(locate(archive, cells, moved), mode="drop"))
    fitness = fitness.at[jnp.where(asked < places, row, len(cell))].set(-jnp.inf, mode="drop")
    new, place, is_elite = new.admit(cell, fitness)
    after = cells._replace(
        genome=rows.put(cells.genome, place, genome.astype(cells.genome.dtype)),
        fitness=jnp.where(is_elite, new.fitness, no_score(fitness.dtype)),
        behavior=rows.put_here(rows.put_here(cells.behavior, asked, moved), place, behavior),
        filled=jnp.nonzero(is_elite, size=places)[0].astype(jnp.int32),
        size=is_elite.sum(dtype=jnp.int32),
    )
    return after, keep_if(is_there, new, tally)


def _widened(cells: Cells, behavior: Array, is_usable: Array) -> Array:
    """Return a range that holds the behaviours."""
    known = jnp.where(cells.size > 0, cells.range, behavior[jnp.argmax(is_usable)])
    seen = jnp.concatenate([known, jnp.where(is_usable[:, None], behavior, known[0])])
    low, high = seen.min(axis=0), seen.max(axis=0)
    margin, limit = _MARGIN * high - _MARGIN * low, jnp.finfo(seen.dtype).max
    wanted = jnp.stack([low - margin * (low < known[0]), high + margin * (high > known[1])])
    return jnp.clip(wanted, -limit, limit)


def _moved(archive: Archive, cells: Cells, tally: Tally | None, wanted: Array) -> tuple[Cells, Any]:
    """Sort the members into the cells of another range."""

    def move(both: tuple[Cells, Any]) -> tuple[Cells, Any]:
        old, tally = both
        cell = locate(archive, new := old._replace(range=wanted), old.behavior)
        if tally is not None:
            return new, tally._replace(cell=cell)
        new = new._replace(
            fitness=jnp.full_like(old.fitness, no_score(old.fitness.dtype)), size=jnp.int32(0)
        )
        return _insert(new, cell, *old[:3], put=rows.put_here), None

    # Unlike a `cond`, a loop that does not run copies nothing.
    return lax.while_loop(lambda x: jnp.any(x[0].range != wanted), move, (cells, tally))
