"""Plays a grid of episodes on a CPU, a tile at a time, paying only for those that still run.

A tile is a batch of a fixed size. So the step is compiled once, a tile's weights stay in the
cache, and one long episode holds up one tile, not the population.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.accel import internals, small_matrices
from evojax_lab.accel.episodes import lanes, layouts, survivors, units
from evojax_lab.accel.episodes.grid import Episodes, Step, key_data, with_type_of
from evojax_lab.accel.episodes.layouts import EpisodeLayout, Kind
from evojax_lab.accel.episodes.units import Rows, Shared
from evojax_lab.core import lapack

Constant = Rows | Shared


def play(episodes: Episodes, operands: Sequence[Array]) -> list[Array]:
    """Return the last carry of every episode, with the axes of the grid in front."""
    layout = layouts.choose(episodes)
    groups = _Groups(episodes.shape, layout)
    arrays = [key_data(x) for x in operands]
    step = episodes.masked_step(operands)
    if lapack.needs_guard(episodes.step):
        step = lapack.one_matrix_at_a_time(step, small_matrices.rule)
    advance_tile = _ADVANCE[layout.kind]

    def constant(place: int, in_tile: Array) -> Constant:
        axes = episodes.axes[place]
        if set(axes) <= set(layout.member_axes):
            return Shared(episodes.take(arrays[place], axes, in_tile[:, 0]))
        return Rows(episodes.take(arrays[place], axes, in_tile))

    def advance(rows: Array, tile: list[Array], least_steps: Array) -> list[Array]:
        in_tile = groups.episodes_in(rows)
        constants = [constant(place, in_tile) for place in episodes.own_constants]
        return advance_tile(step, constants, tile, least_steps)

    state = episodes.first_state(arrays)
    if episodes.total:
        state = [groups.split(x) for x in state]
        state = survivors.in_tiles(advance, state, layout.groups, is_cpu=True)
        state = [groups.joined(x) for x in state]
    return list(map(with_type_of, operands, state))[1:]


class _Groups:
    """Arranges a grid as `[groups, group_size]`, where each group belongs to one member."""

    def __init__(self, grid: tuple[int, ...], layout: EpisodeLayout) -> None:
        others = [axis for axis in range(len(grid)) if axis not in layout.member_axes]
        self._grid = grid
        self._order = [*layout.member_axes, *others]
        self._members = math.prod(grid[axis] for axis in layout.member_axes)
        self._per_member = math.prod(grid[axis] for axis in others)
        self._size = layout.group_size

    def split(self, x: Array) -> Array:
        """A member's last group is filled up with zeros, which are episodes that do not run."""
        shape = x.shape[len(self._grid) :]
        x = jnp.moveaxis(x, self._order, range(len(self._grid)))
        x = x.reshape(self._members, self._per_member, *shape)
        if missing := -self._per_member % self._size:
            x = jnp.pad(x, [(0, 0), (0, missing)] + [(0, 0)] * len(shape))
        return x.reshape(self._members * x.shape[1] // self._size, self._size, *shape)

    def joined(self, x: Array) -> Array:
        """Undo `split`."""
        shape = x.shape[2:]
        x = x.reshape(self._members, len(x) * self._size // self._members, *shape)
        x = x[:, : self._per_member].reshape((*(self._grid[i] for i in self._order), *shape))
        return jnp.moveaxis(x, range(len(self._grid)), self._order)

    def episodes_in(self, groups: Array) -> Array:
        """Return the episodes of these groups, `[groups, group_size]`, counted through the grid."""
        if self._per_member == 1 and self._order == sorted(self._order):
            return groups[:, None]
        numbers = jnp.arange(math.prod(self._grid), dtype=jnp.int32).reshape(self._grid)
        return self.split(numbers).at[groups].get(mode="clip")


def _in_lanes(
    step: Step, constants: list[Constant], tile: list[Array], least_steps: Array
) -> list[Array]:
    shape = units.Tile(*tile[0].shape)
    in_lanes = [shape.as_lanes(x).array for x in constants]
    state = [shape.as_lanes(Rows(x)).array for x in tile]
    one_step = jax.jit(lambda state: lanes.map_lanes(step)(in_lanes, state), inline=True)
    # A branch or a loop in the step is not unrolled, and may be large over all the lanes.
    if lanes.needs_library(jax.make_jaxpr(one_step)(state).jaxpr):
        state = _loop(one_step, state, shape, least_steps)
    else:
        state = internals.in_one_kernel(_loop, one_step, state, shape, least_steps)
    return [shape.as_rows(lanes.Lanes(x)).array for x in state]


def _by_units(
    step: Step, constants: list[Constant], tile: list[Array], least_steps: Array
) -> list[Array]:
    shape = units.Tile(*tile[0].shape)
    laid_out = [shape.laid_out(x) for x in constants]
    state = [shape.laid_out(Rows(x)) for x in tile]
    one_step = jax.jit(lambda state: shape.step(step, laid_out, state), inline=True)
    mapped = jax.make_jaxpr(one_step)(state).jaxpr
    if lanes.foreign_operations(mapped) or lanes.needs_library(mapped):
        state = _loop(one_step, state, shape, least_steps)
    else:
        state = internals.in_one_kernel(_loop, one_step, state, shape, least_steps)
    return [shape.as_rows(x).array for x in state]


def _under_vmap(
    step: Step, constants: list[Constant], tile: list[Array], least_steps: Array
) -> list[Array]:
    in_group = [0 if isinstance(x, Rows) else None for x in constants]
    mapped = jax.vmap(jax.vmap(step, (in_group, 0)))

    def one_step(state: list[Array]) -> list[Array]:
        return mapped([x.array for x in constants], state)

    return _loop(one_step, tile, tile[0].shape, least_steps)


def _loop(
    one_step: Callable[[Any], Any], state: Any, shape: tuple[int, ...], least_steps: Array
) -> Any:
    """Step a tile until all its groups have ended, or so many that it pays to gather the rest."""

    def running_groups(state: Any) -> Array:
        is_running = jax.tree.leaves(state)[0].reshape(shape)
        return is_running.any(axis=1).sum(dtype=jnp.int32)

    at_start = running_groups(state)

    def goes_on(loop: tuple[Any, Array]) -> Array:
        state, steps_owed = loop
        running = running_groups(state)
        is_nearly_full = 8 * running > 7 * at_start
        return (running > 0) & ((steps_owed > 0) | is_nearly_full)

    def advance(loop: tuple[Any, Array]) -> tuple[Any, Array]:
        state, steps_owed = loop
        return one_step(state), steps_owed - np.int32(1)

    return lax.while_loop(goes_on, advance, (state, least_steps))[0]


_ADVANCE = {Kind.LANES: _in_lanes, Kind.UNITS: _by_units, Kind.VMAP: _under_vmap}
