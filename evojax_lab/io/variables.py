"""Params with variables in a file. They are stored as arrays, in which a choice is its index.

A choice with variables in its options is a row of floats: its index, and then the values of the
chosen option's variables, each stored in the same way.
"""

import contextlib
import dataclasses
import functools
import math
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.core.genome import Layout, Params
from evojax_lab.core.types import PyTree
from evojax_lab.core.variables import Variable, nesting
from evojax_lab.core.variables.choice import has_variables
from evojax_lab.core.variables.options import Options
from evojax_lab.io import storage
from evojax_lab.io.choices import Absent
from evojax_lab.io.storage import Path


def packed(layout: Layout, params: Params, *, is_stack: bool = False) -> Params:
    """Return typed params, or a stack of them, as arrays."""

    def array(leaf: Any, kind: Variable | None, where: str) -> np.ndarray:
        if not isinstance(kind, Options):
            return np.asarray(leaf)
        try:
            rows = [_as_row(kind, x) for x in (leaf if is_stack else [leaf])]
        except ValueError:
            raise ValueError(
                f"params{where} is {reprlib.repr(leaf)}, which is none of the options of {kind}. "
                "Put one of them back."
            ) from None
        stack: np.ndarray
        if has_variables(kind):
            stack = np.full((len(rows), max(map(len, rows), default=1)), np.nan)
            for padded, row in zip(stack, rows, strict=True):
                padded[: len(row)] = row
        else:
            stack = np.array(rows, np.int64).reshape(len(rows))
        return stack if is_stack else stack[0, ...]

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
        if isinstance(kind, Options):
            chosen = _column(kind, leaf, where, path)
            needed = {id(piece) for x in chosen for piece in _absent_pieces(x)}
            offered = _options_of(own) if like is not None else ()
            kind = kinds[name] = _filled(kind, offered, needed, where, path)
            leaf = _column(kind, leaf, where, path)
        leaves.append(leaf)
        genes.append(leaf.shape[1:] if kind is None else (kind.size,))
    dtypes = tuple(arrays[name].dtype for name in given)
    layout = Layout(treedef, tuple(genes), dtypes, tuple(map(kinds.get, given)))
    return jax.tree.unflatten(treedef, leaves), layout


def restored(x0: PyTree, like: PyTree, path: Path) -> Any:
    """Return a file's `x0` whole, with the containers and options that only `like` has."""
    saved = storage.by_name(x0)
    given, treedef = _leaves_of(like, x0, path)
    leaves = []
    for name, (where, own) in given.items():
        leaf = saved[name]
        if isinstance(leaf, Options):
            offered = _options_of(own) if like is not None else ()
            leaf = _filled(leaf, offered, None, where, path)
        if like is not None and isinstance(own, Variable) and not _is_same_space(leaf, own):
            raise ValueError(
                f"In {path}, x0{where} is {leaf}, but like= has {own}. A search keeps "
                "its space, so pass the x0 that it was made with. To go on in another space, make "
                "a new Optimizer, and give it the trials that lie in that space with add."
            )
        leaves.append(leaf)
    return jax.tree.unflatten(treedef, leaves)


def _as_row(kind: Variable, value: object) -> list[Any]:
    """Return the numbers that stand for one value, or raise a `ValueError` if it has none."""
    if has_variables(kind):
        index, _ = kind._match(value)
        row = [index]
        for place, variable, _ in kind._inner[index]:
            row += _as_row(variable, nesting.at(value, place))
        return row
    if not isinstance(kind, Options):
        return list(np.ravel(np.asarray(value)))
    if (found := kind._find(value)) is None:
        raise ValueError("It is no option.")
    return [found]


