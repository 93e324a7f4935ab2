"""Gives the modules that a worker imports from disk the values that the user has given them.

A script often changes a module after importing it, as in `config.REWARD = args.reward`. Without
these values a worker would play the task that is written in the file.
"""

import contextlib
import enum
import importlib.abc
import importlib.machinery
import io
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from evojax_lab.problems.envs.gymnasium import modules

Path = tuple[str, ...]  # the name of a global, or those of a class and of its attribute
Settings = dict[str, dict[Path, bytes]]  # the pickled values of each module

# Settings travel with every job, so a data set or a cache must not count as one.
_MAX_BYTES = 2**20


def captured(sources: Iterable[ModuleType]) -> Settings:
    """Return the values in these modules that are small, and can be pickled."""
    settings: Settings = {}
    for module in sources:
        pickles = {path: _pickled(value) for path, value in _values(module)}
        settings[module.__name__] = {path: x for path, x in pickles.items() if x is not None}
    return settings


def adopt(settings: Settings) -> None:
    """Apply settings to the modules that this worker has, and to those that it imports later."""
    _finder.settings = settings
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    for name in [name for name in settings if name in sys.modules]:
        _apply(sys.modules[name])


def _values(module: ModuleType) -> Iterator[tuple[Path, Any]]:
    """Yield what a user may have set: globals, and the attributes of the module's classes."""
    # A library keeps the state of one process, such as whether an engine runs, under private names.
    hidden = "_" if modules.is_installed(module) else "__"

    def is_setting(path: Path, value: object) -> bool:
        is_hidden = path[-1].startswith(hidden)
        return not (is_hidden or isinstance(value, ModuleType) or _is_defined(value, module, path))

    for name, value in list(vars(module).items()):
        if is_setting((name,), value):
            yield (name,), value
        elif isinstance(value, type) and _is_defined(value, module, (name,)):
            members = {} if issubclass(value, enum.Enum) else vars(value)
            for attribute, member in list(members.items()):
                is_method = hasattr(member, "__get__") and not isinstance(member, FunctionType)
                if not is_method and is_setting((name, attribute), member):
                    yield (name, attribute), member


def _is_defined(value: object, module: ModuleType, path: Path) -> bool:
    """Whether this is the function or the class that the module's file defines under that name."""
    if not isinstance(value, FunctionType | type):
        return False
    return value.__module__ == module.__name__ and value.__qualname__ == ".".join(path)


def _apply(module: ModuleType) -> None:
    for (*outer, name), wanted in _finder.settings.get(module.__name__, {}).items():
        # A value may need a module that this worker lacks, or is still importing. If the
        # environment reads it, the trial episodes differ from the user's, and the run is refused.
        with contextlib.suppress(Exception):
            owner = getattr(module, outer[0]) if outer else module
            # An equal value stays, as other code may know it by its identity.
            if name not in vars(owner) or _pickled(vars(owner)[name]) != wanted:
                setattr(owner, name, pickle.loads(wanted))


def _pickled(value: object) -> bytes | None:
    if getattr(type(value), "nbytes", None) and getattr(value, "nbytes", 0) > _MAX_BYTES:
        return None  # Pickling would first copy all of such an array, perhaps from a GPU.
    file = _SmallFile()
    try:
        cloudpickle.dump(value, file)
    except Exception:
        return None
    return file.getvalue()


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_BYTES:
            raise OverflowError("The value is too large for a setting.")
        return super().write(data)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _apply(module)


class _Finder(importlib.abc.MetaPathFinder):
    """Finds a module as Python would, and has its settings applied as soon as it has run."""

    def __init__(self) -> None:
        self.settings: Settings = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.settings:
            return None
        others = [x for x in sys.meta_path if x is not self and hasattr(x, "find_spec")]
        found = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, found), None)
        if spec is not None and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


_finder = _Finder()
