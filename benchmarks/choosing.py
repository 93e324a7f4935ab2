"""Every strategy with its defaults, on problems of several sizes, budgets and amounts of noise."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import tables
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


class Task(NamedTuple):
    make: Callable  # seed -> problem
    evaluations: int
    judge: Callable | None = None  # seed -> the problem that scores the winner, if it is another


SMALL = {
    "10-D sphere": Task(partial(function, F.sphere, 10), 640),
    "10-D rotated ellipsoid": Task(partial(function, F.ellipsoid, 10, rotated=True), 10_000),
    "10-D Rastrigin": Task(
        partial(function, F.rastrigin, 10, rotated=True, bounds=(-5, 5)), 200_000
    ),
    "Acrobot": Task(lambda seed: el.GymnaxProblem("Acrobot-v1", el.MLP()), 10_000),
}
LARGE = {
    "100-D rotated ellipsoid": Task(partial(function, F.ellipsoid, 100, rotated=True), 400_000),
    "100-D noisy sphere": Task(noisy, 100_000, judge=partial(function, F.sphere, 100)),
    "1,000-D ellipsoid": Task(partial(function, F.ellipsoid, 1000), 100_000),
    "10,000-D sphere": Task(partial(function, F.sphere, 10_000), 25_000),
}


def start_value(task, seed):
    problem = (task.judge or task.make)(seed)
    return el.evaluate(problem, problem.init(jax.random.key(0))).mean()


def final_value(strategy, restarts, task, seed):
    options = {"max_evaluations": task.evaluations, "restarts": restarts, "show_progress": False}
    result = el.evolve(strategy, task.make(seed), seed=seed, **options)
    if task.judge:
        return el.evaluate(task.judge(seed), result.solution)[0]
    return result.value


def table(tasks, first):
    """Return a row for each strategy, with a column for each task.

    The check is that every strategy improves on the start by a tenth or more, wherever it is run.
    """
    seeds = range(first, first + SEEDS)
    budgets = {"strategy": "*evaluations*", "seeds": None}
    starts = {"strategy": "*the start*", "seeds": SEEDS}
    rows = {name: {"strategy": name, "seeds": SEEDS} for name in STRATEGIES}
    gains = []
    for heading, task in tasks.items():
        budgets[heading] = task.evaluations
        starts[heading] = tables.spread(start_value(task, seed) for seed in seeds)
        start = starts[heading]["value"]
        problem = task.make(first)
        sign = 1 if problem.direction == "maximize" else -1
        dim = el.Evaluator(problem).space.dim
        for name, (strategy, restarts) in STRATEGIES.items():
            if isinstance(strategy, el.CMAES) and dim > 1000:
                rows[name][heading] = "not run"
                continue
            values = tables.spread(final_value(strategy, restarts, task, seed) for seed in seeds)
            rows[name][heading] = values
            gains.append(sign * (values["value"] - start) / abs(start))
        print(f"  {heading} is done", flush=True)
    return [budgets, starts, *rows.values()], all(gain >= LEAST_GAIN for gain in gains)
