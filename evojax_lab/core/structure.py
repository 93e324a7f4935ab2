"""Where each leaf of the params lies in a flat genome."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from evojax_lab.core.types import Numbers, PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Structure:
    """Splits a genome into a pytree like the params, and joins one, all in the genome's dtype.

    That is all that a strategy needs. The engine's `Layout` adds the leaves' own types.
    """

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]

    @functools.cached_property
    def spans(self) -> list[tuple[int, int]]:
        """Where each leaf starts and stops."""
        return list(itertools.pairwise([0, *itertools.accumulate(map(math.prod, self.shapes))]))

    @property
    def dim(self) -> int:
        return self.spans[-1][1]

    def split(self, genomes: Numbers) -> list[Any]:
        """Return the leaves of `genomes` `[..., dim]`. Each keeps the leading axes."""
        leading = genomes.shape[:-1]
        pairs = zip(self.spans, self.shapes, strict=True)
        return [genomes[..., start:stop].reshape(leading + shape) for (start, stop), shape in pairs]

    def unflatten(self, genomes: Any) -> Any:
        return jax.tree.unflatten(self.treedef, self.split(genomes))

    def join(self, leaves: Iterable[Any], dtype: DTypeLike) -> Array:
        """Return `[dim]` for an array or a number for each leaf."""
        pairs = zip(leaves, self.shapes, strict=True)
        return jnp.concatenate([jnp.full(shape, x, dtype).ravel() for x, shape in pairs])

    def spread(self, name: str, x: Any, dtype: Any) -> Array:
        """Return a number or `[dim]` as it is, and a pytree like the params as `[dim]`."""
        is_numbers = isinstance(x, list | tuple) and all(isinstance(y, int | float) for y in x)
        if is_numbers or jax.tree_util.all_leaves([x]):
            x = jnp.asarray(x, dtype)
        if getattr(x, "shape", None) in ((), (self.dim,)):
            return x
        return self.join(self.for_leaves(name, x), dtype)

    def for_leaves(self, name: str, x: Any) -> list[Any]:
        """Return each leaf's part of a pytree like the params, whose branches may be numbers."""
        like = jax.tree.unflatten(self.treedef, range(len(self.shapes)))
        # A strategy keeps a list of numbers as an array, which may be meant for a list of leaves.
        is_row = isinstance(x, list) or getattr(x, "ndim", 0) == 1
        if is_row and isinstance(like, list | tuple) and len(like) == len(x):
            x = getattr(like, "_make", type(like))(x)
        leaves = self._broadcast(x, like)
        if leaves is not None:
            return leaves
        found = jax.tree.map(jnp.shape, x)
        if is_row and found == [()] * len(x):
            found = (len(x),)
        raise ValueError(
            f"{name} has shape {found}, but the genome has ({self.dim},), from params of shapes "
            f"{jax.tree.unflatten(self.treedef, self.shapes)}. Give one number, one for each "
            "parameter, or a pytree like the params, with a number for any branch."
        )

    def _broadcast(self, x: object, like: PyTree) -> list[Any] | None:
        """Return the part of `x` for each leaf, or None if it does not fit."""
        if getattr(x, "ndim", 0) == 1:  # A vector would be spread over each leaf's last axis.
            return None
        try:
            leaves = jax.tree.leaves(jax.tree.broadcast(x, like))
            pairs = zip(leaves, self.shapes, strict=True)
            fits = all(jnp.broadcast_shapes(jnp.shape(y), shape) == shape for y, shape in pairs)
        except (TypeError, ValueError):
            return None
        return leaves if fits else None
