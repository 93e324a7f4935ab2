"""Results on test functions: 100-D Rastrigin, and CMA-ES's evaluations beside pycma's."""

import jax.numpy as jnp
import numpy as np
import tables
import threadpoolctl
from new_process import numpy_sphere
from seeds import placed, runs

import evojax_lab as el

F = el.functions
GLOBAL = 0.01  # Only the basin of Rastrigin's global optimum has values below this.
FOUND = f"seeds under {GLOBAL}"
TARGET = 1e-6


def rastrigin(first):
    """The check is that each recipe's best seed reaches the published value, which is one run's."""
    seeds = range(first, first + 10)

    def row(label, recipe, strategy=None, published=None):
        values = tables.spread(run.value for run in runs(recipe, seeds, strategy))
        return {"recipe": label, "seeds": len(seeds), "value": values, "published": published}

    rows = []
    for name in "cmaes", "pgpe", "openes", "simple-es", "ga":
        recipe = el.experiments.get(f"rastrigin-{name}")
        published = recipe.reference and recipe.reference[1]
        rows.append(row(f"`rastrigin-{name}`", recipe, published=published))
    is_reached = all(x["value"]["low"] <= x["published"] for x in rows if x["published"])

    ga = el.experiments.get("rastrigin-ga")
    fewer_parents = ga.strategy.replace(parent_fraction=0.1, num_elites=0)
    as_published = fewer_parents.replace(num_elites=10)
    rows.append(row("The GA with 10% parents", ga, fewer_parents))
    rows.append(row("With 10 elites too, as published", ga, as_published, ga.reference[1]))
    return rows, is_reached


def rastrigin_global(first):
    """The check is on the first two rows. The others show where the recipe stops working."""
    recipe = el.experiments.get("rastrigin-global")

    def row(label, fn=None, strategy=recipe.strategy, **options):
        """Run the recipe's own problem, or else `fn`, rotated and shifted anew for each seed."""
        options = (options or recipe.options) | {"show_progress": False}
        values = []
        for seed in range(first, first + 10):
            problem = placed(fn, np.zeros(100), seed, reach=10) if fn else recipe.problem
            values.append(el.evolve(strategy, problem, seed=seed, **options).value)
        found = tables.count(value < GLOBAL for value in values)
        return {"case": label, FOUND: found, "value": tables.spread(values)}

    def annealed(sigma, generations):
        return recipe.strategy.replace(sigma=sigma, sigma_decay=(1e-3 / sigma) ** (1 / generations))

    cma_es = el.CMAES(pop_size=101, sigma=20)
    rows = [
        row("`rastrigin-global`"),
        row("Rotated and shifted", F.rastrigin),
        row("Sigma starts at 2", F.rastrigin, annealed(2, 4000)),
        row("A quarter of the budget", F.rastrigin, annealed(20, 1000), generations=1000),
        row("Axes scaled from 1 to 10", stretched),
        row("Beside a wider, shallower bowl", two_funnels),
        row("`CMAES` from sigma 20", F.rastrigin, cma_es),
        row(
            "`CMAES` with `IPOP`", F.rastrigin, cma_es, restarts=el.IPOP(), max_evaluations=404_000
        ),
    ]
    return rows, rows[0][FOUND]["count"] >= 9 and rows[1][FOUND]["count"] >= 8


def stretched(x):
    return F.rastrigin(x * np.logspace(0, 1, 100, dtype=np.float32))


def two_funnels(x):
    """Rastrigin's funnel, beside a wider and shallower one."""
    return jnp.minimum(F.rastrigin(x), 100 + F.rastrigin(x - 5) / 2)


def our_evaluations(problem, dim, seed):
    """Return the evaluations that it took to reach `TARGET`, or infinity."""
    options = {"target": TARGET, "max_evaluations": 5000 * dim, "show_progress": False}
    result = el.evolve(el.CMAES(sigma=1), problem, seed=seed, **options)
    return result.evaluations if result.value <= TARGET else np.inf


def pycmas_evaluations(plain, problem, dim, seed):
    """The same for pycma, on its own function `plain`, shifted and rotated as `problem` is."""
    import cma

    _, shift, rotation = problem.fn.args
    shift = np.array(shift, float)
    rotation = np.array(rotation, float)
    # pycma reads seed 0 as "use the clock".
    options = {"ftarget": TARGET, "maxfevals": 5000 * dim, "seed": seed + 1, "verbose": -9}
    peer = cma.CMAEvolutionStrategy(np.zeros(dim), 1, options)
    peer.optimize(lambda x: plain(rotation @ (x - shift)))
    return peer.countevals if peer.best.f <= TARGET else np.inf


def spent(evaluations):
    """Return the median of all the runs, with the range of those that reached the target."""
    finite = [x for x in evaluations if np.isfinite(x)] or [np.inf]
    return tables.interval(np.median(evaluations), min(finite), max(finite))


@threadpoolctl.threadpool_limits.wrap(1)  # On a busy machine, BLAS's threads stall pycma.
def beside_pycma(first):
    """Evaluations to 1e-6, on rotated functions with the optimum near a point of [-2, 2]^dim."""
    import cma

    functions = {
        "ellipsoid": (F.ellipsoid, cma.ff.elli),
        "Rosenbrock": (F.rosenbrock, cma.ff.rosen),
    }
    rows = []
    for dim, count in (10, 31), (40, 11):
        for name, (fn, plain) in functions.items():
            own = []
            theirs = []
            for seed in range(first, first + count):
                problem = placed(fn, np.zeros(dim), seed, reach=2)
                own.append(our_evaluations(problem, dim, seed))
                theirs.append(pycmas_evaluations(plain, problem, dim, seed))
            rows.append(
                {
                    "function": f"{dim}-D {name}",
                    "our evaluations": spent(own),
                    "pycma's evaluations": spent(theirs),
                    "our seeds that get there": tables.count(np.isfinite(own)),
                    "pycma's seeds": tables.count(np.isfinite(theirs)),
                }
            )
    ratios = [x["our evaluations"]["value"] / x["pycma's evaluations"]["value"] for x in rows]
    return rows, all(ratio <= 1.2 for ratio in ratios)


def large_sphere(first, dim=1000, evaluations=2424):
    """The scoreboard's `cmaes-1000`, by how far it gets."""
    import cma

    problem = el.HostProblem(numpy_sphere, np.zeros(dim), direction="minimize")
    own = []
    theirs = []
    for seed in range(first, first + 7):
        result = el.evolve(el.CMAES(sigma=0.5), problem, max_evaluations=evaluations, seed=seed)
        peer = cma.CMAEvolutionStrategy(np.zeros(dim), 0.5, {"seed": seed + 1, "verbose": -9})
        peer.optimize(numpy_sphere, iterations=result.generations)
        own.append(result.history["best"].min())  # pycma does not score its mean.
        theirs.append(peer.result.fbest)
    row = {
        "function": f"{dim:,}-D sphere",
        "evaluations": evaluations,
        "seeds": len(own),
        "our best value": tables.spread(own),
        "pycma's": tables.spread(theirs),
    }
    return [row], np.median(own) <= 1.1 * np.median(theirs)
