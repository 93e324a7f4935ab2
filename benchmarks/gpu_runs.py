"""On a GPU: `python benchmarks/gpu_runs.py`. Do runs repeat and resume, and is their memory known?

Each run has processes of its own, which compile for themselves. Nothing is timed.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import jax
import machine
import numpy as np

import evojax_lab as el

DETERMINISTIC = "--xla_gpu_deterministic_ops=true"
GENERATIONS = 40


def sphere(dim, **settings):
    return el.FunctionProblem(el.functions.sphere, np.ones(dim), direction="minimize", **settings)


def cartpole(*hidden_sizes, **settings):
    return el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes), **settings)


def regression():
    x, y = (np.random.default_rng(0).random((128, n), np.float32) for n in (784, 10))
    return el.SupervisedProblem(el.MLP((1280,)), x, y, loss="mse")


RUNS = {
    "CartPole": lambda: (el.OpenES(pop_size=65_536), cartpole(16)),
    "CartPole, 16 episodes": lambda: (el.GA(pop_size=1024), cartpole(256, 256, episodes=16)),
    "OpenES": lambda: (el.OpenES(pop_size=4096), sphere(100_000)),
    "CMA-ES": lambda: (el.CMAES(pop_size=1024), sphere(1000)),
    "LowRankES": lambda: (el.LowRankES(pop_size=4096), regression()),
    "MAP-Elites": lambda: (el.MAPElites(pop_size=4096), sphere(1000, behavior=lambda x: x[:2])),
}


def digest(result):
    arrays = jax.tree.leaves((result.history, result.solution.params, result.value))
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in arrays)).hexdigest()


def whole(name, folder):
    """Run to the end, and leave a checkpoint from half way."""
    args = RUNS[name]()
    result = el.evolve(*args, generations=GENERATIONS)
    peak = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    el.evolve(*args, generations=GENERATIONS // 2, checkpoint_dir=folder)
    size, unit = re.search(r"^memory +about (\S+) (\w)", el.explain(*args), re.MULTILINE).groups()
    return digest(result), peak, float(size) * 1024 ** "BKMGT".index(unit)


def again(name, folder):
    args = RUNS[name]()
    return [
        digest(el.evolve(*args, generations=GENERATIONS, checkpoint_dir=x)) for x in (None, folder)
    ]


def in_two_processes(name, flags):
    env = os.environ | {"XLA_FLAGS": flags, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    env["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # It would hand the first's choices on.
    with tempfile.TemporaryDirectory() as folder:
        (first, *memory), later = (
            json.loads(
                subprocess.check_output([sys.executable, __file__, x, name, folder], env=env)
            )
            for x in ("whole", "again")
        )
    return ["yes" if x == first else "no" for x in later], [f"{x / 2**20:,.0f}" for x in memory]


def main():
    print(f"{machine.describe()}\n")
    print("| run | repeats | resumes | the same, with the flag | peak MiB | `explain` |")
    print("| --- " * 6 + "|")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {x: [pool.submit(in_two_processes, x, y) for y in ("", DETERMINISTIC)] for x in RUNS}
        for name, both in jobs.items():
            (usual, memory), (flagged, _) = (job.result() for job in both)
            print("|", " | ".join([name, *usual, ", ".join(flagged), *memory]), "|", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps({"whole": whole, "again": again}[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
