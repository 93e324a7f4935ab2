"""Whole episodes in one Pallas Mosaic GPU kernel, each in the registers of its own thread.

A block is 128 threads, so each scalar of the unrolled step becomes a vector of 128. The block
loops until all its episodes have ended, and touches memory only before and after.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, Device, lax
from jax.extend import core

from evojax_lab.accel.episodes.gpu.scalars import BOOL, F32
from evojax_lab.accel.episodes.gpu.unroll import Code, Declined, Instruction, stored_as, unroll
from evojax_lab.accel.episodes.grid import Episodes
from evojax_lab.accel.episodes.survivors import from_words, to_words

THREADS = 128

_MIN_JAX = 0, 11, 2
_GENERATIONS = "9", "10"  # of compute capability: Hopper, and Blackwell for data centres
_MAX_REGISTERS = 240  # of a thread's 255; steps first spilled at an estimate above 245
_MAX_INSTRUCTIONS = 4000  # More take too long to compile.


def device_obstacle(device: Device) -> str | None:
    """Say why a device cannot run the kernel, if it cannot."""
    if str(getattr(device, "compute_capability", "")).split(".")[0] not in _GENERATIONS:
        return (
            "it needs an NVIDIA GPU of compute capability 9 or 10, such as an H100 or a B200, "
            f"and the {device.device_kind} has {getattr(device, 'compute_capability', 'none')}"
        )
    return None


def code_of(step: core.ClosedJaxpr) -> Code:
    """Return a step's code, or raise `Declined` with the reason why no kernel can hold it."""
    if jax.__version_info__ < _MIN_JAX:
        raise Declined(f"it needs jax {'.'.join(map(str, _MIN_JAX))}, not {jax.__version__}")
    try:
        code = unroll(step)
    except Declined:
        raise
    except Exception as error:  # A primitive in a form that its rule does not know stops no run.
        raise Declined(f"the step could not be unrolled ({error!r:.200})") from error
    if (count := registers(code)) > _MAX_REGISTERS:
        raise Declined(
            f"an episode's weights and state need about {count:,} registers, "
            f"and a thread has {_MAX_REGISTERS} for them"
        )
    if (count := len(code.instructions)) > _MAX_INSTRUCTIONS:
        raise Declined(f"the step has {count:,} operations (it takes {_MAX_INSTRUCTIONS:,})")
    return code


def registers(code: Code) -> int:
    """Estimate the most numbers that a thread holds at once. Inputs are held throughout."""
    instructions = code.instructions
    holder: list[int | None] = []
    last: dict[int | None, int] = {}

    def compute(root: int) -> None:
        """Compute each value only when it is needed, as the assembler does when short of room."""
        waiting = [root]
        while waiting:
            args = instructions[waiting[-1]].args
            if missing := [i for i in args if i not in time]:
                waiting.append(min(missing))
            elif (place := waiting.pop()) not in time:
                time[place] = len(time)
                last.update({holder[i]: time[place] for i in args})

    for place, (name, dtype, args, _) in enumerate(instructions):
        is_free = name in ("input", "constant") or dtype == BOOL
        holder.append(holder[args[0]] if name.startswith("bitcast") else None if is_free else place)
    time: dict[int, int] = {}
    for place in sorted(code.results):
        compute(place)
    changes = np.zeros(len(instructions) + 1, int)
    for own, end in last.items():
        if own is not None:
            changes[time[own]] += 1
            changes[end] -= 1
    return len(_rows(code)) + int(changes.cumsum().max())


def play(
    code: Code, episodes: Episodes, operands: Sequence[Array], max_steps: Any = 2**31 - 1
) -> list[Array]:
    """Return the last carry of every episode, with the axes of the grid in front."""
    total = math.prod(episodes.shape)
    index = jnp.arange(total + -total % THREADS, dtype=jnp.int32)
    starts, *words = (
        episodes.take(_to_words(x, len(axes)), axes, index).T
        for x, axes in zip(operands, episodes.axes, strict=True)
    )
    steps_left = jnp.where((starts != 0) & (index < total), jnp.int32(max_steps), 0)
    table = jnp.concatenate([steps_left, *words])
    if len(rows := _rows(code)) < len(table):
        table = table[np.array(rows)]
    ended = _launch(code, table)[1:, :total]
    avals = episodes.step.out_avals[1:]
    ends = np.cumsum([math.prod(stored_as(aval)[0]) for aval in avals])
    return [
        _from_words(x.T, aval, episodes.shape)
        for x, aval in zip(jnp.split(ended, ends[:-1]), avals, strict=False)
    ]


def _rows(code: Code) -> list[int]:
    """Return the rows that a thread loads, of `[steps left, *carry, *constants]`."""
    read = {x.value + 1 for x in code.instructions if x.name == "input" and x.value is not None}
    return sorted(read.union(range(len(code.results))))


def _to_words(x: Array, num_axes: int) -> Array:
    x = jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
    return to_words(x, num_axes)


def _from_words(x: Array, aval: Any, grid: tuple[int, ...]) -> Array:
    shape, dtype = stored_as(aval)
    x = from_words(x, dtype).reshape(grid + shape)
    return x if shape == aval.shape else jax.random.wrap_key_data(x, impl="threefry2x32")


def _launch(code: Code, table: Array) -> Array:
    from jax.experimental.pallas import mosaic_gpu

    def episodes(table: Any, ended: Any) -> None:
        _play_block(code, lax.axis_index("block"), table, ended)

    semantics = mosaic_gpu.LoweringSemantics.Lane
    return mosaic_gpu.kernel(
        episodes,
        out_type=jax.ShapeDtypeStruct((len(code.results), table.shape[1]), jnp.int32),
        grid=(table.shape[1] // THREADS,),
        grid_names=("block",),
        compiler_params=mosaic_gpu.CompilerParams(lowering_semantics=semantics),
    )(table)


def _play_block(code: Code, block: Array, table: Any, ended: Any) -> None:
    from jax.experimental import pallas

    own = pallas.ds(block * THREADS, THREADS)
    loaded = {row: table[i, own] for i, row in enumerate(_rows(code))}
    # Mosaic gives a constant another layout, which a loop cannot carry and which loses an
    # integer's sign in a `select`. So constants are added to this, and the compiler folds them.
    zero = loaded[0] ^ loaded[0]

    def step(state: list[Array]) -> list[Array]:
        inputs = loaded | dict(enumerate(state))
        values = list[Array]()
        for instruction in code.instructions:
            values.append(_emit(instruction, values, inputs, zero))
        goes_on, *carry = (values[place] for place in code.results)
        stepped = [lax.select(goes_on > zero, state[0] - 1, zero), *carry]
        return list(map(functools.partial(lax.select, state[0] > zero), stepped, state))

    state = [loaded[row] for row in range(len(code.results))]
    for row, x in enumerate(lax.while_loop(lambda state: state[0].max() > 0, step, state)):
        ended[row, own] = x


def _emit(instruction: Instruction, values: list[Array], inputs: Any, zero: Array) -> Array:
    name, dtype, places, value = instruction
    args = [values[place] for place in places]
    if value is None:
        if name == "round":
            return lax.round(args[0], lax.RoundingMethod.TO_NEAREST_EVEN)
        return getattr(lax, name)(*args, *[dtype] * name.endswith("_type"))
    if name == "input":
        return inputs[value + 1]
    bits = lax.add(zero, np.int32(value))
    if dtype == BOOL:
        return lax.ne(bits, zero)
    return (lax.bitcast_convert_type if dtype == F32 else lax.convert_element_type)(bits, dtype)
