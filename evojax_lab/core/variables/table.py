"""A genome's variables, as a strategy sees them."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.core import promotion
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import Variable, arrays_for, total
from evojax_lab.core.variables.choice import Choice
from evojax_lab.core.variables.groups import Group, grouped, with_genes
from evojax_lab.core.variables.ranges import Integer, Real

_MAX_INDEX = 2**31 - 1


class _Part(NamedTuple):
    """A variable as a strategy sees it. A choice also has the parts inside each of its options."""

    variable: Variable
    first: int  # the place of its first gene
    branches: tuple[tuple["_Part", ...], ...] = ()  # none, unless some option has a part
    rest: tuple[float, ...] = ()  # inside an option, its genes wherever that is not chosen

    @property
    def genes(self) -> slice:
        return slice(self.first, self.first + self.variable.size)


Parts = Sequence[_Part]


@promotion.relaxed
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Variables:
    """Which genes belong to which variable. It is a pytree without leaves, so a state can hold it.

    Iterating gives `(variable, genes)`, where `genes` is a slice of the genome. Plain floats and
    `Fixed` are left out. A choice's options are their indices, and any variables inside them follow
    it. A `Binary`, or a range with a `step`, is an `Integer` from 0. Methods take genomes
    `[..., dim]` that are inside the bounds, in JAX or in NumPy.

    >>> x0 = {"a": el.Integer(1, 8), "b": el.Choice(["x", "y"])}
    >>> variables = el.Evaluator(el.HostProblem(len, x0, direction="minimize")).space.variables
    >>> variables.count, [genes for _, genes in variables]
    (16, [slice(0, 1, None), slice(1, 3, None)])
    """

    _parts: tuple[_Part, ...]  # those that are inside no option
    dim: int

    @classmethod
    def of(cls, leaves: Sequence[Variable | int]) -> "Variables":
        """Lay out a genome in which each leaf is a variable, or a number of plain floats."""
        parts = []
        dim = 0
        for leaf in leaves:
            if isinstance(leaf, Variable) and leaf.size:
                parts.append(_part_of(leaf, dim))
            dim += leaf.size if isinstance(leaf, Variable) else leaf
        return cls(tuple(parts), dim)

    def __iter__(self) -> Iterator[tuple[Variable, slice]]:
        return ((part.variable, part.genes) for part in _walk(self._parts))

    @functools.cached_property
    def count(self) -> float:
        """The number of distinct points: an int, or infinity if any float is free."""
        return _count(self._parts) if self.mask().all() else math.inf

    def groups(self, *kinds: type) -> list[Group]:
        """Return the variables of these discrete kinds in a few groups, to decode each at once.

        A group has one `variable` that stands for all of its own, and the `places`
        `[copies, variable.size]` of their genes. Its `genes(genomes)` takes those.
        """
        return [group for group in self._groups if isinstance(group.variable, kinds)]

    def is_active(self, genomes: Any) -> Any:
        """Return which genes `[..., dim]` count: all but those in options that are not chosen."""
        xp, genomes = arrays_for(genomes)
        always = xp.ones(genomes.shape, bool)
        masks = [
            (genes, xp.broadcast_to(is_chosen[..., None], genomes[..., genes].shape))
            for genes, is_chosen in _conditions(self._parts, genomes, True)
        ]
        return _with(always, masks)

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
        """Return the same points, so written that equal points have equal genomes.

        A variable inside an option that is not chosen goes back to its start.
        """
        snapped = [
            (group, group.variable.encode(group.variable.decode(group.genes(genomes))))
            for group in self._groups
        ]
        return self._at_rest(with_genes(genomes, snapped))

    def cell(self, genomes: Any) -> tuple[Any, Any]:
        """Return the edges `[..., dim]` between which each gene of an `Integer` keeps its value.

        They are infinite where no other value lies beyond, and for all other genes.
        """
        xp = arrays_for(genomes)[0]
        cells = [(x, x.variable.cell(x.genes(genomes))) for x in self.groups(Integer)]
        below = with_genes(xp.full_like(genomes, -1), [(x, edges[0]) for x, edges in cells])
        above = with_genes(xp.full_like(genomes, 1), [(x, edges[1]) for x, edges in cells])
        return xp.where(below <= -1, -np.inf, below), xp.where(above >= 1, np.inf, above)

    def index(self, genomes: Numbers) -> Any:
        """Return each point's own int32 `[...]` from 0 to `count - 1`, if `count` is below 2^31."""
        self._require_few()
        return _index(self._parts, genomes).astype(np.int32)

    def at(self, indices: Numbers) -> Any:
        """Return the genomes `[..., dim]` that have these indices, as `snap` writes them."""
        self._require_few()
        xp, indices = arrays_for(indices)
        return self._at_rest(xp.concatenate(list(_genes_at(self._parts, indices)), axis=-1))

    @functools.cached_property
    def _groups(self) -> list[Group]:
        """Those of all variables but the free floats, whose genes need no snapping."""
        return grouped((x, genes) for x, genes in self if not isinstance(x, Real) or x.count == 1)

    def _require_few(self) -> None:
        if self.count > _MAX_INDEX:
            raise ValueError("Only a space of fewer than 2^31 points can be indexed. See count.")

    def _at_rest(self, genomes: Any) -> Any:
        """Return `genomes` with the genes that do not count at their start."""
        if not any(part.branches for part in self._parts):
            return genomes
        rest = np.zeros(self.dim, genomes.dtype)
        for part in _walk(self._parts):
            if part.rest:
                rest[part.genes] = part.rest
        return arrays_for(genomes)[0].where(self.is_active(genomes), genomes, rest)


