"""Between a user's params, which are any pytree of floats, and flat genomes."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Params = Any


def as_params(x: Any, name: str = "params") -> Params:
    """Return `x` as a pytree of finite float arrays.

    A bare number, array or list of numbers becomes one array. Inside a pytree an integer array is
    refused: it is more likely an index or a step count than a weight.
    """
    if _is_table(x):
        x = np.asarray(x, dtype=float)
    elif hasattr(x, "__array__"):
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        x = x.astype(float) if x.dtype.kind in "iub" else x

    def convert(path: Any, leaf: Any) -> Array:
        where = name + jax.tree_util.keystr(path)
        if isinstance(leaf, int | float):
            leaf = np.float64(leaf)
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
        raise ValueError(
            f"{name} does not fit this problem: it has shapes {found}, but the problem's params "
            f"have {self}. Use the network or x0 that it was made with."
        )

    def name(self, index: int) -> str:
        """Return a place in the genome as a person would find it in the params."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        paths = jax.tree.leaves_with_path(jax.tree.unflatten(self.treedef, ends))
        path = next(jax.tree_util.keystr(path) for path, end in paths if index < end)
        return f"parameter {index}" + (f", in {path}," if path else "")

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
