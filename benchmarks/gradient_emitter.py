"""CMA-MAEGA (Fontaine and Nikolaidis 2023) as a user's emitter, beside that of pyribs.

    python benchmarks/gradient_emitter.py [--seeds 5] [--peer-seeds 2] [--first-seed 0]

That command times the two. The check `gradient-emitter` of `reproduce.py` records their scores.

The task and the settings are those of `cma_maega` in pyribs's examples/sphere.py: a sphere in 100
dimensions, a grid of 100 x 100 cells, and 10,000 generations of 15 emitters. Each emitter scores
its point and 35 branches from it, and takes one Jacobian. Thresholds start at 0 and have a learning
rate of 0.01. The search over the gradients' coefficients starts with a sigma of 10.

Ours differs in these ways:

- It computes in float32, and takes its Jacobians by `jax.jacrev`. pyribs computes in float64, and
  its Jacobians are written by hand.
- Its first generation is drawn around the origin, and emitters start from those elites. In pyribs
  they all start at the origin.
- A point and its branches enter the archive together. In pyribs the point enters first.
- The coefficients are searched by `el.CMAES`, whose parents are the better half. In pyribs they are
  the branches that beat their thresholds. Both move the point towards those branches alone.
- An emitter starts again when its CMA-ES has converged, or after `MAPElites`' `patience`. In pyribs
  it does so when its CMA-ES has converged, or when all its branches tie.

pyribs's example also computes Jacobians for the branches, and drops them. Here it is spared that.
Both libraries first do a short run, in which JAX and Numba compile, and which is timed apart.
Every call of `evolve` traces a user's emitter again. That is counted in the time of a run.
"""

import argparse
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tables

import evojax_lab as el

DIM = 100
REACH = 5.12
OPTIMUM = 0.4 * REACH
CELLS = (100, 100)
LIMIT = REACH * DIM / 2  # of each measure
EMITTERS = 15
BRANCHES = 35
SIGMA = 10.0
LEARNING_RATE = 0.01
GENERATIONS = 10_000
SEEDS = 5
PEER_SEEDS = 2


def objective(x, xp=jnp):
    """100 at the optimum, and 0 at the far corner of the cube."""
    return 100 * (1 - xp.mean((x - OPTIMUM) ** 2, axis=-1) / (REACH + OPTIMUM) ** 2)


def measures(x, xp=jnp):
    """The sums of the two halves of `x`, in which a number beyond the cube counts for less."""
    is_beyond = xp.abs(x) > REACH
    clipped = xp.where(is_beyond, REACH / xp.where(is_beyond, x, 1), x)
    return clipped.reshape(*x.shape[:-1], 2, -1).sum(axis=-1)


class Tree(NamedTuple):
    point: jax.Array  # [dim]
    coefficients: jax.Array  # [branches, 3], of the last `ask`
    search: Any  # the state of the CMA-ES that draws them


class Arborescence(el.Strategy):
    """Branches from a point along mixtures of the gradients of the objective and the measures."""

    pop_size: int = 1 + BRANCHES
    sigma: float = SIGMA

    @property
    def cma(self):
        return el.CMAES(pop_size=self.pop_size - 1, sigma=self.sigma, active=False)

    def init(self, key, space):
        coefficients = jnp.zeros((self.pop_size - 1, 3))
        return Tree(space.x0, coefficients, self.cma.init(key, jnp.zeros(3)))

    def ask(self, state):
        point = state.point
        gradients = jnp.vstack([jax.grad(objective)(point), jax.jacrev(measures)(point)])
        gradients /= jnp.linalg.norm(gradients, axis=1, keepdims=True) + 1e-8
        coefficients, search = self.cma.ask(state.search)
        steps = jnp.vstack([jnp.zeros(3), coefficients]) @ gradients
        return point + steps, Tree(point, coefficients, search)

    def tell(self, state, population, scores):
        gain = scores.fitness[1:]
        search = self.cma.tell_as_asked(state.search, state.coefficients, gain)

        # The point moves to a mean of the branches that beat their thresholds, weighted by rank.
        rank = 1 + jnp.sum(gain > gain[:, None], axis=1)
        weights = jnp.maximum(jnp.log((jnp.sum(gain > 0) + 0.5) / rank), 0)
        step = weights @ (population[1:] - state.point) / jnp.maximum(weights.sum(), 1e-9)
        return Tree(state.point + step, state.coefficients, search)

    def recommend(self, state):
        return state.point

    def converged(self, state):
        return self.cma.converged(state.search)


