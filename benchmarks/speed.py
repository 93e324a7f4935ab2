"""Speed beside other libraries, on the same work: `python benchmarks/speed.py [NAME...]`.

Every figure is the median over rounds of fresh processes, in which the libraries take turns.
"""

import json
import os
import pathlib
import platform
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import version
from typing import Annotated

import strategies
import typer
from rich import box
from rich.console import Console
from rich.table import Table

LABELS = {
    "ours": "evojax_lab",
    "evosax": "evosax",
    "sharded": "evosax, sharded by hand",
    "pycma": "pycma",
    "pycma-serial": "pycma, one BLAS thread",
    "pyribs": "pyribs",
    "qdax": "QDax",
    "pymoo": "pymoo",
    "neat": "neat-python",
    "neat-pool": "neat-python, a worker for each core",
    "singles": "evojax_lab, one run after another",
    "one-device": "evojax_lab, on one device",
}
EVOSAX, PYCMA = ["ours", "evosax", "sharded"], ["ours", "evosax", "pycma", "pycma-serial"]
COMPARED = {
    "random": ("Score 1,024 CartPole members, N(0,1) weights", EVOSAX),
    "full": ("The same, every episode 500 steps", EVOSAX),
    "openes": ("OpenES generation, 256 x 100,000", EVOSAX),
    "solve": ("New process to CartPole validated at 475", EVOSAX),
    "cmaes-100": ("CMAES generation, 100 members in 100-D", PYCMA),
    "cmaes-1000": ("CMAES generation, 24 members in 1,000-D", PYCMA),
    "low-rank": ("LowRankES or OpenES generation, 784-256-10", EVOSAX),
    "accuracy": ("The same, to 88% on held-out MNIST", EVOSAX[:2]),
    "million": ("LowRankES generation, 4,096 x a million weights", ["ours"]),
    "acrobot": ("Score 256 Acrobot members", EVOSAX),
    "pendulum": ("Score 256 Pendulum members", EVOSAX),
    "breakout": ("Score 256 Breakout-MinAtar members", EVOSAX),
    "map-elites": ("MAP-Elites generation, 540 x 100", ["ours", "pyribs", "qdax"]),
    "cma-mae": ("CMA-MAE generation, 15 x 36 x 100", ["ours", "pyribs"]),
    "nsga2": ("NSGA-II generation on ZDT1, 100 members", ["ours", "pymoo"]),
    "nsga2-1000": ("The same, 1,000 members", ["ours", "pymoo"]),
    "neat": ("NEAT on CartPole, for each step", ["ours", "neat", "neat-pool"]),
    "neighbors": ("Novelty of 4,096 against 65,536", ["ours"]),
    "sweep": ("32 seeds of regression", ["ours", "singles"]),
    "devices": ("Score 1,024 full-length episodes", ["ours", "one-device"]),
    "full-65k": ("Score 65,536 full-length episodes", EVOSAX),
}
PACKAGES = "jax", "gymnax", "evosax", "cma", "ribs", "qdax", "pymoo", "neat-python"
SCALING = {"": "1,024", "-10k": "10,240", "-100k": "102,400"}
COLUMNS = "time", "ratio", "compile", "peak memory", "check"


def in_new_process(names, library, seed):
    script = pathlib.Path(__file__).with_name("measure.py")
    began = time.perf_counter()
    command = [sys.executable, script, library, str(seed), *names]
    rows = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    return [row | {"seconds": row["seconds"] or time.perf_counter() - began} for row in rows]


def medians(jobs, rounds):
    """Return the figures of each workload of each job, which is `(workloads, library)`."""
    runs = [[row for job in jobs for row in in_new_process(*job, seed)] for seed in range(rounds)]
    return [
        {key: statistics.median(run[key] for run in same) for key in same[0]}
        for same in zip(*runs, strict=True)
    ]


def cells(figures, reference):
    seconds = figures["seconds"]
    scale, unit = (1, "s") if seconds >= 0.999 else (1e3, "ms") if seconds > 1e-4 else (1e6, "µs")
    return (
        f"{scale * seconds:.3g} {unit}",
        f"{seconds / reference['seconds']:.1f}x",
        f"{figures['compile']:.1f} s",
        f"{figures['peak'] / 2**30:.2f} GiB",
        f"{figures['check']:.6g}",
    )


def compared(name, rounds):
    title, libraries = COMPARED[name]
    table = Table(title, *COLUMNS, box=box.MARKDOWN)
    rows = medians([([name], library) for library in libraries], rounds)
    for library, figures in zip(libraries, rows, strict=True):
        table.add_row(LABELS[library], *cells(figures, rows[0]))
    return table


def scaling(rounds):
    table = Table("Members, against the row above", *COLUMNS, box=box.MARKDOWN)
    for kind in ("random", "full"):
        rows = medians([([kind + size], "ours") for size in SCALING], rounds)
        for label, row, above in zip(SCALING.values(), rows, rows[:1] + rows, strict=False):
            table.add_row(f"{label}, {kind}", *cells(row, above))
    return table


def counterparts(rounds):
    columns = "evojax_lab", "evosax", "ratio", "our compile", "its compile"
    table = Table("A generation, members x dimensions", *columns, box=box.MARKDOWN)
    names = list(strategies.COUNTERPART_WORKLOADS)
    rows = medians([(names, "ours"), (names, "evosax")], rounds)
    for name, ours, theirs in zip(names, rows, rows[len(names) :], strict=False):
        (own_time, _, own_compile, *_), (time, ratio, compiling, *_) = (
            cells(ours, ours),
            cells(theirs, ours),
        )
        table.add_row(name, own_time, time, ratio, own_compile, compiling)
    return table


TABLES = {name: partial(compared, name) for name in COMPARED} | {
    "scaling": scaling,
    "strategies": counterparts,
}


def main(names: Annotated[list[str] | None, typer.Argument()] = None, rounds: int = 3):
    """Print the named tables, or all of them."""
    if unknown := set(names or []) - set(TABLES):
        raise typer.BadParameter(f"{sorted(unknown)}; choose from {list(TABLES)}")
    console = Console(width=150)
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    # This process must not start JAX, which would take the GPU's memory.
    ask = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    kind = subprocess.check_output(ask, text=True).strip()
    machine = f"On {kind}, with {os.cpu_count()} cores, {platform.machine()}"
    console.print(f"{machine}, Python {platform.python_version()}, {packages}")
    for name in names or TABLES:
        console.print(TABLES[name](rounds))


if __name__ == "__main__":
    typer.run(main)
