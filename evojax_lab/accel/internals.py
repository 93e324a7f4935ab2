"""Every use of a part of JAX or XLA that is not public. A new version may break any of them.

A run calls these functions only on its fast paths, and each imports what it needs when called.
So whatever breaks here breaks inside a `plain.Fallback`, and the run goes on without it. The one
other caller is the ONNX writer, which has no plain path.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

# Equations and traced values


def context_of(eqn: core.JaxprEqn) -> Any:
    """Return the settings under which an equation was traced. Equal settings are one object."""
    return eqn.ctx


def bind(eqn: core.JaxprEqn, *arrays: Any, **changes: Any) -> list[Any]:
    """Apply an equation's primitive to other arrays, with `changes` to its parameters."""
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    with eqn.ctx.manager:
        output = eqn.primitive.bind(*arrays, **params)
    return list(output) if eqn.primitive.multiple_results else [output]


def has_partitionable_keys(eqn: core.JaxprEqn) -> bool:
    """Whether an equation was traced with `jax_threefry_partitionable` on."""
    with eqn.ctx.manager:
        return bool(jax.config.jax_threefry_partitionable)  # type: ignore[attr-defined]


def is_under_vmap(x: object) -> bool:
    """Whether the innermost `vmap` gives each of its members their own value of `x`."""
    return getattr(x, "batch_dim", None) is not None


def without_dead_code(
    jaxpr: core.Jaxpr, used_outputs: Sequence[bool], kept_inputs: Sequence[bool] | bool
) -> tuple[core.Jaxpr, list[bool]]:
    """Return a jaxpr that computes only the used outputs, and which inputs it still takes."""
    from jax.interpreters import partial_eval

    return partial_eval.dce_jaxpr(jaxpr, used_outputs, instantiate=kept_inputs)


# Primitives of our own


def register_rules(
    primitive: core.Primitive,
    *,
    batch: Callable[..., Any],
    differentiate: Callable[..., Any],
    prune: Callable[[list[bool], core.JaxprEqn], Any],
    lower: Callable[..., Any],
) -> None:
    """Teach JAX's transformations a primitive.

    Args:
        batch: `(operands, dims, **params)`, the rule for `vmap`.
        differentiate: `(primals, tangents, **params)`, where a tangent that is zero is None.
        prune: `(used_outputs, eqn)`, the rule for dropping dead code.
        lower: `(operands, platform, is_one_device, **params)` gives the outputs in ordinary JAX.
            The platform is `"cpu"`, `"gpu"` or `"tpu"`. `is_one_device` says that this part of
            the program is compiled for a device of this process, and is not divided by XLA.
    """
    from jax.interpreters import ad, batching, mlir, partial_eval

    def jvp_rule(primals: Any, tangents: Any, **params: Any) -> Any:
        tangents = [None if isinstance(x, ad.Zero) else x for x in tangents]
        return differentiate(primals, tangents, **params)

    def dce_rule(used_outputs: list[bool], *others: Any) -> Any:
        # From jax 0.12 another argument comes before the equation.
        return prune(used_outputs, others[-1])

    def lowering_rule(platform: str) -> Callable[..., Any]:
        def rule(context: Any, *args: Any, **params: Any) -> Any:
            is_one_device = _is_for_one_device(context.module_context)

            def in_jax(*operands: Any) -> Any:
                return lower(operands, platform, is_one_device, **params)

            return mlir.lower_fun(in_jax)(context, *args)

        return rule

    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp_rule
    partial_eval.dce_rules[primitive] = dce_rule
    mlir.register_lowering(primitive, lowering_rule("cpu"), platform="cpu")
    mlir.register_lowering(primitive, lowering_rule("tpu"), platform="tpu")
    mlir.register_lowering(primitive, lowering_rule("gpu"))


def _is_for_one_device(module: Any) -> bool:
    if module.lowering_parameters.for_export or module.backend is None:
        return False
    platforms = ["gpu" if name == "cuda" else name for name in module.platforms]
    if platforms != [module.backend.platform]:
        return False
    devices = module.axis_context
    if hasattr(devices, "manual_axes"):  # inside a `shard_map`
        sizes = devices.mesh.shape.items()
        return all(size == 1 or axis in devices.manual_axes for axis, size in sizes)
    return getattr(devices, "num_devices", None) == 1


# XLA's compiler for CPUs
#
# `unfused` and `in_one_kernel` add results that nothing reads. JAX would drop those from an
# ordinary trace, so a kernel must be built while a primitive is lowered, which comes after that.

MARK = "xla_metadata_value"  # the primitive that puts an attribute on a call


def unfused(fn: Callable[..., Any], *args: Any) -> Any:
    """Return `fn(*args)`, which XLA computes once, and does not copy into each of its readers."""

    def with_second_result(*args: Any) -> Any:
        # XLA divides a large call among threads, unless the call returns a tuple. Inside
        # `in_one_kernel` there are no threads, and jaxlib 0.10 then fails to link the program.
        return fn(*args), False

    return _marked(jax.jit(with_second_result)(*args), inlineable="false")[0]


def in_one_kernel(fn: Callable[..., Any], *args: Any) -> Any:
    """Call `fn` as a single CPU kernel, loops included, with no dispatch between its operations.

    XLA marks its own tiny loops with this attribute. `fn` must call no library, which rules out
    sorts, scatters, long reductions and products of two matrices.
    """
    traced, shapes = jax.make_jaxpr(lambda: fn(*args), return_shape=True)()
    operands = [x for x in traced.consts if x.size]

    def kernel(*operands: Any) -> Any:
        remaining = iter(operands)
        inputs = [next(remaining) if x.size else jnp.zeros_like(x) for x in traced.consts]
        outputs = jax.core.eval_jaxpr(traced.jaxpr, inputs)
        # XLA aborts the process if a kernel does not read one of its operands, as happens when it
        # simplifies the only use away. So a number of each operand is a result too.
        return outputs, [x.ravel()[:1] for x in operands]

    results = _marked(jax.jit(kernel)(*operands), xla_cpu_small_call="true", inlineable="false")
    return jax.tree.unflatten(jax.tree.structure(shapes), results[0])


def _marked(results: Any, **attributes: str) -> Any:
    """Put attributes on the call that made `results`."""
    from jax.experimental.xla_metadata import set_xla_metadata

    return set_xla_metadata(results, **attributes)


# JAX's cache of programs on disk


def cache_store() -> Any:
    """Return the object in which JAX keeps compiled programs for the whole process, or None."""
    from jax._src import compilation_cache

    return compilation_cache._cache


def set_cache_store(store: Any) -> None:
    """Replace that object with anything that has `get(key)` and `put(key, program)`."""
    from jax._src import compilation_cache

    compilation_cache._cache = store


@contextlib.contextmanager
def caching_every_program() -> Iterator[None]:
    """In this thread, cache even quick compilations, and raise the cache's errors."""
    from jax._src import config

    with (
        config.persistent_cache_min_compile_time_secs(0.0),
        config.raise_persistent_cache_errors(True),
    ):
        yield
