"""A run between two blocks, as pytrees and as the named arrays that a checkpoint holds."""

from typing import Any, NamedTuple

import jax
import numpy as np

Arrays = dict[str, np.ndarray]


class Snapshot(NamedTuple):
    step: int
    trees: dict[str, Any]
    info: dict[str, Any]  # for JSON


def to_arrays(trees: dict[str, Any]) -> Arrays:
    """Return the leaves in NumPy, under names such as `carry.state.mean`."""
    return {
        name + jax.tree_util.keystr(path): np.asarray(jax.device_get(_plain(leaf)))
        for name, tree in trees.items()
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def from_arrays(arrays: Arrays, name: str, like: Any, may_lack: bool) -> Any:
    """Return the tree of that name, or raise a `LookupError` that says how it differs.

    If the arrays `may_lack` leaves, as those of an earlier release do, these stay as in `like`.
    """

    def restored(path: Any, leaf: Any) -> Any:
        where, wanted = name + jax.tree_util.keystr(path), _plain(leaf)
        found = arrays.get(where)
        if found is None and may_lack:
            return leaf
        if found is None or (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            was = "absent" if found is None else f"{found.dtype}{list(found.shape)}"
            raise LookupError(f"{where} was {was}, and is now {wanted.dtype}{list(wanted.shape)}")
        return _like(found, leaf)

    return jax.tree.map_with_path(restored, like)


def unstack(tree: Any, count: int) -> list[Any]:
    """Return the rows of a tree as trees of their own, in NumPy but for keys."""
    leaves, treedef = jax.tree.flatten(tree)
    pairs = list(zip(jax.device_get(list(map(_plain, leaves))), leaves, strict=True))
    return [
        jax.tree.unflatten(treedef, [_like(x[i, ...], leaf) for x, leaf in pairs])
        for i in range(count)
    ]


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _like(data: Any, leaf: Any) -> Any:
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else data
