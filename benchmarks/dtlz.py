"""DTLZ1 to DTLZ4 (Deb et al. 2002), and `NSGA2` and `NSGA3` beside pymoo's on them.

`reproduce.py` compares their fronts, and `python benchmarks/dtlz.py` the speed of NSGA-III.
"""

import itertools
import time
from functools import partial

import coco
import jax.numpy as jnp
import numpy as np
import tables
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.optimize import minimize
from pymoo.problems import get_problem
from pymoo.util.ref_dirs import get_reference_directions

import evojax_lab as el

# Those of Deb and Jain (2014), by the number of objectives; generations are for DTLZ1 to DTLZ4.
PARTITIONS = {3: (12,), 5: (6,), 8: (3, 2)}
POP_SIZES = {3: 92, 5: 212, 8: 156}
GENERATIONS = {3: (400, 250, 1000, 600), 5: (600, 350, 1000, 1000), 8: (750, 500, 1000, 1250)}
NUMBERS = 1, 2, 3, 4


def objectives(number, m, x):
    place, rest = x[: m - 1], x[m - 1 :] - 0.5
    rugged = 100 * jnp.sum(1 + rest**2 - jnp.cos(20 * jnp.pi * rest))
    radius = 1 + (rugged if number in (1, 3) else jnp.sum(rest**2))
    if number == 1:
        along, across, radius = place, 1 - place, radius / 2
    else:
        angle = place ** (100 if number == 4 else 1) * jnp.pi / 2
        along, across = jnp.cos(angle), jnp.sin(angle)
    return radius * (jnp.cumprod(jnp.append(1.0, along)) * jnp.append(across, 1.0))[::-1]


def of_pymoo(number, m):
    return get_problem(f"dtlz{number}", n_var=m + (4 if number == 1 else 9), n_obj=m)


def problem(number, m):
    # The centre of the box is on the front, so the start is a random point.
    x0 = np.random.default_rng(0).random(of_pymoo(number, m).n_var)
    fn = partial(objectives, number, m)
    return el.FunctionProblem(fn, x0, direction=("minimize",) * m, bounds=(0, 1))


def directions(m):
    """Return the paper's reference directions, as pymoo makes them."""
    layers = (
        get_reference_directions("das-dennis", m, n_partitions=partitions, scaling=scaling)
        for partitions, scaling in zip(PARTITIONS[m], (1.0, 0.5), strict=False)
    )
    return get_reference_directions("multi-layer", *layers)


def igd(number, values, lines):
    """Return the mean distance to `values` from where `lines` meet the front."""
    front = lines / (2 if number == 1 else np.linalg.norm(lines, axis=1, keepdims=True))
    return np.linalg.norm(front[:, None] - values, axis=2).min(axis=1).mean()


def measures(number, values):
    """Return the mean distance from `values` to the front, and from the front to them (IGD)."""
    m = values.shape[1]
    if number == 1:
        distance = np.abs(values.sum(axis=1) - 0.5) / np.sqrt(m)
    else:
        distance = np.abs(np.linalg.norm(values, axis=1) - 1)
    lines = get_reference_directions("das-dennis", m, n_partitions=12 if m == 3 else 5)
    return distance.mean(), igd(number, values, lines)


def ours(number, m, seed):
    options = {"generations": GENERATIONS[m][number - 1], "seed": seed, "show_progress": False}
    return el.evolve(el.NSGA3(pop_size=POP_SIZES[m]), problem(number, m), **options).elites.value


def pymoos(number, m, seed):
    """Return its whole last population, which can only lower its IGD."""
    algorithm, end = NSGA3(directions(m), POP_SIZES[m]), ("n_gen", GENERATIONS[m][number - 1])
    return minimize(of_pymoo(number, m), algorithm, end, seed=seed).pop.get("F")


def final_igd(run, number, m, seed):
    return igd(number, run(number, m, seed), directions(m))


def nsga3(m, first):
    """With `m` objectives. The check is that no median IGD is over 1.1 times pymoo's."""
    rows = []
    for number in NUMBERS:
        count = 51 if (number, m) == (1, 3) else 9  # The runs of that case vary most.
        seeds = range(first, first + count)
        own = [final_igd(ours, number, m, seed) for seed in seeds]
        peer = coco.kept(f"nsga3-pymoo-{number}-{m}", seeds, partial(final_igd, pymoos, number, m))
        rows.append(
            {
                "problem": f"DTLZ{number}",
                "objectives": m,
                "seeds": count,
                "our IGD": tables.spread(own),
                "pymoo's IGD": tables.spread(peer),
            }
        )
    return rows, all(x["our IGD"]["value"] <= 1.1 * x["pymoo's IGD"]["value"] for x in rows)


def nsga2(first):
    """100 members and 200 generations. No median of `measures` may be over 1.25 times pymoo's."""
    seeds = range(first, first + 5)
    rows = []
    ratios = []
    for m, number in itertools.product((3, 5), NUMBERS):
        our_problem = problem(number, m)
        their_problem = of_pymoo(number, m)
        own = []
        peer = []
        for seed in seeds:
            result = el.evolve(el.NSGA2(), our_problem, generations=200, seed=seed)
            own.append(measures(number, result.elites.value))
            result = minimize(their_problem, NSGA2(pop_size=100), ("n_gen", 200), seed=seed)
            peer.append(measures(number, result.F))
        ratios += list(np.median(own, axis=0) / np.median(peer, axis=0))
        our_distances, our_igds = np.transpose(own)
        their_distances, their_igds = np.transpose(peer)
        rows.append(
            {
                "problem": f"DTLZ{number}, {m} objectives",
                "seeds": len(seeds),
                "our distance": tables.spread(our_distances),
                "pymoo's distance": tables.spread(their_distances),
                "our IGD": tables.spread(our_igds),
                "pymoo's IGD": tables.spread(their_igds),
            }
        )
    return rows, max(ratios) <= 1.25


def seconds(run, *args):
    began = time.perf_counter()
    run(*args)
    return time.perf_counter() - began


def speed(cases):
    print("| problem | objectives | compiling, s | our run, s | pymoo's, s | ratio |")
    print("| --- " * 6 + "|")
    for number, m in cases:
        first, again = (seconds(ours, number, m, seed) for seed in (0, 1))
        peer = seconds(pymoos, number, m, 1)
        cells = f"{first - again:.1f} | {again:.2f} | {peer:.1f} | {peer / again:.1f}"
        print(f"| DTLZ{number} | {m} | {cells} |", flush=True)


if __name__ == "__main__":
    speed(itertools.product(NUMBERS, PARTITIONS))
