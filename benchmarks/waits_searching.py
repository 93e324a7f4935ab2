"""The waits for a search: `evolve`, `minimize`, `sweep`, `evolve_pure`, `Optimizer`, `Evaluator`.

`waits.py` times them. Their functions and sizes are in no other benchmark, so nothing was tuned to
them. All libraries of a wait get the same number of evaluations.
"""

import contextlib
import tempfile
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
import workloads

import evojax_lab as el
from evojax_lab.engine.runs.stopping import Budget

SIGMA = 0.5
REACH = 5.0  # of the bounds, either side of 0
SURROGATE_CALLS = 600


class Done(NamedTuple):
    """What a work has done."""

    # A search's lowest loss, or an archive's median. A function is called after the timing.
    loss: float | Callable[[], float] | None = None
    count: int = 1  # of things such as calls; the work's time is that of one


def by_lowest_loss(run, sign=1):
    """Return a work whose loss is that of the best member in the history of our run."""
    return lambda: Done(float(np.min(sign * run().history["best"])))


def by_median_loss(search):
    """Return a work from a jitted search, of one seed or of many, that also returns its history."""

    def work():
        _, (lowest_losses, _) = search()
        return Done(float(np.median(np.min(np.asarray(lowest_losses), axis=-1))))

    return work


def dixon_price(x):
    """A curved valley, for NumPy's arrays and for JAX's."""
    return (x[0] - 1) ** 2 + (np.arange(2, len(x) + 1) * (2 * x[1:] ** 2 - x[:-1]) ** 2).sum()


def compiled_problem(dim, **options):
    return el.FunctionProblem(dixon_price, np.ones(dim), direction="minimize", **options)


def options_of(i):
    return ["relu", "tanh", "gelu", "silu", "elu"][: 2 + i % 4]


def typed_space(count):
    """Return so many variables: reals, integers and choices in turn, with different ranges."""
    space = {}
    for i in range(count):
        kinds = el.Real(1e-4, 1 + i, log=True), el.Integer(1, 40 + i), el.Choice(options_of(i))
        space[f"x{i}"] = kinds[i % 3]
    return space


def typed_loss(params):
    return sum(x != "tanh" if isinstance(x, str) else np.log(x) ** 2 for x in params.values())


def typed_study(sampler, count, trials):
    """Return an Optuna study of `typed_loss` on `typed_space(count)`, after so many trials."""
    import optuna

    def suggest(trial, i):
        if i % 3 == 0:
            return trial.suggest_float(f"x{i}", 1e-4, 1 + i, log=True)
        if i % 3 == 1:
            return trial.suggest_int(f"x{i}", 1, 40 + i)
        return trial.suggest_categorical(f"x{i}", options_of(i))

    def objective(trial):
        return typed_loss({i: suggest(trial, i) for i in range(count)})

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=0))
    study.optimize(objective, n_trials=trials)
    return study


@cache
def blas_libraries():
    return threadpoolctl.ThreadpoolController()


def one_blas_thread():
    """More threads only slow down the peers' small matrices."""
    return blas_libraries().limit(limits=1)


def evosax_search(name, members, x0, losses, generations):
    """Return a whole search as a function of a key. `losses` takes a key and a population."""
    from evosax import algorithms

    es = getattr(algorithms, name)(members, x0)
    params = es.default_params

    def generation(state, key):
        ask_key, score_key, tell_key = jax.random.split(key, 3)
        population, state = es.ask(ask_key, state, params)
        values = losses(score_key, population)
        state, _ = es.tell(tell_key, population, values, state, params)
        return state, (values.min(), values.mean())

    def search(key):
        state = es.init(key, x0, params)
        state, history = jax.lax.scan(generation, state, jax.random.split(key, generations))
        return state.best_solution, history

    return search


def evosax_on_function(name, members, dim, generations):
    def losses(_, population):
        return jax.vmap(dixon_price)(population)

    return evosax_search(name, members, jnp.ones(dim), losses, generations)


