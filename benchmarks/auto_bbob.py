"""`minimize` with a budget and nothing else, beside the best peer at that budget, on BBOB.

python benchmarks/auto_bbob.py [--calls 20 --calls 100] [--dim 5] [--develop]

Every solver starts at the origin, is given the bounds of ±5, and restarts until its calls are
spent. `--develop` runs the odd functions, with instances from 1,001, for work on Auto's rules.
"""

import contextlib
import threading
import warnings
from typing import Annotated

import coco
import numpy as np
import scipy.optimize
import tables
import threadpoolctl
import typer

import evojax_lab as el

# For each number of calls in a dimension: the instances of each function, by the dimension.
# They are few where a peer is slow.
CELLS = {
    20: {5: 9, 10: 3, 20: 3},
    100: {5: 6, 10: 2, 20: 2},
    1000: {5: 6, 10: 6, 20: 6},
    10_000: {5: 6, 10: 2},
}
FEW_CALLS = 100  # Up to here, the peers that are slow for each call take part too.
LEAST_RATIO = 0.97
BOUNDED = ", bounded"


def starts(problem, seed):
    """Yield the origin, and then points drawn as in COCO's example experiment."""
    rng = np.random.default_rng(seed)
    yield problem.x0
    while True:
        yield rng.uniform(-4, 4, problem.dim)


def ours(problem, seed):
    options = {"max_calls": problem.budget, "seed": seed, "show_progress": False}
    el.minimize(problem, problem.x0, bounds=(-5, 5), **options)


def slsqp(problem, seed):
    bounds = [(-5, 5)] * problem.dim
    options = {"ftol": 1e-11, "maxiter": problem.budget}
    for x0 in starts(problem, seed):
        scipy.optimize.minimize(problem, x0, method="SLSQP", bounds=bounds, options=options)


def pycma(name):
    def solve(problem, seed):
        import cma

        points = starts(problem, seed)
        options = {"verbose": -9, "seed": seed, "bounds": [-5, 5]}
        getattr(cma, name)(problem, lambda: next(points), 2.0, options, restarts=9)

    return solve


def ngopt(problem, seed):
    import nevergrad

    # Its model calls `float` on an array of one number, which NumPy refuses since version 2.4.
    nevergrad.optimization.metamodel.float = lambda x: np.asarray(x, float).item()
    parameters = nevergrad.p.Array(init=problem.x0).set_bounds(-5, 5)
    parameters.random_state = np.random.RandomState(seed)
    optimizer = nevergrad.optimizers.NGOpt(parameters, budget=problem.budget)
    try:
        while True:
            candidate = optimizer.ask()
            optimizer.tell(candidate, problem(candidate.value))
    finally:
        # It runs SciPy's methods in threads, which would keep the process alive.
        for thread in threading.enumerate():
            with contextlib.suppress(AttributeError):
                thread.stop()


def peers(calls):
    solvers = {"pycma": pycma("fmin2"), "SLSQP": slsqp}
    if calls <= FEW_CALLS:
        solvers |= {"lq-CMA": pycma("fmin_lq_surr2"), "NGOpt": ngopt}
    return solvers


def experiments(budgets, dims, first, functions):
    for calls in budgets:
        for dim, count in CELLS[calls].items():
            if dim in dims:
                instances = range(first + 1, first + 1 + count)
                yield calls, coco.Experiment("bbob", dim, calls * dim, instances, functions)


def compare(first, budgets=tuple(CELLS), dims=(5, 10, 20), functions=range(1, 25)):
    rows = []
    with threadpoolctl.threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        for calls, experiment in experiments(budgets, dims, first, functions):
            # The suffix keeps these runs apart from those of `bbob.py`, which have no bounds.
            solvers = {name + BOUNDED: solve for name, solve in peers(calls).items()}
            row = experiment.compare(solvers | {"ours": ours})
            row["best peer"] = row["best peer"].removesuffix(BOUNDED)
            rows.append({"calls a dimension": calls} | row)
    ratios = coco.ratios(rows)
    return rows, min(ratios) >= LEAST_RATIO and np.mean(ratios) > 1


def main(
    calls: Annotated[list[int] | None, typer.Option()] = None,
    dim: Annotated[list[int] | None, typer.Option()] = None,
    develop: bool = False,
):
    first = 1000 if develop else 0
    functions = range(1, 25, 2) if develop else range(1, 25)
    rows, is_reached = compare(first, calls or tuple(CELLS), dim or (5, 10, 20), functions)
    print(tables.markdown(rows))
    raise typer.Exit(not is_reached)


if __name__ == "__main__":
    typer.run(main)
