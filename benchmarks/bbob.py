"""CMA-ES beside pycma on COCO's 24 noiseless functions: with many calls, and with few.

Every solver starts at the origin with a sigma of 2, has no bounds, and restarts until its calls
are spent. Validation counts among our calls.
"""

import itertools

import coco
import numpy as np

import evojax_lab as el

SIGMA = 2.0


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


def pycma(name):
    """Return one of pycma's functions as a solver, set up as in COCO's example experiment."""

    def solve(problem, seed):
        import cma

        rng = np.random.default_rng(seed)
        later = (rng.uniform(-4, 4, problem.dim) for _ in itertools.count())
        starts = itertools.chain([problem.x0], later)
        options = {"verbose": -9, "seed": seed}
        getattr(cma, name)(problem, lambda: next(starts), SIGMA, options, restarts=9)

    return solve


def many_calls(first):
    """10,000 calls a dimension. The targets end at 1e-5, which float32 genomes can resolve."""
    experiment = coco.Experiment("bbob", 10, 100_000, range(first + 1, first + 16), num_targets=36)
    solvers = {"pycma": pycma("fmin2"), "ours": ours(el.CMAES(sigma=SIGMA), el.IPOP())}
    row = {"search": "`CMAES` on BBOB"} | experiment.compare(solvers)
    return [row], row[coco.RATIO]["high"] >= 1  # Level means that the interval reaches 1.


def few_calls(first):
    """100 calls a dimension."""
    strategy = el.SurrogateCMAES(sigma=SIGMA)
    solvers = {"lq-CMA": pycma("fmin_lq_surr2"), "ours": ours(strategy, el.IPOP())}
    rows = []
    for dim in 5, 10:
        experiment = coco.Experiment("bbob", dim, 100 * dim, range(first + 1, first + 6))
        rows.append({"search": "`SurrogateCMAES` on BBOB"} | experiment.compare(solvers))
    return rows, min(coco.ratios(rows)) >= 0.95