def jitted(search):
    return by_median_loss(partial(jax.jit(search), jax.random.key(0)))


def for_seeds(search, seeds):
    keys = jax.random.split(jax.random.key(0), seeds)
    return by_median_loss(partial(jax.jit(jax.vmap(search)), keys))


# evolve


def function_run(members, dim, generations):
    strategy = el.SNES(pop_size=members)
    return partial(el.evolve, strategy, compiled_problem(dim), generations=generations)


def on_function(members, dim, generations):
    return {
        "ours": by_lowest_loss(function_run(members, dim, generations)),
        "evosax": jitted(evosax_on_function("SNES", members, dim, generations)),
    }


def on_data(members, features, hidden):
    generations = 60
    batch_size = 96
    x = jax.random.normal(jax.random.key(0), (5000, features))
    y = jnp.sin(x[:, :3])
    network = el.MLP((hidden,), out_features=3)
    problem = el.SupervisedProblem(network, x, y, loss="mse", batch_size=batch_size)

    def losses(key, population):
        rows = jax.random.randint(key, (batch_size,), 0, len(x))
        on_batch = jax.vmap(network.apply, (None, 0))
        predicted = jax.vmap(on_batch, (0, None))(population, x[rows])
        return jnp.mean((predicted - y[rows]) ** 2, axis=(1, 2))

    x0 = network.init(jax.random.key(0), x[0])
    run = partial(el.evolve, el.PGPE(pop_size=members), problem, generations=generations)
    return {
        "ours": by_lowest_loss(run),
        "evosax": jitted(evosax_search("PGPE", members, x0, losses, generations)),
    }


def on_episodes(members, generations):
    from evosax.problems import MLP

    environment = "MountainCarContinuous-v0"
    problem = el.GymnaxProblem(environment, el.MLP((24,)), episodes=1)
    policy = MLP(layer_sizes=(24, 1), output_fn=lambda x, key: jnp.tanh(x))
    theirs, fitness = workloads.evosax_fitness(environment, policy)

    def losses(key, population):
        return -fitness(key, population)

    x0 = theirs.sample(jax.random.key(0))
    run = partial(el.evolve, el.ARS(pop_size=members), problem, generations=generations)
    return {
        "ours": by_lowest_loss(run, sign=-1),
        "evosax": jitted(evosax_search("ARS", members, x0, losses, generations)),
    }


def with_cmaes(members, dim, generations):
    import cmaes

    bounds = np.tile([-REACH, REACH], (dim, 1))
    es = cmaes.CMA(np.ones(dim), SIGMA, bounds=bounds, population_size=members, seed=1)
    lowest = np.inf
    with one_blas_thread():
        for _ in range(generations):
            population = [es.ask() for _ in range(members)]
            losses = [dixon_price(x) for x in population]
            es.tell(list(zip(population, losses, strict=True)))
            lowest = min(lowest, *losses)
    return Done(lowest)


def on_host(members, dim, generations):
    problem = el.HostProblem(
        dixon_price, np.ones(dim), direction="minimize", bounds=(-REACH, REACH)
    )
    strategy = el.CMAES(pop_size=members, sigma=SIGMA)
    return {
        "ours": by_lowest_loss(partial(el.evolve, strategy, problem, generations=generations)),
        "cmaes": partial(with_cmaes, members, dim, generations),
    }


def watched(generations):
    """A run with a callback and checkpoints, beside the same run without them."""
    strategy = el.DifferentialEvolution(pop_size=40)
    run = partial(el.evolve, strategy, compiled_problem(23), generations=generations)

    def ours():
        with tempfile.TemporaryDirectory() as folder:
            run(callback=lambda result: result.value < 0, checkpoint_dir=folder)

    return {"ours": ours, "ours, unwatched": run}


