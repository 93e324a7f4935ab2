"""Random numbers: the streams of a run, and noise that compiles to one loop."""

import enum
import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from evojax_lab.core import checks


class Stream(enum.IntEnum):
    """What a key is for. No two streams of a seed share an episode or a minibatch."""

    PARAMS = 0
    STRATEGY = 1
    SEARCH = 2
    VALIDATION = 3
    FINAL = 4
    EVALUATE = 5


def stream_key(seed: int, stream: Stream) -> np.ndarray:
    """Return the data of the root key of a stream. It is made on the host: nothing compiles."""
    seed = checks.count("seed", seed, minimum=0)
    return np.random.SeedSequence(seed, spawn_key=(int(stream),)).generate_state(2)


def stream_keys(seed: int) -> np.ndarray:
    """Return those of all streams, `[streams, 2]`."""
    return np.stack([stream_key(seed, stream) for stream in Stream])


def key_type() -> jax.ShapeDtypeStruct:
    """Return what stands for a key in a trace. Making a real one would compile a program."""
    return jax.ShapeDtypeStruct((), jax.random.key_dtype())


def as_key(data: Any) -> Array:
    """Turn `uint32[2]` into a key."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


@partial(jax.jit, static_argnums=(1, 2, 3))
def normal(
    key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32, copies: int = 1
) -> Array:
    """Draw standard normals by Box and Muller's method, at float32 resolution.

    Several times faster than `jax.random.normal` on a CPU, where that makes a pass over memory for
    every four rounds of its cipher. A draw depends on the key and its position alone, so each
    device makes its own rows, and gets the same numbers in any layout.
    Each row comes `copies` times.
    """
    u, v = _uniform_pair(key, shape, copies)
    radius = jnp.sqrt(-2 * jnp.log(u))
    angle = math.pi * (v - 0.5)
    # The sine is its [5/4] Pade approximant, good to 4e-6 here. Ending on a division also keeps XLA
    # from drawing the numbers again in each operation that reads them.
    s = angle * angle
    numerator = angle * (1 + s * (-53 / 396 + s * (551 / 166320)))
    return (radius * numerator / (1 + s * (13 / 396 + s * (5 / 11088)))).astype(dtype)


@partial(jax.jit, static_argnums=1)
def uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Draw float32 from (0, 1], with the same speed and independence of layout as `normal`."""
    return _uniform_pair(key, shape)[0]


def index(key: Array, shape: tuple[int, ...], size: ArrayLike) -> Array:
    """Draw int32 from 0 to `size - 1`; `size` may be an array."""
    return (jnp.ceil(uniform(key, shape) * size) - 1).astype(jnp.int32)


def _uniform_pair(key: Array, shape: tuple[int, ...], copies: int = 1) -> list[Array]:
    grid = (math.prod(shape[:-1]), math.prod(shape[-1:]))
    row, column = (lax.broadcasted_iota(jnp.uint32, grid, axis) for axis in (0, 1))
    words = threefry(jax.random.key_data(key), row if copies == 1 else row // copies, column)
    # Signed integers convert to floats in one instruction.
    whole = [(bits >> 1).astype(jnp.int32).astype(jnp.float32) for bits in words]
    return [((x + 0.5) * 2.0**-31).reshape(shape) for x in whole]


def threefry(key: Any, a: Array, b: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011), the cipher behind JAX's default keys.

    It calls `lax`, as Python's operators would take far longer to trace.
    """
    word = np.uint32
    schedule = [key[0], key[1]]
    schedule.append(lax.bitwise_xor(lax.bitwise_xor(*schedule), word(0x1BD11BDA)))
    a = lax.add(a, schedule[0])
    b = lax.add(b, schedule[1])
    for i in range(1, 6):
        for bits in (13, 15, 26, 6) if i % 2 else (17, 29, 16, 24):
            a = lax.add(a, b)
            high = lax.shift_left(b, word(bits))
            low = lax.shift_right_logical(b, word(32 - bits))
            b = lax.bitwise_xor(a, lax.bitwise_or(high, low))
        a = lax.add(a, schedule[i % 3])
        b = lax.add(b, lax.add(schedule[(i + 1) % 3], word(i)))
    return a, b
