"""CMA-ES on a cheap Python function, through each interface that takes one. See `workloads.py`.

The library's own work is nearly all of the time. Each call is a whole run from its start.
"""

from functools import partial

import numpy as np
from new_process import SIGMA

import evojax_lab as el

TARGET = 1e-6
TRIALS = 300


def sphere(x):
    return float(x @ x)


def by_evolve(dim):
    problem = el.HostProblem(sphere, np.ones(dim), direction="minimize")
    return el.evolve(el.CMAES(sigma=SIGMA), problem, generations=10_000, target=TARGET).value


def by_optimizer(dim):
    optimizer = el.Optimizer(el.CMAES(sigma=SIGMA), np.ones(dim), direction="minimize")
    best = np.inf
    while best > TARGET:
        for trial in optimizer.ask():
            optimizer.tell(trial, value := sphere(trial.params))
            best = min(best, value)
    return best


def by_pycma(dim):
    import cma

    es = cma.CMAEvolutionStrategy(np.ones(dim), SIGMA, {"verbose": -9, "seed": 1})
    while es.best.f > TARGET:
        population = es.ask()
        es.tell(population, [sphere(x) for x in population])
    return es.best.f


def by_cmaes(dim):
    import cmaes

    es = cmaes.CMA(np.ones(dim), SIGMA, seed=1)
    best = np.inf
    while best > TARGET:
        population = [es.ask() for _ in range(es.population_size)]
        es.tell(told := [(x, sphere(x)) for x in population])
        best = min(value for _, value in told)
    return best


def to_the_target(library, *, ours, dim):
    """The result is the lowest loss."""
    return partial({"ours": ours, "pycma": by_pycma, "cmaes": by_cmaes}[library], dim)


def study(library):
    """The result is the best loss."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)

    def objective(trial):
        return sum((trial.suggest_float(f"x{i}", -5, 5) - 1) ** 2 for i in range(8))

    def run():
        sampler = optuna.samplers.CmaEsSampler(seed=0)
        if library == "ours":
            sampler = el.integrations.OptunaSampler(el.CMAES(), seed=0)
        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, n_trials=TRIALS)
        return study.best_value

    return run


TO_A_TARGET = {
    f"`{name}` to 1e-6, {dim}-D": (partial(to_the_target, ours=ours, dim=dim), 1)
    for name, ours in (("evolve", by_evolve), ("Optimizer", by_optimizer))
    for dim in (8, 60)
}
WORKLOADS = TO_A_TARGET | {"optuna": (study, TRIALS)}
