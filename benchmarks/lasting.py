"""What long runs, sweeps and more devices cost. See `workloads.py` and `reproduce.py`."""

import cProfile
import pstats
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np
import psutil
import workloads

import evojax_lab as el

SEEDS = 32


def sweep(library):
    """Run the `regression` recipe on 32 seeds; the check is the mean value."""
    recipe = el.experiments.get("regression")
    args, options = (recipe.strategy, recipe.problem), recipe.options

    def runs():
        if library == "ours":
            return el.sweep(*args, seeds=SEEDS, **options)
        return [el.evolve(*args, seed=seed, **options) for seed in range(SEEDS)]

    return lambda: np.mean([run.value for run in runs()])


def on_devices(library):
    """Score 1,024 full-length CartPole episodes on all devices, or on one."""
    problem = el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes=(16,)))
    weights = workloads.cartpole_weights(1024, balanced=True)
    return workloads.scoring("ours", problem, None, weights, None if library == "ours" else 1)


def checkpoint_cost(first):
    """Profile a minute of each run: two timings of it would differ by more than this cost."""
    rows = []
    for name in ("acrobot", "mnist-low-rank", "sphere-map-elites"):
        share = float(subprocess.check_output([sys.executable, __file__, name, str(first)]))
        rows.append({"Recipe": f"`{name}`", "Seeds": 1, "Share of the time, %": 100 * share})
    return rows, all(row["Share of the time, %"] < 5 for row in rows)


def share_of_checkpoints(name, seed):
    el.use_all_cores()
    recipe = el.experiments.get(name)
    profile = cProfile.Profile()
    options = recipe.options | {"generations": None, "target": None, "max_seconds": 60}
    with tempfile.TemporaryDirectory() as folder:
        options |= {"seed": int(seed), "checkpoint_dir": folder, "show_progress": False}
        began = time.perf_counter()
        profile.runcall(el.evolve, recipe.strategy, recipe.problem, **options)
        seconds = time.perf_counter() - began
    calls = pstats.Stats(profile).stats
    own = {key: x for key, x in calls.items() if key[0].endswith("checkpoints.py")}
    outermost = "checkpointing", "load", "note", "save_if_due", "save_at_end"
    parts = [x[3] for key, x in own.items() if key[2] in outermost]
    return sum(parts) / seconds


def memory_growth(first):
    """Watch the process from generation 10,000 to 110,000, with a checkpoint every second."""
    problem = el.FunctionProblem(el.functions.rastrigin, np.full(100, 3.0), direction="minimize")
    sizes = []
    with tempfile.TemporaryDirectory() as folder:
        result = el.evolve(
            el.GA(pop_size=128),
            problem,
            generations=110_000,
            seed=first,
            validate_every=1000,
            callback=lambda _: sizes.append(psutil.Process().memory_info().rss),
            checkpoint_dir=folder,
            checkpoint_seconds=1,
            show_progress=False,
        )
    growth = sizes[-1] - sizes[9]
    history = sum(x.nbytes for x in jax.tree.leaves(result.history))
    row = {
        "Run": "`GA` on Rastrigin",
        "Seeds": 1,
        "Growth of the process, MB": growth / 1e6,
        "Size of the history, MB": history / 1e6,
    }
    return [row], growth < 5 * history  # The history's buffer doubles, and a save copies it.


WORKLOADS = {"sweep": (sweep, 1), "devices": (on_devices, 8)}

if __name__ == "__main__":
    print(share_of_checkpoints(*sys.argv[1:]))
