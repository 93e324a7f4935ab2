"""Searches on a cheap objective, where the strategy is all of the work. See `workloads.py`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tables
from new_process import SIGMA
from workloads import sphere

import evojax_lab as el

MAX_GENERATIONS = 20_000
LEARNING_RATE = 0.02
NARROW_SIGMA = 0.01  # A GA's sigma stays as it is, and with a wide one it would stall far away.
COUNTERPARTS = {
    "CMAES": "CMA_ES",
    "SepCMAES": "Sep_CMA_ES",
    "SNES": "SNES",
    "CRFMNES": "CR_FM_NES",
    "PGPE": "PGPE",
    "OpenES": "Open_ES",
    "ARS": "ARS",
    "GA": "SimpleGA",
    "DifferentialEvolution": "DifferentialEvolution",
}
BY_GRADIENT = "PGPE", "OpenES", "ARS"


def our_strategy(name, members):
    options = {"sigma": NARROW_SIGMA if name == "GA" else SIGMA}
    if name in BY_GRADIENT:
        options |= {"optimizer": optax.adam, "learning_rate": LEARNING_RATE}
    return getattr(el, name)(pop_size=members, **options)


def evosax_strategy(name, members, x0):
    """Return evosax's counterpart of `our_strategy` and its parameters, with our settings."""
    from evosax import algorithms

    ours = our_strategy(name, members)
    options = {}
    changes = {}
    if name in BY_GRADIENT:
        options["optimizer"] = optax.adam(LEARNING_RATE)
    if name in ("OpenES", "ARS", "GA"):
        options["std_schedule"] = optax.constant_schedule(ours.sigma)
    elif name == "DifferentialEvolution":
        changes = {"elitism": False, "differential_weight": ours.differential_weight}
    else:
        changes = {"std_init": SIGMA}
    es = getattr(algorithms, COUNTERPARTS[name])(members, x0, **options)
    if name == "GA":
        es.elite_ratio = ours.parent_fraction
        changes = {"crossover_rate": 0.5}
    return es, es.default_params.replace(**changes)


def with_ours(name, members, dim, generations, target):
    strategy = our_strategy(name, members)
    problem = el.FunctionProblem(sphere, np.zeros(dim), direction="minimize")
    return lambda: el.evolve(strategy, problem, generations=generations, target=target).value


def with_evosax(name, members, dim, generations, target):
    x0 = jnp.zeros(dim)
    es, params = evosax_strategy(name, members, x0)
    has_mean = hasattr(es, "get_mean")

    def first_state(key):
        if has_mean:
            return es.init(key, x0, params)
        population = our_strategy(name, members).sigma * jax.random.normal(key, (members, dim))
        return es.init(key, population, jax.vmap(sphere)(population), params)

    def generation(carry):
        key, state, best = carry
        key, ask_key, tell_key = jax.random.split(key, 3)
        population, state = es.ask(ask_key, state, params)
        losses = jax.vmap(sphere)(population)
        state, _ = es.tell(tell_key, population, losses, state, params)
        best = jnp.minimum(best, losses.min())
        if has_mean:  # Our winner may be the mean too.
            best = jnp.minimum(best, sphere(es.get_mean(state)))
        return key, state, best

    def goes_on(carry):
        _, state, best = carry
        return (best > target) & (state.generation_counter < generations)

    @jax.jit
    def run(key):
        key, start_key = jax.random.split(key)
        carry = key, first_state(start_key), jnp.inf
        if target is None:  # On a GPU, a loop of known length spares the waits for the host.
            return jax.lax.fori_loop(0, generations, lambda _, x: generation(x), carry)[2]
        return jax.lax.while_loop(goes_on, generation, carry)[2]

    return lambda: run(jax.random.key(0))


def with_pycma(members, dim, generations, target, threads):
    import cma
    from threadpoolctl import threadpool_limits

    options = {"popsize": members, "verbose": -9, "seed": 1}
    with threadpool_limits(threads):
        es = cma.CMAEvolutionStrategy(np.zeros(dim), SIGMA, options)
        for _ in range(generations):
            population = es.ask()
            es.tell(population, np.sum((np.array(population) - 1) ** 2, axis=1).tolist())
            best = min(es.best.f, np.sum((es.mean - 1) ** 2))
            if best <= target:
                break
    return best


def search(library, *, name, members, dim, generations=MAX_GENERATIONS, target=None):
    """Run a strategy on a sphere from its start; the result is the lowest loss."""
    if library.startswith("pycma"):
        threads = 1 if library == "pycma-serial" else None
        run = partial(with_pycma, members, dim, generations, target, threads)
    else:
        build = with_ours if library == "ours" else with_evosax
        run = build(name, members, dim, generations, target)

    def checked():
        loss = run()
        if target is not None and not loss <= target:
            raise RuntimeError(f"{name} of {library} ended at {loss}, and not at {target}")
        return loss

    return checked


def to_a_target(name, members, dim, target):
    return partial(search, name=name, members=members, dim=dim, target=target), 1


def long_run(name, members, dim, generations):
    work = partial(search, name=name, members=members, dim=dim, generations=generations)
    return work, generations


def long_runs(members, dim, generations):
    size = f"{members:,} x {dim:,}"
    names = [name for name in COUNTERPARTS if name != "CMAES"]
    return {f"{name}, {size}": long_run(name, members, dim, generations) for name in names}


# The loss at the start is the dimension. Strategies that adapt their steps get much further.
TARGETS = {
    (100, 100): {
        **dict.fromkeys(["SepCMAES", "SNES", "CRFMNES"], 1e-6),
        **dict.fromkeys([*BY_GRADIENT, "GA", "DifferentialEvolution"], 1),
    },
    (256, 2000): {
        **dict.fromkeys(["SepCMAES", "SNES", "CRFMNES", *BY_GRADIENT], 200),
        **dict.fromkeys(["GA", "DifferentialEvolution"], 1500),
    },
}
TO_A_TARGET = {
    f"{name}, {members} x {dim:,}, to {tables.number(target, 1)}": to_a_target(
        name, members, dim, target
    )
    for (members, dim), targets in TARGETS.items()
    for name, target in targets.items()
}
SMALL_LONG_RUNS = long_runs(100, 100, 3000)
LARGE_LONG_RUNS = long_runs(1024, 10_000, 1000)
WORKLOADS = {
    **TO_A_TARGET,
    **SMALL_LONG_RUNS,
    **LARGE_LONG_RUNS,
    "cmaes-100": to_a_target("CMAES", 100, 100, 1e-6),
    "cmaes-1000": to_a_target("CMAES", 24, 1000, 400),
    # The run is long enough to hold its full share of our refreshes of the Cholesky factor.
    "cmaes-1024": long_run("CMAES", 1024, 1000, 101),
}