def with_ours(seed, generations):
    """Return the QD score and the coverage."""
    strategy = el.MAPElites(
        archive=el.GridArchive(shape=CELLS, lower=-LIMIT, upper=LIMIT),
        emitters=[Arborescence()] * EMITTERS,
        learning_rate=LEARNING_RATE,
        min_fitness=0,
    )
    problem = el.FunctionProblem(objective, np.zeros(DIM), direction="maximize", behavior=measures)
    result = el.evolve(strategy, problem, generations=generations, seed=seed, show_progress=False)
    assert result.evaluations == generations * EMITTERS * (1 + BRANCHES)
    return result.history["qd_score"][-1], result.history["coverage"][-1]


def jacobians(x):
    """Return `[n, 3, dim]`, for pyribs. It normalises each gradient, so their scales are free."""
    is_beyond = np.abs(x) > REACH
    slopes = np.where(is_beyond, -REACH / np.where(is_beyond, x, 1) ** 2, 1)
    is_first_half = np.arange(DIM) < DIM // 2
    return np.stack([2 * (OPTIMUM - x), slopes * is_first_half, slopes * ~is_first_half], axis=1)


def with_pyribs(seed, generations):
    """Return the QD score and the coverage."""
    from ribs.archives import GridArchive
    from ribs.emitters import GradientArborescenceEmitter
    from ribs.schedulers import Scheduler

    grid = {"solution_dim": DIM, "dims": CELLS, "ranges": [(-LIMIT, LIMIT)] * 2, "seed": seed}
    elites = GridArchive(**grid)
    thresholds = GridArchive(**grid, learning_rate=LEARNING_RATE, threshold_min=0)
    emitters = [
        GradientArborescenceEmitter(
            thresholds,
            x0=np.zeros(DIM),
            sigma0=SIGMA,
            lr=1.0,
            ranker="imp",
            grad_opt="gradient_ascent",
            restart_rule="basic",
            batch_size=BRANCHES,
            seed=own_seed,
        )
        for own_seed in np.random.SeedSequence(seed).spawn(EMITTERS)
    ]
    scheduler = Scheduler(thresholds, emitters, result_archive=elites)
    for _ in range(generations):
        points = scheduler.ask_dqd()
        scheduler.tell_dqd(objective(points, np), measures(points, np), jacobians(points))
        branches = scheduler.ask()
        scheduler.tell(objective(branches, np), measures(branches, np))
    # Our QD score counts an elite below 0 as 0, so pyribs's is taken in the same way.
    return elites.data("objective").clip(min=0).sum(), elites.stats.coverage


def row_of(library, run, seeds):
    scores, coverages = np.transpose([run(seed, GENERATIONS) for seed in seeds])
    return {
        "Library": library,
        "Seeds": len(seeds),
        "QD score": tables.spread(scores),
        "Coverage, %": tables.spread(100 * coverages),
    }


def compare(first):
    ours = row_of("evojax_lab", with_ours, range(first, first + SEEDS))
    theirs = row_of("pyribs", with_pyribs, range(first, first + PEER_SEEDS))
    return [ours, theirs], ours["QD score"]["value"] >= 0.97 * theirs["QD score"]["value"]


def timed(run, seed, generations):
    start = time.perf_counter()
    score, coverage = run(seed, generations)
    return score, coverage, time.perf_counter() - start


def measured(name, run, seeds, generations):
    """Print each run, and return the medians of the QD score and of the seconds."""
    *_, first = timed(run, seeds[0], 3)
    *_, again = timed(run, seeds[0], 3)
    print(f"{name}: compiling takes {first - again:.1f} s, and each run's start {again:.1f} s")
    rows = []
    for seed in seeds:
        score, coverage, seconds = timed(run, seed, generations)
        print(f"  seed {seed}: QD score {score:,.0f}, coverage {coverage:.2%}, {seconds:.1f} s")
        rows.append((score, seconds))
    return np.median(rows, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--peer-seeds", type=int, default=PEER_SEEDS)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--generations", type=int, default=GENERATIONS)
    options = parser.parse_args()

    first = options.first_seed
    own_seeds = range(first, first + options.seeds)
    peer_seeds = range(first, first + options.peer_seeds)
    score, seconds = measured("evojax_lab", with_ours, own_seeds, options.generations)
    peer_score, peer_seconds = measured("pyribs", with_pyribs, peer_seeds, options.generations)
    print(f"Median QD score: {score:,.0f} against {peer_score:,.0f}, or {score / peer_score:.4f}")
    print(f"Speed: {peer_seconds / seconds:.1f} times that of pyribs")


if __name__ == "__main__":
    main()
