"""What results that come late cost: calls to a target, over those of a run that waits.

A simulated cluster has as many workers as a generation has members, and all are always busy.
"""

import heapq

import numpy as np
import tables

import evojax_lab as el

DIM = 10
TARGET = 1e-6
SEEDS = 7
WORKERS = 10
MAX_CALLS = 30_000
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0]
FUNCTIONS = {
    "Sphere": lambda x: np.sum((x - 1) ** 2),
    "Rotated ellipsoid": lambda x: np.logspace(0, 6, DIM) @ (ROTATION @ (x - 1)) ** 2,
    "Rosenbrock": lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
}
DURATIONS = {
    "equal": lambda rng: 1.0,
    "exponential": lambda rng: rng.exponential(),
    "heavy-tailed": lambda rng: rng.lognormal(0, 1.5),
}


def calls(fn, seed, duration=None):
    """Return how many trials were handed out until one reached the target.

    Without a `duration`, each generation waits for all of the last one's results.
    """
    strategy = el.CMAES(pop_size=WORKERS)
    optimizer = el.Optimizer(strategy, np.zeros(DIM), direction="minimize", seed=seed)
    rng = np.random.default_rng(seed)
    jobs = []  # a heap of (the time at which it ends, the trial's id, the trial)
    now = 0.0
    asked = 0
    while asked < MAX_CALLS:
        if duration:
            started = [(now + duration(rng), x.id, x) for x in optimizer.ask(WORKERS - len(jobs))]
        elif not jobs:
            started = [(now, x.id, x) for x in optimizer.ask()]
        else:
            started = []
        for job in started:
            heapq.heappush(jobs, job)
        asked += len(started)

        now, _, trial = heapq.heappop(jobs)
        value = fn(trial.params)
        optimizer.tell(trial, value)
        if value <= TARGET:
            break
    return asked


def compare(first):
    """The check is that no median is over one and a half times that of the runs that wait."""
    seeds = range(first, first + SEEDS)
    rows = []
    for name, fn in FUNCTIONS.items():
        waiting = tables.spread(calls(fn, seed) for seed in seeds)
        row = {"function": name, "seeds": SEEDS, "calls when waiting": waiting}
        for kind, duration in DURATIONS.items():
            row[kind] = tables.spread(calls(fn, x, duration) / waiting["value"] for x in seeds)
        rows.append(row)
    return rows, max(row[kind]["value"] for row in rows for kind in DURATIONS) <= 1.5
