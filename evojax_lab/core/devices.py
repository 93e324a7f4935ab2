"""The devices that a run can use, and how much memory they have."""

import glob
import math
import os
import warnings
from typing import Any

import jax
import psutil

from evojax_lab.core.errors import warn

_NVIDIA_DEVICES = "/dev/nvidia[0-9]*"


def use_all_cores() -> None:
    """Make each CPU core a JAX device, so that populations are spread over the cores.

    Call it before anything that starts JAX: making an array, or importing gymnax. Beside a GPU or
    TPU it does no harm, as runs still go to the accelerator.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        jax.config.update("jax_num_cpu_devices", cores or 1)
    except RuntimeError:
        if jax.default_backend() == "cpu" and jax.local_device_count() < (cores or 1):
            warnings.warn(
                f"use_all_cores() came too late: JAX has started with {jax.local_device_count()} "
                f"CPU device(s) for {cores} cores. Call it right after `import evojax_lab`, before "
                "making arrays or importing gymnax. In a notebook, restart the kernel first.",
                stacklevel=2,
            )


def as_text(devices: Any) -> str:
    """Return words such as `8 x NVIDIA H100 in 2 processes`."""
    processes = len({device.process_index for device in devices})
    return f"{len(devices)} x {devices[0].device_kind}" + f" in {processes} processes" * (
        processes > 1
    )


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
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or psutil.virtual_memory().total


def size_in_bytes(tree: Any) -> int:
    """Return the total size of a pytree of arrays or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def require_memory(what: str, needed: int, fix: str) -> None:
    """Refuse a job that cannot fit, before any of it is allocated."""
    if needed > (available := device_memory()):
        raise ValueError(
            f"{what} needs {needed / 2**30:,.1f} GiB, but the device has "
            f"{available / 2**30:,.1f} GiB. {fix}"
        )
