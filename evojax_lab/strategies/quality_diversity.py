"""What quality-diversity strategies share: an archive of the fittest member in each cell."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.accel import rows
from evojax_lab.core import bounds, checks, constraints, random
from evojax_lab.core.node import Default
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

_MAX_GRID_AXES = 4  # A default grid over more would have under four cells on each.
_FENCE = 10  # times as far below the best fitness as the upper quartile, and it is an outlier
_MARGIN = 0.25  # of a range's width, added to a side that it has outgrown


class Cells(NamedTuple):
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


class QualityDiversity(Strategy):
    """A subclass breeds a population from the archive, and has `_archived` store its members."""

    pop_size: int = 128
    archive: Archive | None = None
    sigma: float | Array = Default(0.1)
    min_fitness: float | None = None
    initializer: str = "problem"

    def __post_init__(self) -> None:
        self._set(
            pop_size=checks.count("pop_size", self.pop_size, minimum=2),
            sigma=checks.real("sigma", self.sigma, above=0, vector=True),
            initializer=checks.one_of("initializer", self.initializer, INITIALIZERS),
        )
        if self.archive is not None:
            example = "GridArchive(shape=(50, 50), lower=-1, upper=1) or CVTArchive(num_cells=500)"
            checks.instance("archive", self.archive, Archive, example)
        if self.min_fitness is not None:
            self._set(min_fitness=checks.real("min_fitness", self.min_fitness))

    def recommend(self, state: QDState) -> Array:
        return jnp.clip(state.cells.genome[jnp.argmax(state.cells.fitness)], *state.box)

    def metrics(self, state: QDState) -> dict[str, Array]:
        cells = state.cells
        return {
            "coverage": cells.size / len(cells.fitness),
            "qd_score": jnp.maximum(cells.fitness - state.min_fitness, 0).sum(),
            "archive_size": cells.size,
            "out_of_range": state.out_of_range,
        }

    def elites(self, state: QDState) -> tuple[Any, Scores]:
        """Return the elite of each cell that has one, the fittest first."""
        genome, fitness, behavior, _, size = jax.device_get(state.cells[:5])
        best = np.argsort(-fitness, kind="stable")[:size]
        return genome[best], Scores(fitness[best], behavior[best])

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
            no_restarts="would lose its archive",
            warnings=warnings,
        )

    def _start(self, key: Array, space: Space) -> QDState:
        """Return the first state, but for its `search`."""
        if (size := space.behavior_size) is None:
            raise needs_behavior(self)
        archive, (key, start_key) = self._archive(size), jax.random.split(key)
        count, layout = archive._layout(size)
        dtype = no_score().dtype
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
        return QDState(key, cells, starts, zero, box, floor, zero, scale, None, space.variables)

    def _next(self, state: QDState, children: Array) -> tuple[Array, QDState]:
        """Return the `children`, or else starting members while there are any left."""
        is_starting = state.generation < len(state.starts)
        population = lax.cond(is_starting, lambda: state.starts[state.generation], lambda: children)
        # Differences between mirror images would mean nothing, so all rows lie in the box.
        population = bounds.mirror(population, *state.box)
        return population, state._replace(generation=state.generation + 1)

    def _draw(self, key: Array, state: QDState, shape: tuple[int, ...]) -> Array:
        """Return cells that have an elite, all with the same chance."""
        return state.cells.filled[random.index(key, shape, jnp.maximum(state.cells.size, 1))]

    def _archived(
        self, state: QDState, population: Array, scores: Scores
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

        archive = self._archive(behavior.shape[1])
        if archive.lower is None:
            # A range that followed ever worse members outwards would fold the good into one cell.
            counts = is_usable & ((fitness >= floor) | (cells.size == 0))
            cells = _widened(archive, cells, behavior, counts)
        (lower, upper), error = cells.range, _rounding(behavior, *cells.range)
        is_outside = ((behavior < lower - error) | (behavior > upper + error)).any(axis=1)
        cell = locate(archive, cells, behavior)
        cells = _insert(cells, cell, population, fitness, behavior)
        outside = jnp.where(is_usable.any(), is_outside.sum(dtype=jnp.int32), 0)
        return state._replace(cells=cells, min_fitness=floor, out_of_range=outside), cell, fitness

    def _archive(self, size: int) -> Archive:
        return self.archive or (GridArchive() if size <= _MAX_GRID_AXES else CVTArchive())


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


def _widened(archive: Archive, cells: Cells, behavior: Array, is_usable: Array) -> Cells:
    """Grow the range to hold the behaviours, and sort the elites into its larger cells."""
    known = jnp.where(cells.size > 0, cells.range, behavior[jnp.argmax(is_usable)])
    seen = jnp.concatenate([known, jnp.where(is_usable[:, None], behavior, known[0])])
    low, high = seen.min(axis=0), seen.max(axis=0)
    margin, limit = _MARGIN * high - _MARGIN * low, jnp.finfo(seen.dtype).max
    wanted = jnp.stack([low - margin * (low < known[0]), high + margin * (high > known[1])])
    wanted = jnp.clip(wanted, -limit, limit)

    def move(old: Cells) -> Cells:
        nothing = jnp.full_like(old.fitness, jnp.finfo(old.fitness.dtype).min)
        new = old._replace(fitness=nothing, size=jnp.int32(0), range=wanted)
        return _insert(new, locate(archive, new, old.behavior), *old[:3], put=rows.put_here)

    # Unlike a `cond`, a loop that does not run copies nothing.
    return lax.while_loop(lambda x: jnp.any(x.range != wanted), move, cells)
