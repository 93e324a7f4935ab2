"""CMA-ES with an augmented Lagrangian beside `cma.fmin_con2`, on COCO's bbob-constrained in 10-D.

Both start at COCO's feasible point with a sigma of a quarter of the range, keep to the bounds, and
restart from a uniform draw with twice the population. Only feasible points reach targets, and calls
of the constraints are free. Neither library solves the suite's Rastrigin functions.
"""

import itertools
import warnings

import coco
import numpy as np

DIM, BUDGET, INSTANCES, SIGMA = 10, 10_000, 2, 2.5
FUNCTIONS = range(1, 55)  # nine objectives, each with 1, 3, 9, 16, 24 and 54 constraints


def ours(problem, seed):
    import jax

    import evojax_lab as el

    with jax.enable_x64():  # The last targets are finer than float32.
        el.evolve(
            el.CMAES(sigma=SIGMA),
            el.HostProblem(
                problem,
                problem.x0,
                direction="minimize",
                bounds=(problem.lower, problem.upper),
                constraints=problem.constraints,
            ),
            restarts=el.IPOP(),
            max_evaluations=100 * problem.budget,
            seed=seed,
            show_progress=False,
        )


def pycma(problem, seed):
    import cma

    rng, start = np.random.default_rng(seed), problem.x0
    options = {"bounds": [problem.lower, problem.upper], "verbose": -9}
    for stage in itertools.count():
        own = {"popsize_factor": 2**stage, "seed": 1000 * seed + stage}
        with warnings.catch_warnings(action="ignore"):
            cma.fmin_con2(
                problem,
                start,
                SIGMA,
                problem.constraints,
                find_feasible_final=True,  # Its search may end just outside.
                kwargs_confit={"archives": None},  # They are slow, and do not steer it.
                options=options | own,
            )
        start = rng.uniform(problem.lower, problem.upper)


def compare(first):
    instances = range(first + 1, first + 1 + INSTANCES)
    experiment = coco.Experiment("bbob-constrained", DIM, BUDGET, instances, FUNCTIONS)
    row = {"search": "`CMAES` with constraints"} | experiment.compare(
        {"pycma": pycma, "ours": ours}
    )
    return [row], row[coco.RATIO]["value"] >= 0.95
