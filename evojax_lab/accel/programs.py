"""Compiles the engine's programs, and keeps the latest ones for later runs.

A program is found by the fingerprint of its trace, so it cannot be stale. The trace itself is
skipped only if its arguments hold nothing but the libraries' code and fingerprints taken just now.
"""

import collections
import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evojax_lab.accel import placement, plain
from evojax_lab.accel.compiling import disk_cache, options, threefry
from evojax_lab.accel.compiling.options import Use
from evojax_lab.accel.episodes import proof
from evojax_lab.accel.fingerprint import fingerprint
from evojax_lab.accel.replay import origins
from evojax_lab.core import devices
from evojax_lab.core.code import is_library_code

# A program has up to two keys, and holds hundreds of memory maps, of which a process gets 65,530.
_MAX_KEYS = 96
_LARGE_BYTES = 2**22  # An output of this size that is an input, or another output, is not copied.


class _Fallback:
    """Replaces a program with a GPU kernel by one without, should its first call fail."""

    def __init__(self, traced: Any) -> None:
        self._traced = traced
        self._working: Any = None

    def run(self, executable: Future[Any], leaves: list[Any]) -> Any:
        if self._working is not None:
            return self._working(*leaves)
        try:
            outputs = jax.block_until_ready(executable.result()(*leaves))
            self._working = executable.result()
        except Exception as error:
            without = proof.without_kernels(self._traced)
            # If this fails too, the kernel is not to blame.
            outputs, self._working = jax.block_until_ready(without(*leaves)), without
            proof.give_up("made its program fail", error)
        return outputs


class _Program(NamedTuple):
    executable: Future[Any]
    outputs: list[Any]
    treedef: Any
    fallback: _Fallback | None = None
    places: list[int] | None = None  # of each output, among the inputs and then the results

    def run(self, leaves: list[Any]) -> Any:
        if self.fallback is not None:
            return self.tree(leaves, self.fallback.run(self.executable, leaves), jnp.asarray)
        return self.tree(leaves, self.executable.result()(*leaves), jnp.asarray)

    def tree(self, inputs: list[Any], results: list[Any], passed: Callable[[Any], Any]) -> Any:
        if self.places is not None:
            count = len(inputs)
            results = [passed(inputs[i]) if i < count else results[i - count] for i in self.places]
        return jax.tree.unflatten(self.treedef, results)


_cache: collections.OrderedDict[Any, _Program] = collections.OrderedDict()
_lock = threading.Lock()


