"""Archives, fronts and NEAT, beside the library that each is known from. See `workloads.py`."""

import functools
import os
import pathlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import evojax_lab as el

MEMBERS, DIM, REACH, SIGMA = 540, 100, 5.12, 0.5  # of pyribs's sphere benchmark
NEAT_GENERATIONS = 10


def sphere(x, xp):
    """Return the objectives and behaviours of a batch, in NumPy or in JAX."""
    objective = 100 * (1 - xp.mean((x - 0.4 * REACH) ** 2, axis=1) / (1.4 * REACH) ** 2)
    clipped = xp.where(xp.abs(x) <= REACH, x, REACH / xp.maximum(xp.abs(x), REACH) * xp.sign(x))
    return objective, clipped.reshape(len(x), 2, -1).sum(axis=2)


def archive_search(library, *, name, generations):
    """Run a recipe's first generations; the result is the QD score."""
    if library == "pyribs":
        return partial(with_pyribs, name, generations)
    if library == "qdax":
        return with_qdax(generations)
    recipe = el.experiments.get(name)
    run = partial(el.evolve, recipe.strategy, recipe.problem, generations=generations)
    return lambda: run().history["qd_score"][-1]


def with_pyribs(name, generations):
    from ribs import archives, emitters, schedulers

    ranges, x0 = [(-REACH * DIM / 2, REACH * DIM / 2)] * 2, np.zeros(DIM)
    grid = partial(archives.GridArchive, solution_dim=DIM, dims=(100, 100), ranges=ranges, seed=0)
    result = grid()
    if name == "sphere-map-elites":  # One large emitter is faster than its example's fifteen.
        emitter = emitters.GaussianEmitter(result, x0=x0, sigma=SIGMA, batch_size=MEMBERS, seed=0)
        scheduler = schedulers.Scheduler(result, [emitter])
    else:
        soft = grid(learning_rate=0.01, threshold_min=0)
        options = {"ranker": "imp", "selection_rule": "mu", "restart_rule": "basic"}
        emitter = partial(emitters.EvolutionStrategyEmitter, soft, x0=x0, sigma0=SIGMA, **options)
        searches = [emitter(batch_size=36, seed=i) for i in range(MEMBERS // 36)]
        scheduler = schedulers.Scheduler(soft, searches, result_archive=result)
    for _ in range(generations):
        scheduler.tell(*sphere(scheduler.ask(), np))
    return result.stats.qd_score


def with_qdax(generations):
    from qdax.core.containers.mapelites_repertoire import compute_euclidean_centroids
    from qdax.core.emitters.standard_emitters import MixingEmitter
    from qdax.core.map_elites import MAPElites
    from qdax.utils.metrics import default_qd_metrics

    def mutate(x, key):
        return x + SIGMA * jax.random.normal(key, x.shape)

    search = MAPElites(
        lambda x, key: (*sphere(x, jnp), {}),
        MixingEmitter(mutate, None, variation_percentage=0, batch_size=MEMBERS),
        partial(default_qd_metrics, qd_offset=0),
    )
    centroids = compute_euclidean_centroids((100, 100), -REACH * DIM / 2, REACH * DIM / 2)

    @jax.jit
    def run(key):
        repertoire, state, _ = search.init(mutate(jnp.zeros((MEMBERS, DIM)), key), centroids, key)
        _, metrics = jax.lax.scan(
            search.scan_update, (repertoire, state, key), length=generations - 1
        )
        return metrics["qd_score"][-1]

    return lambda: run(jax.random.key(0))


def front_search(library, *, members, generations):
    """Run NSGA-II on ZDT1; the result is the hypervolume."""
    if library == "pymoo":
        return partial(with_pymoo, 1, members, generations, seed=0)
    recipe = el.experiments.get("zdt")
    run = partial(el.evolve, el.NSGA2(pop_size=members), recipe.problem, generations=generations)
    return lambda: recipe.measure[1](run())


def with_pymoo(number, members, generations, seed):
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.indicators.hv import HV
    from pymoo.optimize import minimize
    from pymoo.problems import get_problem

    problem, budget = get_problem(f"zdt{number}"), ("n_eval", members * generations)
    front = minimize(problem, NSGA2(pop_size=members), budget, seed=seed).F
    return HV(ref_point=np.array([1.1, 1.1]))(front)


def neat_search(library):
    """Evolve 1,000 members on one CartPole episode each; the result is the steps that they took."""
    if library != "ours":
        return partial(with_neat_python, workers=os.cpu_count() if library == "neat-pool" else 0)
    problem = el.GymnaxProblem("CartPole-v1", el.NEATNetwork())
    run = partial(el.evolve, el.NEAT(pop_size=1000), problem, generations=NEAT_GENERATIONS)
    return lambda: 1000 * run().history["mean"].sum()


@functools.cache
def cartpole():
    import gymnasium

    return gymnasium.make("CartPole-v1")


def episode(genome, config):
    import neat

    network, env = neat.nn.FeedForwardNetwork.create(genome, config), cartpole()
    (observation, _), steps, is_over = env.reset(seed=genome.key), 0, False
    while not is_over:
        left, right = network.activate(observation.tolist())
        observation, _, terminated, truncated, _ = env.step(int(right > left))
        steps, is_over = steps + 1, terminated or truncated
    return steps


def with_neat_python(workers):
    os.environ["TQDM_DISABLE"] = "1"
    import neat

    parts = neat.DefaultGenome, neat.DefaultReproduction, neat.DefaultSpeciesSet
    settings = str(pathlib.Path(__file__).with_name("neat_python.ini"))
    config, steps = neat.Config(*parts, neat.DefaultStagnation, settings), []
    pool = neat.ParallelEvaluator(workers, episode) if workers else None

    def score(genomes, config):
        if pool is None:
            for _, genome in genomes:
                genome.fitness = episode(genome, config)
        else:
            pool.evaluate(genomes, config)
        steps.extend(genome.fitness for _, genome in genomes)

    neat.Population(config).run(score, NEAT_GENERATIONS)
    return sum(steps)


WORKLOADS = {
    "map-elites": (partial(archive_search, name="sphere-map-elites", generations=500), 500),
    "cma-mae": (partial(archive_search, name="sphere-cma-mae", generations=300), 300),
    "nsga2": (partial(front_search, members=100, generations=250), 250),
    "nsga2-1000": (partial(front_search, members=1000, generations=50), 50),
    "neat": (neat_search, None),
}
