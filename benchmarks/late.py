"""What results that come late cost: calls to a target, over those of a run that waits.

A simulated cluster has as many workers as a generation has members, and all are always busy.
"""

import heapq

import numpy as np

import evojax_lab as el

DIM, TARGET, SEEDS, MAX_CALLS = 10, 1e-6, 7, 30_000
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0]
FUNCTIONS = {
    "sphere": lambda x: np.sum((x - 1) ** 2),
    "ellipsoid": lambda x: np.logspace(0, 6, DIM) @ (ROTATION @ (x - 1)) ** 2,
    "rosenbrock": lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2),
}
DURATIONS = {
    "equal": lambda rng: 1.0,
    "exponential": lambda rng: rng.exponential(),
    "heavy-tailed": lambda rng: rng.lognormal(0, 1.5),
}


def calls(strategy, fn, seed, duration=None):
    """Return the trials that were handed out until one reached the target."""
    optimizer = el.Optimizer(strategy, np.zeros(DIM), direction="minimize", seed=seed)
    rng, jobs, now, size = np.random.default_rng(seed), [], 0.0, strategy.pop_size
    asked = 0
    while asked < MAX_CALLS:
        if duration or not jobs:
            for trial in optimizer.ask(size - len(jobs)) if duration else optimizer.ask():
                heapq.heappush(jobs, (now + (duration(rng) if duration else 0), trial.id, trial))
                asked += 1
        now, _, trial = heapq.heappop(jobs)
        optimizer.tell(trial, value := fn(trial.params))
        if value <= TARGET:
            break
    return asked


def compare(first):
    strategy, seeds, worst = el.CMAES(pop_size=10), range(first, first + SEEDS), 0
    for name, fn in FUNCTIONS.items():
        waiting = np.median([calls(strategy, fn, seed) for seed in seeds])
        ratios = {
            kind: np.median([calls(strategy, fn, seed, duration) for seed in seeds]) / waiting
            for kind, duration in DURATIONS.items()
        }
        shown = ", ".join(f"{kind} {x:.2f}" for kind, x in ratios.items())
        print(f"  {name}: {waiting:,.0f} calls when waiting; {shown}", flush=True)
        worst = max(worst, *ratios.values())
    return worst <= 1.5
