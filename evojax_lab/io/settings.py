"""Built-in strategies and their parts as JSON, by their public names and their fields."""

import dataclasses
import importlib
from typing import Any

import jax
import numpy as np
import optax

from evojax_lab.core.node import Default, DefaultSize, Node
from evojax_lab.io import choices
from evojax_lab.strategies import operators

_OPERATORS = {name: getattr(operators, name) for name in operators.__all__}
_FUNCTIONS = _OPERATORS | {"adam": optax.adam, "sgd": optax.sgd}


def to_json(x: object) -> Any:
    """Return a manifest's node, or None if `x` has a class or a function of the user's."""
    try:
        return _encoded(x)
    except TypeError:
        return None


def from_json(node: object) -> Any:
    match node:
        case {"class": name, "fields": fields}:
            if (kind := _public(name)) is None:
                raise ValueError(f"This evojax_lab has no {name}. Upgrade it, or pass strategy=.")
            return kind(**{key: from_json(x) for key, x in fields.items()})
        case {"array": items, "dtype": dtype}:
            return np.array(items, dtype)
        case {"function": name}:
            return _FUNCTIONS[name]
        case {"default": number}:
            return Default(number)
        case {"default_size": count}:
            return DefaultSize(count)
    return choices.from_json(node, 0)


def _public(name: str) -> Any:
    kind = getattr(importlib.import_module("evojax_lab"), name, None)
    return kind if isinstance(kind, type) and dataclasses.is_dataclass(kind) else None


def _encoded(x: Any) -> Any:
    if isinstance(x, DefaultSize):
        return {"default_size": int(x)}
    if isinstance(x, np.ndarray | jax.Array):
        return {"array": x.tolist(), "dtype": x.dtype.name}
    if name := next((name for name, fn in _FUNCTIONS.items() if fn is x), None):
        return {"function": name}
    if _public(type(x).__name__) is not type(x):
        return choices.plain(x)
    fields = {
        field.name: {"default": float(value)}
        if isinstance(x, Node) and x.is_default(field.name)
        else _encoded(value)
        for field in dataclasses.fields(x)
        for value in [getattr(x, field.name)]
    }
    return {"class": type(x).__name__, "fields": fields}
