"""Weights that a module holds, but that a compiled program takes as arguments."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

_DEPTH = 8  # A user's dataclasses may refer to each other.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Held:
    """A box that neither linen nor `jax.tree` looks into."""

    arrays: dict[str, Any]


class Frozen(Held):
    """Weights that are not evolved, and that a saved solution therefore needs."""


def replaced(x: Any, new: Callable[[Held], Held], depth: int = _DEPTH) -> Any:
    """Return `x`, copied as far as needed to put `new(box)` for each box among its fields."""
    if isinstance(x, Held):
        return new(x)
    is_record = dataclasses.is_dataclass(x) and not isinstance(x, type) and hasattr(x, "__dict__")
    if not depth or not (is_record or type(x) in (tuple, list)):
        return x
    names = [f.name for f in dataclasses.fields(x) if f.name != "parent"] if is_record else ()
    old: Any = {name: vars(x).get(name) for name in names} if is_record else dict(enumerate(x))
    parts = {name: replaced(part, new, depth - 1) for name, part in old.items()}
    changed = {name: part for name, part in parts.items() if part is not old[name]}
    if not changed or not is_record:
        return type(x)(parts.values()) if changed else x
    x = copy.copy(x)
    vars(x).update(changed)
    return x


def boxes(x: object) -> list[Held]:
    """Return each box in `x` once."""
    found: dict[int, Held] = {}
    replaced(x, lambda box: found.setdefault(id(box), box))
    return list(found.values())


def split(x: object) -> tuple[list[Array], Callable[[Sequence[Array]], Any]]:
    """Return the arrays in the boxes of `x`, and what makes a copy with others for them."""
    found = boxes(x)
    arrays, treedef = jax.tree.flatten([box.arrays for box in found])
    kinds = list(map(type, found))
    empty = {id(box): type(box)({}) for box in found}
    places = {id(box): i for i, box in enumerate(empty.values())}
    # A cached program keeps `fill`, which must not keep the weights alive.
    hollow = replaced(x, lambda box: empty[id(box)])

    def fill(arrays: Sequence[Array]) -> Any:
        full = [kind(x) for kind, x in zip(kinds, jax.tree.unflatten(treedef, arrays), strict=True)]
        return replaced(hollow, lambda box: full[places[id(box)]])

    return arrays, fill
