"""CMA-ES with IPOP beside pycma's, on the 24 noiseless BBOB functions of COCO, in 10-D."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import numpy as np

import evojax_lab as el

DIM, SIGMA, BUDGET, INSTANCES = 10, 2.0, 100_000, 4
TARGETS = np.logspace(2, -5, 36)
GROUPS = {
    "separable": range(5),
    "moderate": range(5, 9),
    "ill-conditioned": range(9, 14),
    "multimodal": range(14, 19),
    "weak structure": range(19, 24),
    "all": range(24),
}


class Counted:
    """A BBOB function that keeps its best value within the budget, whatever a call was for."""

    def __init__(self, function, instance):
        import cocoex

        self.problem = cocoex.BareProblem("bbob", function, DIM, instance)
        self.optimum, self.calls, self.gap = self.problem.best_value(), 0, np.inf

    def __call__(self, x):
        value = self.problem(x)
        self.calls += 1
        if self.calls <= BUDGET:
            self.gap = min(self.gap, value - self.optimum)
        return value


def ours(fn, seed, *, x64=False, rounded=False):
    objective = (lambda x: np.float32(fn(x))) if rounded else fn
    with jax.enable_x64(x64):
        el.evolve(
            el.CMAES(sigma=SIGMA),
            el.HostProblem(objective, np.zeros(DIM), direction="minimize"),
            restarts=el.IPOP(),
            max_evaluations=BUDGET,
            callback=lambda result: fn.gap <= TARGETS[-1],
            seed=seed,
            show_progress=False,
        )


def pycma(fn, seed):
    import cma

    rng = np.random.default_rng(seed)
    starts = iter([np.zeros(DIM), *rng.uniform(-4, 4, (20, DIM))])
    options = {"maxfevals": BUDGET, "ftarget": fn.optimum + TARGETS[-1], "verbose": -9}
    cma.fmin2(fn, lambda: next(starts), SIGMA, options | {"seed": seed + 1}, restarts=9)


SOLVERS = {
    "pycma": pycma,
    "ours": ours,
    "ours, x64": partial(ours, x64=True),
    "ours, values rounded to float32": partial(ours, rounded=True),
}


def targets_reached(name, first):
    """Return the number of targets that each function's instances reach, `[24]`."""
    reached = np.zeros(24, int)
    for function in range(1, 25):
        for instance in range(first + 1, first + 1 + INSTANCES):
            fn = Counted(function, instance)
            SOLVERS[name](fn, seed=100 * instance + function)
            reached[function - 1] += np.sum(fn.gap <= TARGETS)
    return reached


def compare(first):
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        counts = pool.map(partial(targets_reached, first=first), SOLVERS)
        reached = dict(zip(SOLVERS, counts, strict=True))
    for name, counts in reached.items():
        groups = ", ".join(f"{group} {counts[list(rows)].sum()}" for group, rows in GROUPS.items())
        print(f"  {name}: {groups}; {counts.sum() / reached['pycma'].sum():.1%} of pycma's")
        print(f"    of {INSTANCES * len(TARGETS)} for each function:", *counts)
    return reached["ours"].sum() >= 0.95 * reached["pycma"].sum()
