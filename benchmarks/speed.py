"""Speed beside evosax, on the same work: `python benchmarks/speed.py [NAME...]`.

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
from importlib.metadata import version
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

LIBRARIES = {"ours": "evojax_lab", "evosax": "evosax", "sharded": "evosax, sharded by hand"}
COMPARED = {
    "random": "Score 1,024 CartPole members, N(0,1) weights",
    "full": "The same, every episode 500 steps",
    "openes": "OpenES generation, 256 x 100,000",
    "solve": "New process to CartPole validated at 475",
}
SCALING = {"": "1,024", "-10k": "10,240", "-100k": "102,400"}


def in_new_process(name, library, seed):
    script = pathlib.Path(__file__).with_name("measure.py")
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, script, name, library, str(seed)], text=True)
    figures = json.loads(output.splitlines()[-1])
    return figures | {"seconds": figures["seconds"] or time.perf_counter() - began}


def medians(jobs, rounds):
    runs = [[in_new_process(*job, seed) for job in jobs] for seed in range(rounds)]
    return [
        {key: statistics.median(run[key] for run in same) for key in same[0]}
        for same in zip(*runs, strict=True)
    ]


def cells(figures, reference):
    seconds = figures["seconds"]
    return (
        f"{seconds:.1f} s" if seconds >= 2 else f"{1000 * seconds:.1f} ms",
        f"{seconds / reference['seconds']:.1f}x",
        f"{figures['compile']:.1f} s",
        f"{figures['peak'] / 2**30:.2f} GiB",
        f"{figures['check']:.6g}",
    )


def main(names: Annotated[list[str] | None, typer.Argument()] = None, rounds: int = 3):
    """Run some of: random, full, openes, solve, scaling."""
    known = [*COMPARED, "scaling"]
    if unknown := set(names or []) - set(known):
        raise typer.BadParameter(f"{sorted(unknown)}; choose from {known}")
    console = Console(width=150)
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "gymnax", "evosax"))
    machine = f"{os.cpu_count()} cores, {platform.machine()}"
    console.print(f"{machine}, Python {platform.python_version()}, {packages}")
    for name in names or known:
        columns = "time", "ratio", "compile", "peak memory", "check"
        if name in COMPARED:
            table = Table(COMPARED[name], *columns, box=box.MARKDOWN)
            rows = medians([(name, library) for library in LIBRARIES], rounds)
            for label, figures in zip(LIBRARIES.values(), rows, strict=True):
                table.add_row(label, *cells(figures, rows[0]))
        else:
            table = Table("Members, against the row above", *columns, box=box.MARKDOWN)
            for kind in ("random", "full"):
                rows = medians([(kind + size, "ours") for size in SCALING], rounds)
                for label, row, above in zip(SCALING.values(), rows, rows[:1] + rows, strict=False):
                    table.add_row(f"{label}, {kind}", *cells(row, above))
        console.print(table)


if __name__ == "__main__":
    typer.run(main)
