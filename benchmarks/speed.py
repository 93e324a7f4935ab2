"""Speed beside other libraries, on the same work: `python benchmarks/speed.py [NAME...]`.

Every figure is the median over rounds of fresh processes, in which the libraries take turns.
"""

import json
import pathlib
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Annotated

import machine
import strategies
import typer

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
    "own-environment": "evojax_lab, a user's Environment",
    "own-problem": "evojax_lab, a user's Problem",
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
    "host": ("CMAES generation on a NumPy function, 10 members in 10-D", ["ours", "pycma"]),
    "first-run": ("New process to 1e-6 on that function", ["ours", "pycma"]),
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
    "own": ("The same, on a simulator of one's own", ["ours", "own-environment", "own-problem"]),
    "full-65k": ("Score 65,536 full-length episodes", EVOSAX),
}
SCALING = {"": "1,024 members", "-10k": "10,240", "-100k": "102,400"}
COLUMNS = "time", "ratio", "compile", "peak memory", "check"


def in_new_process(names, library, seed):
    is_whole = names in (["solve"], ["first-run"])
    script = pathlib.Path(__file__).with_name("new_process.py" if is_whole else "measure.py")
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


def line(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def row(work, library, figures, reference=None):
    """Print a row, whose ratio is its time over that of the `reference`."""
    seconds = figures["seconds"]
    scale, unit = (1, "s") if seconds >= 0.999 else (1e3, "ms") if seconds > 1e-5 else (1e6, "µs")
    ratio = reference and seconds / reference["seconds"]
    is_lost = ratio is not None and ratio < 1 and not library.startswith(LABELS["ours"])
    line(
        work,
        library,
        f"{scale * seconds:.3g} {unit}",
        "" if ratio is None else f"{ratio:.3g}" + (" **we lose**" if is_lost else ""),
        f"{figures['compile']:.1f} s",
        f"{figures['peak'] / 2**30:.2f} GiB",
        f"{figures['check']:.4g}",
    )


def compared(name, rounds):
    title, libraries = COMPARED[name]
    ours, *others = medians([([name], library) for library in libraries], rounds)
    row(f"`{name}`: {title}", LABELS["ours"], ours)
    for library, figures in zip(libraries[1:], others, strict=True):
        row("", LABELS[library], figures, ours)


def scaling(rounds):
    for kind in ("random", "full"):
        rows = medians([([kind + size], "ours") for size in SCALING], rounds)
        for label, own, above in zip(SCALING.values(), rows, [None, *rows], strict=False):
            row("" if above else f"`scaling`: `{kind}`, each over the last", label, own, above)


def counterparts(rounds):
    names = list(strategies.COUNTERPART_WORKLOADS)
    rows = medians([(names, "ours"), (names, "evosax")], rounds)
    for name, ours, theirs in zip(names, rows, rows[len(names) :], strict=False):
        row(f"`strategies`: {name}", LABELS["ours"], ours)
        row("", "evosax", theirs, ours)


PARTS = {name: partial(compared, name) for name in COMPARED} | {
    "scaling": scaling,
    "strategies": counterparts,
}
FOR_A_GPU = {"full-65k"}


def main(names: Annotated[list[str] | None, typer.Argument()] = None, rounds: int = 3):
    """Print the named parts of the scoreboard, or all that suit a CPU, as Markdown."""
    if unknown := set(names or []) - set(PARTS):
        raise typer.BadParameter(f"{sorted(unknown)}; choose from {list(PARTS)}")
    print(f"{machine.describe()}\nMedians of {rounds} processes, with seeds from 0.\n")
    line("work", "library", *COLUMNS)
    line(*["---"] * (2 + len(COLUMNS)))
    for name in names or [name for name in PARTS if name not in FOR_A_GPU]:
        PARTS[name](rounds)


if __name__ == "__main__":
    typer.run(main)
