"""Compiles the engine's programs."""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from evojax_lab.accel import placement

# Without this, XLA uses half the width of AVX-512.
_CPU: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
# XLA hands large reductions to a library, which is slow when they are a stack of tiny ones.
_LIGHT = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

_started: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def compiled(fn: Callable[..., Any], mesh: Mesh, is_light: bool = False) -> Callable[..., Any]:
    """Return `fn` jitted for the mesh, with whole outputs on every device."""
    options = _CPU | (_LIGHT if is_light else {}) if placement.is_cpu(mesh) else None
    return jax.jit(fn, out_shardings=NamedSharding(mesh, PartitionSpec()), compiler_options=options)


def compile_together(start: Any, advance: Any, setup: Any, given: Any, orders: jax.Array) -> None:
    """Compile `start(setup, *given)` while `advance(setup, its carry, orders)` is being traced.

    XLA frees the interpreter while it compiles, and the calls then find both programs ready.
    """
    first = start.trace(setup, *given)
    if first.jaxpr in _started:
        return
    _started.add(first.jaxpr)
    carry = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=orders.sharding), first.out_info
    )
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(first.lower().compile)
        advance.trace(setup, carry, orders).lower().compile()
        compiling.result()
