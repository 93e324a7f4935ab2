"""The recipes for novelty, archives, fronts and NEAT. See `reproduce.py`."""

import itertools
from functools import partial

import dtlz
import numpy as np
from diversity_speed import with_pymoo
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.optimize import minimize
from seeds import at_random, runs, spread

import evojax_lab as el


def solved(label, results):
    """Print how many runs met their target and at what cost, and return both."""
    spent = [run.evaluations for run in results if run.stop_reason == "target"]
    overall = np.mean([run.evaluations for run in results])
    costs = f", in a mean of {np.mean(spent):,.0f}, {spread(spent, ',.0f')}" if spent else ""
    print(f"  {label}: {len(spent)} of {len(results)} solved{costs}; all runs: {overall:,.0f}")
    return len(spent), overall


def maze_novelty(first):
    seeds = range(first, first + 20)
    count, evaluations = solved("hard", runs(el.experiments.get("maze-novelty"), seeds))
    solved("medium", runs(el.experiments.get("maze-novelty", maze="medium"), seeds))
    print("  published: hard, 39 of 40 in 35,109 evaluations; medium, 18,274")
    return count >= 19 and evaluations < 35_109


def maze_fitness(first):
    recipe, seeds = el.experiments.get("maze-fitness"), range(first, first + 20)
    count, _ = solved("hard, on fitness", runs(recipe, seeds))
    solved("hard, at random", runs(recipe, seeds, recipe.strategy.replace(selection=at_random)))
    print("  published, on fitness: 3 of 40")
    return count < 10


def published_maze(first, count=5):
    seeds, counts = range(first, first + count), []
    for name in ("novelty", "fitness"):
        recipe = el.experiments.get(f"maze-{name}", maze="hard-2011")
        counts.append(solved(f"hard-2011, on {name}", runs(recipe, seeds))[0])
    print("  for context, with the paper's robot and NEAT: 39 of 40 on novelty, 3 of 40 on fitness")
    return counts[0] > count / 2 > counts[1]


def sphere(name, first):
    recipe = el.experiments.get(name)
    results = runs(recipe, range(first, first + 5))
    scores = [run.history["qd_score"][-1] for run in results]
    coverage = [100 * run.history["coverage"][-1] for run in results]
    print(f"  QD score {spread(scores, ',.0f')}; published {recipe.reference[1]:,}")
    print(f"  coverage in percent: {spread(coverage)}")
    return np.median(scores) >= 0.97 * recipe.reference[1]


def zdt(first):
    seeds, ratios = range(first, first + 10), []
    for number in (1, 2, 3):
        recipe = el.experiments.get("zdt", number=number)
        ours = [recipe.measure[1](run) for run in runs(recipe, seeds)]
        budget = recipe.strategy.pop_size, recipe.options["generations"]
        theirs = [with_pymoo(number, *budget, seed) for seed in seeds]
        ratios.append(np.median(ours) / np.median(theirs))
        print(f"  ZDT{number}: {spread(ours)}; pymoo {spread(theirs)}; ratio {ratios[-1]:.4f}")
    return min(ratios) >= 0.99


def beside_pymoo_on_dtlz(first):
    seeds, ratios = range(first, first + 5), []
    print("  medians of the distance to the front and of IGD; 100 members, 200 generations")
    for m, number in itertools.product((3, 5), (1, 2, 3, 4)):
        problem, peer = dtlz.problem(number, m), dtlz.of_pymoo(number, m)
        fronts = (
            [el.evolve(el.NSGA2(), problem, generations=200, seed=s).elites.value for s in seeds],
            [minimize(peer, NSGA2(pop_size=100), ("n_gen", 200), seed=s).F for s in seeds],
        )
        ours, theirs = (np.median([dtlz.measures(number, x) for x in own], 0) for own in fronts)
        ratios += list(ours / theirs)
        print(
            f"  DTLZ{number}, {m} objectives: {ours[0]:.3g} and {ours[1]:.3g}; "
            f"pymoo {theirs[0]:.3g} and {theirs[1]:.3g}"
        )
    return max(ratios) <= 1.25


def xor_neat(first):
    recipe = el.experiments.get("xor-neat")
    results = runs(recipe, range(first, first + 20))
    count, evaluations = solved("XOR", results)
    x, y = recipe.problem.x, recipe.problem.y
    right = sum(el.accuracy(recipe.problem, run.solution, x, y) == 1 for run in results)
    hidden = [run.history["hidden_nodes"][-1] for run in results]
    print(f"  {right} winners get all four right; hidden nodes: {spread(hidden)}; published 4,755")
    return count == right == 20 and evaluations <= 6000


CHECKS = {
    "maze-novelty": maze_novelty,
    "maze-fitness": maze_fitness,
    "maze-2011": published_maze,
    "sphere-map-elites": partial(sphere, "sphere-map-elites"),
    "sphere-cma-mae": partial(sphere, "sphere-cma-mae"),
    "zdt": zdt,
    "dtlz": beside_pymoo_on_dtlz,
    "xor-neat": xor_neat,
}
