"""Spreads work over devices, in chunks that fit their memory."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evojax_lab.accel import analysis, plain
from evojax_lab.accel.internals import bind
from evojax_lab.accel.replay import Values, needed
from evojax_lab.accel.sharding import (
    AXIS,
    apart,
    num_shares,
    on_each_device,
    padded,
    spread,
    spread_over,
)
from evojax_lab.core import checks
from evojax_lab.core import devices as hardware
from evojax_lab.core.node import is_traced
from evojax_lab.core.types import Numbers, PyTree

ONE_AT_A_TIME = 2**62  # As `bytes_per_row`, it makes each row a chunk.
_COSTLY = ("dot_general", "conv_general_dilated", "scan")
_CPU_CHUNK_BYTES = 2**23  # Near the size of the cache, which is faster than filling the memory.
_SHARED_BYTES = 2**20  # CPU devices share an array from this size on.
_ALIGNMENT = 64  # bytes; JAX copies a host buffer that is aligned to less
_CHECKSUM_STEPS = 256
_TINY_GENES = 16
_MARGIN = 1.2  # Within a larger program, XLA lays the same arrays out a little differently.


class Chunking(NamedTuple):
    """How a device works through its share of the rows."""

    size: int  # rows in a chunk
    bytes: int  # of temporary memory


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


def with_float64(mesh: Mesh) -> Mesh:
    """Return a mesh that can rank and factorise in float64: for a TPU, which cannot, the CPU."""
    return first_cpu() if mesh.devices[0].platform == "tpu" else mesh


def first_cpu() -> Mesh:
    return Mesh(jax.local_devices(backend="cpu")[:1], (AXIS,))


def has_cpu() -> bool:
    """Whether JAX may use the CPU. `JAX_PLATFORMS=cuda` forbids that."""
    platforms = jax.config.values["jax_platforms"]
    return not platforms or "cpu" in platforms.split(",")


def is_cpu(mesh: Mesh) -> bool:
    return mesh.devices[0].platform == "cpu"


def is_gpu(mesh: Mesh) -> bool:
    return mesh.devices[0].platform == "gpu"


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Put all of `tree` on every device. Those of a CPU share one buffer for a large array."""
    whole = NamedSharding(mesh, PartitionSpec())
    if all(_lies_on(whole, x) for x in jax.tree.leaves(tree)):
        return tree  # Even with nothing to move, `device_put` takes some time for each array.
    if is_cpu(mesh):
        tree = jax.tree.map(functools.partial(_shareable, whole), tree)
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


def as_arguments(tree: Any, mesh: Mesh) -> Any:
    """As `replicate`, for a compiled program, which needs no copy of what is in place already."""
    devices = set(mesh.devices.flat)

    def is_in_place(x: Any) -> bool:
        if not isinstance(x, jax.Array):
            return False
        if mesh.size == 1:
            return x.sharding.device_set == devices
        return x.sharding == NamedSharding(mesh, PartitionSpec())

    # Even where it has nothing to move, `device_put` takes longer than a small program does.
    return jax.tree.map(lambda x: x if is_in_place(x) else replicate(x, mesh), tree)


def _lies_on(sharding: NamedSharding, x: object) -> bool:
    return isinstance(x, jax.Array) and not is_traced(x) and x.sharding == sharding


