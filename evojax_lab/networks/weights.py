"""A model's weights, divided into those that are evolved and those that are frozen."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax import Array

from evojax_lab.accel.held import Frozen, Held

Trainable = Callable[[str], Any] | None
Aliases = Mapping[str, list[str]]  # the further paths of each weight that layers share

_SHOWN = 6


def chosen(trainable: Trainable, paths: Iterable[str], aliases: Aliases | None = None) -> set[str]:
    """Return the paths of the weights that are to be evolved.

    A shared weight is evolved only if all of its paths are chosen, so that no frozen layer moves.
    """
    aliases = aliases or {}
    paths = list(paths)
    examples = ", ".join(map(repr, paths[-_SHOWN:]))
    if not paths:
        raise ValueError("The model has no weights, so there is nothing to evolve.")
    if trainable is not None and not callable(trainable):
        raise TypeError(
            'trainable must be a function of a weight\'s path, such as `lambda path: "bias" in '
            f"path`; got {trainable!r}. The last paths are {examples}."
        )
    if trainable is None:
        return set(paths)
    found = {path for path in paths if all(map(trainable, [path, *aliases.get(path, [])]))}
    if not found:
        message = (
            f"trainable chose none of the {len(paths)} weights, so there is nothing to evolve. "
            f"The last paths are {examples}."
        )
        if shared := [[path, *others] for path, others in aliases.items() if others]:
            message += f" A shared weight must be chosen under all of its paths: {shared[:_SHOWN]}."
        raise ValueError(message)
    return found


def by_path(tree: Any) -> dict[str, Any]:
    """Return the leaves under paths such as `"layers/1/weight"`."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in leaves}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """Any pytree, taken apart. The part that is evolved is nested dicts, which a file can hold."""

    start: Held
    frozen: Frozen
    _treedef: Any
    _others: dict[str, Any]  # each path in order, with the leaf if it is no array
    _keys: dict[str, tuple[Any, ...]]  # of the weights that are evolved

    @classmethod
    def of(
        cls, tree: Any, trainable: Trainable, root: str, aliases: Aliases | None = None
    ) -> "Weights":
        """Only floats under the key `root` can be evolved, and their paths begin after it."""
        leaves, treedef = jax.tree.flatten_with_path(tree)
        found = by_path(tree)
        if len(found) < len(leaves):
            raise ValueError(
                "Two of the model's weights have the same path. Keep '/' out of names."
            )
        arrays = {
            path: x if isinstance(x, jax.Array) else jnp.array(x)
            for path, x in found.items()
            if isinstance(x, jax.Array | np.ndarray | np.generic)
        }
        floats = [path for path, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)]
        offered = [x.removeprefix(f"{root}/") for x in floats if x.startswith(f"{root}/")]
        evolved = {f"{root}/{path}" for path in chosen(trainable, offered, aliases)}
        keys = {path: tuple(map(_key, x)) for path, (x, _) in zip(found, leaves, strict=True)}
        return cls(
            Held({path: x for path, x in arrays.items() if path in evolved}),
            Frozen({path: x for path, x in arrays.items() if path not in evolved}),
            treedef,
            {path: None if path in arrays else x for path, x in found.items()},
            {path: x for path, x in keys.items() if path in evolved},
        )

    def evolved(self, arrays: dict[str, Array] | None = None) -> dict[str, Any]:
        """Return the part that is evolved, as it starts, or as it is among `arrays`."""
        arrays = self.start.arrays if arrays is None else arrays
        return traverse_util.unflatten_dict({x: arrays[path] for path, x in self._keys.items()})

    def whole(self, evolved: Any) -> Any:
        """Return the pytree, with what `evolved` has, and else the start."""
        leaves = self._others | self.start.arrays | self.frozen.arrays | by_path(evolved)
        return jax.tree.unflatten(self._treedef, [leaves[path] for path in self._others])

    def names(self, root: str) -> list[str]:
        """Return the keys right under `root`, in the part that is evolved."""
        return list(dict.fromkeys(keys[1] for keys in self._keys.values() if keys[0] == root))


def _key(entry: Any) -> str | int:
    key = next(getattr(entry, x) for x in ("key", "name", "idx") if hasattr(entry, x))
    return key if type(key) is int else str(key)
