"""Steps episodes on an accelerator, in rounds of a known number of steps.

The host waits for the device at each test of a loop of unknown length, but it queues the launches
of a whole round at once. So the episodes are only tested between rounds.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel.episodes import lanes

_LONGEST = 64  # steps in a round; the last may run nearly so many in vain
_SHORTEST = 8  # A wait costs about as much as a few small steps.
_ROUNDS = 8  # up to a time limit, if those two allow

Step = Callable[[list[Array], list[Array]], list[Array]]
Axes = Sequence[tuple[int, ...]]


def length(step: core.Jaxpr) -> int:
    """Return an even number of steps for a round, so that one ends on or just after the limit."""
    limit = min(_time_limits(step, step.outvars[0]), default=_ROUNDS * _LONGEST)
    count = max(min(limit // _SHORTEST, _ROUNDS), -(-limit // _LONGEST), 1)
    return 2 * -(-limit // (2 * count))


def play(
    step: Step,
    constants: list[Array],
    axes: Axes,
    state: list[Array],
    *,
    steps: int,
    in_lanes: bool,
    is_once: bool = False,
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
