"""Every strategy with its defaults, on problems of several sizes, budgets and amounts of noise."""

from functools import partial

import jax
import numpy as np
from seeds import placed

import evojax_lab as el

F = el.functions
SEEDS = 5
LEAST_GAIN = 0.1  # of the size of the start's value
STRATEGIES = {
    "Auto": (el.Auto(), None),
    "CMAES": (el.CMAES(), None),
    "CMAES, IPOP": (el.CMAES(), el.IPOP()),
    "SepCMAES": (el.SepCMAES(), None),
    "SNES": (el.SNES(), None),
    "CRFMNES": (el.CRFMNES(), None),
    "PGPE": (el.PGPE(), None),
    "OpenES": (el.OpenES(), None),
    "ARS": (el.ARS(), None),
    "DifferentialEvolution": (el.DifferentialEvolution(), None),
    "GA": (el.GA(), None),
    "SimpleES": (el.SimpleES(), None),
}


def function(fn, dim, seed, rotated=False, **options):
    return placed(fn, np.zeros(dim), seed, reach=2, rotated=rotated, **options)


def with_noise(fn, x, key):
    """Add noise of scale 10. It differs between members, which would otherwise share it."""
    own = jax.random.fold_in(key, jax.lax.bitcast_convert_type(x, np.uint32).sum())
    return fn(x) + 10 * jax.random.normal(own)


def noisy(seed):
    fn = jax.tree_util.Partial(with_noise, function(F.sphere, 100, seed).fn)
    return el.FunctionProblem(fn, np.zeros(100), direction="minimize", stochastic=True)


# name: (the problem of a seed, evaluations, the problem that scores the winner if it is another)
PROBLEMS = {
    "10-D sphere": (partial(function, F.sphere, 10), 640, None),
    "10-D rotated ellipsoid": (partial(function, F.ellipsoid, 10, rotated=True), 10_000, None),
    "10-D Rastrigin": (
        partial(function, F.rastrigin, 10, rotated=True, bounds=(-5, 5)),
        200_000,
        None,
    ),
    "100-D rotated ellipsoid": (partial(function, F.ellipsoid, 100, rotated=True), 400_000, None),
    "100-D noisy sphere": (noisy, 100_000, partial(function, F.sphere, 100)),
    "1,000-D ellipsoid": (partial(function, F.ellipsoid, 1000), 100_000, None),
    "10,000-D sphere": (partial(function, F.sphere, 10_000), 25_000, None),
    "Acrobot": (lambda seed: el.GymnaxProblem("Acrobot-v1", el.MLP()), 10_000, None),
}


def median_value(strategy, restarts, make, budget, judge, first):
    values = []
    for seed in range(first, first + SEEDS):
        problem = make(seed)
        if isinstance(strategy, el.CMAES) and el.Evaluator(problem).space.dim > 1000:
            return np.nan
        options = {"max_evaluations": budget, "restarts": restarts, "show_progress": False}
        result = el.evolve(strategy, problem, seed=seed, **options)
        values.append(el.evaluate(judge(seed), result.solution)[0] if judge else result.value)
    return np.median(values)


def table(first):
    """Print the median values.

    The check is that every strategy improves on the start by a tenth or more, wherever it is run.
    """
    print("| strategy |", " | ".join(PROBLEMS), "|")
    print("| evaluations |", " | ".join(f"{x[1]:,}" for x in PROBLEMS.values()), "|")
    starts, signs = [], []
    for make, _, judge in PROBLEMS.values():
        problems = [(judge or make)(seed) for seed in range(first, first + SEEDS)]
        starts.append(
            np.median([el.evaluate(p, p.init(jax.random.key(0))).mean() for p in problems])
        )
        signs.append(1 if problems[0].direction == "maximize" else -1)
    print("| the start |", " | ".join(f"{x:.3g}" for x in starts), "|")
    is_met = True
    for name, (strategy, restarts) in STRATEGIES.items():
        row = np.array([median_value(strategy, restarts, *x, first) for x in PROBLEMS.values()])
        print(f"| {name} |", " | ".join(f"{x:.3g}" for x in row), "|", flush=True)
        gains = np.multiply(signs, row - starts) / np.abs(starts)
        is_run = ~np.isnan(row)
        is_met &= bool(np.all(gains[is_run] >= LEAST_GAIN))
    return is_met
