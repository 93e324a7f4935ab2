"""The options of a `Choice` in a file: as JSON with their types, or else by name alone."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

_MAX_TEXT = 200
_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}


@dataclasses.dataclass(frozen=True)
class Absent:
    """Stands in for an option that a file cannot hold."""

    index: int
    name: str  # its own, as a function or a class has; or else that of its class
    text: str

    @classmethod
    def of(cls, option: object, index: int) -> "Absent":
        if isinstance(option, Absent):
            return option
        named = option.func if isinstance(option, functools.partial) else option
        name = str(getattr(named, "__name__", type(named).__name__))
        return cls(index, name, re.sub(r" at 0x\w+", "", repr(option))[:_MAX_TEXT])

    def among(self, options: Sequence[Any]) -> int | None:
        """Return which of `options` this stood for. Its text may have changed, as by fitting."""
        named = [
            x for i, option in enumerate(options) if (x := self.of(option, i)).name == self.name
        ]
        for found in ([x.index for x in named if x.text == self.text], [x.index for x in named]):
            if len(found) == 1 or self.index in found:
                return found[0] if len(found) == 1 else self.index
        return None


def to_json(option: object, index: int) -> Any:
    """Return the option at `index` as a manifest holds it."""
    try:
        return plain(option)
    except (TypeError, RecursionError):
        absent = Absent.of(option, index)
        return {"absent": absent.name, "text": absent.text}


def from_json(node: object, index: int) -> Any:
    """Return the option that `to_json` was given, or an `Absent`."""
    match node:
        case {"absent": name, "text": text}:
            return Absent(index, name, text)
        case {"float": text}:
            return float(text)
        case {"scalar": item, "dtype": dtype}:
            return np.dtype(dtype).type(from_json(item, index))
        case dict():
            ((kind, items),) = node.items()
            return _CONTAINERS[kind](from_json(item, index) for item in items)
    return node


def plain(x: Any) -> Any:
    if type(x) is float and not math.isfinite(x):
        return {"float": str(x)}
    if x is None or type(x) in (bool, int, float, str):
        return x
    if isinstance(x, np.generic) and x.dtype.kind in "biufU" and type(x.item()) is not type(x):
        return {"scalar": plain(x.item()), "dtype": x.dtype.str}
    if type(x) in _CONTAINERS.values():
        return {type(x).__name__: list(map(plain, x.items() if type(x) is dict else x))}
    raise TypeError(f"JSON cannot hold a {type(x).__name__}.")