def _part_of(variable: Variable, first: int, is_inner: bool = False) -> _Part:
    searched = variable._searched()
    branches = []
    for option in variable._inner if isinstance(variable, Choice) else ():
        with_genes = [x for x in option if x.variable.size]
        parts = [_part_of(x.variable, first + x.genes.start, is_inner=True) for x in with_genes]
        branches.append(tuple(parts))
    rest = variable._start()[: searched.size].tolist() if is_inner else ()
    return _Part(searched, first, tuple(branches) if any(branches) else (), tuple(rest))


def _walk(parts: Parts) -> Iterator[_Part]:
    """Give these parts and all inside them, in the order of their genes."""
    for part in parts:
        yield part
        for branch in part.branches:
            yield from _walk(branch)


def _conditions(parts: Parts, genomes: Any, is_reached: Any) -> Iterator[tuple[slice, Any]]:
    """Give the genes of each part inside an option, in order, and where `[...]` they count."""
    for part in (x for x in parts if x.branches):
        chosen = part.variable.decode(genomes[..., part.genes])
        for option, branch in enumerate(part.branches):
            is_chosen = is_reached & (chosen == option)
            for inner in branch:
                yield inner.genes, is_chosen
                yield from _conditions([inner], genomes, is_chosen)


# The points are numbered like this. Parts side by side are the digits of one number, the first
# being the lowest. A choice numbers all the points of its first option, then those of its second.


def _count(parts: Parts) -> Any:
    counts = [
        total(sum, list(map(_count, part.branches))) if part.branches else part.variable.count
        for part in parts
    ]
    return total(math.prod, counts)


def _index(parts: Parts, genomes: Any) -> Any:
    xp = arrays_for(genomes)[0]
    index = 0
    weight = 1
    for part in parts:
        genes = genomes[..., part.genes]
        if part.branches:
            chosen = part.variable.decode(genes)
            own = xp.asarray(_first_indices(part))[chosen]
            for option, branch in enumerate(part.branches):
                own = own + xp.where(chosen == option, _index(branch, genomes), 0)
        else:
            own = (part.variable._digits(genes) * _places(part.variable)[0]).sum(-1)
        index = index + weight * own
        weight *= _count([part])
    return index


def _genes_at(parts: Parts, indices: Any) -> Iterator[Any]:
    """Give the genes of all parts in order. Those in an option that is not chosen mean nothing."""
    for part in parts:
        count = _count([part])
        own = indices % count
        indices = indices // count
        if part.branches:
            firsts = _first_indices(part)
            yield part.variable.encode((own[..., None] >= firsts[1:]).sum(-1))
            for first, branch in zip(firsts, part.branches, strict=True):
                yield from _genes_at(branch, own - first)
        else:
            weights, bases = _places(part.variable)
            yield part.variable._from_digits(own[..., None] // weights % bases)


def _first_indices(choice: _Part) -> np.ndarray:
    """Return the index of the first point of each option."""
    return np.cumsum([0, *map(_count, choice.branches[:-1])]).astype(np.int32)


def _places(variable: Variable) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight and the base of each of a variable's digits."""
    bases = np.array(variable._bases(), np.int32)
    return (np.cumprod(bases) // bases).astype(np.int32), bases


def _with(genomes: Numbers, parts: Sequence[tuple[slice, Any]]) -> Any:
    """Return a copy of `genomes` with other genes in some slices, which are in order."""
    pieces: list[Any] = []
    done = 0
    for genes, new in parts:
        pieces += genomes[..., done : genes.start], new.astype(genomes.dtype)
        done = genes.stop
    return arrays_for(genomes)[0].concatenate([*pieces, genomes[..., done:]], axis=-1)
