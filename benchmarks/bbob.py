"""CMA-ES beside pycma on COCO's 24 noiseless functions: with many calls, and with few.

Every solver starts at the origin with a sigma of 2, has no bounds, and restarts until its calls
are spent. Validation counts among our calls.
"""

import itertools

import numpy as np

import evojax_lab as el
import coco

SIGMA = 2.0
INSTANCES = range(1, 16)


def ours(strategy, restarts):
    def solve(problem, seed):
        el.evolve(
            strategy,
            el.HostProblem(problem, problem.x0, direction="minimize"),
            restarts=restarts,
            max_evaluations=10 * problem.budget,
            seed=seed,
            show_progress=False,
        )

    return solve


def pycma(name, **keywords):
    """Return one of pycma's functions as a solver, set up as in COCO's example experiment."""

    def solve(problem, seed):
        import cma

        rng = np.random.default_rng(seed)
        later = (rng.uniform(-4, 4, problem.dim) for _ in itertools.count())
        starts = itertools.chain([problem.x0], later)
        options = {"verbose": -9, "seed": seed}
        getattr(cma, name)(problem, lambda: next(starts), SIGMA, options, restarts=9, **keywords)

    return solve


def many_calls(first, count=15):
    """To 1e-5, which float32 genomes resolve on every function."""
    instances = range(first + 1, first + 1 + count)
    return coco.Experiment("bbob", 10, 100_000, instances, num_targets=36)


def few_calls(first, dim, count=5):
    return coco.Experiment("bbob", dim, 100 * dim, range(first + 1, first + 1 + count))
