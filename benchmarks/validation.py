"""What validation costs, and what its winners are worth: `python benchmarks/validation.py`.

Each search runs twice on the same seeds: with the default validation, and with one that scores all
eight candidates on all keys every ten generations. Both winners then play the same fresh episodes.
"""

import pathlib
from typing import Annotated
from unittest import mock

import jax
import jax.numpy as jnp
import machine
import numpy as np
import scipy.stats
import typer

import evojax_lab as el
from evojax_lab.engine import race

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
    "bowl, GA": (noisy_bowl, el.GA(pop_size=30), 100),
    "bowl, CMA-ES": (noisy_bowl, el.CMAES(), 300),
    "fence, GA": (noisy_fence, el.GA(pop_size=30), 200),
    "CartPole, OpenES": (control("CartPole-v1"), el.OpenES(pop_size=30), 100),
    "Pendulum, GA": (control("Pendulum-v1"), el.GA(pop_size=32), 300),
    "Pendulum, CMA-ES": (control("Pendulum-v1"), el.CMAES(pop_size=64), 400),
    "CartPole, novelty": (control("CartPole-v1"), el.NoveltySearch(el.GA(pop_size=30)), 100),
    "Acrobot, GA": (control("Acrobot-v1"), el.GA(pop_size=30), 100),
    "Pendulum, OpenES": (control("Pendulum-v1"), el.OpenES(pop_size=256), 200),
}


def winners(problem, strategy, generations, seeds, **options):
    """Return the largest share of the calls that validation took, and each winner's fresh mean."""
    results = el.sweep(strategy, problem, seeds=seeds, generations=generations, **options)
    share = max(1 - run.evaluations / run.calls for run in results)
    fresh = [el.evaluate(problem, run.solution, repeats=FRESH_EPISODES).mean() for run in results]
    return share, np.array(fresh, float)


def compared(name, seeds):
    make_problem, strategy, generations = SEARCHES[name]
    search = make_problem(), strategy, generations, seeds
    share, fresh = winners(*search)
    with mock.patch.object(race, "LEAST_KEYS", np.inf):
        full_share, full_fresh = winners(*search, validate_every=10)
    gains = fresh - full_fresh
    half_width = scipy.stats.t.ppf(0.975, len(gains) - 1) * scipy.stats.sem(gains)
    return {
        "search": f"{name}, {generations} generations",
        "share": share,
        "share in full": full_share,
        "fresh": fresh.mean(),
        "fresh in full": full_fresh.mean(),
        "gain": gains.mean(),
        "half of its 95% interval": half_width,
        "spread over seeds": full_fresh.std(ddof=1),
    }


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: int = 24,
    first_seed: int = 0,
    data: Annotated[pathlib.Path | None, typer.Option(help="A JSON file for the figures.")] = None,
):
    rows = []
    for name in names or SEARCHES:
        rows.append(compared(name, range(first_seed, first_seed + seeds)))
        search, *figures = rows[-1].items()
        print(search[1], *(f"{label} {x:.3g}" for label, x in figures), sep="; ", flush=True)
    if data is not None:
        machine.write_figures(data, {"seeds": seeds, "rows": rows})


if __name__ == "__main__":
    typer.run(main)
