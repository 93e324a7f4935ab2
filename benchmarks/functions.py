"""Results on test functions: 100-D Rastrigin, and CMA-ES's evaluations beside pycma's."""

import jax.numpy as jnp
import numpy as np
from new_process import numpy_sphere
from seeds import placed, runs, spread

import evojax_lab as el

F = el.functions
GLOBAL = 0.01


def rastrigin(first):
    seeds, is_met = range(first, first + 10), True
    for name in "cmaes", "pgpe", "openes", "ga", "simple-es":
        recipe = el.experiments.get(f"rastrigin-{name}")
        values = [run.value for run in runs(recipe, seeds)]
        published = recipe.reference and recipe.reference[1]
        print(f"  {name}: {spread(values)}; published {published}")
        is_met &= published is None or min(values) <= published
    recipe = el.experiments.get("rastrigin-ga")
    for elites in 0, 10:
        strategy = recipe.strategy.replace(parent_fraction=0.1, num_elites=elites)
        values = [run.value for run in runs(recipe, seeds, strategy)]
        print(f"  ga, with the published 10% parents and {elites} elites: {spread(values)}")
    return is_met


def rastrigin_global(first):
    recipe, seeds = el.experiments.get("rastrigin-global"), range(first, first + 10)

    def found(label, fn=None, strategy=recipe.strategy, **options):
        values = [
            el.evolve(
                strategy,
                recipe.problem if fn is None else placed(fn, np.zeros(100), seed, reach=10),
                seed=seed,
                show_progress=False,
                **options or recipe.options,
            ).value
            for seed in seeds
        ]
        count = sum(value < GLOBAL for value in values)
        print(f"  {label}: {count} of 10 under {GLOBAL}; {spread(values)}")
        return count

    is_met = (found("the recipe") >= 9) & (found("rotated and shifted", F.rastrigin) >= 8)

    def annealed(sigma, generations):
        return recipe.strategy.replace(sigma=sigma, sigma_decay=(1e-3 / sigma) ** (1 / generations))

    print("  Its limits, all rotated and shifted:")
    found("from sigma 2", F.rastrigin, annealed(2, 4000))
    found("in a quarter of the budget", F.rastrigin, annealed(20, 1000), generations=1000)
    found("with axes scaled from 1 to 10", stretched)
    found("beside a wider, shallower funnel", two_funnels)
    cma_es = el.CMAES(pop_size=101, sigma=20)
    found("CMAES from sigma 20", F.rastrigin, cma_es)
    found("CMAES with IPOP", F.rastrigin, cma_es, restarts=el.IPOP(), max_evaluations=404_000)
    return is_met


def stretched(x):
    return F.rastrigin(x * np.logspace(0, 1, 100, dtype=np.float32))


def two_funnels(x):
    """Rastrigin's funnel, beside a wider and shallower one."""
    return jnp.minimum(F.rastrigin(x), 100 + F.rastrigin(x - 5) / 2)


def beside_pycma(first):
    """Evaluations to 1e-6, on rotated functions with the optimum near a point of [-2, 2]^dim."""
    import cma

    is_met = True
    for dim, count in (10, 31), (40, 11):
        for fn, plain in (F.ellipsoid, cma.ff.elli), (F.rosenbrock, cma.ff.rosen):
            spent = []
            for seed in range(first, first + count):
                problem = placed(fn, np.zeros(dim), seed, reach=2)
                _, shift, rotation = problem.fn.args
                shift, rotation = np.array(shift, float), np.array(rotation, float)
                ours = el.evolve(
                    el.CMAES(sigma=1), problem, target=1e-6, max_evaluations=5000 * dim, seed=seed
                )
                # pycma reads seed 0 as "use the clock".
                options = {
                    "ftarget": 1e-6,
                    "maxfevals": 5000 * dim,
                    "seed": seed + 1,
                    "verbose": -9,
                }
                peer = cma.CMAEvolutionStrategy(np.zeros(dim), 1, options)
                peer.optimize(lambda x, r=rotation, s=shift, f=plain: f(r @ (x - s)))
                spent.append(
                    [
                        ours.evaluations if ours.value <= 1e-6 else np.inf,
                        peer.countevals if peer.best.f <= 1e-6 else np.inf,
                    ]
                )
            (own, theirs), solved = np.median(spent, axis=0), np.isfinite(spent).sum(axis=0)
            print(
                f"  {dim}-D {fn.__name__}: median {own:,.0f} against pycma's {theirs:,.0f}, "
                f"{own / theirs:.2f} times; {solved[0]} and {solved[1]} of {count} get there"
            )
            is_met &= own <= 1.2 * theirs
    return is_met


def large_sphere(first, dim=1000, evaluations=2424):
    """The scoreboard's `cmaes-1000`, by how far it gets."""
    import cma

    problem = el.HostProblem(numpy_sphere, np.zeros(dim), direction="minimize")
    ours, theirs = [], []
    for seed in range(first, first + 7):
        result = el.evolve(el.CMAES(sigma=0.5), problem, max_evaluations=evaluations, seed=seed)
        peer = cma.CMAEvolutionStrategy(np.zeros(dim), 0.5, {"seed": seed + 1, "verbose": -9})
        peer.optimize(numpy_sphere, iterations=result.generations)
        ours.append(result.history["best"].min())  # pycma does not score its mean.
        theirs.append(peer.result.fbest)
    print(f"  ours: {spread(ours)}; pycma: {spread(theirs)}")
    return np.median(ours) <= 1.1 * np.median(theirs)
