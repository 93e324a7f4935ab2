"""Imports gymnax without its plotting libraries, which take longer to load than all the rest."""

import contextlib
import importlib
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

_PLOTTING = "matplotlib", "matplotlib.pyplot", "matplotlib.colors", "seaborn"


def import_gymnax() -> Any:
    """Return gymnax, whose modules load a plotting library when they first draw."""
    with contextlib.nullcontext() if "gymnax" in sys.modules else _postponed():
        return importlib.import_module("gymnax")


class _StandIn(types.ModuleType):
    """Answers the `import` statements of one thread. Any other use gets the real module's part."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._importer = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(self.__name__) is self and threading.get_ident() == self._importer:
            if name.startswith("__"):
                raise AttributeError(name)
            if isinstance(part := sys.modules.get(f"{self.__name__}.{name}"), _StandIn):
                return part
        _withdraw()
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def _postponed() -> Iterator[None]:
    for name in _PLOTTING:
        sys.modules.setdefault(name, _StandIn(name))
    try:
        yield
    finally:
        _withdraw()


def _withdraw() -> None:
    for name in _PLOTTING:
        if isinstance(sys.modules.get(name), _StandIn):
            sys.modules.pop(name, None)
