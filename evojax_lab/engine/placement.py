"""Spreads work over devices, in chunks that fit their memory."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evojax_lab.core import checks
from evojax_lab.core import devices as hardware
from evojax_lab.engine.hoist import hoisted

_AXIS = "members"
_SMALL_BYTES = 2**18
_LIGHT_WORK = 10**6  # numbers computed in a generation; some hundred microseconds on a core
_CPU_CHUNK_BYTES = 2**23  # Near the size of the cache, which is faster than filling the memory.


def make_mesh(devices: int | Sequence[Any] | None) -> Mesh:
    """Return a mesh of the given devices, of the first few, or of all."""
    available = jax.devices()
    if devices is None:
        devices = available
    elif not isinstance(devices, Sequence):
        name = "devices, if not a list of them (use_all_cores() makes one for each core),"
        devices = available[: checks.count(name, devices, maximum=len(available))]
    if not devices or not all(isinstance(device, jax.Device) for device in devices):
        raise ValueError(f"devices must be a count or a list from jax.devices(), got {devices!r}.")
    return Mesh(devices, (_AXIS,))


def is_light(work: float, mesh: Mesh) -> bool:
    """Whether a generation is so little work that CPU devices would lose time by sharing it."""
    return mesh.devices[0].platform == "cpu" and work < _LIGHT_WORK


def replicate(tree: Any, mesh: Mesh) -> Any:
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


@functools.cache
def compiled(fn: Callable[..., Any], mesh: Mesh) -> Callable[..., Any]:
    """Return `fn` jitted for the mesh, with whole outputs on every device."""
    # Without this, XLA uses half the width of AVX-512.
    options = {"xla_cpu_prefer_vector_width": 512} if mesh.devices[0].platform == "cpu" else None
    return jax.jit(fn, out_shardings=NamedSharding(mesh, PartitionSpec()), compiler_options=options)


def map_rows(
    fn: Callable[[Array, Any], Any], rows: Array, shared: Any, mesh: Mesh, bytes_per_row: int
) -> Any:
    """Return `fn(rows, shared)`, computed on slices of the rows, each device taking its share."""
    local = functools.partial(_in_chunks, fn, max(_chunk_bytes(mesh) // max(bytes_per_row, 1), 1))
    if mesh.size == 1:
        return local(rows, shared)
    split, whole = PartitionSpec(_AXIS), PartitionSpec()
    outputs = jax.shard_map(
        local, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False
    )(_padded(rows, mesh), shared)
    return jax.tree.map(lambda x: x[: len(rows)], keep_whole(outputs, mesh))


def keep_whole(tree: Any, mesh: Mesh) -> Any:
    """In a compiled program, have all of `tree` on every device."""
    whole = NamedSharding(mesh, PartitionSpec())
    return tree if mesh.size == 1 else lax.with_sharding_constraint(tree, whole)


def _chunk_bytes(mesh: Mesh) -> int:
    return _CPU_CHUNK_BYTES if mesh.devices[0].platform == "cpu" else hardware.device_memory() // 8


def place_rows(rows: Array, mesh: Mesh) -> Array:
    """Keep a small population whole on every device: making it there beats exchanging it."""
    return rows if _is_split(rows, mesh) else keep_whole(rows, mesh)


def _is_split(rows: Array, mesh: Mesh) -> bool:
    return mesh.size > 1 and hardware.size_in_bytes(rows) > _SMALL_BYTES


def take_rows(rows: Array, indices: Array, mesh: Mesh) -> Array:
    """Return `rows[indices]`, sending those rows between devices and no others."""
    if not _is_split(rows, mesh):
        return rows[indices]

    def local(rows: Array, indices: Array) -> Array:
        indices = indices - lax.axis_index(_AXIS) * len(rows)
        own = rows.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum(own, _AXIS)

    specs = PartitionSpec(_AXIS), PartitionSpec()
    take = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[1], check_vma=False)
    return take(_padded(rows, mesh), indices)


def _padded(rows: Array, mesh: Mesh) -> Array:
    """Repeat the last row until the devices divide the rows: a problem sees only real members."""
    extra = -len(rows) % mesh.size
    return jnp.concatenate([rows, *[rows[-1:]] * extra])


def _in_chunks(fn: Callable[[Array, Any], Any], limit: int, rows: Array, shared: Any) -> Any:
    total = len(rows)
    num_chunks = -(-total // limit)
    if num_chunks == 1:
        return fn(rows, shared)
    size = -(-total // num_chunks)
    # The last chunk overlaps the one before, which needs neither padding nor a second program.
    starts = jnp.minimum(jnp.arange(num_chunks) * size, total - size)
    on_chunk = hoisted(lambda chunk: fn(chunk, shared), rows[:size])

    def one_chunk(start: Array) -> Any:
        # XLA would fuse a dynamic slice into the loops that read it, which then do not vectorise.
        return on_chunk(rows.at[start + jnp.arange(size)].get(mode="promise_in_bounds"))

    chunks = lax.map(one_chunk, starts)
    overlap = num_chunks * size - total
    return jax.tree.map(
        lambda x: jnp.concatenate([x[:-1].reshape(-1, *x.shape[2:]), x[-1, overlap:]]), chunks
    )
