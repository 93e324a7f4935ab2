"""CMA-ES on a cheap Python function, through each interface that takes one. See `workloads.py`.

The library's own work is nearly all of the time. Each call is a whole run from its start.
"""

from functools import partial

import numpy as np
from new_process import SIGMA

import evojax_lab as el

GENERATIONS = 150  # Every library is still converging then, so none restarts or stops.
TRIALS = 300


def sphere(x):
    return float(x @ x)


def by_evolve(dim):
    problem = el.HostProblem(sphere, np.ones(dim), direction="minimize")
    return el.evolve(el.CMAES(sigma=SIGMA), problem, generations=GENERATIONS).value


def by_optimizer(dim):
    optimizer = el.Optimizer(el.CMAES(sigma=SIGMA), np.ones(dim), direction="minimize")
    for _ in range(GENERATIONS):
        for trial in optimizer.ask():
            optimizer.tell(trial, value := sphere(trial.params))
    return value


def by_pycma(dim):
    import cma

    es = cma.CMAEvolutionStrategy(np.ones(dim), SIGMA, {"verbose": -9, "seed": 1})
    for _ in range(GENERATIONS):
        population = es.ask()
        es.tell(population, values := [sphere(x) for x in population])
    return min(values)


def by_cmaes(dim):
    import cmaes

    es = cmaes.CMA(np.ones(dim), SIGMA, seed=1)
    for _ in range(GENERATIONS):
        population = [es.ask() for _ in range(es.population_size)]
        es.tell(told := [(x, sphere(x)) for x in population])
    return min(value for _, value in told)


def generations(library, *, ours, dim):
    """The check is a loss of the last generation."""
    return partial({"ours": ours, "pycma": by_pycma, "cmaes": by_cmaes}[library], dim)


def study(library):
    """The check is the best loss."""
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


GENERATION_WORKLOADS = {
    f"{name}, {dim}-D": (partial(generations, ours=ours, dim=dim), GENERATIONS)
    for name, ours in (("evolve", by_evolve), ("Optimizer", by_optimizer))
    for dim in (8, 60)
}
WORKLOADS = GENERATION_WORKLOADS | {"optuna": (study, TRIALS)}
