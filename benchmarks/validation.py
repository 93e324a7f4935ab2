"""What validation costs, and what its winners are worth. See `reproduce.py`.

Each search runs twice on the same seeds: with the default validation, and with one that scores all
eight candidates on all keys every ten generations. Both winners then play the same fresh episodes.
"""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.stats
import tables

import evojax_lab as el
from evojax_lab.engine import race

SEEDS = 24
FRESH_EPISODES = 512


def own_noise(x, key):
    """Return noise that differs between members, so that sharing a key does not cancel it."""
    return jax.random.normal(jax.random.fold_in(key, x.view(jnp.uint32).sum()))


def noisy_bowl():
    def fitness(x, key):
        return own_noise(x, key) - x @ x

    return el.FunctionProblem(fitness, np.full(10, 2.0), direction="maximize", stochastic=True)


def noisy_fence():
    """The optimum lies on a constraint that is noisy too."""

    def fitness(x, key):
        limit = 1 - x[0] + 0.3 * own_noise(x, jax.random.fold_in(key, 1))
        return el.Evaluation(own_noise(x, key) - x @ x, constraints=limit)

    return el.FunctionProblem(fitness, np.full(10, 2.0), direction="maximize", stochastic=True)


def control(name):
    return lambda: el.GymnaxProblem(name, el.MLP())


SEARCHES = {
    "Bowl, GA": (noisy_bowl, el.GA(pop_size=30), 100),
    "Bowl, CMA-ES": (noisy_bowl, el.CMAES(), 300),
    "Fence, GA": (noisy_fence, el.GA(pop_size=30), 200),
    "CartPole, OpenES": (control("CartPole-v1"), el.OpenES(pop_size=30), 100),
    "Pendulum, GA": (control("Pendulum-v1"), el.GA(pop_size=32), 300),
    "Pendulum, CMA-ES": (control("Pendulum-v1"), el.CMAES(pop_size=64), 400),
    "CartPole, novelty": (control("CartPole-v1"), el.NoveltySearch(el.GA(pop_size=30)), 100),
    "Acrobot, GA": (control("Acrobot-v1"), el.GA(pop_size=30), 100),
    "Pendulum, OpenES": (control("Pendulum-v1"), el.OpenES(pop_size=256), 200),
}


def winners(problem, strategy, generations, seeds, **options):
    """Return the percentage of each run's calls that validation took, and each fresh mean."""
    results = el.sweep(strategy, problem, seeds=seeds, generations=generations, **options)
    shares = [100 * (1 - run.evaluations / run.calls) for run in results]
    fresh = [el.evaluate(problem, run.solution, repeats=FRESH_EPISODES).mean() for run in results]
    return shares, np.array(fresh, float)


def mean_with_interval(values):
    """Return the mean, with Student's 95% interval."""
    half_width = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    mean = values.mean()
    return tables.interval(mean, mean - half_width, mean + half_width)


def compared(name, seeds):
    make_problem, strategy, generations = SEARCHES[name]
    search = make_problem(), strategy, generations, seeds
    shares, fresh = winners(*search)
    with mock.patch.object(race, "LEAST_KEYS", np.inf):
        full_shares, full_fresh = winners(*search, validate_every=10)
    return {
        "Search": f"{name}, {generations} generations",
        "Seeds": len(seeds),
        "Share, %": tables.spread(shares),
        "Share in full, %": tables.spread(full_shares),
        "Fresh value": mean_with_interval(fresh),
        "Gain": mean_with_interval(fresh - full_fresh),
    }


def compare(first):
    """The check is missed if the default's winners are worse beyond doubt in any search."""
    rows = [compared(name, range(first, first + SEEDS)) for name in SEARCHES]
    return rows, all(row["Gain"]["high"] >= 0 for row in rows)
