"""Classifying images, and reversing sequences, with no gradients."""

from typing import Any

import numpy as np
import optax

import evojax_lab as el
from evojax_lab.experiments import datasets, handwriting
from evojax_lab.experiments.recipe import Recipe


def digits() -> Recipe:
    """Classify 8 x 8 digits with a CNN."""
    generations = 1000
    strategy = el.OpenES(sigma=0.05, optimizer=_cooling(0.03, generations))
    return _recipe(strategy, el.CNN(channels=(16,)), datasets.digits(), 128, generations, 0.97)


def mnist() -> Recipe:
    """Classify MNIST with a CNN, from 4,000 images."""
    generations = 1500
    network = el.CNN(channels=(8,), kernel_size=5, pool_size=4)
    strategy = el.OpenES(sigma=0.02, optimizer=_cooling(0.012, generations))
    return _recipe(strategy, network, datasets.mnist(), 64, generations, 0.90)


def mnist_low_rank() -> Recipe:
    """Classify MNIST with a 784-256-10 network, by LowRankES."""
    generations = 2000
    network = el.MLP(hidden_sizes=(256,), activation="relu")
    strategy = el.LowRankES(pop_size=1024, optimizer=_cooling(0.005, generations, weight_decay=0.2))
    return _recipe(strategy, network, datasets.mnist(), 256, generations, 0.92)


def mnist_augmented() -> Recipe:
    """Classify MNIST from 4,000 images, with distorted copies and a fixed first layer."""
    generations = 15_000
    copies = 12
    (x, y), held_out = datasets.mnist()
    examples = handwriting.distorted(x, copies), np.tile(y, copies)
    optimizer = _cooling(0.005, generations, weight_decay=0.05)
    strategy = el.LowRankES(pop_size=1024, sigma=0.01, optimizer=optimizer)
    return _recipe(strategy, handwriting.reader(x), (examples, held_out), 32, generations, 0.95)


def reverse() -> Recipe:
    """Reverse five digits with a Transformer."""
    generations = 2500
    rate = optax.linear_schedule(0.01, 0.001, transition_steps=1000, transition_begin=1500)
    strategy = el.OpenES(sigma=0.02, optimizer=optax.adam(rate))
    return _recipe(strategy, el.Transformer(), datasets.reversals(), 32, generations, 0.99)


def _cooling(rate: float, generations: int, weight_decay: float = 0.0) -> Any:
    """Adam with a falling rate: at a fixed one, the gradient's noise keeps the mean wandering."""
    schedule = optax.cosine_decay_schedule(rate, generations, alpha=0.05)
    return optax.adamw(schedule, weight_decay=weight_decay)


def _recipe(
    strategy: el.Strategy,
    network: Any,
    data: tuple[datasets.Examples, datasets.Examples],
    batch_size: int,
    generations: int,
    goal: float,
) -> Recipe:
    (x, y), held_out = data
    problem = el.SupervisedProblem(network, x, y, loss="cross_entropy", batch_size=batch_size)
    options = {"generations": generations, "validate_every": 100}
    return Recipe(strategy, problem, options, reference=("goal", goal), held_out=held_out)