def _shareable(whole: NamedSharding, x: Any) -> Any:
    """Return a large array as aligned host memory that nobody writes to, which JAX leaves there."""
    if is_traced(x) or getattr(x, "nbytes", 0) < _SHARED_BYTES:
        return x
    if isinstance(x, jax.Array):
        is_plain = not (x.weak_type or jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
        return np.asarray(x) if is_plain and x.is_fully_addressable and x.sharding != whole else x
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    size = x.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    own = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(x.shape)
    own[...] = x
    return own


def map_rows(
    fn: Callable[[Array, Any], Any],
    rows: Array,
    shared: PyTree,
    mesh: Mesh,
    bytes_per_row: int,
    least_bytes: int = 0,
    are_whole: bool = False,
) -> Any:
    """Return `fn(rows, shared)`, computed on slices of the rows, each device taking its share.

    On a CPU a chunk fits the cache, unless it is to have `least_bytes`. If the rows `are_whole`
    on every device, each device reads its chunks from there, and makes no copy of its share.
    """
    cores = len(mesh.local_devices)
    if is_cpu(mesh) and hardware.device_memory() / cores < bytes_per_row < ONE_AT_A_TIME:
        # A trace cannot tell what will be fused away, so only the compiler's word refuses a run.
        hardware.require_memory(
            f"The smallest chunk of work on each of {cores} cores",
            cores * _compiled_bytes(_trace_alone(fn, 1, rows, shared, mesh)),
            "Use fewer devices or episodes, a batch_size, or a smaller network.",
        )
    size = _chunk_size(fn, rows, shared, mesh, bytes_per_row)
    if is_cpu(mesh) and least_bytes:
        size = max(size, min(least_bytes, room()) // mesh.size // max(bytes_per_row, 1))
    local = functools.partial(_in_chunks, fn, size)
    if mesh.size == 1:
        return local(rows, shared)
    split = PartitionSpec(AXIS)
    whole = PartitionSpec()
    share = -(-len(rows) // mesh.size)
    if are_whole and size < share:

        def on_own_share(rows: Array, shared: PyTree) -> Any:
            places = lax.axis_index(AXIS) * share + jnp.arange(share)
            return local(rows, shared, jnp.minimum(places, len(rows) - 1))

        outputs = on_each_device(on_own_share, (whole, whole), split, mesh)(rows, shared)
    else:
        with spread_over(mesh):
            divisible = padded(rows, mesh.size)
        outputs = on_each_device(local, (split, whole), split, mesh)(divisible, shared)
    return jax.tree.map(lambda x: x[: len(rows)], keep_whole(outputs, mesh))


def keep_whole(tree: PyTree, mesh: Mesh) -> Any:
    """In a compiled program, have all of `tree` on every device."""
    whole = NamedSharding(mesh, PartitionSpec())
    return tree if mesh.size == 1 else lax.with_sharding_constraint(tree, whole)


def plan(
    fn: Callable[..., Any], rows: Numbers, shared: PyTree, mesh: Mesh, bytes_per_row: int
) -> Chunking:
    """Return what `map_rows` does with these, or with their types. For a CPU, nothing compiles."""
    share = -(-len(rows) // mesh.size)
    size = -(-share // -(-share // _chunk_size(fn, rows, shared, mesh, bytes_per_row)))
    traced = _trace_alone(functools.partial(_in_chunks, fn, size), share, rows, shared, mesh)
    if is_cpu(mesh):
        return Chunking(size, analysis.peak_bytes(traced.jaxpr.jaxpr, is_cpu=True))
    return Chunking(size, _compiled_bytes(traced))


def room() -> int:
    """Return the bytes that a chunk may fill, if it is not sized for a cache.

    Rounded, so that hosts whose free memory differs a little still compile the same program.
    """
    return 2 ** int(math.log2(hardware.device_memory() / 6))


def _chunk_bytes(mesh: Mesh) -> int:
    return _CPU_CHUNK_BYTES if is_cpu(mesh) and not plain.is_on() else room()


def _chunk_size(
    fn: Callable[..., Any], rows: Numbers, shared: PyTree, mesh: Mesh, per_row: int
) -> int:
    """Return the most rows that a device takes at once. On an accelerator, the compiler decides."""
    budget = _chunk_bytes(mesh)
    share = -(-len(rows) // mesh.size)
    if is_cpu(mesh):
        return max(budget // max(per_row, 1), 1)
    traced = functools.cache(lambda size: _trace_alone(fn, size, rows, shared, mesh))
    measured = functools.cache(lambda size: _compiled_bytes(traced(size)))
    guess = analysis.peak_bytes(traced(share).jaxpr.jaxpr, is_cpu=False)
    guess += hardware.size_in_bytes(rows) // mesh.size
    if guess < budget / 4:  # Even unfused it fits with ease, which spares a compilation.
        return share

    def scaled(size: int, needed: int) -> int:
        # Only halves of halves, so that hosts whose compilers differ a little choose alike.
        halvings = math.ceil(math.log2(max(needed / budget * share / size, 1)))
        return -(-share // 2**halvings)

    # A GPU's compiler tries kernels out on real buffers, so the first size must be safe.
    size = scaled(share, guess)
    size = max(size, scaled(size, measured(size)))
    while size > 1 and measured(size) > budget:
        smaller = min(scaled(size, measured(size)), -(-size // 2))
        if 0.75 * measured(size) < measured(smaller) and measured(size) < 3 * budget:
            break  # Most of it is the same for any number of rows.
        size = smaller
    fix = "Use fewer episodes, a batch_size, or a smaller network."
    hardware.require_memory("The smallest chunk of work", measured(size), fix)
    return size


def _trace_alone(fn: Callable[..., Any], count: int, rows: Any, shared: PyTree, mesh: Mesh) -> Any:
    """Trace `fn` on `count` rows, as a program of its own for one device."""
    there = jax.sharding.make_single_device_sharding(mesh.local_devices[0])

    def typed(x: object) -> jax.ShapeDtypeStruct:
        x = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
        return jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type, sharding=there)

    args = jax.ShapeDtypeStruct((count, *rows.shape[1:]), rows.dtype), shared
    with _outside():
        return jax.jit(lambda *args: fn(*args)).trace(*jax.tree.map(typed, args))


def _compiled_bytes(traced: Any) -> int:
    with _outside():
        memory = traced.lower().compile().memory_analysis()
    return math.ceil(_MARGIN * (memory.temp_size_in_bytes + memory.output_size_in_bytes))


@contextlib.contextmanager
def _outside() -> Iterator[None]:
    """Leave the trace that is under way, and the `shard_map` of a sweep."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def stored_if_tiny(population: Array) -> Array:
    """Have XLA store a few rows of a few genes, and not draw them again wherever they are read.

    An objective of so few genes is often elementwise, so the cipher behind the draws can end up
    inside the loop that finds the best value. On jax 0.10, LLVM examines a loop of up to 256 steps
    for being a checksum, and with a cipher in it that takes for ever.
    """
    if len(population) > _CHECKSUM_STEPS or population.size > _TINY_GENES * len(population):
        return population
    return apart(lambda x: x, population)


def place_rows(rows: Array, mesh: Mesh) -> Array:
    """Split a large population, and keep a small one whole on every device."""
    with spread_over(mesh):
        return spread(rows) if num_shares(rows) > 1 else keep_whole(rows, mesh)


def _in_chunks(
    fn: Callable[[Array, Any], Any],
    limit: int,
    rows: Array,
    shared: PyTree,
    places: Array | None = None,
) -> Any:
    """Return `fn(rows, shared)`, in chunks of at most `limit` rows; or that of `rows[places]`."""
    total = len(rows if places is None else places)
    num_chunks = -(-total // limit)
    if num_chunks == 1:
        return fn(rows if places is None else rows[places], shared)
    size = -(-total // num_chunks)
    # The last chunk overlaps the one before, which needs neither padding nor a second program.
    starts = jnp.minimum(jnp.arange(num_chunks) * size, total - size)

    def on_chunk(chunk: Array) -> Any:
        return fn(chunk, shared)

    run = on_chunk if plain.is_on() else _hoisted(on_chunk, rows[:size])

    def one_chunk(start: Array) -> Any:
        # XLA would fuse a dynamic slice into the loops that read it, which then do not vectorise.
        chosen = start + jnp.arange(size)
        if places is not None:
            chosen = places[chosen]
        return run(rows.at[chosen].get(mode="promise_in_bounds"))

    chunks = lax.map(one_chunk, starts)
    overlap = num_chunks * size - total

    def joined(x: Array) -> Array:
        full_chunks = x[:-1].reshape((num_chunks - 1) * size, *x.shape[2:])
        return jnp.concatenate([full_chunks, x[-1, overlap:]])

    return jax.tree.map(joined, chunks)


def _hoisted(fn: Callable[[Array], Any], example: Array) -> Callable[[Array], Any]:
    """Return `fn`, with the products and scans that do not depend on its argument done now.

    XLA does not take them out of the loop over chunks. Other shared values stay inside, where they
    fuse with what reads them.
    """
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(example)
    shared = Values(closed, [None])
    inside = []
    for eqn in needed(closed.jaxpr):
        inputs = shared.read(eqn.invars)
        is_own = bool(eqn.effects) or any(x is None for x in inputs)
        shared.write(eqn, [None] * len(eqn.outvars) if is_own else bind(eqn, *inputs))
        if is_own or eqn.primitive.name not in _COSTLY:
            inside.append(eqn)

    def rest(x: Array) -> Any:
        values = copy.copy(shared)
        values[closed.jaxpr.invars[0]] = x
        for eqn in inside:
            values.write(eqn, bind(eqn, *values.read(eqn.invars)))
        return jax.tree.unflatten(jax.tree.structure(shapes), values.read(closed.jaxpr.outvars))

    return rest
