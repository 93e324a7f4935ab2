"""The recipes that evolve networks, each on fresh episodes or held-out data."""

import math
import time
from functools import partial

import jax
import numpy as np
from seeds import runs, spread

import evojax_lab as el

EPISODES = 1000
FEW = 3  # seeds, where a run takes minutes on an older processor


def timed(recipe, first, count, judge, limit=600):
    """Return `judge(result)` for each seed, and print them with the longest run's time."""
    scores, seconds = [], []
    for seed in range(first, first + count):
        began = time.perf_counter()
        (result,) = runs(recipe, [seed])
        seconds.append(time.perf_counter() - began)
        scores.append(judge(result, seed))
    print(f"  {count} seeds: {spread(scores)}; the longest run took {max(seconds):.0f} s")
    return np.median(scores) if max(seconds) < limit else np.nan


def mean_return(problem, solution, seed):
    return el.evaluate(
        problem, solution, repeats=-(-EPISODES // problem.episodes), seed=seed
    ).mean()


def returns(recipe, first, count=5):
    return timed(recipe, first, count, partial(mean_return, recipe.problem))


def control(name, first):
    recipe = el.experiments.get(name)
    return returns(recipe, first) >= recipe.reference[1]


def memory(first):
    is_met = True
    for network in el.RNN(8), el.LSTM(8), el.GRU(8), el.MLP(16):
        print(f"  {type(network).__name__}", end="")
        median = returns(el.experiments.get("cartpole-memory", network=network), first)
        is_met &= median < 475 if isinstance(network, el.MLP) else median >= 475
    return is_met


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
    recipe, keys = el.experiments.get(name), jax.random.split(jax.random.key(first), EPISODES)
    chance = jax.vmap(partial(at_random, recipe.problem))(keys).mean()
    print(f"  random actions: {chance:.2f}; PPO, published: {recipe.reference[1]}")
    return returns(recipe, first, FEW) >= max(least, chance)


def simulated(name, first):
    """Judge on 100 fresh episodes, and say how many the search and its validation took."""
    recipe = el.experiments.get(name)

    def judge(result, seed):
        value = el.evaluate(recipe.problem, result, repeats=100, seed=seed).mean()
        print(
            f"  seed {seed}: {value:.0f}, in {result.evaluations} episodes; {result.calls} in all"
        )
        return value

    return timed(recipe, first, FEW, judge, math.inf) >= recipe.reference[1]


def self_play(first):
    recipe = el.experiments.get("self-play")
    return timed(recipe, first, 10, lambda result, _: result.value) >= recipe.reference[1]


def held_out(name, count, first):
    recipe = el.experiments.get(name)
    median = timed(recipe, first, count, lambda run, _: recipe.findings(run.solution)["accuracy"])
    return median >= recipe.reference[1]


def hyperparameters(first):
    recipe = el.experiments.get("hyperparameters")

    def accuracy(result, seed):
        print(f"  seed {seed}: {(findings := recipe.findings(result.solution))}")
        return findings["accuracy"]

    evaluator = el.Evaluator(recipe.problem)
    print(f"  the start: {(start := recipe.findings(evaluator.solution(evaluator.space.x0)))}")
    return timed(recipe, first, 5, accuracy) > start["accuracy"]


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
    "digits": partial(held_out, "digits", 5),
    **{
        name: partial(held_out, name, FEW)
        for name in ("mnist", "mnist-low-rank", "mnist-augmented", "reverse")
    },
    "hyperparameters": hyperparameters,
}
