"""Splits a problem into the arrays that a compiled program takes, and the rest, which names it.

So data is never baked into a program, equal problems share one, and a problem whose attribute was
changed gets a new one.
"""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core.problem import Problem


@dataclasses.dataclass(frozen=True)
class Shell:
    """A problem without its JAX arrays. Equal shells compile to equal programs."""

    kind: type[Problem]
    treedef: Any
    fingerprint: tuple[Any, ...]
    leaves: tuple[Any, ...] = dataclasses.field(compare=False)  # None where an array was

    def fill(self, arrays: Sequence[Array]) -> Problem:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf for leaf in self.leaves]
        problem = object.__new__(self.kind)
        vars(problem).update(jax.tree.unflatten(self.treedef, leaves))
        return problem


def split(problem: Problem) -> tuple[Shell, list[Array]]:
    leaves, treedef = jax.tree.flatten(vars(problem))
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    others = tuple(None if isinstance(leaf, jax.Array) else leaf for leaf in leaves)
    return Shell(type(problem), treedef, tuple(map(_fingerprint, leaves)), others), arrays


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