def archive_run(side, generations):
    problem = compiled_problem(17, behavior=lambda x: jnp.tanh(x[:2]))
    grid = el.GridArchive(shape=(side, side), lower=-1, upper=1)
    strategy = el.MAPElites(pop_size=200, archive=grid, sigma=SIGMA)
    return partial(el.evolve, strategy, problem, generations=generations)


def for_archive(side, generations):
    from ribs import archives, emitters, schedulers

    def pyribs():
        grid = archives.GridArchive(solution_dim=17, dims=(side, side), ranges=[(-1, 1)] * 2)
        emitter = emitters.GaussianEmitter(
            grid, x0=np.ones(17), sigma=SIGMA, batch_size=200, seed=0
        )
        scheduler = schedulers.Scheduler(grid, [emitter])
        for _ in range(generations):
            x = scheduler.ask()
            bends = np.arange(2, 18) * (2 * x[:, 1:] ** 2 - x[:, :-1]) ** 2
            scheduler.tell(-((x[:, 0] - 1) ** 2) - bends.sum(axis=1), np.tanh(x[:, :2]))
        return Done(-np.median(grid.data("objective")))

    run = archive_run(side, generations)
    return {"ours": lambda: Done(np.median(run().elites.value)), "pyribs": pyribs}


def three_distances(x):
    """Return the squared distances to three corners, of one point or of a batch."""
    return ((x[..., None, :] - np.eye(3, 9)) ** 2).sum(axis=-1)


def front_run(members, generations):
    options = {"direction": ("minimize",) * 3, "bounds": (-1, 1)}
    problem = el.FunctionProblem(three_distances, np.zeros(9), **options)
    return partial(el.evolve, el.NSGA2(pop_size=members), problem, generations=generations)


def for_front(members, generations):
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.core.problem import Problem
    from pymoo.indicators.hv import HV
    from pymoo.optimize import minimize

    class Distances(Problem):
        def _evaluate(self, x, out):
            out["F"] = three_distances(x)

    def done(front):
        return Done(lambda: -HV(ref_point=np.full(3, 3.0))(np.asarray(front, float)))

    def pymoo():
        problem = Distances(n_var=9, n_obj=3, xl=-1, xu=1)
        return done(minimize(problem, NSGA2(pop_size=members), ("n_gen", generations), seed=0).F)

    run = front_run(members, generations)
    return {"ours": lambda: done(run().elites.value), "pymoo": pymoo}


def for_each_call(objective, search):
    """Run `search(objective)`, and count its calls, as no two libraries stop at the same one."""
    losses = []

    def counted(x):
        losses.append(float(objective(x)))
        return losses[-1]

    loss = search(counted)  # A search under constraints gives its lowest feasible loss.
    return Done(min(losses) if loss is None else loss, len(losses))


def with_pycma(name, objective, dim, calls):
    import cma

    options = {"verbose": -9, "seed": 1, "maxfevals": calls}
    with one_blas_thread():
        getattr(cma, name)(objective, np.zeros(dim), SIGMA, options)


def with_surrogate(dim):
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def ours(objective):
        problem = el.HostProblem(objective, np.zeros(dim), direction="minimize")
        el.evolve(el.SurrogateCMAES(sigma=SIGMA), problem, max_evaluations=SURROGATE_CALLS)

    pycma = partial(with_pycma, "fmin_lq_surr2", dim=dim, calls=SURROGATE_CALLS)
    return {
        "ours": partial(for_each_call, rosenbrock, ours),
        "pycma": partial(for_each_call, rosenbrock, pycma),
    }


class FirstGeneration(Exception):
    """A run has come to its first generation."""


