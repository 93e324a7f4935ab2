"""Pytrees as flat dicts of NumPy arrays, under names such as `carry.state.mean`, and back."""

from typing import Any, TypeVar

import jax
import numpy as np
from jax.tree_util import KeyPath

T = TypeVar("T")

Arrays = dict[str, np.ndarray]


def to_arrays(trees: dict[str, Any]) -> Arrays:
    """Return the leaves of named trees. A random key becomes its integers."""
    return {
        name + jax.tree_util.keystr(path): np.asarray(jax.device_get(_numbers(leaf)))
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_arrays(arrays: Arrays, name: str, like: T) -> T:
    """Return the tree of that name, or raise a `LookupError` that says how it is not `like`."""

    def restored(path: KeyPath, leaf: object) -> Any:
        where = name + jax.tree_util.keystr(path)
        wanted = _numbers(leaf)
        found = arrays.get(where)
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            was = "absent" if found is None else f"{found.dtype}{list(found.shape)}"
            raise LookupError(f"{where} was {was}, and is now {wanted.dtype}{list(wanted.shape)}")
        return _like(found, leaf)

    return jax.tree.map_with_path(restored, like)


def unstack(tree: T, count: int) -> list[T]:
    """Return the rows of a tree as trees of their own, in NumPy but for keys."""
    leaves, treedef = jax.tree.flatten(tree)
    pairs = list(zip(jax.device_get(list(map(_numbers, leaves))), leaves, strict=True))
    return [
        jax.tree.unflatten(treedef, [_like(x[i, ...], leaf) for x, leaf in pairs])
        for i in range(count)
    ]


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _numbers(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _like(numbers: Any, leaf: Any) -> Any:
    """The inverse of `_numbers`."""
    if _is_key(leaf):
        return jax.random.wrap_key_data(numbers, impl=jax.random.key_impl(leaf))
    return numbers
