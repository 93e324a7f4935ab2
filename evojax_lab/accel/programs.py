"""Compiles the engine's programs, and keeps the latest ones for later runs.

A program is found by the fingerprint of its trace, so it cannot be stale. The trace itself is
skipped only if its arguments hold nothing but the libraries' code and fingerprints taken just now.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, get_opaque_trace_state, jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import PyTreeDef

from evojax_lab.accel import placement, plain
from evojax_lab.accel.compiling import disk_cache, flags
from evojax_lab.accel.compiling.flags import Use
from evojax_lab.accel.episodes.grid import is_rollout
from evojax_lab.accel.fingerprint import fingerprint
from evojax_lab.accel.replay import equations, origins
from evojax_lab.core import devices, lapack
from evojax_lab.core.code import is_library_code
from evojax_lab.core.genome import Layout
from evojax_lab.core.node import is_traced
from evojax_lab.core.types import PyTree

T = TypeVar("T")

# A program has up to two keys, and holds hundreds of memory maps, of which a process gets 65,530.
_MAX_KEYS = 96
LARGE_BYTES = 2**22  # An output of this size that is an input, or another output, is not copied.


class _Program(NamedTuple):
    """A function of flat arrays, which may still be compiling.

    Attributes:
        executable: the compiled function.
        output_types: one for each output.
        treedef: the structure of the outputs.
        places: of each output, among the inputs and then the results; None if it is the results.
        has_gpu_kernel: whether a rollout in it may be the fused kernel.
        trace: kept only where its constants must be checked before it is used again.
    """

    executable: Future[Any]
    output_types: list[Any]
    treedef: Any = None
    places: list[int] | None = None
    has_gpu_kernel: bool = False
    trace: Any = None

    def run(self, leaves: list[Any]) -> Any:
        outputs = self.executable.result()(*leaves)
        if self.places is not None:
            count = len(leaves)
            outputs = [
                jnp.asarray(leaves[i]) if i < count else outputs[i - count] for i in self.places
            ]
        return jax.tree.unflatten(self.treedef, outputs)

    @property
    def has_failed(self) -> bool:
        return self.executable.done() and self.executable.exception() is not None


# All that outlives a run, the least recently used first.
_cache: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
_lock = threading.Lock()


class Programs:
    """Calls functions on a mesh, with whole inputs and outputs on every device.

    As with `jax.jit`, each is traced at its first call with given shapes, and then kept.

    Args:
        mesh: the devices.
        fallback: that of the run which these programs belong to.
        use: what they are for, which decides the compiler's options.
        is_private: whether they may hold a user's data as constants, and so are not kept on disk.
    """

    def __init__(
        self,
        mesh: Mesh,
        fallback: plain.Fallback | None = None,
        use: Use = Use.SEARCH,
        is_private: bool = False,
    ) -> None:
        self._is_private = is_private
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._fallback = fallback or plain.Fallback()
        self._is_cpu = placement.is_cpu(mesh)
        self._use = use
        # The programs that this run has met, which it keeps even if the cache drops them.
        self._found: dict[Hashable, _Program] = {}  # by the arguments' types, compiled or not
        self._ready: dict[Hashable, Any] = {}  # those that have run, by a key that is quick to make

    def __call__(self, fn: Callable[..., Any], *args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        key = fn, quick_signature(leaves, treedef)
        if program := self._ready.get(key):
            return program.run(leaves)
        if is_traced(leaves) or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # Compiler options belong to the outermost jit.
            jitted = self._ready.setdefault(fn, jax.jit(lambda *args: fn(*args)))
            return self._fallback.attempt(lambda: jitted(*args))

        def compiled() -> _Program:
            program = self._find(fn, treedef, types(leaves))
            program.executable.result()
            if program.has_gpu_kernel:
                # A kernel can also fail as it is launched, which must happen while the run can
                # still fall back. So the program is tried out once.
                jax.block_until_ready(program.run(leaves))
            return program

        self._ready[key] = self._fallback.attempt(compiled)
        return self._ready[key].run(leaves)

    def prepare(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Begin to compile, and return the outputs' types, so that the next can be traced."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self(fn, *args)
        leaves, treedef = jax.tree.flatten(args)
        program = self._fallback.attempt(lambda: self._find(fn, treedef, types(leaves)))
        return jax.tree.unflatten(program.treedef, program.output_types)

    def _find(self, fn: Callable[..., Any], treedef: PyTreeDef, inputs: Any) -> _Program:
        """Return a program that this run has met, one from an earlier run, or else a new one."""
        signature = fn, treedef, inputs, plain.is_on()
        if signature not in self._found:
            find = self._new_plain if plain.is_on() else self._recalled_or_new
            self._found[signature] = find(fn, treedef, inputs)
        return self._found[signature]

    def _new_plain(self, fn: Callable[..., Any], treedef: PyTreeDef, inputs: Any) -> _Program:
        traced, outputs = self._trace(fn, treedef, inputs)
        return _Program(_in_a_thread(traced.lower().compile), traced.out_info, outputs)

    def _recalled_or_new(self, fn: Callable[..., Any], treedef: PyTreeDef, inputs: Any) -> _Program:
        settings = self._whole, self._use, repr(jax.config.values)
        by_arguments = fn, treedef, inputs, settings
        if program := _recall(by_arguments):
            return program
        traced, outputs = self._trace(fn, treedef, inputs)
        by_trace = fingerprint([traced.jaxpr]), settings
        program = _recall(by_trace) or self._new_fast(traced, fn.__name__, inputs)
        program = program._replace(treedef=outputs)
        _remember(by_trace, program)
        if is_library_code(treedef):  # A user's code may be edited, so only its trace can tell.
            _remember(by_arguments, program)
        return program

    def _trace(self, fn: Callable[..., Any], treedef: PyTreeDef, inputs: Any) -> tuple[Any, Any]:
        """Return the trace of `fn` on flat arrays, and the structure of its outputs."""
        structures = []

        def flat(*leaves: Any) -> list[Any]:
            outputs, structure = jax.tree.flatten(fn(*jax.tree.unflatten(treedef, leaves)))
            structures.append(structure)
            return outputs

        traced = self._trace_flat(flat, fn.__name__, inputs)
        if lapack.needs_guard(traced.jaxpr):
            guarded = lapack.one_matrix_at_a_time(jaxpr_as_fun(traced.jaxpr))
            traced = self._trace_flat(guarded, fn.__name__, inputs)
        return traced, structures[0]

    def _trace_flat(self, flat: Callable[..., Any], name: str, inputs: Any) -> Any:
        flat.__name__ = flat.__qualname__ = name  # for profiles and JAX's logs
        placed = [
            jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak, sharding=self._whole)
            for shape, dtype, is_weak in inputs
        ]
        return jax.jit(flat, out_shardings=self._whole).trace(*placed)

    def _new_fast(self, traced: Any, name: str, inputs: Any) -> _Program:
        jaxpr = traced.jaxpr.jaxpr
        outputs = traced.out_info
        places = None
        if shorter := _without_copies(traced.jaxpr):
            fewer_outputs, places = shorter
            traced = self._trace_flat(fewer_outputs, name, inputs)
        chosen = flags.for_cpu(jaxpr, self._use) if self._is_cpu else {}
        compile_ = functools.partial(traced.lower().compile, chosen)
        folder = None if self._is_private else disk_cache.folder()
        executable = _in_a_thread(disk_cache.compiled, compile_, folder)
        has_kernel = any(is_rollout(x) and x.params["may_fuse"] for x in equations(jaxpr))
        return _Program(executable, outputs, places=places, has_gpu_kernel=has_kernel)


def _in_a_thread(fn: Callable[..., Any], *args: Any) -> Future[Any]:
    """XLA frees the interpreter while it compiles, so the next program can be traced meanwhile."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(fn, *args)
    pool.shutdown(wait=False)
    return future