def second_evolve(kind):
    """`evolve` up to its first generation, when an earlier run has compiled its programs."""
    if kind == "CartPole":
        problem = el.GymnaxProblem("CartPole-v1", el.MLP())
    else:
        problem = getattr(el, kind)(lambda x: x @ x, np.ones(10), direction="minimize")
    run = partial(el.evolve, el.OpenES(pop_size=16), problem, generations=1)
    run()

    def stop(*_):
        raise FirstGeneration

    def ours():
        # The loop asks for the next stop just before each block of generations.
        with mock.patch.object(Budget, "next_stop", stop), contextlib.suppress(FirstGeneration):
            run()

    return {"ours": ours}


# minimize


def minimizing(dim, calls):
    def ours(objective):
        el.minimize(objective, np.zeros(dim), max_calls=calls)

    pycma = partial(with_pycma, "fmin2", dim=dim, calls=calls)
    return {
        "ours": partial(for_each_call, dixon_price, ours),
        "pycma": partial(for_each_call, dixon_price, pycma),
    }


def minimizing_under_constraints(dim, calls):
    from scipy.optimize import NonlinearConstraint, differential_evolution

    def limits(x):
        return np.array([x @ x - 4 * dim, 0.5 - x[1]])

    def ours(objective):
        box = -REACH, REACH
        options = {"bounds": box, "constraints": limits, "max_calls": calls}
        return el.minimize(objective, np.ones(dim), **options).value

    def scipy(objective):
        return differential_evolution(
            objective,
            [(-REACH, REACH)] * dim,
            constraints=NonlinearConstraint(limits, -np.inf, 0),
            popsize=5,
            maxiter=calls // (5 * dim),
            tol=0,
            polish=False,
            rng=0,
        ).fun

    return {
        "ours": partial(for_each_call, dixon_price, ours),
        "SciPy's differential evolution": partial(for_each_call, dixon_price, scipy),
    }


def minimizing_variables(count, calls):
    run = partial(el.minimize, typed_loss, typed_space(count), max_calls=calls)
    return {
        "ours": lambda: Done(run().value),
        "Optuna's TPE": lambda: Done(typed_study("TPESampler", count, calls).best_value),
    }


# sweep and evolve_pure


def sweep_run(seeds, generations):
    strategy = el.SepCMAES(pop_size=14)
    return partial(el.sweep, strategy, compiled_problem(21), seeds=seeds, generations=generations)


def sweeping(seeds, generations):
    search = evosax_on_function("Sep_CMA_ES", 14, 21, generations)
    sweep = sweep_run(seeds, generations)
    return {
        "ours": lambda: Done(float(np.median([run.value for run in sweep()]))),
        "evosax": for_seeds(search, seeds),
    }


def pure(seeds, generations):
    def ours(key):
        strategy = el.OpenES(pop_size=36)
        result = el.evolve_pure(strategy, compiled_problem(45), key, generations=generations)
        return result.params, (result.history["best"], result.history["mean"])

    search = evosax_on_function("Open_ES", 36, 45, generations)
    return {"ours": for_seeds(ours, seeds), "evosax": for_seeds(search, seeds)}


# Optimizer


def asking_generations(members, dim, generations):
    def ours():
        strategy = el.CMAES(pop_size=members, sigma=SIGMA)
        optimizer = el.Optimizer(
            strategy, np.ones(dim), direction="minimize", bounds=(-REACH, REACH)
        )
        for _ in range(generations):
            for trial in optimizer.ask():
                optimizer.tell(trial, dixon_price(trial.params))
        return Done(optimizer.result.value)

    return {"ours": ours, "cmaes": partial(with_cmaes, members, dim, generations)}


def asking_trials(count, trials):
    """One trial at a time, with a look at the best value after every tenth."""

    def ours():
        optimizer = el.Optimizer(el.GA(pop_size=50), typed_space(count), direction="minimize")
        best_values = []
        for number in range(trials):
            (trial,) = optimizer.ask(1)
            optimizer.tell(trial, typed_loss(trial.params))
            if number % 10 == 0:
                best_values.append(optimizer.result.value)
        return Done(optimizer.result.value)

    def optuna():
        return Done(typed_study("NSGAIISampler", count, trials).best_value)

    return {"ours": ours, "Optuna's GA": optuna}