def _from_row(kind: Variable, numbers: Iterator[float]) -> Any:
    """Return the value that `_as_row` was given, and use up its numbers."""
    if not isinstance(kind, Options):
        values = np.fromiter(numbers, float, math.prod(kind.shape)).reshape(kind.shape)
        if not np.isfinite(values).all():
            raise ValueError("A value is missing.")
        values = values.astype(kind.decode(np.zeros(kind.size)).dtype)
        return values if values.ndim else values.item()
    number = next(numbers, math.nan)
    if not 0 <= number < len(kind.options) or number % 1:
        raise ValueError("It is no index.")
    index = int(number)
    if not has_variables(kind) or not kind._inner[index]:
        return kind.options[index]
    inner = {x.place: _from_row(x.variable, numbers) for x in kind._inner[index]}
    return nesting.filled(kind.options[index], inner)


def _column(kind: Options, stack: np.ndarray, where: str, path: Path) -> np.ndarray:
    """Return the options that a stored stack stands for."""
    if not has_variables(kind):
        if stack.ndim == 1 and np.isin(stack, np.arange(len(kind.options))).all():
            return kind._column(stack)
    elif stack.ndim == 2:
        with contextlib.suppress(ValueError):
            return np.fromiter((_from_row(kind, iter(row)) for row in stack.tolist()), object)
    raise storage.damaged(path, f"params{where} is none of its options")


def _is_same_space(saved: object, given: object) -> bool:
    """Whether a variable in `like`, or a piece of an option, would have the search go as it did."""
    if not isinstance(saved, Variable) and not isinstance(given, Variable):
        return nesting.is_same(saved, given, strictly=False)
    if type(saved) is not type(given):
        return False
    if not (isinstance(saved, Options) and isinstance(given, Options)):
        return dataclasses.replace(saved, start=None) == dataclasses.replace(given, start=None)  # type: ignore[type-var]
    return len(saved.options) == len(given.options) and all(
        any(_is_same_option(x, y) for y in given.options) for x in saved.options
    )


def _is_same_option(saved: object, given: object) -> bool:
    variables = nesting.variables_in(saved)
    if not variables:
        return nesting.is_same(saved, given, strictly=False)
    return nesting.has_form(given, saved, strictly=False) and all(
        _is_same_space(x, nesting.at(given, place)) for place, x in variables.items()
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


def _filled(
    saved: Options, offered: Sequence[Any], needed: set[int] | None, where: str, path: Path
) -> Options:
    """Return a file's variable, with what it lacks taken from the `offered` options.

    Args:
        needed: the ids of the absent pieces that must be found, or None for all of them.
    """

    def fill(index: int, place: nesting.Place, piece: object) -> object:
        if not isinstance(piece, Absent | Options):
            return piece
        candidates = [_piece_at(option, place) for option in offered]
        if isinstance(piece, Options):
            # The option of the same index comes first, as it is most likely the same option.
            candidates = candidates[index:] + candidates[:index]
            inner = [option for x in candidates for option in _options_of(x)]
            return _filled(piece, inner, needed, where, path)
        if needed is not None and id(piece) not in needed:
            return piece
        if (found := piece.among(candidates)) is None:
            lack = f", and like= has no such option in {reprlib.repr(offered)}" if offered else ""
            raise ValueError(
                f"In {path}, params{where} has the option {piece.text}, which a file cannot "
                f"hold{lack}. Pass like=, the x0 with that {type(saved).__name__}."
            )
        return candidates[found]

    options = [nesting.mapped(functools.partial(fill, i), x) for i, x in enumerate(saved.options)]
    filled = saved._with_options(options)
    filled._require_sound(f"With like=, params{where}")
    return filled


def _absent_pieces(option: object) -> list[Absent]:
    return [x for x in nesting.pieces(option).values() if isinstance(x, Absent)]


def _options_of(x: object) -> Sequence[Any]:
    return x.options if isinstance(x, Options) else ()


def _piece_at(option: object, place: nesting.Place) -> Any:
    """Return what lies at a place, or else None, for which no `Absent` ever stands."""
    try:
        return nesting.at(option, place)
    except LookupError:
        return None