class Programs:
    """Calls functions on a mesh, with whole inputs and outputs on every device.

    As with `jax.jit`, each is traced at its first call with given shapes, and then kept.
    """

    def __init__(self, mesh: Mesh, is_light: bool = False, use: Use = Use.HOT) -> None:
        self._whole = NamedSharding(mesh, PartitionSpec())
        self._is_plain = plain.is_on()
        is_tuned = placement.is_cpu(mesh) and not self._is_plain
        self._tuning = (use, is_light) if is_tuned else None
        self._kept: dict[Any, Any] = {}

    def __call__(self, fn: Callable[..., Any], *args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        # A run on the host comes here twice a generation, so this key is the quickest to make.
        avals = [
            x.aval if hasattr(x, "weak_type") else (np.shape(x), getattr(x, "dtype", None))
            for x in leaves
        ]
        if program := self._kept.get(key := (fn, treedef, *map(type, leaves), *avals)):
            return program.run(leaves)
        if is_traced(leaves) or jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            # Compiler options belong to the outermost jit.
            return self._kept.setdefault(fn, jax.jit(lambda *args: fn(*args)))(*args)
        program = self._kept[key] = self._find(fn, leaves, treedef)
        return program.run(leaves)

    def prepare(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Begin to compile, and return the outputs' types, so that the next can be traced."""
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self(fn, *args)
        leaves, treedef = jax.tree.flatten(args)
        program = self._find(fn, leaves, treedef)
        return program.tree(leaves, program.outputs, lambda x: x)

    def _find(self, fn: Callable[..., Any], leaves: list[Any], treedef: Any) -> _Program:
        signature = fn, treedef, types(leaves)
        if (program := self._kept.get(signature)) is None:
            settings = self._whole, repr((self._tuning, jax.config.values))
            is_known = not self._is_plain and is_library_code(treedef)
            program = _recall((signature, settings)) if is_known else None
            with _collector_paused():
                program = program or self._trace(*signature, settings)
            if is_known:
                _remember((signature, settings), program)
            self._kept[signature] = program
        return program

    def _trace(self, fn: Callable[..., Any], treedef: Any, inputs: Any, settings: Any) -> _Program:
        found = []

        def flat(*leaves: Any) -> list[Any]:
            outputs, own = jax.tree.flatten(fn(*jax.tree.unflatten(treedef, leaves)))
            found.append(own)
            return outputs

        def trace(flat: Callable[..., Any]) -> Any:
            flat.__name__ = flat.__qualname__ = fn.__name__
            jitted = jax.jit(flat, out_shardings=self._whole)
            return jitted.trace(
                *(
                    jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak, sharding=self._whole)
                    for shape, dtype, is_weak in inputs
                )
            )

        traced, places = trace(flat), None
        key = None if self._is_plain else (fingerprint([traced.jaxpr]), settings)
        if program := _recall(key):
            return program._replace(treedef=found[0])
        if not self._is_plain and (shorter := _without_copies(traced.jaxpr)):
            traced, places = trace(shorter[0]), shorter[1]
        executable = Future[Any]()
        chosen = self._tuning and options.for_cpu(traced.jaxpr.jaxpr, *self._tuning)
        try:
            with proof.watch() as kernels:
                lowered = threefry.lowered(traced) if self._tuning else traced.lower()
        except Exception as error:
            if not kernels:
                raise
            executable.set_exception(error)
        else:
            pool = ThreadPoolExecutor(1)  # XLA frees the interpreter while it compiles.
            compile_ = functools.partial(lowered.compile, chosen)
            executable = pool.submit(disk_cache.compiled, compile_, disk_cache.folder())
            pool.shutdown(wait=False)
        fallback = _Fallback(traced) if kernels else None
        program = _Program(executable, traced.out_info, found[0], fallback, places)
        _remember(key, program)
        return program


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes many objects and little garbage, for which Python would search every object."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _without_copies(closed: Any) -> tuple[Callable[..., Any], list[int]] | None:
    """Return a function of only the outputs that must be written, and the places of all."""
    known = {id(x): i for i, x in enumerate(closed.jaxpr.invars)}
    count, kept, places = len(known), list[int](), []
    for i, x in enumerate(origins(closed.jaxpr)):
        if id(x) not in known or devices.size_in_bytes(x.aval) < _LARGE_BYTES:
            known[id(x)] = count + len(kept)
            kept.append(i)
        places.append(known[id(x)])

    def fewer(*leaves: Any) -> list[Any]:
        outputs = jaxpr_as_fun(closed)(*leaves)
        return [outputs[i] for i in kept]

    return (fewer, places) if len(kept) < len(places) else None


def shared_jit(fn: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit` of a new function, but one whose trace has been seen compiles nothing."""
    kept = {}

    def call(*args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        if (signature := (treedef, types(leaves))) not in kept:
            closed, outputs = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
            key = None if plain.is_on() else fingerprint([closed])
            program = _recall(key)
            # The trace that was kept may hold a NumPy array that has since been written to.
            if program is None or fingerprint(program.outputs) != key:
                program = _Program(Future(), [closed], None)
                program.executable.set_result(jax.jit(jaxpr_as_fun(closed)))
                _remember(key, program)
            kept[signature] = program._replace(treedef=jax.tree.structure(outputs))
        return kept[signature].run(leaves)

    return call


def types(leaves: list[Any]) -> tuple[Any, ...]:
    return tuple((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, leaves))


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def outside_trace(tree: Any) -> contextlib.AbstractContextManager[Any]:
    """Step out of the caller's trace, unless `tree` belongs to it. What is kept must not."""
    return contextlib.nullcontext() if is_traced(tree) else jax.core.eval_context()


def _recall(key: Any) -> _Program | None:
    with _lock:
        program = _cache.pop(key, None)
        if program is None or (program.executable.done() and program.executable.exception()):
            return None
        _cache[key] = program
        return program


def _remember(key: Any, program: _Program) -> None:
    with _lock:
        if key is not None:
            _cache[key] = program
        while len(_cache) > _MAX_KEYS:
            _cache.popitem(last=False)
