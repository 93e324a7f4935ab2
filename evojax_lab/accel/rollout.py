"""Plays many episodes to their ends, paying only for those that are still running.

Episodes advance in rounds that double in length. Each round gathers the running ones into tiles
of a fixed width, and a tile stops once all its episodes have. So the step is compiled once,
a tile's weights stay in cache, and one long episode holds up one tile, not the population.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.accel import lanes
from evojax_lab.core import devices

_FIRST_ROUND = 16  # steps; gathering and scattering a tile costs a few
_LANES = 48  # Wider tiles spread a step's overhead; narrower ones waste less on survivors.
_CPU_TILE_BYTES = 2**22
_ACCELERATOR_TILE = 2**16


class Episode(NamedTuple):
    is_running: Array
    steps: Array
    data: Any


Step = Callable[[Any, Episode], Episode]


def play(step: Step, members: Any, starts: Episode) -> Episode:
    """Let each member play from each start, and return the ended episodes `[members, starts]`.

    `step(member, episode)` advances one episode. It must leave an ended one as it is, and end
    every episode eventually.
    """
    num_members, num_starts = len(jax.tree.leaves(members)[0]), len(starts.steps)
    total = num_members * num_starts
    step = jax.jit(step)  # It is traced once, and the trace serves every use below.
    starts = _in_stepped_types(step, members, starts)
    width, advance = _plan(step, members, starts, total)

    def one_round(loop: tuple[Episode, Array]) -> tuple[Episode, Array]:
        episodes, length = loop
        (running,) = jnp.nonzero(episodes.is_running, size=total + width, fill_value=total)
        num_tiles = -(-episodes.is_running.sum() // width)
        length = jnp.where(num_tiles > 1, length, 2**30)  # The last tile has nothing to wait for.

        def one_tile(i: Array, episodes: Episode) -> Episode:
            rows = lax.dynamic_slice_in_dim(running, i * width, width)
            tile = _take(episodes, rows)
            tile = tile._replace(is_running=rows < total)
            tile = advance(_take(members, rows // num_starts), tile, length)
            return jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), episodes, tile)

        episodes = lax.fori_loop(0, num_tiles, one_tile, episodes)
        return episodes, jnp.minimum(episodes.steps.max(), 2**30)

    episodes = jax.tree.map(lambda x: jnp.tile(x, (num_members,) + (1,) * (x.ndim - 1)), starts)
    episodes, _ = lax.while_loop(
        lambda loop: loop[0].is_running.any(), one_round, (episodes, jnp.int32(_FIRST_ROUND))
    )
    return jax.tree.map(lambda x: x.reshape(num_members, num_starts, *x.shape[1:]), episodes)


def _take(tree: Any, rows: Array) -> Any:
    return jax.tree.map(lambda x: x.at[rows].get(mode="clip"), tree)


def _types(tree: Any, skip: int = 0) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[skip:], x.dtype), tree)


def _in_stepped_types(step: Step, members: Any, starts: Episode) -> Episode:
    """Give the starts the types that stepping leads to: a reset's `0` may become a float vector."""
    before, after = None, _types(starts, skip=1)
    while before != after:
        before, after = after, _types(jax.eval_shape(step, _types(members, skip=1), after))

    def convert(x: Array, like: Any) -> Array:
        return jax.vmap(lambda x: jnp.broadcast_to(x.astype(like.dtype), like.shape))(x)

    return jax.tree.map(convert, starts, after)


def _plan(step: Step, members: Any, starts: Episode, total: int) -> tuple[int, Callable[..., Any]]:
    """Choose the width of a tile, and how `advance(members, tile, steps)` lays it out."""
    one = _types((members, starts), skip=1)
    if jax.default_backend() != "cpu":
        return min(total, _ACCELERATOR_TILE), _looped(jax.vmap(step))
    if not lanes.suits_lanes(jax.make_jaxpr(step)(*one).jaxpr):
        width = min(max(_CPU_TILE_BYTES // devices.size_in_bytes(one), 4), 128)
        # Equal tiles waste least on the padding of the last one.
        return -(-total // -(-total // width)), _looped(jax.vmap(step))

    def advance(members: Any, tile: Episode, length: Array) -> Episode:
        members, tile = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), (members, tile))
        tile = lanes.in_one_kernel(_looped(lanes.map_lanes(step)), members, tile, length)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), tile)

    return min(_LANES, total + -total % 16), advance


def _looped(step: Step) -> Callable[[Any, Episode, Array], Episode]:
    def advance(members: Any, tile: Episode, length: Array) -> Episode:
        return lax.while_loop(
            lambda loop: (loop[1] > 0) & loop[0].is_running.any(),
            lambda loop: (step(members, loop[0]), loop[1] - 1),
            (tile, length),
        )[0]

    return advance


def rollout(is_running: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any) -> Any:
    """Return `carry` after `step` has been applied for as long as `is_running(carry)`."""
    return lax.while_loop(is_running, step, carry)