def adding_table(rows):
    import optuna

    points = np.random.default_rng(0).uniform(-REACH, REACH, (rows, 7))
    values = list(map(dixon_price, points))
    names = [f"x{i}" for i in range(7)]

    def ours():
        x0 = dict.fromkeys(names, el.Real(-REACH, REACH))
        optimizer = el.Optimizer(el.CMAES(), x0, direction="minimize")
        optimizer.add(dict(zip(names, points.T, strict=True)), values)

    def theirs():
        ranges = dict.fromkeys(names, optuna.distributions.FloatDistribution(-REACH, REACH))
        study = typed_study("CmaEsSampler", count=0, trials=0)
        for point, value in zip(points.tolist(), values, strict=True):
            params = dict(zip(names, point, strict=True))
            study.add_trial(optuna.create_trial(params=params, distributions=ranges, value=value))

    return {"ours": ours, "Optuna": theirs}


def building_choice(count):
    options = [(i // 100, i % 100, "relu") for i in range(count)]
    return {"ours": partial(el.Choice, options)}


# Evaluator


def repeatedly(calls, fn, *args):
    for _ in range(calls):
        jax.block_until_ready(fn(*args))
    return Done(count=calls)


def scoring(members, dim):
    key = jax.random.key(0)
    population = jax.random.normal(key, (members, dim))
    return {
        "ours": partial(repeatedly, 20, el.Evaluator(compiled_problem(dim)), key, population),
        "bare jit": partial(repeatedly, 20, jax.jit(jax.vmap(dixon_price)), population),
    }


# Each has its function, the text for a size, and its sizes.
RUN = "{:,} members x {:,}, {:,} generations"
CALLS = "a call of {1:,} in {0}-D"
SEEDS = "{:,} seeds, {:,} generations"
WAITS = {
    "evolve-function": (on_function, RUN, (22, 37, 400), (180, 2500, 80)),
    "evolve-long": (on_function, RUN, (6, 3, 3000), (6, 3, 120_000)),
    "evolve-data": (on_data, "{} members, {}-{}-3", (30, 5, 12), (120, 60, 90)),
    "evolve-episodes": (on_episodes, "{} members, {} generations", (20, 20), (400, 20)),
    "evolve-host": (on_host, RUN, (11, 13, 150), (90, 140, 40)),
    "evolve-watched": (watched, "{:,} generations", (200,), (8000,)),
    "evolve-archive": (for_archive, "{0} x {0} cells, {1} generations", (12, 100), (400, 300)),
    "evolve-front": (for_front, "{} members, {} generations", (36, 60), (700, 15)),
    "evolve-surrogate": (with_surrogate, "a call in {}-D", (10,), (16,)),
    "evolve-again": (second_evolve, "{}", ("FunctionProblem",), ("HostProblem",), ("CartPole",)),
    "minimize-numbers": (minimizing, CALLS, (4, 200), (35, 12_000)),
    "minimize-constraints": (minimizing_under_constraints, CALLS, (4, 300), (22, 6000)),
    "minimize-variables": (minimizing_variables, "{} variables, {} calls", (5, 60), (45, 80)),
    "sweep": (sweeping, SEEDS, (5, 150), (900, 150)),
    "pure": (pure, SEEDS, (1, 300), (150, 100)),
    "optimizer-generations": (asking_generations, RUN, (11, 13, 150), (90, 140, 40)),
    "optimizer-trials": (asking_trials, "{} variables, {:,} trials", (6, 1500), (240, 200)),
    "optimizer-table": (adding_table, "{:,} rows", (150,), (15_000,)),
    "choice": (building_choice, "{:,} options", (3000,), (12_000,)),
    "evaluator": (scoring, "a call on {:,} members x {:,}", (18, 11), (3000, 900)),
}
