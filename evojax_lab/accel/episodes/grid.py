"""A grid of episodes: what a `rollout` has become once every `vmap` around it has added an axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

# Maps an episode's own constants and its `[is_running, *carry]` to the next `[is_running, *carry]`.
Step = Callable[[list[Array], list[Array]], list[Array]]

# A rollout in a trace. Its params are the fields of `Episodes`, and `rollout.py` has its rules.
primitive = core.Primitive("rollout")
primitive.multiple_results = True


def is_rollout(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive is primitive


class Episodes(NamedTuple):
    """A grid of episodes, in no layout yet. Its operands are `[is_running, *carry, *constants]`.

    Attributes:
        step: maps one episode's `[*carry, *constants]` to its next `[is_running, *carry]`.
        shape: the size of each axis of the grid, the outermost `vmap` first.
        axes: for each operand, the axes of the grid along which it varies. They lead its shape.
        may_fuse: whether the run has checked the fused GPU kernel on its own members.
    """

    step: core.ClosedJaxpr
    shape: tuple[int, ...]
    axes: tuple[tuple[int, ...], ...]
    may_fuse: bool = False

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    @property
    def num_changing(self) -> int:
        """How many of the operands are not constants."""
        return len(self.step.out_avals)

    @property
    def own_constants(self) -> list[int]:
        """The places, among the operands, of the constants that differ between episodes."""
        return [i for i in range(self.num_changing, len(self.axes)) if self.axes[i]]

    def type_of(self, operand: int) -> Any:
        """Return the type that the operand at this place has in one episode."""
        return [self.step.out_avals[0], *self.step.in_avals][operand]

    def take(self, operand: Array, axes: tuple[int, ...], episodes: Array) -> Array:
        """Return an operand's value in each of the `episodes`, which count through the grid."""
        rows = jnp.zeros_like(episodes)
        for axis in axes:
            stride = jnp.int32(math.prod(self.shape[axis + 1 :]))
            size = jnp.int32(self.shape[axis])
            rows = rows * size + lax.rem(lax.div(episodes, stride), size)
        return flattened(operand, len(axes)).at[rows].get(mode="clip")

    def first_state(self, arrays: Sequence[Array]) -> list[Array]:
        """Return `[is_running, *carry]`, with every axis of the grid in front of each leaf."""
        state = []
        for x, axes in zip(arrays[: self.num_changing], self.axes, strict=False):
            shape = self.shape + x.shape[len(axes) :]
            kept_axes = (*axes, *range(len(self.shape), len(shape)))
            state.append(lax.broadcast_in_dim(x, shape, kept_axes))
        return state

    def masked_step(self, operands: Sequence[Array]) -> Step:
        """Return a step that leaves an episode as it is once it has ended. It takes keys' data."""
        own = self.own_constants

        def step(constants: list[Array], state: list[Array]) -> list[Array]:
            inputs = list(operands)
            for i, x in (*enumerate(state), *zip(own, constants, strict=True)):
                inputs[i] = with_type_of(operands[i], x)
            stepped = map(key_data, core.jaxpr_as_fun(self.step)(*inputs[1:]))
            return [jnp.where(state[0], new, old) for new, old in zip(stepped, state, strict=True)]

        return step

    def mapped(self, play_one: Callable[..., Any]) -> Callable[..., Any]:
        """Return `play_one(*operands)` under a `vmap` for each axis of the grid."""
        for axis, size in reversed(list(enumerate(self.shape))):
            in_axes = [0 if axis in axes else None for axes in self.axes]
            play_one = jax.vmap(play_one, in_axes, axis_size=size)
        return play_one

    def play_plainly(self, *operands: Array) -> list[Array]:
        """Return every episode's last carry from `while_loop` under `vmap`, which defines it."""
        count = self.num_changing

        def play_one(*operands: Array) -> list[Array]:
            def step(state: list[Array]) -> list[Array]:
                return core.jaxpr_as_fun(self.step)(*state[1:], *operands[count:])

            return lax.while_loop(lambda state: state[0], step, list(operands[:count]))[1:]

        return self.mapped(play_one)(*operands)


def flattened(x: Array, num_axes: int) -> Array:
    """Join the first axes into one."""
    return x.reshape(math.prod(x.shape[:num_axes]), *x.shape[num_axes:])


def key_data(x: Array) -> Array:
    """Return a key as plain integers, which can take any layout, and anything else as it is."""
    return jax.random.key_data(x) if _is_key(x) else x


def with_type_of(like: Array, x: Array) -> Array:
    """Undo `key_data`."""
    return jax.random.wrap_key_data(x, impl=jax.random.key_impl(like)) if _is_key(like) else x


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
