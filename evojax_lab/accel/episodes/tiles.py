"""Plays many episodes to their ends, paying only for those that are still running.

Episodes advance in rounds that grow in length. Each round gathers the running ones into tiles
of a fixed width, and a tile stops once all its episodes have. So the step is compiled once,
a tile's weights stay in cache, and one long episode holds up one tile, not the population.

An accelerator has the fixed rounds of `rounds`, and all but its largest grids are a single tile.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel.episodes import lanes, rounds
from evojax_lab.accel.episodes.survivors import in_tiles
from evojax_lab.accel.lapack import one_matrix_at_a_time
from evojax_lab.core import devices

_LANES = 48  # Wider tiles spread a step's overhead; narrower ones waste less on survivors.
_CPU_TILE = 128
_CPU_TILE_BYTES = 2**22
_ACCELERATOR_TILE = 2**16


class Episodes(NamedTuple):
    """A grid of episodes, in no layout yet. Its operands are `[is_running, *carry, *constants]`.

    Attributes:
        step: maps one episode's `[*carry, *constants]` to its next `[is_running, *carry]`.
        shape: the size of each axis of the grid, the outermost `vmap` first.
        axes: for each operand, the axes of the grid along which it varies. They lead its shape.
    """

    step: core.ClosedJaxpr
    shape: tuple[int, ...]
    axes: tuple[tuple[int, ...], ...]

    @property
    def num_changing(self) -> int:
        """How many of the operands are not constants."""
        return len(self.step.out_avals)

    @property
    def constants(self) -> list[tuple[Any, tuple[int, ...]]]:
        """The type of each constant in one episode, and its axes."""
        count = self.num_changing
        return list(zip(self.step.in_avals[count - 1 :], self.axes[count:], strict=True))

    def take(self, operand: Array, axes: tuple[int, ...], episodes: Array) -> Array:
        """Return an operand's value in each of the `episodes`, which count through the grid."""
        rows = jnp.zeros_like(episodes)
        for axis in axes:
            stride, size = math.prod(self.shape[axis + 1 :]), self.shape[axis]
            rows = rows * size + lax.rem(lax.div(episodes, jnp.int32(stride)), jnp.int32(size))
        return _flattened(operand, len(axes)).at[rows].get(mode="clip")


class Layout(NamedTuple):
    """How many episodes a tile holds, and what keeps them out of lanes, if anything."""

    width: int
    obstacle: str | None


