"""A genome's variables, as a strategy sees them."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.core import promotion
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import Variable, arrays_for
from evojax_lab.core.variables.keys import Choice
from evojax_lab.core.variables.ranges import Integer, Real

_MAX_INDEX = 2**31 - 1


@promotion.relaxed
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Variables:
    """Which genes belong to which variable. It is a pytree without leaves, so a state can hold it.

    Iterating gives `(variable, genes)`, where `genes` is a slice of the genome. Plain floats are
    left out, and a choice's options are their indices. Methods take genomes `[..., dim]` that are
    inside the bounds, in JAX or in NumPy.

    >>> x0 = {"a": el.Integer(1, 8), "b": el.Choice(["x", "y"])}
    >>> variables = el.Evaluator(el.HostProblem(len, x0, direction="minimize")).space.variables
    >>> variables.count, [genes for _, genes in variables]
    (16, [slice(0, 1, None), slice(1, 3, None)])
    """

    _parts: tuple[tuple[Variable, int], ...]  # each with the place of its first gene
    dim: int

    @classmethod
    def of(cls, leaves: Sequence[Variable | int]) -> "Variables":
        """Lay out a genome in which each leaf is a variable, or a number of plain floats."""
        parts = []
        dim = 0
        for leaf in leaves:
            if isinstance(leaf, Variable):
                parts.append((Choice(range(leaf.size)) if isinstance(leaf, Choice) else leaf, dim))
            dim += leaf.size if isinstance(leaf, Variable) else leaf
        return cls(tuple(parts), dim)

    def __iter__(self) -> Iterator[tuple[Variable, slice]]:
        return ((x, slice(first, first + x.size)) for x, first in self._parts)

    @functools.cached_property
    def count(self) -> float:
        """The number of distinct points: an int, or infinity if any float is free."""
        counts = [variable.count for variable, _ in self]
        return math.prod(counts) if self.mask().all() and math.inf not in counts else math.inf

    def mask(self, *kinds: type) -> np.ndarray:
        """Return which genes `[dim]` belong to variables of these kinds; by default, of any."""
        mask = np.zeros(self.dim, bool)
        for variable, genes in self:
            mask[genes] = isinstance(variable, kinds or Variable)
        return mask

    def least_sigma(self) -> np.ndarray:
        """Return the scale of noise `[dim]` that often changes a discrete value; 0 for floats."""
        sigma = np.zeros(self.dim)
        for variable, genes in self:
            sigma[genes] = variable._stride
        return sigma

    def snap(self, genomes: Any) -> Any:
        """Return the same points, so written that equal points have equal genomes."""
        snapped = [
            (genes, variable.encode(variable.decode(genomes[..., genes])))
            for variable, genes in self
            if not isinstance(variable, Real) or variable.count == 1
        ]
        return _with(genomes, snapped)

    def cell(self, genomes: Any) -> tuple[Any, Any]:
        """Return the edges `[..., dim]` between which each gene of an `Integer` keeps its value.

        They are infinite where no other value lies beyond, and for all other genes.
        """
        xp = arrays_for(genomes)[0]
        cells = [(at, x.cell(genomes[..., at])) for x, at in self if isinstance(x, Integer)]
        below = _with(xp.full_like(genomes, -1), [(at, edges[0]) for at, edges in cells])
        above = _with(xp.full_like(genomes, 1), [(at, edges[1]) for at, edges in cells])
        return xp.where(below <= -1, -np.inf, below), xp.where(above >= 1, np.inf, above)

    def index(self, genomes: Numbers) -> Any:
        """Return each point's own int32 `[...]` from 0 to `count - 1`, if `count` is below 2^31."""
        weights = self._places()[0]
        digits = [variable._digits(genomes[..., genes]) for variable, genes in self]
        return (arrays_for(genomes)[0].concatenate(digits, -1) * weights).sum(-1).astype(np.int32)

    def at(self, indices: Numbers) -> Any:
        """Return the genomes `[..., dim]` that have these indices, as `snap` writes them."""
        xp, indices = arrays_for(indices)
        weights, bases = self._places()
        ends = np.cumsum([len(variable._bases()) for variable, _ in self])
        digits = xp.split(indices[..., None] // weights % bases, ends[:-1], axis=-1)
        genes = [x._from_digits(own) for (x, _), own in zip(self, digits, strict=True)]
        return xp.concatenate(genes, axis=-1)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and the base of each digit of an index."""
        if self.count > _MAX_INDEX:
            raise ValueError("Only a space of fewer than 2^31 points can be indexed. See count.")
        bases = np.array([base for variable, _ in self for base in variable._bases()], np.int32)
        return (np.cumprod(bases) // bases).astype(np.int32), bases


def _with(genomes: Numbers, parts: Sequence[tuple[slice, Any]]) -> Any:
    """Return a copy of `genomes` with other genes in some slices, which are in order."""
    pieces: list[Any] = []
    done = 0
    for genes, new in parts:
        pieces += genomes[..., done : genes.start], new.astype(genomes.dtype)
        done = genes.stop
    return arrays_for(genomes)[0].concatenate([*pieces, genomes[..., done:]], axis=-1)