def _without_copies(traced: ClosedJaxpr) -> tuple[Callable[..., Any], list[int]] | None:
    """Return a function of only the outputs that must be written, and the places of all."""
    known = {id(x): i for i, x in enumerate(traced.jaxpr.invars)}
    count = len(known)
    kept: list[int] = []
    places = []
    for i, x in enumerate(origins(traced.jaxpr)):
        if id(x) not in known or devices.size_in_bytes(x.aval) < LARGE_BYTES:
            known[id(x)] = count + len(kept)
            kept.append(i)
        places.append(known[id(x)])

    def fewer(*leaves: Any) -> list[Any]:
        outputs = jaxpr_as_fun(traced)(*leaves)
        return [outputs[i] for i in kept]

    return (fewer, places) if len(kept) < len(places) else None


def shared_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit` of a new function, but one whose trace has been seen compiles nothing."""
    found: dict[Hashable, _Program] = {}  # by the arguments' types
    ready: dict[Hashable, _Program] = {}  # the same, by a key that is quick to make
    fallback = plain.Fallback()

    def find(*args: Any) -> _Program:
        guarded = lapack.one_matrix_at_a_time(fn)
        traced, outputs = jax.make_jaxpr(guarded, return_shape=True)(*args)
        key = None if plain.is_on() else fingerprint([traced])
        program = _recall(key)
        # The trace that was kept may hold a NumPy array that has since been written to.
        if program is None or fingerprint([program.trace]) != key:
            program = _Program(Future(), traced.out_avals, trace=traced)
            program.executable.set_result(jax.jit(jaxpr_as_fun(traced)))
            _remember(key, program)
        return program._replace(treedef=jax.tree.structure(outputs))

    def call(*args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        key = quick_signature(leaves, treedef)
        if program := ready.get(key):
            return program.run(leaves)
        signature = treedef, types(leaves)
        if signature not in found:
            found[signature] = fallback.attempt(lambda: find(*args))
        ready[key] = found[signature]
        return ready[key].run(leaves)

    return call


def types(leaves: list[Any]) -> tuple[Any, ...]:
    return tuple((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))


def quick_signature(leaves: list[Any], treedef: PyTreeDef) -> Hashable:
    """Tell arguments apart at least as finely as `types`, which is too slow for every call."""
    avals = [
        (getattr(x, "shape", ()), getattr(x, "dtype", None), getattr(x, "weak_type", None))
        for x in leaves
    ]
    # The type of a Python number, or of NumPy's float64, depends on this setting.
    has_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    return treedef, has_x64, *map(type, leaves), *avals


def has_large_genomes(layout: Layout) -> bool:
    """Whether each copy of a genome matters, as one of a pretrained model does."""
    return layout.nbytes >= LARGE_BYTES


def is_tracing() -> bool:
    """Whether the caller runs under a transformation, such as `jit`, `vmap` or `grad`."""
    with jax.core.eval_context():
        outside = get_opaque_trace_state()
    return get_opaque_trace_state() != outside


def outside_trace(tree: PyTree) -> contextlib.AbstractContextManager[Any]:
    """Step out of the caller's trace, unless `tree` belongs to it. What is kept must not."""
    return contextlib.nullcontext() if is_traced(tree) else jax.core.eval_context()


def cached(key: Hashable, make: Callable[[], T]) -> T:
    """Return `make()`, which traces or compiles, unless the cache of programs has that key."""
    found = _recall(key)
    if found is None:
        found = make()
        _remember(key, found)
    return found


def _recall(key: Hashable) -> Any:
    with _lock:
        found = _cache.pop(key, None)
        if found is None or (isinstance(found, _Program) and found.has_failed):
            return None
        _cache[key] = found  # It is now the newest.
        return found


def _remember(key: Hashable, value: object) -> None:
    with _lock:
        if key is not None:
            _cache[key] = value
        while len(_cache) > _MAX_KEYS:
            _cache.popitem(last=False)
