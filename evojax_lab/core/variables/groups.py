"""Variables that are decoded together, so that hundreds take no more operations than a few."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import Variable, arrays_for
from evojax_lab.core.variables.ranges import Integer, Real

# A joined range has two ends for each gene. For a large array that costs more than it saves.
_MAX_JOINED_GENES = 256


class Group(NamedTuple):
    """One variable that stands for several."""

    variable: Any
    places: np.ndarray  # [copies, variable.size], of their genes in a genome

    def genes(self, genomes: Numbers) -> Any:
        """Return their genes `[..., copies, variable.size]`."""
        return _columns(genomes, self.places.ravel()).reshape(
            genomes.shape[:-1] + self.places.shape
        )


def grouped(variables: Iterable[tuple[Variable, slice]]) -> list[Group]:
    """Join the ranges of one kind and scale into an array, and count other equals as copies."""
    alike: dict[object, list[tuple[Any, np.ndarray]]] = {}
    for variable, genes in variables:
        key = (type(variable), vars(variable)["log"]) if can_join(variable) else variable
        # JAX fails on an int64 index that it has met both with x64 and without.
        own_places = np.arange(genes.start, genes.stop, dtype=np.int32)
        alike.setdefault(key, []).append((variable, own_places))

    groups = []
    for pairs in alike.values():
        members, places = zip(*pairs, strict=True)
        if can_join(members[0]) and len(members) > 1:
            groups.append(Group(_joined(members), np.concatenate(places)[None]))
        else:
            groups.append(Group(members[0], np.stack(places)))
    return groups


def can_join(variable: object) -> bool:
    """Whether it is a range that needs only its ends and its scale to be decoded."""
    if not isinstance(variable, Integer | Real) or type(variable) not in (Integer, Real):
        return False
    return variable.step is None and variable.size <= _MAX_JOINED_GENES


def with_genes(genomes: Numbers, changes: Sequence[tuple[Group, Any]]) -> Any:
    """Return a copy of `genomes` in which each of some groups has other genes."""
    dim = genomes.shape[-1]
    pieces = [genomes]
    sources = np.arange(dim)  # where each gene lies among the pieces
    end = dim
    for group, genes in changes:
        count = group.places.size
        pieces.append(genes.astype(genomes.dtype).reshape(*genomes.shape[:-1], count))
        sources[group.places.ravel()] = np.arange(end, end + count)
        end += count
    return _columns(arrays_for(genomes)[0].concatenate(pieces, axis=-1), sources)


def _joined(ranges: Sequence[Integer | Real]) -> Variable:
    lower = np.concatenate([np.broadcast_to(x.lower, x.shape).ravel() for x in ranges])
    upper = np.concatenate([np.broadcast_to(x.upper, x.shape).ravel() for x in ranges])
    return type(ranges[0])(lower, upper, log=ranges[0].log)


def _columns(x: Any, places: np.ndarray) -> Any:
    """Return `x[..., places]`. Neighbours are taken as a slice, which is far quicker."""
    if places[-1] - places[0] == len(places) - 1 and (places[1:] > places[:-1]).all():
        return x[..., places[0] : places[-1] + 1]
    return x.take(places, axis=-1) if isinstance(x, np.ndarray) else x[..., places]
