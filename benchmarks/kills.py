"""Kill runs at random moments, resume them, and compare them with runs that nothing disturbed."""

import hashlib
import os
import pathlib
import random
import subprocess
import sys
import tempfile
import time

import jax
import numpy as np

import evojax_lab as el

KILLS = 20
GENERATIONS_PER_KILL = 100


def ripples(**options):
    x0 = np.full(4, 3.0)
    return el.FunctionProblem(
        el.functions.rastrigin, x0, direction="minimize", behavior=lambda x: x[:2], **options
    )


def cartpole():
    return el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes=(8,)), normalize_obs=True)


RUNS = {
    "ga": lambda: (el.GA(pop_size=32), cartpole(), None),
    "cma-es": lambda: (el.CMAES(pop_size=16), ripples(), el.IPOP(max_pop_size=32)),
    "novelty": lambda: (el.NoveltySearch(el.GA(pop_size=32), archive_capacity=64), ripples(), None),
    "neat": lambda: (el.NEAT(pop_size=50), el.experiments.get("xor-neat").problem, None),
}
TITLES = {
    "ga": "`GA` on CartPole",
    "cma-es": "`CMAES` with restarts",
    "novelty": "`NoveltySearch`",
    "neat": "`NEAT` on XOR",
}


def work(name, generations, *folder):
    """Print a line every ten generations, and at the end a digest of all that the run holds."""
    el.use_all_cores()
    strategy, problem, restarts = RUNS[name]()
    # With a callback, blocks are ten generations long. Each of them is saved.
    saving = {"checkpoint_dir": folder[0], "checkpoint_seconds": 0} if folder else {}
    result = el.evolve(
        strategy,
        problem,
        generations=int(generations),
        restarts=restarts,
        callback=(lambda result: print(result.generations, flush=True)) if folder else None,
        **saving,
    )
    digest = hashlib.sha256(repr(result.value).encode())
    solution = result.solution.params, result.solution.stats
    for x in jax.tree.leaves((result.state, result.stats, result.history, solution)):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())
    print(digest.hexdigest())


def survives(name, kills, seed=0):
    """Return whether the run ends bit-identical, and how many of the kills cut a save short."""
    rng = random.Random(seed)
    torn = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch, "run")
        cache = {
            "JAX_COMPILATION_CACHE_DIR": f"{scratch}/programs",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, "-Wignore", __file__, name, str(kills * GENERATIONS_PER_KILL)]
        how = {"env": os.environ | cache, "text": True}

        def is_saving():
            return any("tmp" in entry for entry in os.listdir(folder))

        undisturbed = subprocess.check_output(command, **how).split()[-1]
        for kill in range(kills):
            with subprocess.Popen([*command, folder], stdout=subprocess.PIPE, **how) as process:
                for _ in range(rng.randint(1, 5)):
                    process.stdout.readline()
                if kill % 2:
                    time.sleep(rng.uniform(0, 0.05))
                while kill % 2 == 0 and process.poll() is None and not is_saving():
                    pass
                if process.poll() is not None:
                    raise RuntimeError(f"The run ended before kill {kill}.")
                process.kill()
            torn += is_saving()
        return subprocess.check_output([*command, folder], **how).split()[-1] == undisturbed, torn


def check(first):
    rows = []
    is_reached = True
    for name, title in TITLES.items():
        is_same, torn = survives(name, KILLS, first)
        ending = "Bit-identical" if is_same else "Different"
        rows.append({"Run": title, "Kills": KILLS, "During a save": torn, "Its end": ending})
        is_reached &= is_same and torn > 0
    return rows, is_reached


if __name__ == "__main__":
    work(*sys.argv[1:])
