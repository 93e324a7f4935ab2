"""The recipes for regression, the circles and CartPole. See `reproduce.py`."""

import pathlib
import tempfile
from functools import partial

import gymnasium
import jax
import numpy as np
import tables
from seeds import at_random, runs

import evojax_lab as el

SEEDS = 10
SOLVED = 475  # CartPole's threshold
EPISODES = 100


def loss_row(label, losses, recipe):
    source, reference = recipe.reference
    return {
        "Recipe": label,
        "Seeds": len(losses),
        "Loss": tables.spread(losses),
        "Reference": reference,
        "Its source": source,
    }


def regression(first):
    recipe = el.experiments.get("regression")
    seeds = range(first, first + SEEDS)
    losses = [run.value for run in runs(recipe, seeds)]
    with_defaults = [run.value for run in runs(recipe, seeds, el.GA(pop_size=20), generations=300)]
    rows = [
        loss_row("`regression`", losses, recipe),
        loss_row("Its problem with `GA(pop_size=20)`, 300 generations", with_defaults, recipe),
    ]
    return rows, max(with_defaults) < 1.01 * recipe.reference[1]


def circles(first):
    recipe = el.experiments.get("circles")
    losses = [run.value for run in runs(recipe, range(first, first + SEEDS))]
    return [loss_row("`circles`", losses, recipe)], np.median(losses) < recipe.reference[1]


def in_gymnasium(solution):
    """Return the mean return of the saved agent in Gymnasium's own CartPole."""
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder) / "agent"
        solution.save(path)
        act = jax.jit(jax.vmap(el.load(path)))
    envs = gymnasium.make_vec("CartPole-v1", EPISODES, vectorization_mode="sync")
    observations, _ = envs.reset(seed=0)
    returns = np.zeros(EPISODES)
    is_running = np.ones(EPISODES, bool)
    while is_running.any():
        observations, rewards, terminated, truncated, _ = envs.step(np.asarray(act(observations)))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    return returns.mean()


def cartpole(name, first):
    recipe = el.experiments.get(name)
    results = runs(recipe, range(first, first + SEEDS))
    gymnax_returns = [
        el.evaluate(recipe.problem, run.solution, repeats=EPISODES).mean() for run in results
    ]
    gymnasium_returns = [in_gymnasium(run.solution) for run in results]
    is_solved = np.minimum(gymnax_returns, gymnasium_returns) >= SOLVED
    row = {
        "Recipe": f"`{name}`",
        "Seeds solved": tables.count(is_solved),
        "Generations": tables.spread(run.generations for run in results),
        "Return in gymnax": tables.spread(gymnax_returns),
        "In Gymnasium": tables.spread(gymnasium_returns),
    }
    return [row], is_solved.all()


def cartpole_novelty(first):
    recipe = el.experiments.get("cartpole-novelty")
    ga = recipe.strategy.inner

    def row(selection, strategy):
        results = runs(recipe, range(first, first + 50), strategy, target=None)
        best_returns = [run.history["best"].max() for run in results]
        return {
            "Selection": selection,
            "Some member solves it": tables.count(best >= SOLVED for best in best_returns),
            "The winner solves it": tables.count(run.value >= SOLVED for run in results),
        }

    rows = [
        row("On novelty", recipe.strategy),
        row("On return", ga),
        row("At random", ga.replace(selection=at_random)),
    ]
    return rows, rows[0]["Some member solves it"]["count"] > 25


CHECKS = {
    "regression": regression,
    "circles": circles,
    "cartpole": partial(cartpole, "cartpole"),
    "cartpole-openes": partial(cartpole, "cartpole-openes"),
    "cartpole-novelty": cartpole_novelty,
    "cartpole-neat": partial(cartpole, "cartpole-neat"),
}
