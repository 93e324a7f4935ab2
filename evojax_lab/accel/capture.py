"""Splits a problem into the arrays that a compiled program takes, and the rest, which names it.

So data is never baked into a program, and problems that compute the same thing share one. A problem
object is traced to find that out when it is first used, and again after an attribute has changed.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core.genome import as_params
from evojax_lab.core.problem import Problem

_NOT_JAX = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


@dataclasses.dataclass(frozen=True)
class Shell:
    """A problem without its JAX arrays. Equal shells compile to equal programs."""

    kind: type[Problem]
    treedef: Any
    fingerprint: tuple[Any, ...]
    leaves: tuple[Any, ...] = dataclasses.field(compare=False)  # None where an array was
    digest: bytes = b""  # of its trace, which sees the globals and closures that it reads

    def fill(self, arrays: Sequence[Array]) -> Problem:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        problem = object.__new__(self.kind)
        vars(problem).update(jax.tree.unflatten(self.treedef, leaves))
        return problem


# By the id of each live problem: what it looked like when it was traced, and the digest.
_digests: dict[int, tuple[Shell, bytes]] = {}


def split(problem: Problem) -> tuple[Shell, list[Array]]:
    leaves, treedef = jax.tree.flatten(vars(problem))
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    others = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    fingerprint = (jax.config.read("jax_enable_x64"), *map(_fingerprint, leaves))
    shell = Shell(type(problem), treedef, fingerprint, others)
    known = _digests.get(id(problem))
    if known is None or known[0] != shell:
        known = _digests[id(problem)] = shell, _digest(shell, arrays)
        weakref.finalize(problem, _digests.pop, id(problem), None)
    return dataclasses.replace(shell, digest=known[1]), arrays


def _digest(shell: Shell, arrays: list[Array]) -> bytes:
    def sketch(arrays: list[Array]) -> Any:
        problem, key = shell.fill(arrays), jax.random.key(0)
        params = as_params(problem.init(key), f"{shell.kind.__name__}.init(key)")
        return problem._sketch(key, params, problem.init_stats())

    try:
        traced = jax.make_jaxpr(sketch)(arrays)
    except _NOT_JAX as error:
        error.add_note(
            "A problem is traced by JAX. Use jax.numpy and jnp.where on its params, in place of "
            "NumPy, float() and if. Keep sizes and masks in attributes as ints or NumPy arrays. "
            "For a plain Python function, use HostProblem."
        )
        raise
    digest = hashlib.blake2b(str(traced).encode())
    for x in traced.consts:
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())
    return digest.digest()


def _fingerprint(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, np.ndarray):
        return leaf.shape, leaf.dtype, hashlib.blake2b(leaf.tobytes()).digest()
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)  # The shell keeps the object alive, so no other can take its id.
    return type(leaf), leaf
