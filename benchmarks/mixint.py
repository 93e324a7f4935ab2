"""CMA-ES with a margin beside pycma's integer handling and cmaes's CMAwM, on COCO's bbob-mixint.

All start at COCO's point with a sigma of a quarter of each range, and restart from a uniform draw
with twice the population. Each keeps its own first population and its own tests for a restart.
Our validation counts among our calls.
"""

import itertools

import coco
import numpy as np

CALLS_PER_DIM = 1000
INSTANCES = {10: 5, 20: 3}


def ours(problem, seed):
    import jax

    import evojax_lab as el

    n = problem.num_integers
    x0 = [
        kind(problem.lower[part], problem.upper[part], start=problem.x0[part])
        for kind, part in ((el.Integer, slice(n)), (el.Real, slice(n, None)))
    ]
    with jax.enable_x64():  # The last targets are finer than float32.
        el.evolve(
            el.CMAES(),
            el.HostProblem(lambda x: problem(np.concatenate(x)), x0, direction="minimize"),
            restarts=el.IPOP(),
            max_evaluations=100 * problem.budget,
            seed=seed,
            show_progress=False,
        )


def stages(problem, seed):
    """Yield each search's start, its sigmas, and the factor of its population."""
    rng, half = np.random.default_rng(seed), (np.arange(problem.dim) < problem.num_integers) / 2
    lower, upper, start = problem.lower - half, problem.upper + half, problem.x0
    for stage in itertools.count():
        yield start, (upper - lower) / 4, 2**stage
        start = rng.uniform(lower, upper).clip(problem.lower, problem.upper)


def pycma(problem, seed):
    import cma

    options = {
        "integer_variables": list(range(problem.num_integers)),
        "bounds": [problem.lower, problem.upper],
        "verbose": -9,
    }
    for start, sigma, factor in stages(problem, seed):
        own = {"CMA_stds": sigma, "popsize_factor": factor, "seed": 1000 * seed + factor}
        cma.fmin2(problem, start, 1, options | own)


def cmawm(problem, seed):
    import cmaes

    bounds = np.stack([problem.lower, problem.upper], axis=1)
    steps = (np.arange(problem.dim) < problem.num_integers).astype(float)
    for start, sigma, factor in stages(problem, seed):
        members = factor * (4 + int(3 * np.log(problem.dim)))
        own = {"cov": np.diag(sigma**2), "population_size": members, "seed": 1000 * seed + factor}
        search, best = cmaes.CMAwM(np.array(start), 1.0, bounds, steps, **own), []
        # Its own test looks at the worst values too, which the margin keeps from ever being flat.
        window = 10 + 30 * problem.dim // members
        while not search.should_stop() and (len(best) < window or np.ptp(best[-window:]) > 1e-11):
            told = [(raw, problem(x)) for x, raw in (search.ask() for _ in range(members))]
            search.tell(told)
            best.append(min(value for _, value in told))


SOLVERS = {"pycma": pycma, "CMAwM": cmawm, "ours": ours}


def compare(first):
    rows = []
    for dim, count in INSTANCES.items():
        instances = range(first + 1, first + 1 + count)
        experiment = coco.Experiment("bbob-mixint", dim, CALLS_PER_DIM * dim, instances)
        rows.append({"search": "`CMAES` with integers"} | experiment.compare(SOLVERS))
    return rows, min(coco.ratios(rows)) >= 0.95
