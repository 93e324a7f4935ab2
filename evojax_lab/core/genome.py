"""Between a user's params, which are any pytree of floats and variables, and flat genomes."""

import dataclasses
import datetime
import functools
import math
import numbers
import reprlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath, PyTreeDef

from evojax_lab.core.structure import Structure
from evojax_lab.core.types import PyTree
from evojax_lab.core.variables import Real, Variable, Variables
from evojax_lab.core.variables.base import finite
from evojax_lab.core.variables.choice import has_variables
from evojax_lab.core.variables.groups import Group, can_join, grouped
from evojax_lab.core.variables.options import Options

Params = Any

_TIMES = datetime.date, datetime.timedelta, np.datetime64, np.timedelta64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Genes:
    """A variable at its start, in a form that can be traced."""

    genes: Array
    variable: Variable = dataclasses.field(metadata={"static": True})


def _is_genes(x: object) -> bool:
    return isinstance(x, _Genes)


def as_params(x: object, name: str = "params") -> Params:
    """Return `x` as a pytree of finite float arrays, in which a variable holds its genes.

    A bare number, array or list of numbers becomes one array. Inside a pytree an integer array is
    refused: it is more likely an index or a step count than a weight.
    """
    if _is_table(x):
        x = _as_floats(as_array(x, name), name)
    elif hasattr(x, "__array__"):
        x = x if isinstance(x, jax.Array) else as_array(x, name)
        x = _as_floats(x, name) if x.dtype.kind in "iub" else x

    def convert(path: KeyPath, leaf: object) -> Any:
        where = name + jax.tree_util.keystr(path)
        if isinstance(leaf, Variable):
            dtype = jax.dtypes.canonicalize_dtype(float)
            with leaf._named(where):
                leaf._require_precision(dtype, is_traced=False)
            return _Genes(jax.device_put(leaf._start().astype(dtype)), leaf)
        if isinstance(leaf, int | float):
            leaf = _as_floats(np.asarray(leaf), where)
        elif hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array):
            leaf = as_array(leaf, where)
        if not hasattr(leaf, "dtype") and hasattr(type(leaf), "params"):
            raise ValueError(f"{where} is a {type(leaf).__name__}. Pass its .params.")
        if not hasattr(leaf, "dtype") or not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise ValueError(
                f"{where} is {getattr(leaf, 'dtype', type(leaf).__name__)}, but only floats can be "
                "evolved. Cast it to float, make it an Integer or a Choice, or keep it outside the "
                "params. To pass it on unchanged, wrap it in Fixed."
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


def as_given(params: Params) -> Params:
    """Return what `as_params` gave with its variables as the user wrote them."""
    return jax.tree.map(lambda x: x.variable if _is_genes(x) else x, params, is_leaf=_is_genes)


def as_array(x: object, name: str) -> np.ndarray:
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


def copied(tree: PyTree) -> Any:
    """Return `tree` with NumPy arrays of its own, which its giver cannot change later."""
    if not any(isinstance(x, np.ndarray) for x in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, tree)


def _is_masked(x: object) -> bool:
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
class Layout(Structure):
    """The structure of a problem's params, with their types. A variable has its genes' shape."""

    dtypes: tuple[np.dtype, ...]
    kinds: tuple[Variable | None, ...]  # each leaf's variable, if it is one

    @classmethod
    def of(cls, params: Params) -> "Layout":
        """Return that of arrays, or of what `as_params` gave."""
        leaves, treedef = jax.tree.flatten(params, is_leaf=_is_genes)
        kinds = tuple(x.variable if _is_genes(x) else None for x in leaves)
        leaves = jax.tree.leaves(leaves)
        return cls(treedef, tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves), kinds)

    @classmethod
    def on_host(cls, x0: Any) -> "Layout":
        """Return that of a user's `x0`, with float64 for all plain floats but narrower arrays."""
        layout = cls.of(as_params(x0, "x0"))

        def dtype(leaf: Any, own: np.dtype) -> np.dtype:
            is_floats = isinstance(leaf, np.ndarray | Array) and jnp.issubdtype(
                leaf.dtype, jnp.floating
            )
            return (
                leaf.dtype if is_floats else own if isinstance(leaf, Variable) else np.dtype(float)
            )

        dtypes = map(dtype, layout.treedef.flatten_up_to(x0), layout.dtypes)
        return dataclasses.replace(layout, dtypes=tuple(dtypes))

    @functools.cached_property
    def variables(self) -> Variables | None:
        leaves = [x or math.prod(shape) for x, shape in zip(self.kinds, self.shapes, strict=True)]
        return Variables.of(leaves) if any(self.kinds) else None

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """Genomes are at least float32: a small step would vanish in a narrower type."""
        return np.dtype(np.float64 if np.dtype(np.float64) in self.dtypes else np.float32)

    @property
    def nbytes(self) -> int:
        """The size of one genome."""
        return self.dim * self.dtype.itemsize

    def flatten(self, params: Params) -> Array:
        """Return the genome `[dim]` of what `as_params` gave."""
        return jnp.concatenate([jnp.ravel(x).astype(self.dtype) for x in jax.tree.leaves(params)])

    def unflatten(self, genomes: Any) -> Params:
        """Return the params of `genomes` `[..., dim]`; every leaf keeps the leading axes.

        Variables are as a traced function gets them; or for NumPy genomes, as one on the host does.
        """
        return self._with_leaves(self.split(genomes), self._decoded_ranges(genomes))

    def from_leaves(self, parts: list[Any]) -> Params:
        """As `unflatten`, for what `split` gave."""
        return self._with_leaves(parts, ranges={})

    def _with_leaves(self, parts: list[Any], ranges: dict[type, np.ndarray]) -> Params:
        leaves = []
        columns = zip(parts, self.spans, self.dtypes, self.kinds, strict=True)
        for genes, (start, stop), dtype, kind in columns:
            if kind is None:
                leaves.append(genes.astype(dtype))
            elif ranges and can_join(kind):
                values = ranges[type(kind)][:, start:stop]
                leaves.append(values.reshape(len(values), *kind.shape).copy())
            else:
                leaves.append(kind._given(genes.astype(dtype)))
        return self.treedef.unflatten(leaves)

    def _decoded_ranges(self, genomes: Any) -> dict[type, np.ndarray]:
        """Return the values `[n, dim]` of each kind of range, in the places of their genes.

        NumPy takes about as long for one range as for hundreds, so they are decoded together.
        Anything but a stack of NumPy genomes is left to each variable.
        """
        if not isinstance(genomes, np.ndarray) or genomes.ndim != 2:
            return {}
        decoded: dict[type, np.ndarray] = {}
        for group, dtype in self._range_groups:
            values = group.variable._given(group.genes(genomes).astype(dtype))
            kind = type(group.variable)
            if kind not in decoded:
                decoded[kind] = np.zeros(genomes.shape, values.dtype)
            decoded[kind][:, group.places.ravel()] = values.reshape(len(genomes), group.places.size)
        return decoded

    @functools.cached_property
    def _range_groups(self) -> list[tuple[Group, np.dtype]]:
        by_dtype: dict[np.dtype, list[tuple[Any, slice]]] = {}
        for kind, span, dtype in zip(self.kinds, self.spans, self.dtypes, strict=True):
            if can_join(kind):
                by_dtype.setdefault(dtype, []).append((kind, slice(*span)))
        return [(group, dtype) for dtype, ranges in by_dtype.items() for group in grouped(ranges)]

    def member(self, stacked: Params, row: int) -> Params:
        """Return a copy of a row of stacked NumPy params; with variables, in Python's types."""
        return self.members_of(stacked)(row)

    def members_of(self, stacked: Params) -> Callable[[int], Params]:
        """Return `member` for these params, as a function of the row that is quick to call."""
        leaves = self.treedef.flatten_up_to(stacked)
        unflatten = self.treedef.unflatten
        is_typed = self.variables is not None
        if not is_typed and jax.tree_util.treedef_is_leaf(self.treedef):
            return lambda row: stacked[row].copy()

        copiers = [(i, x._copy) for i, x in enumerate(self.kinds) if has_variables(x)]

        def member(row: int) -> Params:
            values = [x.item(row) if is_typed and x.ndim == 1 else x[row].copy() for x in leaves]
            for i, copy in copiers:
                values[i] = copy(values[i])
            return unflatten(values)

        return member

    def snap(self, genomes: Any) -> Any:
        """Return the same points, so written that equal points have equal genomes."""
        return genomes if self.variables is None else self.variables.snap(genomes)

    def with_options(self, traced: Params, genomes: np.ndarray) -> Params:
        """Return what a traced function got for `genomes`, with the options themselves."""
        leaves = zip(
            self.kinds, *map(jax.tree.leaves, (traced, self.unflatten(genomes))), strict=True
        )
        own = []
        for kind, got, on_host in leaves:
            if isinstance(kind, Options):
                own.append(on_host)
            elif isinstance(kind, Real) and kind.step is not None:  # 0.3, not float32's nearest
                own.append(kind.decode(kind.encode(np.asarray(got))))
            else:
                own.append(np.array(got))
        return jax.tree.unflatten(self.treedef, own)

    def require_traceable(self, name: str) -> None:
        """Refuse variables that a traced function could not be given."""
        for path, kind, dtype in zip(self.paths(), self.kinds, self.dtypes, strict=True):
            if kind is not None:
                with kind._named(name + path):
                    kind._require_precision(dtype, is_traced=True)

    def read(self, given: object, name: str) -> np.ndarray:
        """Return `[n, dim]` for what a user gave: one candidate, or a stack of them.

        With variables a list of candidates will do too, as options can be hard to stack.
        """
        if self.variables is None:
            return self.stack(as_params(given, name), name)
        if hasattr(given, "to_dict") and self.treedef.num_nodes > 1:  # a DataFrame, or its row
            given = given.to_dict("records") if hasattr(given, "columns") else given.to_dict()
        try:
            return self._encode(given, name, is_stack=False)
        except ValueError as error:
            errors = [error]
        if isinstance(given, list | tuple) and given:
            try:
                rows = [
                    self._encode(x, f"{name}[{i}]", is_stack=False) for i, x in enumerate(given)
                ]
                return np.concatenate(rows)
            except ValueError as error:
                errors.append(error)
        try:
            return self._encode(given, name, is_stack=True)
        except ValueError as error:
            errors.append(error)
        raise next((x for x in errors if not isinstance(x, _Misfit)), errors[0])

    def _encode(self, given: object, name: str, is_stack: bool) -> np.ndarray:
        try:
            parts = self.treedef.flatten_up_to(given)
        except (TypeError, ValueError):
            raise _Misfit(
                f"{name} does not fit this problem: it is {reprlib.repr(given)}, but the problem's "
                f"params have {self}. Give a value for each leaf of x0."
            ) from None
        blocks: list[np.ndarray] = []
        for part, path, shape, kind in zip(
            parts, self.paths(), self.shapes, self.kinds, strict=True
        ):
            if kind is None:
                genes = finite(name + path, part)
            elif isinstance(part, Variable) and part == kind:
                genes = kind._start()
            else:
                with kind._named(name + path, "is for"):
                    genes = kind._genes_of(part)
            lead = (len(blocks[0]) if blocks else len(np.atleast_1d(genes)),) * is_stack
            if genes.shape != lead + shape or 0 in lead:
                raise _Misfit(
                    f"{name}{path} has shape {np.shape(part)}, which does not fit this problem's "
                    f"params, {self}. Give one candidate, a list of them, or a stack."
                )
            blocks.append(genes.reshape(math.prod(lead), -1))
        return np.concatenate(blocks, axis=1).astype(self.dtype)

    def stack(self, params: Params, name: str) -> np.ndarray:
        """Return `[n, dim]` for one candidate, or for `n` that share a leading axis."""
        leaves, treedef = jax.tree.flatten(params)
        found = Layout.of(params)
        if treedef == self.treedef:
            for lead in ((), leaves[0].shape[:1]):
                if found.shapes == tuple(lead + shape for shape in self.shapes):
                    rows = [np.asarray(x, self.dtype).reshape(math.prod(lead), -1) for x in leaves]
                    return np.concatenate(rows, axis=1)
        missing = [path for path in self.paths() if path not in found.paths()]
        lacks = f"lacks {missing[0]}, and " if missing and missing[0] else ""
        raise ValueError(
            f"{name} does not fit this problem: it {lacks}has shapes {found}, but the problem's "
            f"params have {self}. Use the network or x0 that it was made with."
        )

    def name(self, index: int) -> str:
        """Return a place in the genome as a person would find it in the params."""
        pairs = zip(self.paths(), self.spans, strict=True)
        path = next(path for path, (_, stop) in pairs if index < stop)
        return f"parameter {index}" + (f", in {path}," if path else "")

    def paths(self) -> list[str]:
        tree = jax.tree.unflatten(self.treedef, range(len(self.shapes)))
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]

    def __str__(self) -> str:
        leaves = [x or shape for x, shape in zip(self.kinds, self.shapes, strict=True)]
        return str(jax.tree.unflatten(self.treedef, leaves))


class _Misfit(ValueError):
    """Params have another structure or shape. A wrong value is the more telling error."""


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


def encoding_of(treedef: PyTreeDef) -> Encoding | None:
    """Return the encoding that a structure of params holds, at any depth."""
    inner = (encoding_of(child) for child in treedef.children())
    return _ENCODINGS.get(treedef) or next(filter(None, inner), None)
