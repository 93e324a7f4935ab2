"""The worker processes that are used by default, and how a user's code gets to any worker.

They are loky's: it needs no `__main__` guard, never forks JAX, and says how a worker died.
"""

import contextlib
import multiprocessing
import os
import pathlib
import signal
import site
import sys
import sysconfig
import threading
import time
import types
import uuid
from collections.abc import Iterable
from typing import Any

import cloudpickle
import loky

from evojax_lab.core.errors import warn

# Each worker has one core, and must leave an accelerator to the process that runs the search.
VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_IDLE_SECONDS = 300
_INSTALLED = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(pathlib.Path(__file__).parents[3]) + os.sep,
)

_lock = threading.RLock()
_pools: dict[int, tuple[Any, float]] = {}  # by their size, with when they started


def can_start_processes() -> bool:
    return not multiprocessing.current_process().daemon


def shared(size: int) -> Any:
    """Return a pool that outlasts the run, as starting one takes seconds."""
    with _lock:
        if size not in _pools:
            arguments = {"initializer": _prepare, "initargs": (os.getpid(),), "env": VARIABLES}
            _pools[size] = (
                loky.ProcessPoolExecutor(size, timeout=_IDLE_SECONDS, **arguments),
                time.time(),
            )
        return _pools[size][0]


def discard(size: int) -> None:
    """End a pool's workers at once."""
    with _lock:
        if size in _pools:
            _pools.pop(size)[0].shutdown(wait=True, kill_workers=True)


def discard_outdated() -> None:
    """Let go of workers that have died, or that may have imported a file before an edit."""
    edited = 0.0
    for module in _own_modules():
        with contextlib.suppress(OSError):
            edited = max(edited, os.path.getmtime(module.__file__ or ""))
    with _lock:
        for size, (executor, started) in list(_pools.items()):
            if started <= edited or executor._flags.broken:
                _pools.pop(size)[0].shutdown(wait=False)


def pickled(x: Any, homes: Iterable[str]) -> bytes:
    """Return a pickle of `(token, x)`, which no other equals, so that workers reuse nothing.

    The user's scripts, and their modules among `homes`, go whole, with their globals as they are
    now. A worker could import only what is on its disk.
    """
    homes, payload = set(homes), (uuid.uuid4().bytes, x)
    modules = [x for x in _own_modules() if x.__name__ in homes or not x.__package__]
    with contextlib.suppress(Exception):
        return _dumps(payload, modules)
    _dumps(payload, [])  # If this fails too, no module is to blame.
    whole: list[types.ModuleType] = []
    for module in modules:
        try:
            _dumps(payload, [*whole, module])
            whole.append(module)
        except Exception as error:
            warn(
                f"Workers import {module.__name__} from its file, as a global of it cannot be sent "
                f"({error}). They do not see what has been changed in it since it was imported: "
                "pass such values in env_kwargs."
            )
    return _dumps(payload, whole)


def _dumps(payload: Any, modules: list[types.ModuleType]) -> bytes:
    with _lock, contextlib.ExitStack() as stack:
        for module in modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(payload)


def _own_modules() -> list[types.ModuleType]:
    """Return the modules that the user may be editing: those which are not installed."""
    return [
        module
        for name, module in list(sys.modules.items())
        if type(module) is types.ModuleType and module.__name__ == name
        if (file := vars(module).get("__file__") or "").endswith(".py")
        if not file.startswith(_INSTALLED)
    ]


def _prepare(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to every process.

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
