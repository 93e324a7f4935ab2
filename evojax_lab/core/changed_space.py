"""Carries an earlier run's params over to a space that has changed since, leaf by leaf."""

import contextlib

import jax
import numpy as np

from evojax_lab.core.genome import Layout, Params
from evojax_lab.core.variables.base import finite
from evojax_lab.core.variables.nearest import nearest_genes
from evojax_lab.core.variables.options import Options

_MISSING = object()


def carried_over(params: Params, old: Layout, new: Layout, start: np.ndarray) -> np.ndarray | None:
    """Return the genome `[dim]` in the `new` space that is nearest to `params`.

    Leaves are matched by path, and one that `params` lacks keeps its genes in `start`. The result
    is None if the params belong to another problem: no path is shared, or an array has another
    shape, or a plain array has come or gone, as a network's layer would.
    """
    if not _plain_arrays(old) <= set(new.paths()):
        return None
    genome = np.array(start, new.dtype)
    numbered = new.treedef.unflatten(range(len(new.kinds)))
    has_shared_path = False
    for path, i in jax.tree.leaves_with_path(numbered):
        kind = new.kinds[i]
        shape = new.shapes[i] if kind is None else kind.shape
        genes = slice(*new.spans[i])
        value = _at(params, path)
        if value is _MISSING:
            if kind is None and shape:
                return None
            continue
        if not isinstance(kind, Options) and getattr(value, "shape", ()) != shape:
            return None
        if not path and isinstance(value, dict) and not isinstance(kind, Options):
            return None  # The new x0 is one bare number, and the old one had names.
        has_shared_path = True
        if kind is not None:
            genome[genes] = nearest_genes(kind, value)
            continue
        with contextlib.suppress(ValueError):  # It may have been an option, such as None.
            genome[genes] = finite("It", value).reshape(shape).ravel()
    return genome if has_shared_path else None


def _plain_arrays(layout: Layout) -> set[str]:
    leaves = zip(layout.paths(), layout.kinds, layout.shapes, strict=True)
    return {path for path, kind, shape in leaves if kind is None and shape}


def _at(params: Params, path: jax.tree_util.KeyPath) -> object:
    """Return what `params` has at a path, which may be a whole option of a choice."""
    for key in path:
        if isinstance(params, dict):  # An option's keys may be of types that JAX cannot sort.
            children = {(jax.tree_util.DictKey(name),): x for name, x in params.items()}
        else:
            children = dict(jax.tree.leaves_with_path(params, lambda x, top=params: x is not top))
        if (key,) not in children:
            return _MISSING
        params = children[key,]
    return params
