"""Calls a function in a child process with a user's settings, and reports any error or hang."""

import contextlib
import dataclasses
import faulthandler
import functools
import gc
import multiprocessing
import multiprocessing.forkserver
import os
import pathlib
import signal
import tempfile
import threading
import time
from unittest import mock

import psutil

# Children are forked from a server that has imported these, which saves seconds for each. None of
# them may start JAX's backend, as gymnax does: a child could then not choose its devices.
PRELOADED = [
    "chex",
    "flax.linen",
    "flax.nnx",
    "gymnasium",
    "jax",
    "matplotlib.pyplot",
    "optax",
    "pandas",
    "scipy.stats",
    "seaborn",
    "tests.generated.check",
]
NOT_INHERITED = ["XLA_FLAGS", "JAX_DISABLE_MOST_OPTIMIZATIONS", "EVOJAX_LAB_PLAIN"]

POLL_SECONDS = 0.25
# A deadlocked process still wakes now and then, so less CPU time than this is no sign of life.
SIGN_OF_LIFE_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`failure` is "" if the call returned. Otherwise it has the cause, and the child's output."""

    failure: str
    seconds: float
    cpu_seconds: float


def watch(function, *arguments, max_seconds: float = 300, max_idle_seconds: float = 15) -> Outcome:
    """Call `function` in a child, which is killed if it takes too long or stops using the CPU."""
    context = start_server()
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        child = context.Process(target=_in_child, args=(log.name, function, arguments))
        child.start()
        began = time.monotonic()
        family = _Family(child.pid)
        try:
            cause = _wait(child, family, max_seconds, max_idle_seconds)
        finally:
            if child.exitcode != 0:
                family.kill()
            child.join()
        output = pathlib.Path(log.name).read_text(errors="replace")
    failure = ""
    if cause:
        failure = f"{cause}\n{output}"
    return Outcome(failure, time.monotonic() - began, family.cpu_seconds())


@functools.cache
def start_server():
    """Start the server that children are forked from. Call it before any threads that `watch`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    # JAX reads some variables as it is imported, so it is too late to remove them in a child.
    with mock.patch.dict(os.environ, EVOJAX_LAB_CACHE="0", MPLBACKEND="Agg"):
        for name in NOT_INHERITED:
            os.environ.pop(name, None)
        multiprocessing.forkserver.ensure_running()
    return context


def _in_child(log_path, function, arguments):
    with open(log_path, "ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable(file=2)
    faulthandler.register(signal.SIGUSR1, file=2)
    # The collector would otherwise walk the preloaded modules and JAX's caches again and again.
    gc.freeze()
    gc.set_threshold(200_000, 50, 100)
    try:
        function(*arguments)
    finally:
        # A script runs threading's exit hooks first, and those end Gymnasium's idle workers. A
        # child of `multiprocessing` would wait for its workers before it runs the hooks.
        threading._shutdown()


def _wait(child, family, max_seconds, max_idle_seconds):
    """Wait until the child ends or hangs. Return the cause if it failed, and otherwise ""."""
    began = time.monotonic()
    last_active = began
    cpu_when_last_active = 0.0
    while child.is_alive():
        family.update()
        now = time.monotonic()
        if family.cpu_seconds() > cpu_when_last_active + SIGN_OF_LIFE_SECONDS:
            last_active = now
            cpu_when_last_active = family.cpu_seconds()
        if now - last_active > max_idle_seconds:
            _print_stacks(child)
            return f"It hung: it used no CPU for {max_idle_seconds} s."
        if now - began > max_seconds:
            _print_stacks(child)
            return f"It hung: it was still running after {max_seconds} s."
        child.join(POLL_SECONDS)
    if child.exitcode < 0:
        return f"It crashed with {signal.Signals(-child.exitcode).name}."
    if child.exitcode > 0:
        return f"It failed with exit code {child.exitcode}."
    return ""


def _print_stacks(child):
    """Have the child write the stack of each of its threads to its log."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(child.pid, signal.SIGUSR1)
    child.join(POLL_SECONDS)


class _Family:
    """A child and its descendants. They are remembered, as a crash cuts the links to them."""

    def __init__(self, pid):
        self._cpu_seconds = {}
        with contextlib.suppress(psutil.NoSuchProcess):
            self._cpu_seconds[psutil.Process(pid)] = 0.0

    def update(self):
        for process in list(self._cpu_seconds):
            with contextlib.suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                self._cpu_seconds[process] = times.user + times.system
                for descendant in process.children():
                    self._cpu_seconds.setdefault(descendant, 0.0)

    def cpu_seconds(self):
        return sum(self._cpu_seconds.values())

    def kill(self):
        self.update()
        for process in self._cpu_seconds:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
