"""An outer ES that tunes an inner one, 64 inner runs at once, for `speed.py`. See `workloads.py`.

Each outer member is a sigma and a learning rate for OpenES. Its score is how well that does on a
test function, whose optimum is drawn anew in each outer generation.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import over_devices

import evojax_lab as el

RUNS = 64
START = np.log(np.float32([0.1, 0.01]))  # sigma and learning rate
OUTER_SIGMA = 0.5
# An inner run's members, dimension and generations, and the outer generations
SIZES = [(16, 10, 100, 500), (32, 100, 100, 150), (64, 1000, 30, 20)]


def drawn_task(key, function, dim):
    optimum = jax.random.uniform(key, (dim,), minval=-2, maxval=2)
    return lambda x: getattr(el.functions, function)(x - optimum)


def ours(*, function, members, dim, inner, outer):
    def inner_run(settings, key):
        task_key, search_key = jax.random.split(key)
        sigma, learning_rate = jnp.exp(settings)
        strategy = el.OpenES(pop_size=members, sigma=sigma, learning_rate=learning_rate)
        loss = drawn_task(task_key, function, dim)
        problem = el.FunctionProblem(loss, jnp.zeros(dim), direction="minimize")
        return el.evolve_pure(strategy, problem, search_key, generations=inner).value

    problem = el.FunctionProblem(inner_run, START, direction="minimize", stochastic=True)
    strategy = el.SNES(pop_size=RUNS, sigma=OUTER_SIGMA)

    def run():
        # evosax does not validate, so the outer search does as little of it as it can.
        result = el.evolve(strategy, problem, generations=outer, validate_every=outer, repeats=1)
        return np.median(result.history["mean"][outer // 2 :])

    return run


def with_evosax(is_sharded, *, function, members, dim, inner, outer):
    from evosax.algorithms import SNES, Open_ES

    def search(es, params, start, losses_of, key, generations):
        def generation(state, key):
            ask_key, score_key, tell_key = jax.random.split(key, 3)
            population, state = es.ask(ask_key, state, params)
            losses = losses_of(score_key, population)
            return es.tell(tell_key, population, losses, state, params)[0], losses.mean()

        state = es.init(key, start, params)
        return jax.lax.scan(generation, state, jax.random.split(key, generations))

    def inner_run(key, settings):
        task_key, search_key = jax.random.split(key)
        sigma, learning_rate = jnp.exp(settings)
        x0 = jnp.zeros(dim)
        es = Open_ES(members, x0, optimizer=optax.adam(learning_rate), std_schedule=lambda _: sigma)
        loss = drawn_task(task_key, function, dim)
        state, _ = search(
            es, es.default_params, x0, lambda _, xs: jax.vmap(loss)(xs), search_key, inner
        )
        return jnp.minimum(state.best_fitness, loss(state.mean))

    inner_runs = jax.vmap(inner_run, (None, 0))
    if is_sharded:
        inner_runs = over_devices(inner_runs)
    es = SNES(RUNS, START)
    params = es.default_params.replace(std_init=OUTER_SIGMA)
    run = jax.jit(lambda key: search(es, params, START, inner_runs, key, outer)[1])
    return lambda: np.median(run(jax.random.key(0))[outer // 2 :])


def tuning(library, **sizes):
    """Time an outer generation; the result is the median of the later generations' mean losses."""
    return ours(**sizes) if library == "ours" else with_evosax(library == "sharded", **sizes)


WORKLOADS = {
    f"{function}, {members} x {dim:,}, {inner} generations": (
        partial(tuning, function=function, members=members, dim=dim, inner=inner, outer=outer),
        outer,
    )
    for function in ("rosenbrock", "rastrigin")
    for members, dim, inner, outer in SIZES
}
