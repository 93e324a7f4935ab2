"""`rollout`: a `while` loop whose copies under `vmap` end one by one.

It is a primitive. Each `vmap` around it adds an axis to one grid of `Episodes`, and only when a
program is lowered for a platform is it decided how to lay them out: in `tiles` on a CPU, and on an
accelerator in `rounds` or in the fused kernel of `gpu`.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel import internals, plain, replay
from evojax_lab.accel.episodes import rounds, tiles
from evojax_lab.accel.episodes.grid import Episodes, primitive
from evojax_lab.core import lapack, promotion
from evojax_lab.core.types import PyTree

Carry = TypeVar("Carry")

# Rollouts that are traced inside `with may_fuse(True)` are allowed the GPU kernel.
may_fuse = jax.make_user_context(False)


def rollout(
    is_running: Callable[[Carry], Any], step: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """Play one episode: apply `step` to `carry` for as long as `is_running(carry)`.

    The result is that of `jax.lax.while_loop`, up to rounding. But where that, under `jax.vmap`,
    steps every episode until the longest has ended, this drops those that are over, and runs a
    small step as one kernel on a CPU or a recent GPU. Work on closed-over values is done once.

    Args:
        is_running: maps a carry to one boolean. If it is false at the start, no step is taken.
        step: maps a carry to the next. It may close over params, keys and data. It runs in a plain
            `while_loop` if it has side effects, such as `jax.debug.print`, is differentiated
            (forwards only), or lies in a `shard_map` without `check_vma=False`.
        carry: a pytree of arrays, keys and numbers. Each leaf is cast and broadcast to the type
            that `step` gives it, so `0` can start a sum of float vectors.

    >>> def doublings(x):
    ...     return el.rollout(lambda c: c[0] < 100, lambda c: (2 * c[0], c[1] + 1), (x, 0))[1]
    >>> jax.vmap(doublings)(np.array([1, 30, 500])).tolist()
    [7, 2, 0]
    """
    if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
        return lax.while_loop(is_running, step, carry)
    return plain.Fallback().attempt(partial(_rollout, is_running, step, carry))


def roll_again(eqn: core.JaxprEqn, run: Callable[..., list[Any]], inputs: Sequence[Any]) -> Any:
    """Loop as a rollout does, with `run(jaxpr, [*carry, *constants])` for each step."""
    episodes = Episodes(**eqn.params)
    count = episodes.num_changing

    def play_one(*operands: Any) -> list[Array]:
        def step(state: list[Array]) -> list[Array]:
            return run(episodes.step, [*state[1:], *operands[count:]])

        return rollout(lambda state: state[0], step, list(operands[:count]))[1:]

    return episodes.mapped(play_one)(*inputs)


def play(
    episodes: Episodes, operands: Sequence[Array], platform: str, is_one_device: bool
) -> list[Array]:
    """Return the last carry of every episode, in the layout that suits a platform."""
    if plain.is_on():
        return lapack.one_matrix_at_a_time(episodes.play_plainly)(*operands)
    # XLA cannot divide a kernel among devices, so each of them would play every episode.
    if episodes.may_fuse and is_one_device:
        from evojax_lab.accel.episodes.gpu import kernel

        return kernel.play(kernel.code_of(episodes.step), episodes, operands)
    if platform == "cpu":
        return tiles.play(episodes, operands)
    return rounds.play(episodes, operands)


def _rollout(is_running: Callable[[Any], Any], step: Callable[[Any], Any], carry: PyTree) -> Any:
    traced, carry = _trace(is_running, step, carry)
    leaves, treedef = jax.tree.flatten(carry)
    starts = jnp.asarray(is_running(carry))
    # The loops over tiles would not pass the checks of `check_vma`.
    if plain.is_on() or traced.effects or any(map(_device_axes, traced.out_avals)):
        alone = Episodes(traced, shape=(), axes=())
        return jax.tree.unflatten(treedef, alone.play_plainly(starts, *leaves))

    # A leaf that is only handed on is a constant, which episodes can share.
    pairs = zip(traced.jaxpr.invars, traced.jaxpr.outvars[1:], strict=True)
    changes = [before is not after for before, after in pairs]
    fixed = [None if change else leaf for change, leaf in zip(changes, leaves, strict=True)]
    varying_step, constants = replay.without_fixed_work(traced, fixed, [True, *changes])
    operands = [starts, *compress(leaves, changes), *constants]
    episodes = Episodes(varying_step, (), ((),) * len(operands), may_fuse.value)
    _register_rules()
    ended = iter(primitive.bind(*operands, **episodes._asdict()))
    return jax.tree.unflatten(treedef, [next(ended) if x is None else x for x in fixed])


def _trace(
    is_running: Callable[[Any], Any], step: Callable[[Any], Any], carry: PyTree
) -> tuple[core.ClosedJaxpr, Any]:
    """Trace a step and the test after it, and give the carry the types that stepping leads to."""
    paths, treedef = jax.tree.flatten_with_path(carry)
    names = [f"carry{jax.tree_util.keystr(path)}" for path, _ in paths]
    leaves = [jnp.asarray(leaf) for _, leaf in paths]

    def flat_step(*leaves: Array) -> list[Any]:
        stepped = jax.tree.map(jnp.asarray, step(jax.tree.unflatten(treedef, leaves)))
        structure: Any = jax.tree.structure(stepped)
        if structure != treedef:
            raise TypeError(f"step must return a carry like its own, {treedef}, got {structure}.")
        goes_on = is_running(stepped)
        if jax.tree.map(lambda x: (jnp.shape(x), jnp.result_type(x)), goes_on) != ((), bool):
            got = jax.tree.map(jax.typeof, goes_on)
            raise TypeError(f"is_running must return one boolean, got {got}.")
        return [goes_on, *jax.tree.leaves(stepped)]

    # In each pass, a new type reaches at least one more leaf.
    for attempt in range(len(leaves) + 3):
        traced = jax.make_jaxpr(flat_step)(*leaves)
        complaint = None
        for i, (old, new) in enumerate(zip(traced.in_avals, traced.out_avals[1:], strict=True)):
            more_axes = tuple(_device_axes(new) - _device_axes(old))
            if (old.shape, old.dtype) == (new.shape, new.dtype) and not more_axes:
                continue
            complaint = (
                f"step turns {names[i]} from {old.str_short()} into {new.str_short()}. "
                "Each leaf of the carry must keep one shape and dtype from step to step."
            )
            try:
                # As in `while_loop`, a Python number is first promoted.
                leaves[i] = _cast(leaves[i], new, promotes=attempt == 0 and old.weak_type)
                leaves[i] = lax.pcast(leaves[i], more_axes, to="varying")
            except (TypeError, ValueError, NotImplementedError):
                raise TypeError(complaint) from None
        if complaint is None:
            return traced, jax.tree.unflatten(treedef, leaves)
    raise TypeError(complaint)


def _device_axes(aval: Any) -> frozenset[str]:
    """Return the axes along which a `shard_map` with `check_vma` lets a value vary."""
    return frozenset(aval.manual_axis_type.varying)


@promotion.relaxed
def _cast(leaf: Array, new: Any, promotes: bool) -> Array:
    dtype = jnp.result_type(leaf, new.dtype) if promotes else new.dtype
    if dtype != leaf.dtype:
        leaf = leaf.astype(dtype)
    return jnp.broadcast_to(leaf, new.shape)


@primitive.def_impl
def _run_eagerly(*operands: Array, **params: Any) -> list[Array]:
    def compiled() -> list[Array]:
        return jax.jit(partial(primitive.bind, **params))(*operands)

    with jax.disable_jit(False):
        return plain.Fallback().attempt(compiled)


@primitive.def_abstract_eval
def _output_types(*_: Any, **params: Any) -> list[Any]:
    episodes = Episodes(**params)
    avals = episodes.step.out_avals[1:]
    for size in reversed(episodes.shape):
        avals = [core.unmapped_aval(size, 0, aval) for aval in avals]
    return avals


@functools.cache
def _register_rules() -> None:
    internals.register_rules(
        primitive, batch=_batch, differentiate=_differentiate, prune=_prune, lower=_lower
    )


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    """Add an outermost axis to the grid. No operand is broadcast."""
    episodes = Episodes(**params)
    moved = list(operands)
    axes = [tuple(axis + 1 for axis in own) for own in episodes.axes]
    for i, dim in enumerate(dims):
        if dim is not None:
            if dim != 0:  # Even a move that does nothing takes time to trace.
                moved[i] = jnp.moveaxis(moved[i], dim, 0)
            axes[i] = (0, *axes[i])
            size = len(moved[i])
    larger = episodes._replace(shape=(size, *episodes.shape), axes=tuple(axes))
    outputs = primitive.bind(*moved, **larger._asdict())
    return outputs, [0] * len(outputs)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    moving = {i: x for i, x in enumerate(tangents) if x is not None}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return Episodes(**params).play_plainly(*(values.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _prune(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    """Drop the leaves of the carry that neither the loop nor anything after it reads."""
    if not any(used):
        return [False] * len(eqn.invars), None
    episodes = Episodes(**eqn.params)
    constants = [False] * (len(episodes.step.in_avals) - len(used))
    live = None
    while live != used:  # A leaf that is kept may read others, which must then be kept too.
        live = used
        jaxpr, read = internals.without_dead_code(
            episodes.step.jaxpr, [True, *live], kept_inputs=live + constants
        )
        used = read[: len(live)]
    kept = [True, *read]
    pruned = episodes._replace(step=replay.closed(jaxpr), axes=tuple(compress(episodes.axes, kept)))
    invars = list(compress(eqn.invars, kept))
    outvars = list(compress(eqn.outvars, used))
    return kept, eqn.replace(invars=invars, outvars=outvars, params=pruned._asdict())


@promotion.relaxed
def _lower(operands: Sequence[Array], platform: str, is_one_device: bool, **params: Any) -> Any:
    def traced_apart() -> list[Array]:
        """An attempt that fails halfway then leaves nothing behind in the program."""
        return jax.jit(lambda: play(Episodes(**params), operands, platform, is_one_device))()

    return plain.Fallback().attempt(traced_apart)
