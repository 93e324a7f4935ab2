"""Searches for many things at once: novelty in a maze, archives, and Pareto fronts."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

import evojax_lab as el
from evojax_lab.core import checks
from evojax_lab.experiments.recipe import Recipe


def maze_novelty(maze: str = "hard") -> Recipe:
    """Solve a deceptive maze by novelty alone: distance to the goal is never selected on."""
    recipe = maze_fitness(maze)
    strategy = el.NoveltySearch(recipe.strategy, archive_capacity=4096, archive_probability=0.02)
    return dataclasses.replace(recipe, strategy=strategy)


def maze_fitness(maze: str = "hard") -> Recipe:
    """Get trapped in the same maze, by selecting on distance to the goal."""
    # Without elites, the rare member that gets far is lost before its children can follow it.
    strategy = el.GA(
        pop_size=250,
        crossover="none",
        sigma=2,
        mutation_probability=0.1,
        num_elites=25,
        initializer="normal",
    )
    return Recipe(
        strategy,
        el.GymnaxProblem(el.maze(maze), el.MLP(hidden_sizes=(8,)), behavior=_position),
        {"max_evaluations": 250_000, "target": 1},
        reference=("solved at", 1.0),
        figures=("maze.png",),
    )


def _position(state: Any) -> Array:
    return state.position


_REACH = 5.12
_DIM = 100
_GRID = el.GridArchive(shape=(100, 100), lower=-_REACH * _DIM / 2, upper=_REACH * _DIM / 2)


def sphere_map_elites() -> Recipe:
    """Fill the archive of pyribs's sphere benchmark with MAP-Elites."""
    strategy = el.MAPElites(pop_size=540, archive=_GRID, crossover="none", sigma=0.5, min_fitness=0)
    return _sphere(strategy, published=416_112)


def sphere_cma_mae() -> Recipe:
    """Fill the same archive with CMA-MAE."""
    strategy = el.CMAMAE(
        pop_size=540, num_emitters=15, archive=_GRID, sigma=0.5, learning_rate=0.01, min_fitness=0
    )
    return _sphere(strategy, published=633_369)


def _sphere(strategy: el.Strategy, published: float) -> Recipe:
    problem = el.FunctionProblem(_closeness, np.zeros(_DIM), direction="maximize", behavior=_halves)
    return Recipe(
        strategy,
        problem,
        {"generations": 10_000},
        reference=("published", published),
        figures=("archive.png",),
        measure=("QD score", lambda result: result.history["qd_score"][-1]),
    )


def _closeness(x: Array) -> Array:
    """100 at the optimum, and 0 at the far corner of the cube."""
    optimum = 0.4 * _REACH
    return 100 * (1 - jnp.mean((x - optimum) ** 2) / (_REACH + optimum) ** 2)


def _halves(x: Array) -> Array:
    return jnp.where(jnp.abs(x) <= _REACH, x, _REACH / x).reshape(2, -1).sum(axis=1)


# The hypervolumes of the true fronts, up to (1.1, 1.1).
_ZDT = {1: 0.8767, 2: 0.5433, 3: 1.3318}


def zdt(number: int = 1) -> Recipe:
    """Find the Pareto front of ZDT1 with NSGA-II."""
    number = checks.count("number", number, maximum=len(_ZDT))
    objectives = (_zdt1, _zdt2, _zdt3)[number - 1]
    return Recipe(
        el.NSGA2(pop_size=100),
        el.FunctionProblem(
            objectives, np.full(30, 0.5), direction=("minimize",) * 2, bounds=(0, 1)
        ),
        {"generations": 250},
        reference=("true front", _ZDT[number]),
        figures=("front.png",),
        measure=("hypervolume", lambda result: result.elites.hypervolume((1.1, 1.1))),
    )


# Zitzler, Deb and Thiele (2000).


def _zdt1(x: Array) -> Array:
    g = 1 + 9 * x[1:].mean()
    return jnp.stack([x[0], g - jnp.sqrt(g * x[0])])


def _zdt2(x: Array) -> Array:
    g = 1 + 9 * x[1:].mean()
    return jnp.stack([x[0], g - x[0] ** 2 / g])


def _zdt3(x: Array) -> Array:
    return _zdt1(x).at[1].add(-x[0] * jnp.sin(10 * jnp.pi * x[0]))
