"""Params with variables in a file. They are stored as arrays, in which a choice is its index."""

import dataclasses
import reprlib
from typing import Any

import jax
import numpy as np

from evojax_lab.core.genome import Layout, Params
from evojax_lab.core.types import PyTree
from evojax_lab.core.variables import Choice, Variable
from evojax_lab.io import storage
from evojax_lab.io.choices import Absent
from evojax_lab.io.storage import Path


def packed(layout: Layout, params: Params, *, is_stack: bool = False) -> Params:
    """Return typed params, or a stack of them, as arrays."""

    def array(leaf: Any, kind: Any, where: str) -> np.ndarray:
        if not isinstance(kind, Choice):
            return np.asarray(leaf)
        indices = [kind._find(x) for x in (leaf if is_stack else [leaf])]
        if None in indices:
            raise ValueError(
                f"params{where} is {reprlib.repr(leaf)}, which is none of the options of {kind}. "
                "Put one of them back."
            )
        return np.array(indices if is_stack else indices[0], np.int64)

    leaves = layout.treedef.flatten_up_to(params)
    return jax.tree.unflatten(layout.treedef, map(array, leaves, layout.kinds, layout.paths()))


def unpacked(stacked: Params, variables: Any, like: PyTree, path: Path) -> tuple[Params, Layout]:
    """Return a stack that was `packed` with its options again, and its layout.

    Of the options that the file lacks, `like` need only give those that were chosen.
    """
    arrays = storage.by_name(stacked)
    kinds = storage.by_name(variables)
    given, treedef = _leaves_of(like, stacked, path)
    leaves = []
    genes = []
    for name, (where, own) in given.items():
        leaf = arrays[name]
        kind = kinds.get(name)
        if isinstance(kind, Choice):
            if leaf.ndim != 1 or not np.isin(leaf, np.arange(kind.size)).all():
                raise storage.damaged(path, f"params{where} is none of its options")
            kind = kinds[name] = _filled(kind, own, np.unique(leaf), where, path)
        leaves.append(kind._column(leaf) if isinstance(kind, Choice) else leaf)
        genes.append(leaf.shape[1:] if kind is None else (kind.size,))
    dtypes = tuple(arrays[name].dtype for name in given)
    layout = Layout(treedef, tuple(genes), dtypes, tuple(map(kinds.get, given)))
    return jax.tree.unflatten(treedef, leaves), layout


def restored(x0: PyTree, like: PyTree, path: Path) -> Any:
    """Return a file's `x0` whole, with the containers and options that only `like` has."""
    saved = storage.by_name(x0)
    given, treedef = _leaves_of(like, x0, path)
    leaves = [
        _filled(x, own, range(x.size), where, path) if isinstance(x := saved[name], Choice) else x
        for name, (where, own) in given.items()
    ]
    if like is not None:
        for leaf, (where, own) in zip(leaves, given.values(), strict=True):
            _require_same_range(leaf, own, where, path)
    return jax.tree.unflatten(treedef, leaves)


def _require_same_range(saved: PyTree, given: object, where: str, path: Path) -> None:
    """Refuse a variable in `like` that would have the search go elsewhere than the file's does."""
    if not isinstance(given, Variable):
        return
    if isinstance(saved, Choice) and isinstance(given, Choice):
        is_same = saved.size == given.size and None not in map(given._find, saved.options)
    elif type(saved) is type(given):
        is_same = dataclasses.replace(saved, start=None) == dataclasses.replace(given, start=None)  # type: ignore[type-var]
    else:
        is_same = False
    if not is_same:
        raise ValueError(
            f"In {path}, x0{where} is {saved}, but like= has {given}. A search keeps "
            "its space, so pass the x0 that it was made with. To go on in another space, make a "
            "new Optimizer, and give it the trials that lie in that space with add."
        )


def _leaves_of(like: PyTree, saved: PyTree, path: Path) -> tuple[dict[Any, tuple[str, Any]], Any]:
    """Return `like`'s paths and leaves by name, and its structure. A leaf may be a container."""
    if like is None:
        storage.require_known_classes(saved, path)
    names = storage.by_name(saved)
    leaves, treedef = jax.tree.flatten_with_path(
        saved if like is None else like,
        lambda keys, _: storage.name_of(keys) in names,
        is_leaf_takes_path=True,
    )
    given = {storage.name_of(keys): (jax.tree_util.keystr(keys), x) for keys, x in leaves}
    if given.keys() != names.keys():
        has, needs = (sorted(map("/".join, x)) for x in (names, given))
        raise ValueError(
            f"The params in {path} have the leaves {has}, but like= has {needs}. Pass the x0 that "
            "they were evolved from."
        )
    return given, treedef


def _filled(saved: Choice, given: object, needed: Any, where: str, path: Path) -> Choice:
    """Return a file's choice with the `needed` options, taken from `given` if it lacks them."""
    options = list(saved.options)
    offered = given.options if isinstance(given, Choice) else ()
    offered = () if given is saved else offered
    for index in (i for i in needed if isinstance(saved.options[i], Absent)):
        if (found := options[index].among(offered)) is None:
            lack = f", and like= has no such option in {given}" if offered else ""
            raise ValueError(
                f"In {path}, params{where} has the option {options[index].text}, which a file "
                f"cannot hold{lack}. Pass like=, the x0 with that Choice."
            )
        options[index] = offered[found]
    start = saved._find(saved.start)
    filled = dataclasses.replace(
        saved, options=options, start=saved.start if start is None else options[start]
    )
    with filled._named(f"With like=, params{where}"):
        return filled
