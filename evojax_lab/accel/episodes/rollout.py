"""`rollout`: a `while` loop whose copies under `vmap` end one by one.

It is a primitive. Each `vmap` around it adds an axis to one grid of `Episodes`, and only when a
program is lowered for a platform is it decided how to lay them out: in the `kernel` of a GPU, or
else in `tiles`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from evojax_lab.accel import plain
from evojax_lab.accel.episodes import kernel, proof, rounds, tiles
from evojax_lab.accel.episodes.tiles import Episodes
from evojax_lab.accel.episodes.unroll import Declined
from evojax_lab.accel.replay import without_fixed_work

Carry = TypeVar("Carry")

_primitive = core.Primitive("rollout")
_primitive.multiple_results = True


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
    traced, carry = _trace(is_running, step, carry)
    leaves, treedef = jax.tree.flatten(carry)
    starts = jnp.asarray(is_running(carry))
    # The loops over tiles would not pass the checks of `check_vma`.
    if plain.is_on() or traced.effects or any(map(_device_axes, traced.out_avals)):
        return jax.tree.unflatten(treedef, _while_loop(traced, starts, *leaves))
    # A leaf that is only handed on is a constant, which episodes can share.
    changes = [
        x is not y for x, y in zip(traced.jaxpr.invars, traced.jaxpr.outvars[1:], strict=True)
    ]
    fixed = [None if change else leaf for change, leaf in zip(changes, leaves, strict=True)]
    jaxpr, constants = without_fixed_work(traced, fixed, [True, *changes])
    operands = [starts, *compress(leaves, changes), *constants]
    ended = iter(_primitive.bind(*operands, step=jaxpr, shape=(), axes=((),) * len(operands)))
    return jax.tree.unflatten(treedef, [next(ended) if x is None else x for x in fixed])


def is_rollout(eqn: core.JaxprEqn) -> bool:
    """Whether an equation is a `rollout`. Its params are the fields of `Episodes`."""
    return eqn.primitive is _primitive


def describe(eqn: core.JaxprEqn, device: Any) -> str:
    """Say which layout a rollout's episodes get on a device, why, and what would be faster.

    Given only a platform's name, such as `"gpu"`, it says what an exported program does.
    """
    episodes, platform = Episodes(**eqn.params), getattr(device, "platform", device)
    total = math.prod(episodes.shape)
    start = "1 episode runs" if total == 1 else f"{total:,} episodes run"
    try:
        if isinstance(device, str):
            raise Declined("the device is not known")
        code = proof.plan(episodes, [device])
    except Declined as reason:
        declined = str(reason)
    else:
        return (
            f"{start} in one fused kernel, each in a GPU thread with about {kernel.registers(code)}"
            " registers, provided that the kernel matches XLA when it is first used."
        )
    width, obstacle = tiles.choose_layout(episodes, platform)
    if platform != "cpu":
        tile = "together" if width >= total else f"in tiles of {width:,}"
        layout = "in lanes" if obstacle is None else f"under vmap, as {obstacle}"
        steps = rounds.length(episodes.step.jaxpr)
        why = "as the step does not suit lanes" if declined == obstacle else f"as {declined}"
        text = f"{start} {tile} {layout}. The host tests them every {steps} steps."
        return f"{text} The fused GPU kernel is not used, {why}."
    if obstacle is None:
        return f"{start} in lanes, {width} at a time in one kernel, which is the fastest layout."
    text = f"{start} in tiles of {width:,} under vmap, as {obstacle}."
    return f"{text} A small step without that would run in lanes, often several times as fast."


def roll_again(eqn: core.JaxprEqn, run: Callable[..., list[Any]], inputs: Sequence[Any]) -> Any:
    """Loop as a rollout does, with `run(jaxpr, [*carry, *constants])` for each step."""
    episodes = Episodes(**eqn.params)
    count = episodes.num_changing

    def one(*operands: Any) -> list[Array]:
        def step(state: list[Array]) -> list[Array]:
            return run(episodes.step, [*state[1:], *operands[count:]])

        return rollout(lambda state: state[0], step, list(operands[:count]))[1:]

    return _over_grid(one, episodes)(*inputs)


def _trace(
    is_running: Callable[[Any], Any], step: Callable[[Any], Any], carry: Any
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
            more_axes = _device_axes(new) - _device_axes(old)
            if (old.shape, old.dtype) == (new.shape, new.dtype) and not more_axes:
                continue
            complaint = (
                f"step turns {names[i]} from {old.str_short()} into {new.str_short()}. "
                "Each leaf of the carry must keep one shape and dtype from step to step."
            )
            # As in `while_loop`, a Python number is first promoted.
            promotes = attempt == 0 and old.weak_type
            try:
                dtype = jnp.result_type(leaves[i], new.dtype) if promotes else new.dtype
                leaf = leaves[i] if dtype == old.dtype else leaves[i].astype(dtype)
                leaves[i] = lax.pcast(
                    jnp.broadcast_to(leaf, new.shape), (*more_axes,), to="varying"
                )
            except (TypeError, ValueError, NotImplementedError):
                raise TypeError(complaint) from None
        if complaint is None:
            return traced, jax.tree.unflatten(treedef, leaves)
    raise TypeError(complaint)


def _device_axes(aval: Any) -> frozenset[str]:
    """Return the axes along which a `shard_map` with `check_vma` lets a value vary."""
    return frozenset(aval.manual_axis_type.varying)


def _while_loop(step: core.ClosedJaxpr, *operands: Array) -> list[Array]:
    """Play one episode in the plain way, which defines the result."""
    count = len(step.out_avals)
    return lax.while_loop(
        lambda state: state[0],
        lambda state: core.jaxpr_as_fun(step)(*state[1:], *operands[count:]),
        list(operands[:count]),
    )[1:]


def _over_grid(one: Callable[..., Any], episodes: Episodes) -> Callable[..., Any]:
    for axis, size in reversed(list(enumerate(episodes.shape))):
        in_axes = [0 if axis in axes else None for axes in episodes.axes]
        one = jax.vmap(one, in_axes, axis_size=size)
    return one


@_primitive.def_impl
def _run_eagerly(*operands: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return jax.jit(partial(_primitive.bind, **params))(*operands)


@_primitive.def_abstract_eval
def _output_types(*_: Any, step: core.ClosedJaxpr, shape: tuple[int, ...], axes: Any) -> list[Any]:
    avals = step.out_avals[1:]
    for size in reversed(shape):
        avals = [core.unmapped_aval(size, 0, aval) for aval in avals]
    return avals


def _batch(operands: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    """Add an outermost axis to the grid. No operand is broadcast."""
    step, shape, axes = Episodes(**params)
    moved, shifted = list(operands), [tuple(axis + 1 for axis in own) for own in axes]
    for i, dim in enumerate(dims):
        if dim is not None:
            moved[i], shifted[i] = jnp.moveaxis(moved[i], dim, 0), (0, *shifted[i])
            size = len(moved[i])
    outputs = _primitive.bind(*moved, step=step, shape=(size, *shape), axes=tuple(shifted))
    return outputs, [0] * len(outputs)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    loop = _over_grid(partial(_while_loop, params["step"]), Episodes(**params))
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def of_moving(values: dict[int, Array]) -> list[Array]:
        return loop(*(values.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))


def _prune(used: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    """Drop the leaves of the carry that neither the loop nor anything after it reads."""
    if not any(used):
        return [False] * len(eqn.invars), None
    step, shape, axes = Episodes(**eqn.params)
    constants, live = [False] * (len(step.in_avals) - len(used)), None
    while live != used:
        live = used
        jaxpr, read = pe.dce_jaxpr(step.jaxpr, [True, *live], instantiate=live + constants)
        used = read[: len(live)]
    kept = [True, *read]
    pruned = Episodes(core.ClosedJaxpr(jaxpr, ()), shape, tuple(compress(axes, kept)))
    invars, outvars = list(compress(eqn.invars, kept)), list(compress(eqn.outvars, used))
    return kept, eqn.replace(invars=invars, outvars=outvars, params=pruned._asdict())


def _lowering(platform: str) -> Any:
    def lower(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        episodes, backend = Episodes(**params), _known_backend(ctx.module_context)
        play = backend and proof.proven_kernel(episodes, backend)
        play = play or partial(tiles.play, episodes, platform=platform)
        return mlir.lower_fun(lambda *operands: play(operands))(ctx, *args)

    return lower


def _known_backend(module: mlir.ModuleContext) -> Any:
    """Return the backend that a program is for, if that is certain and can run a kernel whole."""
    if module.lowering_parameters.for_export or module.backend is None:
        return None
    devices: Any = module.axis_context
    if hasattr(devices, "manual_axes"):
        is_whole = all(n == 1 or x in devices.manual_axes for x, n in devices.mesh.shape.items())
    else:  # XLA cannot divide a kernel among devices, so each would play every episode.
        is_whole = getattr(devices, "num_devices", None) == 1
    platforms = ["gpu" if name == "cuda" else name for name in module.platforms]
    return module.backend if is_whole and platforms == [module.backend.platform] else None


batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
pe.dce_rules[_primitive] = _prune
mlir.register_lowering(_primitive, _lowering("cpu"), platform="cpu")
mlir.register_lowering(_primitive, _lowering("accelerator"))
