"""Tells the libraries' code from a user's, which may read globals or be redefined at any time.

A trace of the first kind can be used again. One of the second kind has to be taken anew.
"""

import dataclasses
import enum
import sys
import types

import jax
import numpy as np
from jax.sharding import Mesh

_LIBRARIES = {"builtins", "evojax_lab", "flax", "jax", "optax"}
_COMMON = {bool, int, float, str, bytes, types.NoneType}
_VALUES = float, np.dtype, np.generic, enum.Enum, Mesh


def is_library_code(x: object) -> bool:
    """Whether `x` is made of plain values, and of the libraries' own classes and functions."""
    if type(x) in _COMMON or isinstance(x, _VALUES):
        return True
    if isinstance(x, type | types.FunctionType):
        # The module is asked, as `functools.wraps` and `exec` give code another's name.
        module = x.__module__ or ""
        found = sys.modules.get(module)
        for name in x.__qualname__.split("."):
            found = getattr(found, name, None)
        is_there = found is x
        return x is types.NoneType or (module.partition(".")[0] in _LIBRARIES and is_there)
    if isinstance(x, jax.tree_util.PyTreeDef):
        return x.num_nodes == x.num_leaves or is_library_code([x.node_data(), *x.children()])
    if isinstance(x, tuple | list):
        return (type(x) in (tuple, list) or is_library_code(type(x))) and all(
            map(is_library_code, x)
        )
    if dataclasses.is_dataclass(x):
        fields = [getattr(x, f.name, None) for f in dataclasses.fields(x) if f.compare]
        return is_library_code((type(x), *fields))
    return False
