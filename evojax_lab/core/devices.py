"""The devices that a run can use, and how much memory they have."""

import functools
import glob
import math
import os
import pathlib
import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import psutil

from evojax_lab.core.errors import warn
from evojax_lab.core.types import PyTree

_NVIDIA_DEVICES = "/dev/nvidia[0-9]*"
_PROCESS = pathlib.Path("/proc/self")
_SMALL_ACCELERATOR_BYTES = 8 * 2**30  # assumed of one that tells nothing about its memory
# By default XLA complains when one core has waited 20 s for another, and aborts at 40 s. It reads
# these once, as JAX starts, and ignores them among a program's compiler options.
_WAIT_FLAGS = [
    f"--xla_cpu_collective_call_{x}_timeout_seconds" for x in ("warn_stuck", "terminate")
]


def use_all_cores() -> None:
    """Make each CPU core a JAX device, so that populations are spread over the cores.

    Call it before anything that starts JAX: making an array, or importing gymnax. In a container,
    it takes as many cores as the CPU limit allows. It also adds to `XLA_FLAGS`, so that cores wait
    for a slow one however long it takes; flags that you have set there are kept. Beside a GPU or
    TPU it does no harm, as runs still go to the accelerator.

    >>> el.use_all_cores()
    """
    cores = num_cores()
    try:
        jax.config.update("jax_num_cpu_devices", cores)
    except RuntimeError:
        if jax.default_backend() == "cpu" and jax.local_device_count() < cores:
            warnings.warn(
                f"use_all_cores() came too late: JAX has started with {jax.local_device_count()} "
                f"CPU device(s) for {cores} cores. Call it right after `import evojax_lab`, before "
                "making arrays or importing gymnax. In a notebook, restart the kernel first.",
                stacklevel=2,
            )
        return
    own = os.getenv("XLA_FLAGS", "").strip()
    if not own or own.startswith("--"):  # Anything else names a file of flags.
        # XLA starts the clock for aborting only after it has complained, so the user's need both.
        added = [] if any(x in own for x in _WAIT_FLAGS) else [f"{x}={10**9}" for x in _WAIT_FLAGS]
        os.environ["XLA_FLAGS"] = " ".join([*added, own]).strip()


def allowed_cores() -> int:
    """Return how many cores this process may run on, whatever its share of their time."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def num_cores() -> int:
    """Return how many cores this process can keep busy."""
    quotas = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([allowed_cores(), *(math.ceil(quota / period) for quota, period in quotas)])


def _limits(*files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files, for each control group in which they set a limit."""
    for group in _control_groups(controller=files[0].partition(".")[0]):
        try:
            numbers = [int(x) for name in files for x in (group / name).read_text().split()]
        except (OSError, ValueError):  # Version 2 has "max" for no limit, and version 1 has -1.
            continue
        if min(numbers, default=0) > 0:
            yield numbers


def _control_groups(controller: str) -> Iterator[pathlib.Path]:
    """Yield the folders of this process's Linux control groups, and of the groups around them."""
    try:
        groups, mounts = (os.fsdecode((_PROCESS / x).read_bytes()) for x in ("cgroup", "mountinfo"))
    except OSError:
        return
    paths = {
        name: pathlib.Path(path)
        for names, path in re.findall(r"^\d+:(.*?):(.*)", groups, re.MULTILINE)
        for name in names.split(",")  # Version 2 has one group for all, with an empty name.
    }
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - cgroup(2?) \S+ (\S+)"
    for *places, is_v2, options in re.findall(pattern, mounts, re.MULTILINE):
        path = paths.get("" if is_v2 else controller)
        if path and (is_v2 or controller in options.split(",")):
            root, mount = (re.sub(r"\\(\d{3})", lambda x: chr(int(x[1], 8)), x) for x in places)
            # A container may see only its own part of the tree.
            inner = path.relative_to(root) if path.is_relative_to(root) else pathlib.Path()
            yield from (mount / x for x in (inner, *inner.parents))


def as_text(devices: Any) -> str:
    """Return words such as `8 x NVIDIA H100 in 2 processes`."""
    processes = len({device.process_index for device in devices})
    text = f"{len(devices)} x {devices[0].device_kind}"
    return text if processes == 1 else f"{text} in {processes} processes"


def warn_of_idle_gpu() -> None:
    """Warn if JAX is on the CPU beside an NVIDIA GPU, unless the user has asked for that."""
    platforms = jax.config.values["jax_platforms"]
    is_chosen = platforms == "cpu" or os.getenv("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() == "cpu" and not is_chosen and glob.glob(_NVIDIA_DEVICES):
        warn(
            "This machine has an NVIDIA GPU, but JAX is on the CPU. To use the GPU, run "
            '`pip install "jax[cuda12]"`. To stay on the CPU, set JAX_PLATFORMS=cpu.'
        )


def device_memory() -> int:
    """Return the bytes that one device of the default backend can hold."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return min([_host_memory(_PROCESS), *_ulimits()])
    stats = device.memory_stats() or {}
    # Some allocators keep no statistics. The device itself then still tells its size.
    size = stats.get("bytes_limit") or getattr(device, "device_memory_bytes_limit", 0)
    return size if size > 0 else _SMALL_ACCELERATOR_BYTES


def _ulimits() -> list[int]:
    """Return the bytes that `ulimit -v` and `ulimit -d` leave this process, where they are set."""
    if not hasattr(psutil, "RLIMIT_AS"):  # Only Linux and FreeBSD enforce them.
        return []
    process = psutil.Process()
    left = []
    for kind, used in (psutil.RLIMIT_AS, "vms"), (psutil.RLIMIT_DATA, "data"):
        limit, _ = process.rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            left.append(max(limit - getattr(process.memory_info(), used), 1))
    return left


@functools.cache
def _host_memory(process: pathlib.Path) -> int:
    """It takes milliseconds to read, and each run asks."""
    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(x for (x,) in limits)])


def size_in_bytes(tree: PyTree) -> int:
    """Return the total size of a pytree of arrays or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bytes_as_text(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    return f"{size / 1024**power:.4g} {['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}"


def require_memory(what: str, needed: int, fix: str) -> None:
    """Refuse a job that cannot fit, before any of it is allocated."""
    if needed > (available := device_memory()):
        raise ValueError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but the device has "
            f"{available / 2**30:,.1f} GiB. {fix}"
        )
