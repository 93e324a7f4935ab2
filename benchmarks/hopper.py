"""A new process to Hopper's threshold, ours beside a plain ARS: `python benchmarks/hopper.py`.

A run is timed from the start of its process to the end, with no compiled programs on disk. It
decides for itself when to stop. Its policy is then played on fresh episodes, outside the timing,
by one loop for both sides. Steps and episodes are those of the search, and the episodes that a run
spent on deciding to stop are counted apart.
"""

import multiprocessing
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import Annotated

import comparisons
import hopper_ars
import machine
import numpy as np
import tables
import typer

THRESHOLD = 3120
FRESH_EPISODES = 100
SCRIPTS = {"evojax_lab": "hopper_ours.py", "a plain script of ARS": "hopper_ars.py"}


def timed_run(side, seed, cap):
    """Return a run's seconds, and what its script has saved."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "run.npz")
        script = pathlib.Path(__file__).with_name(SCRIPTS[side])
        command = [sys.executable, script, str(seed), str(cap), path]
        began = time.perf_counter()
        subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": folder}, check=True)
        seconds = time.perf_counter() - began
        with np.load(path) as saved:
            return seconds, dict(saved)


def fresh_return(kernel, bias, episodes):
    rng = np.random.default_rng(2**32)  # No run has this seed.
    with multiprocessing.Pool() as pool:
        returns, _ = hopper_ars.play_all(pool, rng, [(kernel, bias)] * episodes)
    return returns.mean().item()


def measured(side, seed, cap, episodes):
    seconds, saved = timed_run(side, seed, cap)
    value = fresh_return(saved.pop("kernel"), saved.pop("bias"), episodes)
    counts = {name: x.item() for name, x in saved.items()}
    return {"side": side, "seed": seed, "seconds": seconds, **counts, "fresh_return": value}


def show(run):
    ending = "stopped at the cap" if run["is_capped"] else "stopped by its own check"
    verdict = "above" if run["fresh_return"] >= THRESHOLD else "UNDER"
    print(
        f"{run['side']}, seed {run['seed']}: {run['seconds']:.1f} s, {run['steps']:,} steps, "
        f"{run['episodes']:,} + {run['check_episodes']} episodes; {ending}; "
        f"fresh return {run['fresh_return']:.0f}, {verdict} the threshold",
        flush=True,
    )


def as_figures(runs):
    """A run that has stopped at the cap counts with its time, which is then too short."""
    by_side = {side: [run for run in runs if run["side"] == side] for side in SCRIPTS}
    turns = {
        side: [{"seconds": run["seconds"], "result": run["fresh_return"]} for run in own]
        for side, own in by_side.items()
    }
    rows = [
        {
            "side": side,
            "steps of the search": tables.spread(run["steps"] for run in own),
            "episodes to check a winner": tables.spread(run["check_episodes"] for run in own),
            "fresh return": tables.spread(run["fresh_return"] for run in own),
            "seeds over the threshold": tables.count(x["fresh_return"] >= THRESHOLD for x in own),
        }
        for side, own in by_side.items()
    ]
    race = comparisons.comparison(f"Hopper to {THRESHOLD:,}", turns, better="higher")
    return {"comparisons": [race], "rows": rows, "runs": runs}


def main(
    first: Annotated[int, typer.Option(help="The first seed.")] = 0,
    seeds: int = 3,
    cap: Annotated[int, typer.Option(help="On the steps of a run's search.")] = 2_000_000,
    episodes: Annotated[int, typer.Option(help="Behind a fresh return.")] = FRESH_EPISODES,
    data: Annotated[pathlib.Path | None, typer.Option(help="A JSON file for the figures.")] = None,
):
    """Race to the threshold. It takes about 7 minutes on 2 cores, and 12 if all runs are capped."""
    print(machine.describe())
    settings = {"threshold": THRESHOLD, "cap": cap, "fresh_episodes": episodes}
    runs = []
    for seed in range(first, first + seeds):
        for side in SCRIPTS:
            runs.append(measured(side, seed, cap, episodes))
            show(runs[-1])
    figures = as_figures(runs)
    comparisons.show(figures["comparisons"])
    if data is not None:
        machine.write_figures(data, settings | figures)


if __name__ == "__main__":
    typer.run(main)
