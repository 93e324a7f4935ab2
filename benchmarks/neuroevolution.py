"""The recipes that evolve networks, each on fresh episodes or held-out data."""

import math
import time
from functools import partial

import jax
import numpy as np
import tables
from seeds import runs

import evojax_lab as el

EPISODES = 1000
FEW = 3  # seeds, where a run takes minutes on an older processor
MAX_SECONDS = 600  # A recipe misses its check if a run takes longer.
SOLVED = 475  # CartPole's threshold

# The episodes that ARS takes to reach each threshold, in Mania et al. (2018).
EPISODES_OF_ARS = {"swimmer": 427, "half-cheetah": 1707}


def judged(recipe, seeds, judge):
    """Return `judge(result, seed)` for each seed, and whether every run ended in time."""
    scores = []
    is_in_time = True
    for seed in seeds:
        began = time.perf_counter()
        (result,) = runs(recipe, [seed])
        is_in_time &= time.perf_counter() - began < MAX_SECONDS
        scores.append(judge(result, seed))
    return scores, is_in_time


def fresh_returns(recipe, first, count=5):
    """Return each winner's mean return on fresh episodes, and whether every run ended in time."""
    repeats = math.ceil(EPISODES / recipe.problem.episodes)

    def mean_return(result, seed):
        return el.evaluate(recipe.problem, result, repeats=repeats, seed=seed).mean()

    return judged(recipe, range(first, first + count), mean_return)


def return_row(label, returns):
    return {"Recipe": label, "Seeds": len(returns), "Return": tables.spread(returns)}


def control(name, first):
    recipe = el.experiments.get(name)
    returns, is_in_time = fresh_returns(recipe, first)
    is_reached = is_in_time and np.median(returns) >= recipe.reference[1]
    return [return_row(f"`{name}`", returns)], is_reached


def memory(first):
    """Networks with a memory must solve the task, and the one without must fail."""
    rows = []
    is_reached = True
    for kind, size in (el.RNN, 8), (el.LSTM, 8), (el.GRU, 8), (el.MLP, 16):
        recipe = el.experiments.get("cartpole-memory", network=kind(size))
        returns, is_in_time = fresh_returns(recipe, first)
        rows.append(return_row(f"`cartpole-memory` with `{kind.__name__}({size})`", returns))
        is_solved = np.median(returns) >= SOLVED
        has_memory = kind is not el.MLP
        is_reached &= is_in_time and is_solved == has_memory
    return rows, is_reached


def at_random(problem, key):
    """Return the return of an episode of uniformly random actions, on gymnax's own step."""
    env, params = problem.env, problem.env_params

    def step(loop):
        key, state, total, _ = loop
        key, action_key, step_key = jax.random.split(key, 3)
        action = env.action_space(params).sample(action_key)
        _, state, reward, terminated, truncated, _ = env.step(step_key, state, action, params)
        return key, state, total + reward, terminated | truncated

    key, reset_key = jax.random.split(key)
    start = key, env.reset(reset_key, params)[1], 0.0, False
    return jax.lax.while_loop(lambda loop: ~loop[3], step, start)[2]


def breakout(name, least, first):
    """The search stalls with its best member near its mean, far below the published PPO."""
    recipe = el.experiments.get(name)
    keys = jax.random.split(jax.random.key(first), EPISODES)
    by_chance = float(jax.vmap(partial(at_random, recipe.problem))(keys).mean())
    returns, is_in_time = fresh_returns(recipe, first, FEW)
    references = {"Random actions": by_chance, "PPO, published": recipe.reference[1]}
    is_reached = is_in_time and np.median(returns) >= max(least, by_chance)
    return [return_row(f"`{name}`", returns) | references], is_reached


def simulated(name, first):
    """Judge on 100 fresh episodes, and say how many the search and its validation took."""
    recipe = el.experiments.get(name)
    threshold = recipe.reference[1]
    seeds = range(first, first + FEW)
    results = runs(recipe, seeds)
    returns = [
        el.evaluate(recipe.problem, result, repeats=100, seed=seed).mean()
        for result, seed in zip(results, seeds, strict=True)
    ]
    row = {
        "Recipe": f"`{name}`",
        "Seeds solved": tables.count(value >= threshold for value in returns),
        "Return": tables.spread(returns),
        "Episodes": tables.spread(run.evaluations for run in results),
        "With validation": tables.spread(run.calls for run in results),
        "ARS, published": EPISODES_OF_ARS.get(name),
    }
    return [row], np.median(returns) >= threshold


def self_play(first):
    recipe = el.experiments.get("self-play")
    shares, is_in_time = judged(recipe, range(first, first + 10), lambda result, _: result.value)
    row = {
        "Recipe": "`self-play`",
        "Seeds": len(shares),
        "Games won, %": tables.spread(100 * share for share in shares),
    }
    return [row], is_in_time and np.median(shares) >= recipe.reference[1]


def accuracies_of(recipe, first, count):
    """Return each winner's held-out accuracy, and whether every run ended in time."""

    def accuracy(result, seed):
        return recipe.findings(result.solution)["accuracy"]

    return judged(recipe, range(first, first + count), accuracy)


def accuracy_row(name, network, accuracies):
    return {
        "Recipe": f"`{name}`",
        "Network": network,
        "Seeds": len(accuracies),
        "Accuracy, %": tables.spread(100 * accuracy for accuracy in accuracies),
    }


def held_out(name, network, count, first):
    """`mnist-augmented` owes its lead to distorted copies, upright digits and a fixed layer."""
    recipe = el.experiments.get(name)
    accuracies, is_in_time = accuracies_of(recipe, first, count)
    is_reached = is_in_time and np.median(accuracies) >= recipe.reference[1]
    return [accuracy_row(name, network, accuracies)], is_reached


def hyperparameters(first):
    recipe = el.experiments.get("hyperparameters")
    evaluator = el.Evaluator(recipe.problem)
    at_start = recipe.findings(evaluator.solution(evaluator.space.x0))["accuracy"]
    accuracies, is_in_time = accuracies_of(recipe, first, 5)
    rows = [
        accuracy_row("hyperparameters", "One to three hidden layers, trained by Adam", accuracies),
        accuracy_row("hyperparameters", "The settings that the search starts from", [at_start]),
    ]
    return rows, is_in_time and np.median(accuracies) > at_start


CHECKS = {
    "cartpole-memory": memory,
    **{
        name: partial(control, name)
        for name in ("acrobot", "pendulum", "mountain-car", "mountain-car-continuous")
    },
    "breakout": partial(breakout, "breakout", 15),
    "breakout-cnn": partial(breakout, "breakout-cnn", 0),
    **{
        name: partial(simulated, name)
        for name in ("swimmer", "hopper", "half-cheetah", "inverted-pendulum", "cartpole-balance")
    },
    "self-play": self_play,
    "digits": partial(held_out, "digits", "`CNN`", 5),
    "mnist": partial(held_out, "mnist", "`CNN`", FEW),
    "mnist-low-rank": partial(held_out, "mnist-low-rank", "784-256-10, by `LowRankES`", FEW),
    "mnist-augmented": partial(
        held_out, "mnist-augmented", "40-128-10 after a fixed layer, by `LowRankES`", FEW
    ),
    "reverse": partial(held_out, "reverse", "`Transformer`", FEW),
    "hyperparameters": hyperparameters,
}
