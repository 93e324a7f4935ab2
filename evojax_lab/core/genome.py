"""Between a user's params, which are any pytree of floats, and flat genomes."""

import dataclasses
import datetime
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Params = Any

_TIMES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64


def as_params(x: Any, name: str = "params") -> Params:
    """Return `x` as a pytree of finite float arrays.

    A bare number, array or list of numbers becomes one array. Inside a pytree an integer array is
    refused: it is more likely an index or a step count than a weight.
    """
    if _is_table(x):
        x = _as_floats(as_array(x, name), name)
    elif hasattr(x, "__array__"):
        x = x if isinstance(x, jax.Array) else as_array(x, name)
        x = _as_floats(x, name) if x.dtype.kind in "iub" else x

    def convert(path: Any, leaf: Any) -> Array:
        where = name + jax.tree_util.keystr(path)
        if isinstance(leaf, int | float):
            leaf = _as_floats(np.asarray(leaf), where)
        elif hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array):
            leaf = as_array(leaf, where)
        if not hasattr(leaf, "dtype") or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise ValueError(
                f"{where} is {getattr(leaf, 'dtype', type(leaf).__name__)}, but only floats can be "
                "evolved. Cast it to float, or keep it outside the params."
            )
        if isinstance(leaf, jax.core.Tracer):
            return leaf
        with np.errstate(over="ignore"):
            leaf = np.asarray(leaf).astype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        if not np.isfinite(leaf).all():
            raise ValueError(f"{where} holds NaN or infinity. Give finite {leaf.dtype} numbers.")
        return jax.device_put(leaf)

    params = jax.tree.map_with_path(convert, x)
    if not any(leaf.size for leaf in jax.tree.leaves(params)):
        raise ValueError(f"{name} holds no numbers, so there is nothing to evolve.")
    return params


def as_array(x: Any, name: str) -> np.ndarray:
    """Return numbers as a NumPy array, and refuse what NumPy would misread in silence."""
    if _is_masked(x):
        raise ValueError(
            f"{name} has masked values. Drop them, or fill them in with numpy.ma.filled."
        )
    try:
        array = np.asarray(x)
        kinds = set(map(type, array.flat)) if array.dtype == object else {array.dtype.type}
        if any(issubclass(kind, _TIMES) for kind in kinds):
            raise TypeError("it holds dates or durations, so give (t - t.min()) / a unit of time")
        if array.dtype == object and array.ndim == 1:  # such as a Series of images
            array = as_array(array.tolist(), name) if np.ndim(array[0]) else np.array([*array])
        if array.dtype.kind not in "iub" and not jnp.issubdtype(array.dtype, jnp.floating):
            array = array.astype(float, casting="unsafe" if array.dtype == object else "same_kind")
    except (TypeError, ValueError, IndexError) as error:
        raise ValueError(
            f"{name} must be numbers, in rows of equal length ({error}). Encode text as numbers, "
            "fill or drop missing values, and pad sequences; a Transformer with a pad_token "
            "pads them itself."
        ) from error
    return array


def copied(tree: Any) -> Any:
    """Return `tree` with NumPy arrays of its own, which its giver cannot change later."""
    if not any(isinstance(x, np.ndarray) for x in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def _is_masked(x: Any) -> bool:
    if not isinstance(x, list | tuple):
        return isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x)
    return not set(map(type, x)) <= {int, float} and any(map(_is_masked, x))


def _as_floats(x: Any, name: str) -> Any:
    """Return integers as floats. One with more digits than a float keeps is refused."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu":
        for number in x[np.abs(x, dtype=float) > 2**24].tolist():
            if number not in (int(rounded := dtype.type(number)), float(str(rounded))):
                raise ValueError(
                    f"{name} has the integer {number}, which is {int(rounded)} in {dtype}. Search "
                    "for an offset from it, or write it as a float if the rounding does no harm."
                )
    return x.astype(float)


def _is_table(x: Any) -> bool:
    """Whether `x` is a number, or rectangular nested lists of numbers."""
    if type(x) not in (list, tuple, range):
        return type(x) in (int, float)
    if all(isinstance(item, numbers.Real) for item in x):
        return True
    return all(map(_is_table, x)) and len({np.shape(item) for item in x}) == 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of the params lies in the genome."""

    treedef: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, params: Params) -> "Layout":
        leaves, treedef = jax.tree.flatten(params)
        return cls(treedef, tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves))

    @property
    def dim(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> np.dtype:
        """Genomes are at least float32: a small step would vanish in a narrower type."""
        return np.dtype(np.float64 if np.dtype(np.float64) in self.dtypes else np.float32)

    def flatten(self, params: Params) -> Array:
        """Return the genome `[dim]` of one candidate."""
        return jnp.concatenate([jnp.ravel(x).astype(self.dtype) for x in jax.tree.leaves(params)])

    def unflatten(self, genomes: Any) -> Params:
        """Return the params of `genomes` `[..., dim]`; every leaf keeps the leading axes."""
        leaves, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stop = start + math.prod(shape)
            leaves.append(
                genomes[..., start:stop].reshape(genomes.shape[:-1] + shape).astype(dtype)
            )
            start = stop
        return jax.tree.unflatten(self.treedef, leaves)

    def stack(self, params: Params, name: str) -> np.ndarray:
        """Return `[n, dim]` for one candidate, or for `n` that share a leading axis."""
        leaves, treedef = jax.tree.flatten(params)
        found = Layout.of(params)
        if treedef == self.treedef:
            for lead in ((), leaves[0].shape[:1]):
                if found.shapes == tuple(lead + shape for shape in self.shapes):
                    rows = [np.asarray(x, self.dtype).reshape(math.prod(lead), -1) for x in leaves]
                    return np.concatenate(rows, axis=1)
        missing = [path for path in self._paths() if path not in found._paths()]
        lacks = f"lacks {missing[0]}, and " if missing and missing[0] else ""
        raise ValueError(
            f"{name} does not fit this problem: it {lacks}has shapes {found}, but the problem's "
            f"params have {self}. Use the network or x0 that it was made with."
        )

    def name(self, index: int) -> str:
        """Return a place in the genome as a person would find it in the params."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        path = next(path for path, end in zip(self._paths(), ends, strict=True) if index < end)
        return f"parameter {index}" + (f", in {path}," if path else "")

    def _paths(self) -> list[str]:
        tree = jax.tree.unflatten(self.treedef, range(len(self.shapes)))
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]

    def __str__(self) -> str:
        return str(jax.tree.unflatten(self.treedef, self.shapes))


@dataclasses.dataclass(frozen=True, eq=False)
class Encoding:
    """Params that are no free numbers, such as a topology, and that noise would ruin.

    Once one is made, a problem whose params hold its structure anywhere is refused by any strategy
    whose `Traits` lack it, and the reverse.

    Attributes:
        name: what such params are, for error messages.
        like: a pytree of their structure.
        fix: what an error should advise.

    >>> moves = el.Encoding("a list of moves", like={"moves": 0, "length": 0}, fix="Use Tabu.")
    >>> el.Traits(encoding=moves).encoding.name
    'a list of moves'
    """

    name: str
    like: Any
    fix: str

    def __post_init__(self) -> None:
        _ENCODINGS[jax.tree.structure(self.like)] = self


_ENCODINGS: dict[Any, Encoding] = {}


def encoding_of(treedef: Any) -> Encoding | None:
    """Return the encoding that a structure of params holds, at any depth."""
    inner = (encoding_of(child) for child in treedef.children())
    return _ENCODINGS.get(treedef) or next(filter(None, inner), None)