def choose_layout(episodes: Episodes, platform: str) -> Layout:
    """Choose how the episodes are laid out on a platform, such as `"cpu"`."""
    total, obstacle = max(math.prod(episodes.shape), 1), lanes.obstacle(episodes.step.jaxpr)
    if platform != "cpu":
        return Layout(_ACCELERATOR_TILE if _gains_from_tiles(episodes) else total, obstacle)
    if _has_large_groups(episodes):
        return choose_layout(_one_group(episodes), platform)
    if obstacle is None:
        return Layout(min(_LANES, total + -total % 16), None)
    own = [*episodes.step.out_avals, *(x for x, axes in episodes.constants if axes)]
    width = min(max(_CPU_TILE_BYTES // devices.size_in_bytes(own), 4), _CPU_TILE)
    # Equal tiles waste least on the padding of the last one.
    return Layout(-(-total // -(-total // width)), obstacle)


def play(episodes: Episodes, operands: Sequence[Array], platform: str) -> list[Array]:
    """Return the last carry of every episode, with the axes of the grid in front."""
    if platform == "cpu" and _has_large_groups(episodes):
        return _play_each_group(episodes, operands)
    total, count = math.prod(episodes.shape), episodes.num_changing
    width, obstacle = choose_layout(episodes, platform)
    # Keys travel as plain integers, which can lie in lanes.
    arrays = [_key_data(x) for x in operands]
    own = [i for i in range(count, len(arrays)) if episodes.axes[i]]

    def step(constants: list[Array], state: list[Array]) -> list[Array]:
        inputs = (
            dict(enumerate(arrays))
            | dict(enumerate(state))
            | dict(zip(own, constants, strict=True))
        )
        _, *args = map(_typed, inputs.values(), operands)
        stepped = map(_key_data, core.jaxpr_as_fun(episodes.step)(*args))
        return [jnp.where(state[0], new, old) for new, old in zip(stepped, state, strict=True)]

    def in_rounds(*args: Any, is_once: bool) -> list[Array]:
        steps = rounds.length(episodes.step.jaxpr)
        return rounds.play(step, *args, steps=steps, in_lanes=obstacle is None, is_once=is_once)

    def advance(constants: list[Array], tile: list[Array], length: Array) -> list[Array]:
        if platform != "cpu":
            return in_rounds(constants, [(0,)] * len(own), tile, is_once=True)
        if obstacle is not None:
            return _looped(one_matrix_at_a_time(jax.vmap(step)))(constants, tile, length)
        constants, tile = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), (constants, tile))
        tile = lanes.in_one_kernel(_looped(lanes.map_lanes(step)), constants, tile, length)
        return [jnp.moveaxis(x, -1, 0) for x in tile]

    def one_tile(rows: Array, tile: list[Array], length: Array) -> list[Array]:
        constants = [episodes.take(arrays[i], episodes.axes[i], rows) for i in own]
        return advance(constants, tile, length)

    state = [_in_every_episode(arrays[i], episodes.axes[i], episodes.shape) for i in range(count)]
    if platform != "cpu" and width == total:
        constants, axes = [arrays[i] for i in own], [episodes.axes[i] for i in own]
        state = in_rounds(constants, axes, state, is_once=False)
    elif total:
        state = [_flattened(x, len(episodes.shape)) for x in state]
        state = in_tiles(one_tile, state, width, is_cpu=platform == "cpu")
        state = [x.reshape(episodes.shape + x.shape[1:]) for x in state]
    return list(map(_typed, state, operands))[1:]


def _gains_from_tiles(episodes: Episodes) -> bool:
    """Whether a grid fills an accelerator many times over, and a tile's copies take little room."""
    sizes = [(devices.size_in_bytes(x), axes) for x, axes in episodes.constants if axes]
    held = sum(size * math.prod(episodes.shape[axis] for axis in axes) for size, axes in sizes)
    copied = _ACCELERATOR_TILE * sum(size for size, _ in sizes)
    return math.prod(episodes.shape) > 4 * _ACCELERATOR_TILE and copied <= held


def _has_large_groups(episodes: Episodes) -> bool:
    """Whether the first axis counts runs, each with large constants that all its members share.

    Low-rank members share their run's matrices, which a tile of several runs would have to copy.
    """
    shared = devices.size_in_bytes([x for x, axes in episodes.constants if axes == (0,)])
    has_members = any(axes[:1] == (0,) and axes[1:] for _, axes in episodes.constants)
    return has_members and shared > _CPU_TILE_BYTES // _CPU_TILE


def _one_group(episodes: Episodes) -> Episodes:
    inner = tuple(tuple(axis - 1 for axis in axes if axis) for axes in episodes.axes)
    return Episodes(episodes.step, episodes.shape[1:], inner)


def _play_each_group(episodes: Episodes, operands: Sequence[Array]) -> list[Array]:
    def one(own: dict[int, Array]) -> list[Array]:
        return play(_one_group(episodes), [own.get(i, x) for i, x in enumerate(operands)], "cpu")

    mapped = {i: x for i, x in enumerate(operands) if 0 in episodes.axes[i]}
    return lax.map(one, mapped)


def _looped(step: Callable[..., list[Array]]) -> Callable[..., list[Array]]:
    def advance(constants: list[Array], tile: list[Array], length: Array) -> list[Array]:
        return lax.while_loop(
            lambda loop: (loop[1] > 0) & loop[0][0].any(),
            lambda loop: (step(constants, loop[0]), loop[1] - 1),
            (tile, length),
        )[0]

    return advance


def _in_every_episode(x: Array, axes: tuple[int, ...], grid: tuple[int, ...]) -> Array:
    shape = grid + x.shape[len(axes) :]
    return lax.broadcast_in_dim(x, shape, (*axes, *range(len(grid), len(shape))))


def _flattened(x: Array, num_axes: int) -> Array:
    return x.reshape(math.prod(x.shape[:num_axes]), *x.shape[num_axes:])


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)


def _key_data(x: Array) -> Array:
    return jax.random.key_data(x) if _is_key(x) else x


def _typed(x: Array, like: Array) -> Array:
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if _is_key(like) else x
