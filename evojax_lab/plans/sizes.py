"""The sizes that a task suggests: of its parameters, and of a population."""

import math
from typing import Any

import numpy as np

from evojax_lab.core.plan import Task
from evojax_lab.core.space import Space
from evojax_lab.strategies.adaptive import num_members

GENERATIONS = 150  # that a budget should pay for, before it pays for more members or episodes
_CONVERGING = 200  # generations, which a search needs to make use of a larger population


def units(space: Space) -> list[Any]:
    """Return the size of each parameter: half its range, or else that of its start.

    A small start may be a small parameter, or only near zero. Then there are two guesses, of which
    the second takes no parameter to be smaller than 1.
    """
    x0 = np.abs(np.asarray(space.x0, float))
    has_range = np.asarray(space.has_range)
    coarse = np.where(has_range, np.asarray(space.scale), np.maximum(x0, 1))
    fine = np.where(has_range | (x0 == 0), coarse, x0)
    is_unclear = space.starts_from_guess and np.any(fine < coarse / 10)
    guesses = [fine, coarse] if is_unclear else [coarse]
    return [float(x[0]) if np.all(x == x[0]) else x for x in guesses]


def usual_members(task: Task) -> int:
    """Return the usual size for CMA-ES, or more if workers would otherwise be idle."""
    usual = num_members(None, task.space.dim)
    affordable = min(task.width, task.evaluations / GENERATIONS)
    workers = affordable if task.is_compiled else task.width
    return int(max(min(max(usual, workers), task.evaluations), 2))


def batch(task: Task) -> int:
    """Return how many calls to make at a time, where each counts."""
    return 1 if task.is_compiled else task.width


def first_members(task: Task) -> int:
    """Small populations end in local optima, so begin with a larger one if the budget allows."""
    pop_size = usual_members(task)
    if not task.is_counted:
        return pop_size
    generations = 2.5 * task.space.dim**2  # that learning a covariance takes
    for _ in range(2):
        if 2 * pop_size * generations <= task.evaluations:
            pop_size = doubled(task, pop_size)
    return pop_size


def fitted(task: Task, size: int, least: int = 8, generations: int = GENERATIONS) -> int:
    """Return that size, or a smaller one if it would leave too few generations."""
    if not task.is_counted:
        return size
    pop_size = power_of_two(task.evaluations / generations, least, max(size, task.width))
    return int(max(min(pop_size, task.evaluations), 4))


def power_of_two(x: float, least: int, most: int) -> int:
    """Sizes are rounded, so that runs with about the same budget share their compiled programs."""
    return int(np.clip(2 ** round(math.log2(x)), least, most))


def doubled(task: Task, pop_size: int, spent: int = 0) -> int:
    """Return twice the size, as far as the budget and the memory have room for it."""
    # A run that has been extended beyond its first budget may go on for several times as long.
    budget = task.evaluations if spent < task.evaluations else 8 * spent
    most = min(budget / _CONVERGING, task.max_pop_size, 2**12 * task.width)
    return 2 * pop_size if 2 * pop_size <= most else pop_size
