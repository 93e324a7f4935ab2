"""Steps episodes on an accelerator, in rounds of a known number of steps.

The host waits for the device at each test of a loop of unknown length, but it queues the launches
of a whole round at once. So the episodes are only tested between rounds.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel.episodes import lanes, survivors
from evojax_lab.accel.episodes.grid import Episodes, Step, flattened, key_data, with_type_of
from evojax_lab.core.devices import size_in_bytes

_LONGEST = 64  # steps in a round; the last may run nearly so many in vain
_SHORTEST = 8  # A wait costs about as much as a few small steps.
_ROUNDS = 8  # up to a time limit, if those two allow
_TILE = 2**16  # episodes

Axes = Sequence[tuple[int, ...]]


def length(step: core.Jaxpr) -> int:
    """Return an even number of steps for a round, so that one ends on or just after the limit."""
    limit = min(_time_limits(step, step.outvars[0]), default=_ROUNDS * _LONGEST)
    count = max(min(limit // _SHORTEST, _ROUNDS), -(-limit // _LONGEST), 1)
    return 2 * -(-limit // (2 * count))


def tile_width(episodes: Episodes) -> int:
    """Return how many episodes are stepped together. All but the largest grids are one tile."""
    held = copied = 0
    for i in episodes.own_constants:
        size = size_in_bytes(episodes.type_of(i))
        held += size * math.prod(episodes.shape[axis] for axis in episodes.axes[i])
        copied += size * _TILE
    # Tiles pay if the grid fills the device many times over, and their copies take little room.
    if episodes.total > 4 * _TILE and copied <= held:
        return _TILE
    return episodes.total


def play(episodes: Episodes, operands: Sequence[Array]) -> list[Array]:
    """Return the last carry of every episode, with the axes of the grid in front."""
    arrays = [key_data(x) for x in operands]
    constants = [arrays[i] for i in episodes.own_constants]
    axes = [episodes.axes[i] for i in episodes.own_constants]
    in_rounds = partial(
        _in_rounds,
        episodes.masked_step(operands),
        steps=length(episodes.step.jaxpr),
        in_lanes=lanes.obstacle(episodes.step.jaxpr) is None,
    )

    def advance(rows: Array, tile: list[Array], _: Array) -> list[Array]:
        taken = [episodes.take(x, own, rows) for x, own in zip(constants, axes, strict=True)]
        return in_rounds(taken, [(0,)] * len(taken), tile, is_once=True)

    state = episodes.first_state(arrays)
    width = tile_width(episodes)
    if width < episodes.total:
        state = [flattened(x, len(episodes.shape)) for x in state]
        state = survivors.in_tiles(advance, state, width, is_cpu=False)
        state = [x.reshape(episodes.shape + x.shape[1:]) for x in state]
    elif episodes.total:
        state = in_rounds(constants, axes, state, is_once=False)
    return list(map(with_type_of, operands, state))[1:]


def _in_rounds(
    step: Step,
    constants: list[Array],
    axes: Axes,
    state: list[Array],
    *,
    steps: int,
    in_lanes: bool,
    is_once: bool,
) -> list[Array]:
    """Apply `step(constants, state)` to a grid of episodes, until all end or for one round.

    All axes of the grid lead the leaves of `state`, the first of which says what is running. A
    constant has only its own `axes`, so that the episodes of a member share one copy of it.
    """
    grid = state[0].shape
    lane = max(range(len(grid)), key=grid.__getitem__) if in_lanes and grid else None
    if lane is not None:
        step = _in_lanes(step, [lane in own for own in axes])
        state = [jnp.moveaxis(x, lane, -1) for x in state]
        constants = [
            jnp.moveaxis(x, own.index(lane), -1) if lane in own else x
            for x, own in zip(constants, axes, strict=True)
        ]
    for axis in reversed(range(len(grid))):
        if axis != lane:
            step = jax.vmap(step, ([0 if axis in own else None for own in axes], 0))
    traced_once = jax.jit(step, inline=True)

    # One step cannot overwrite the state that its kernels read, so XLA would copy each leaf first.
    # Two go there and back. The barrier keeps XLA from fusing them, which takes it minutes.
    def two_steps(_: Array, state: list[Array]) -> list[Array]:
        return traced_once(constants, lax.optimization_barrier(traced_once(constants, state)))

    def one_round(state: list[Array]) -> list[Array]:
        with jax.named_scope(f"round_of_{steps}"):  # for profiles, and for counting launches
            return lax.fori_loop(0, steps // 2, two_steps, state)

    state = one_round(state) if is_once else lax.while_loop(lambda x: x[0].any(), one_round, state)
    return state if lane is None else [jnp.moveaxis(x, -1, lane) for x in state]


def _in_lanes(step: Step, has_lanes: list[bool]) -> Step:
    def mapped(constants: list[Array], state: list[Array]) -> list[Array]:
        def one(own: dict[int, Array], state: list[Array]) -> list[Array]:
            return step([own.get(i, x) for i, x in enumerate(constants)], state)

        own = {i: x for i, x in enumerate(constants) if has_lanes[i]}
        return lanes.map_lanes(one, is_cpu=False)(own, state)

    return mapped


def _time_limits(step: core.Jaxpr, test: Any) -> Iterator[int]:
    """Yield each `n` for which `test` needs `count + 1 < n`. A wrong guess only costs time."""

    def operands(atom: Any, *primitives: str) -> list[Any]:
        makers = (x for x in step.eqns if x.primitive.name in primitives and x.outvars[0] is atom)
        return next((list(eqn.invars) for eqn in makers), [])

    def integer(atom: Any) -> int:
        is_integer = hasattr(atom, "val") and jnp.issubdtype(atom.aval.dtype, jnp.integer)
        return int(atom.val) if is_integer else 0

    for part in operands(test, "and", "convert_element_type"):
        yield from _time_limits(step, part)
    if sides := operands(test, "lt"):
        is_count = 1 in map(integer, operands(sides[0], "add"))
        if is_count and integer(sides[1]) > 0:
            yield integer(sides[1])
