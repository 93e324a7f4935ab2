"""Packs the small arrays of a pytree into one or two buffers.

A call of a compiled program costs some microseconds for each array that goes in or comes out, and
more for each class of pytree that Python must flatten. A strategy's state has dozens of tiny
arrays, so for a small search that is most of a generation's time.

The bits are copied, never converted, so unpacking gives back exactly what was packed. Both
functions work inside a trace, and on the host in NumPy.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from evojax_lab.accel import plain
from evojax_lab.core import devices
from evojax_lab.core.types import Numbers

T = TypeVar("T")

SMALL_BYTES = 2**16  # Copying a larger array would cost more than passing it on its own.
_WORDS = {4: np.dtype(np.uint32), 8: np.dtype(np.uint64)}  # a buffer's type, by its size in bytes


class Slot(NamedTuple):
    """Where one leaf lies."""

    array: int  # an index into `Packed.arrays`
    span: tuple[int, int] | None = None  # within that buffer; None if the array is the leaf itself
    shape: tuple[int, ...] = ()
    dtype: np.dtype | None = None
    key_impl: Any = None  # if the leaf is a random key, whose integers are stored


@dataclasses.dataclass(frozen=True)
class Contents:
    treedef: Any
    slots: tuple[Slot, ...]
    num_buffers: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)  # Freezing it would double the time that JAX takes to make one.
class Packed(Generic[T]):
    """A pytree in few arrays: first the buffers, and then each leaf that is not in one."""

    arrays: tuple[Any, ...]
    contents: Contents = dataclasses.field(metadata={"static": True})

    def unpack(self) -> T:
        """Return the pytree. On the host, its small leaves are read-only NumPy arrays."""
        arrays = list(self.arrays)
        for i in range(self.contents.num_buffers):
            if not isinstance(arrays[i], jax.core.Tracer):
                arrays[i] = np.asarray(arrays[i])
        leaves = [_read(arrays[slot.array], slot) for slot in self.contents.slots]
        return self.contents.treedef.unflatten(leaves)


def pack(tree: T) -> Packed[T]:
    """Return the pytree in few arrays. On the plain paths, each leaf stays an array of its own."""
    leaves, treedef = jax.tree.flatten(tree)
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    xp: Any = jnp if is_traced else np
    numbers = [_numbers(leaf, xp) for leaf in leaves]
    sizes = sorted({_word_size(x) for x in numbers if x is not None})
    pieces: list[list[Any]] = [[] for _ in sizes]
    lengths = [0] * len(sizes)
    loose: list[Any] = []
    slots = []
    for leaf, x in zip(leaves, numbers, strict=True):
        if x is None:
            slots.append(Slot(len(sizes) + len(loose)))
            loose.append(leaf)
            continue
        buffer = sizes.index(_word_size(x))
        span = lengths[buffer], lengths[buffer] + math.prod(x.shape)
        key_impl = jax.random.key_impl(leaf) if _is_key(leaf) else None
        slots.append(Slot(buffer, span, x.shape, x.dtype, key_impl))
        pieces[buffer].append(_cast(x.ravel(), _WORDS[_word_size(x)]))
        lengths[buffer] = span[1]
    buffers = [xp.concatenate(parts) for parts in pieces]
    return Packed((*buffers, *loose), Contents(treedef, tuple(slots), len(sizes)))


def unpack_all(many: Sequence[Packed[T]]) -> T:
    """Return pytrees of the same contents, and with no keys, stacked along a new first axis."""
    contents = many[0].contents
    columns = zip(*(packed.arrays for packed in many), strict=True)
    arrays = [np.array([np.asarray(x) for x in column]) for column in columns]
    return contents.treedef.unflatten([_read(arrays[x.array], x) for x in contents.slots])


def _numbers(leaf: Any, xp: Any) -> Any:
    """Return the array that stands for a leaf in a buffer, or None if the leaf stays apart."""
    # A weakly typed number would lose that type in a buffer, and then promote differently.
    if plain.is_on() or not hasattr(leaf, "dtype") or getattr(leaf, "weak_type", False):
        return None
    if _is_key(leaf):
        leaf = jax.random.key_data(leaf)
    is_word = leaf.dtype.kind in "fiu" and leaf.dtype.itemsize in _WORDS
    if not (is_word or leaf.dtype == bool) or devices.size_in_bytes(leaf) > SMALL_BYTES:
        return None
    return xp.asarray(leaf)


def _word_size(x: Numbers) -> int:
    return max(x.dtype.itemsize, 4)  # A boolean takes a word of four bytes.


def _is_key(leaf: Numbers) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _cast(x: Any, dtype: Any) -> Any:
    """Return the same bits as another type; or a boolean as 0 or 1, and back."""
    if x.dtype.kind == "b" or dtype.kind == "b":
        return x.astype(dtype)
    if isinstance(x, np.ndarray):
        return x.view(dtype)
    return lax.bitcast_convert_type(x, dtype)


def _read(array: Any, slot: Slot) -> Any:
    if slot.span is None:
        return array
    start, stop = slot.span
    leaf = _cast(array[..., start:stop], slot.dtype).reshape(array.shape[:-1] + slot.shape)
    if slot.key_impl is None:
        return leaf
    return jax.random.wrap_key_data(leaf, impl=slot.key_impl)
