"""The worker processes that are used by default.

They are loky's: it needs no `__main__` guard, never forks JAX, and says how a worker died.
"""

import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import time
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import loky

from evojax_lab.problems.envs.gymnasium import modules

# Each worker has one core, and must leave an accelerator to the process that runs the search.
VARIABLES = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
_IDLE_SECONDS = 300
_BEFORE_QUEUES_CLOSE = 20  # `multiprocessing` closes its queues at exit with the priority 10.


class _Pool(NamedTuple):
    executor: Any
    started: float
    at_exit: multiprocessing.util.Finalize


_lock = threading.RLock()
_pools: dict[int, _Pool] = {}  # by their size


def can_start_processes() -> bool:
    return not multiprocessing.current_process().daemon


def shared(size: int) -> Executor:
    """Return a pool that outlasts the run, as starting one takes seconds."""
    with _lock:
        if size not in _pools:
            _pools[size] = _start(size)
        return _pools[size].executor


def discard(size: int) -> None:
    """End a pool's workers at once, with any processes that they have started."""
    with _lock:
        if size in _pools:
            _forget(size).shutdown(wait=True, kill_workers=True)


def discard_outdated() -> None:
    """Let go of workers that have died, or that may have imported a file before an edit."""
    edited = 0.0
    for module in modules.own():
        with contextlib.suppress(OSError):
            edited = max(edited, os.path.getmtime(module.__file__ or ""))
    with _lock:
        for size, pool in list(_pools.items()):
            if pool.started <= edited or pool.executor._flags.broken:
                _forget(size).shutdown(wait=False)


def _start(size: int) -> _Pool:
    executor = loky.ProcessPoolExecutor(
        size, timeout=_IDLE_SECONDS, initializer=_prepare, initargs=(os.getpid(),), env=VARIABLES
    )
    # A `multiprocessing.Process` waits for its children before it runs loky's own exit hook, so it
    # would hang until the idle workers time out. It runs these finalizers before it waits.
    at_exit = multiprocessing.util.Finalize(
        None, executor.shutdown, exitpriority=_BEFORE_QUEUES_CLOSE
    )
    return _Pool(executor, time.time(), at_exit)


def _forget(size: int) -> Any:
    pool = _pools.pop(size)
    pool.at_exit.cancel()
    return pool.executor


def _prepare(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl-C to every process.
    # A worker waits for every action, so handing the policy to another thread only triples the cost
    # of a call. JAX reads this setting from no environment variable.
    jax.config.update("jax_cpu_enable_async_dispatch", False)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
