"""Tells the modules that a user may be editing from those of installed libraries."""

import functools
import importlib.metadata
import pathlib
import site
import sys
import sysconfig
from collections.abc import Iterable
from types import ModuleType

import gymnasium

_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
# A worker imports these for itself, even from a checkout. A second copy of their classes would
# fail every `isinstance`.
_IN_EVERY_WORKER = {"cloudpickle", "evojax_lab", "gymnasium", "jax", "jaxlib", "loky", "numpy"}


def own() -> list[ModuleType]:
    """Return the imported modules that belong to no installed library."""
    return [module for module in _imported() if not is_installed(module)]


def defining(classes: Iterable[type]) -> list[ModuleType]:
    """Return the modules that may hold the code and the settings of these environment classes.

    Those are the modules of their packages. Of Gymnasium's many, only their very own count.
    """
    homes = {
        base.__module__
        for kind in classes
        for base in kind.__mro__
        if issubclass(base, gymnasium.Env)
    }
    packages = {_package(name) for name in homes} - _IN_EVERY_WORKER
    return [x for x in _imported() if x.__name__ in homes or _package(x.__name__) in packages]


def is_installed(module: ModuleType) -> bool:
    file = module.__file__ or ""
    package = _package(module.__name__)
    if package in _IN_EVERY_WORKER or file.startswith(_INSTALLED):
        return True
    # `pip install --target`, `uv run --with` and a cluster's modules add folders to `sys.path`.
    depth = module.__name__.count(".") + hasattr(module, "__path__")
    folders = pathlib.Path(file).parents
    return depth < len(folders) and package in _installed_in(folders[depth])


def _imported() -> list[ModuleType]:
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name
        if (vars(module).get("__file__") or "").endswith(".py")
    ]


@functools.cache
def _installed_in(folder: pathlib.Path) -> set[str]:
    """Return the names of the packages and modules that an installer has put in a folder."""
    distributions = map(importlib.metadata.Distribution.at, folder.glob("*.dist-info"))
    records = (distribution.read_text("RECORD") or "" for distribution in distributions)
    paths = (line.partition(",")[0] for record in records for line in record.splitlines())
    return {path.partition("/")[0].removesuffix(".py") for path in paths}


def _package(name: str) -> str:
    return name.partition(".")[0]
