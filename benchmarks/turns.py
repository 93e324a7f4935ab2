"""Starts a process for each library, and has them take turns, so that all meet the same load."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from subprocess import PIPE

import matplotlib
import training

# These are timed from the start of their process.
WHOLE = "solve", "solve-again", "first-run", "first-run-again", *training.WORKLOADS


def has_one_turn(name):
    return name in (*WHOLE, "accuracy")


def measured(groups, turns, seconds, together):
    """For each group of `(workloads, library, seed)`, yield its turns.

    A turn has a list for each library, with the figures of each workload. `together` processes
    compile at once, of several groups if they fit.
    """
    while groups:
        count = max(together // max(map(len, groups)), 1)
        batch, groups = groups[:count], groups[count:]
        started, compiling = [], []
        for call in (call for group in batch for call in group):
            if _first_workload(call) in WHOLE:  # Its process starts in its turn.
                started.append(None)
                continue
            started.append(_launch("measure.py", call))
            compiling.append(started[-1])
            if len(compiling) == together:
                _said(compiling.pop(0), "ready")
        for process in compiling:
            _said(process, "ready")
        for group in batch:
            own, started = started[: len(group)], started[len(group) :]
            taken = [
                [_turn(call, process, seconds) for call, process in zip(group, own, strict=True)]
                for _ in range(1 if has_one_turn(_first_workload(group[0])) else turns)
            ]
            for process in filter(None, own):
                _finish(process)
            yield taken


def _first_workload(call):
    return call[0][0]


def _turn(call, process, seconds):
    if process is not None:
        print(seconds, file=process.stdin, flush=True)
        return json.loads(_said(process, "figures"))
    names, library, seed = call
    with tempfile.TemporaryDirectory() as cache:
        if names[0].endswith("-again"):
            _whole((names, library, seed + 1000), cache)
        return _whole(call, cache)


def _whole(call, cache):
    """Time a process from its start to its end, with its compiled programs kept in `cache`."""
    # Peers that import matplotlib are not made to list the fonts again.
    env = {"XDG_CACHE_HOME": cache, "MPLCONFIGDIR": matplotlib.get_cachedir()}
    env["EVOJAX_LAB_CACHE"] = "1"
    if _first_workload(call).endswith("-again") and call[1] != "ours":
        env |= {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
    began = time.perf_counter()
    process = _launch("new_process.py", call, env)
    (row,) = json.loads(_said(process, "figures"))
    _finish(process)
    return [row | {"seconds": time.perf_counter() - began}]


def _launch(script, call, env=None):
    names, library, seed = call
    # By default, the first process would take most of a GPU's memory.
    own = {"EVOJAX_LAB_CACHE": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | (env or {})
    names = [name.removesuffix("-again") for name in names]
    command = [sys.executable, pathlib.Path(__file__).with_name(script), library, str(seed), *names]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=os.environ | own)


def _finish(process):
    process.communicate()
    if process.returncode:
        sys.exit(f"{process.args[1:]} failed.")


def _said(process, word):
    """Return the rest of the next line that begins with `word`."""
    for line in process.stdout:
        if line.startswith(word):
            return line.removeprefix(word)
    sys.exit(f"{process.args[1:]} failed.")
