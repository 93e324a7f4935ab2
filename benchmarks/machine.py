"""Says what a benchmark ran on, and writes its figures with that."""

import json
import os
import pathlib
import platform
import re
import subprocess
import sys
from functools import cache
from importlib.metadata import distributions

FIGURES = pathlib.Path(__file__).with_name("figures")
PACKAGES = (
    *("jax", "flax", "gymnax", "gymnasium", "mujoco", "brax"),
    *("evosax", "cma", "cmaes", "optuna", "scipy", "ribs", "qdax", "pymoo", "neat-python"),
    *("torch", "transformers"),
)


@cache
def device_kind():
    # Starting JAX in this process would take the GPU's memory from those that do the work.
    ask = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    return subprocess.check_output(ask, text=True).strip()


def describe():
    device, processor = device_kind(), platform.machine()
    if (info := pathlib.Path("/proc/cpuinfo")).exists():
        fields = dict(re.findall(r"^(.*?)\s*: (.*)$", info.read_text(), re.MULTILINE))
        processor = f"{fields.get('model name', processor)}, family {fields.get('cpu family')}"
    packages = ", ".join(
        f"{name} {found.version}" for name in PACKAGES for found in [*distributions(name=name)][:1]
    )
    return (
        f"On {device}, with {os.cpu_count()} cores of {processor}.\n"
        f"Python {platform.python_version()}, {packages}."
    )


def commit():
    """Return the last commit that changed the library, with "-dirty" if it has been edited since.

    A copy without its history can name the commit in `COMMIT`.
    """
    if named := os.getenv("COMMIT"):
        return named
    last = _ask_git("log", "-1", "--format=%h")
    return f"{last}-dirty" if _ask_git("status", "--porcelain") else last


def _ask_git(*question):
    command = ["git", *question, "--", "evojax_lab"]
    root = pathlib.Path(__file__).parents[1]
    return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()


def write_figures(path, figures):
    """Write figures as JSON, with the code and the machine that gave them."""
    record = {"commit": commit(), "machine": describe().splitlines(), **figures}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")
