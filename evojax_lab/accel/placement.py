"""Spreads work over devices, in chunks that fit their memory."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evojax_lab.accel import plain
from evojax_lab.accel.replay import Values, bind, needed
from evojax_lab.accel.rows import AXIS, num_shares, padded, spread, spread_over
from evojax_lab.core import checks
from evojax_lab.core import devices as hardware

ONE_AT_A_TIME = 2**62  # As `bytes_per_row`, it makes each row a chunk.
_PRODUCTS = ("dot_general", "conv_general_dilated")
_LIGHT_WORK = 10**6  # numbers computed in a generation; some hundred microseconds on a core
_CPU_CHUNK_BYTES = 2**23  # Near the size of the cache, which is faster than filling the memory.


def make_mesh(devices: int | Sequence[Any] | None) -> Mesh:
    """Return a mesh of the given devices, of the first few, or of all."""
    chosen = jax.devices() if devices is None else devices
    if not isinstance(chosen, Sequence):
        name = "devices, if not a list of them (use_all_cores() makes one for each core),"
        chosen = jax.devices()[: checks.count(name, devices, maximum=jax.device_count())]
    if not chosen or not all(isinstance(device, jax.Device) for device in chosen):
        raise ValueError(f"devices must be a count or a list from jax.devices(), got {devices!r}.")
    processes = {device.process_index for device in chosen}
    is_own = isinstance(devices, Sequence) and processes == {jax.process_index()}
    if len(processes) < jax.process_count() and not is_own:
        raise ValueError(
            f"devices={devices} leaves out some of the {jax.process_count()} processes. Omit it to "
            "share the run, or pass jax.local_devices() for a run on each process."
        )
    return Mesh(chosen, (AXIS,))


def first_local(mesh: Mesh) -> Mesh:
    return Mesh(mesh.local_devices[:1], (AXIS,))


def is_cpu(mesh: Mesh) -> bool:
    return mesh.devices[0].platform == "cpu"


def is_light(work: float, mesh: Mesh) -> bool:
    """Whether a generation is so little work that CPU cores would lose time by sharing it."""
    return is_cpu(mesh) and work < _LIGHT_WORK and not mesh.is_multi_process


def replicate(tree: Any, mesh: Mesh) -> Any:
    whole = NamedSharding(mesh, PartitionSpec())
    if jax.process_count() == 1:
        return jax.device_put(tree, whole)

    def put(x: Any) -> Any:
        is_local = isinstance(x, np.ndarray) or getattr(x, "is_fully_addressable", False)
        if not mesh.is_multi_process:
            is_shared = isinstance(x, jax.Array) and not is_local
            return jax.device_put(x.addressable_data(0) if is_shared else x, whole)
        # `device_put` would gather every process's copy, to compare them.
        if not is_local or jax.typeof(x).weak_type or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        return jax.make_array_from_process_local_data(whole, np.asarray(x))

    return jax.tree.map(put, tree)


def map_rows(
    fn: Callable[[Array, Any], Any], rows: Array, shared: Any, mesh: Mesh, bytes_per_row: int
) -> Any:
    """Return `fn(rows, shared)`, computed on slices of the rows, each device taking its share."""
    local = functools.partial(_in_chunks, fn, chunk_size(mesh, bytes_per_row))
    if mesh.size == 1:
        return local(rows, shared)
    split, whole = PartitionSpec(AXIS), PartitionSpec()
    with spread_over(mesh):
        divisible = padded(rows, mesh.size)
    outputs = jax.shard_map(
        local, mesh=mesh, in_specs=(split, whole), out_specs=split, check_vma=False
    )(divisible, shared)
    return jax.tree.map(lambda x: x[: len(rows)], keep_whole(outputs, mesh))


def keep_whole(tree: Any, mesh: Mesh) -> Any:
    """In a compiled program, have all of `tree` on every device."""
    whole = NamedSharding(mesh, PartitionSpec())
    return tree if mesh.size == 1 else lax.with_sharding_constraint(tree, whole)


def chunk_size(mesh: Mesh, bytes_per_row: int) -> int:
    """Return the most rows that a device takes at once."""
    return max(_chunk_bytes(mesh) // max(bytes_per_row, 1), 1)


def _chunk_bytes(mesh: Mesh) -> int:
    """Rounded, so that hosts whose free memory differs a little still compile the same program."""
    if is_cpu(mesh) and not plain.is_on():
        return _CPU_CHUNK_BYTES
    return 2 ** int(math.log2(hardware.device_memory() / 6))


def place_rows(rows: Array, mesh: Mesh) -> Array:
    """Split a large population, and keep a small one whole on every device."""
    with spread_over(mesh):
        return spread(rows) if num_shares(rows) > 1 else keep_whole(rows, mesh)


def _in_chunks(fn: Callable[[Array, Any], Any], limit: int, rows: Array, shared: Any) -> Any:
    total = len(rows)
    num_chunks = -(-total // limit)
    if num_chunks == 1:
        return fn(rows, shared)
    size = -(-total // num_chunks)
    # The last chunk overlaps the one before, which needs neither padding nor a second program.
    starts = jnp.minimum(jnp.arange(num_chunks) * size, total - size)

    def on_chunk(chunk: Array) -> Any:
        return fn(chunk, shared)

    run = on_chunk if plain.is_on() else _hoisted(on_chunk, rows[:size])

    def one_chunk(start: Array) -> Any:
        # XLA would fuse a dynamic slice into the loops that read it, which then do not vectorise.
        return run(rows.at[start + jnp.arange(size)].get(mode="promise_in_bounds"))

    chunks = lax.map(one_chunk, starts)
    overlap = num_chunks * size - total
    return jax.tree.map(
        lambda x: jnp.concatenate([x[:-1].reshape(-1, *x.shape[2:]), x[-1, overlap:]]), chunks
    )


def _hoisted(fn: Callable[[Array], Any], example: Array) -> Callable[[Array], Any]:
    """Return `fn`, with the matrix products that do not depend on its argument done now.

    XLA does not take them out of the loop over chunks. Other shared values stay inside, where they
    fuse with what reads them.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(example)
    shared, inside = Values(closed, [None]), []
    for eqn in needed(closed.jaxpr):
        inputs = shared.read(eqn.invars)
        is_own = bool(eqn.effects) or any(x is None for x in inputs)
        shared.write(eqn, [None] * len(eqn.outvars) if is_own else bind(eqn, *inputs))
        if is_own or eqn.primitive.name not in _PRODUCTS:
            inside.append(eqn)

    def rest(x: Array) -> Any:
        values = copy.copy(shared)
        values[closed.jaxpr.invars[0]] = x
        for eqn in inside:
            values.write(eqn, bind(eqn, *values.read(eqn.invars)))
        return jax.tree.unflatten(jax.tree.structure(shapes), values.read(closed.jaxpr.outvars))

    return rest
