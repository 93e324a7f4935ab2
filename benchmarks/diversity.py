"""The recipes for novelty, archives, fronts and NEAT. See `reproduce.py`."""

from functools import partial

import numpy as np
import tables
from diversity_speed import with_pymoo
from seeds import at_random, runs

import evojax_lab as el

# Lehman and Stanley (2011), on their hard maze. The evaluations are a mean.
MAZE_BY_NOVELTY = {"Published": {"count": 39, "of": 40}, "Published evaluations": 35_109}
MAZE_BY_FITNESS = {"Published": {"count": 3, "of": 40}}

XOR_EVALUATIONS = 4755  # Stanley and Miikkulainen (2002)
COVERAGE_OF_PYRIBS = {"sphere-map-elites": 50.7, "sphere-cma-mae": 81.0}  # percent, as published


def is_solved(result):
    return result.stop_reason == "target"


def count_solved(results):
    return sum(map(is_solved, results))


def mean_evaluations(results):
    return np.mean([run.evaluations for run in results])


def cost_of_solving(results):
    """Return the cells that say how many runs met their target, and what those runs took."""
    spent = [run.evaluations for run in results if is_solved(run)]
    return {
        "Seeds solved": tables.count(map(is_solved, results)),
        "Evaluations": tables.mean_and_range(spent) if spent else None,
    }


def maze_row(maze, selection, results):
    return {"Maze": f"`{maze}`", "Selection": selection, **cost_of_solving(results)}


def maze_novelty(first):
    seeds = range(first, first + 20)
    hard = runs(el.experiments.get("maze-novelty"), seeds)
    medium = runs(el.experiments.get("maze-novelty", maze="medium"), seeds)
    rows = [maze_row("medium", "On novelty", medium), maze_row("hard", "On novelty", hard)]
    is_cheaper = mean_evaluations(hard) < MAZE_BY_NOVELTY["Published evaluations"]
    return rows, count_solved(hard) >= 19 and is_cheaper


def maze_fitness(first):
    recipe = el.experiments.get("maze-fitness")
    seeds = range(first, first + 20)
    on_fitness = runs(recipe, seeds)
    by_chance = runs(recipe, seeds, recipe.strategy.replace(selection=at_random))
    rows = [maze_row("hard", "On fitness", on_fitness), maze_row("hard", "At random", by_chance)]
    return rows, count_solved(on_fitness) < 10


def published_maze(first):
    seeds = range(first, first + 5)
    on_novelty = runs(el.experiments.get("maze-novelty", maze="hard-2011"), seeds)
    on_fitness = runs(el.experiments.get("maze-fitness", maze="hard-2011"), seeds)
    rows = [
        maze_row("hard-2011", "On novelty", on_novelty) | MAZE_BY_NOVELTY,
        maze_row("hard-2011", "On fitness", on_fitness) | MAZE_BY_FITNESS,
    ]
    return rows, count_solved(on_novelty) > len(seeds) / 2 > count_solved(on_fitness)


def sphere_row(name, results):
    """Return the row of some runs of a sphere recipe, beside the figures that pyribs publishes."""
    return {
        "Recipe": f"`{name}`",
        "Seeds": len(results),
        "QD score": tables.spread(run.history["qd_score"][-1] for run in results),
        "pyribs's score": el.experiments.get(name).reference[1],
        "Coverage, %": tables.spread(100 * run.history["coverage"][-1] for run in results),
        "pyribs's, %": COVERAGE_OF_PYRIBS[name],
    }


def sphere(name, first):
    row = sphere_row(name, runs(el.experiments.get(name), range(first, first + 5)))
    return [row], row["QD score"]["value"] >= 0.97 * row["pyribs's score"]


def zdt_row(number, seeds):
    recipe = el.experiments.get("zdt", number=number)
    _, hypervolume = recipe.measure
    budget = recipe.strategy.pop_size, recipe.options["generations"]
    return {
        "Problem": f"ZDT{number}",
        "Seeds": len(seeds),
        "Hypervolume": tables.spread(map(hypervolume, runs(recipe, seeds))),
        "pymoo's": tables.spread(with_pymoo(number, *budget, seed) for seed in seeds),
        "True front": recipe.reference[1],
    }


def zdt(first):
    rows = [zdt_row(number, range(first, first + 10)) for number in (1, 2, 3)]
    return rows, all(row["Hypervolume"]["value"] >= 0.99 * row["pymoo's"]["value"] for row in rows)


def xor_neat(first):
    recipe = el.experiments.get("xor-neat")
    problem = recipe.problem
    results = runs(recipe, range(first, first + 20))
    is_right = [el.accuracy(problem, run.solution, problem.x, problem.y) == 1 for run in results]
    row = {
        "Recipe": "`xor-neat`",
        **cost_of_solving(results),
        "Published": XOR_EVALUATIONS,
        "All four right": tables.count(is_right),
        "Hidden nodes": tables.spread(run.history["hidden_nodes"][-1] for run in results),
    }
    is_always_solved = all(map(is_solved, results)) and all(is_right)
    return [row], is_always_solved and mean_evaluations(results) <= 6000


CHECKS = {
    "maze-novelty": maze_novelty,
    "maze-fitness": maze_fitness,
    "maze-2011": published_maze,
    "sphere-map-elites": partial(sphere, "sphere-map-elites"),
    "sphere-cma-mae": partial(sphere, "sphere-cma-mae"),
    "zdt": zdt,
    "xor-neat": xor_neat,
}
