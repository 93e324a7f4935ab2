"""The work that `speed.py` times, once for each library. Each runs in a process of its own.

A workload sets itself up and returns a function that does the work once. That function returns a
number which shows that all libraries did the same work.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import evojax_lab as el

SOLVED = 475
ES_GENERATIONS = 30


def cartpole_weights(members, *, balanced):
    """Return 4-16-2 weights: N(0, 1), or small noise around a controller that never falls."""
    rng = np.random.default_rng(0)

    def draw(*shape):
        return (0.002 if balanced else 1) * rng.standard_normal((members, *shape), np.float32)

    hidden = {"kernel": draw(4, 16), "bias": draw(16)}
    output = {"kernel": draw(16, 2), "bias": draw(2)}
    if balanced:
        hidden["kernel"][:, :, 0] += [0.1, 0.5, 5.0, 1.0]
        output["kernel"][:, 0] += [-1.0, 1.0]
    return {"params": {"Dense_0": hidden, "Dense_1": output}}


def episode_keys():
    """Each timed call plays the same 8 generations' keys, as episode lengths vary with the key."""
    return list(jax.random.split(jax.random.key(0), 8))


def sphere(x):
    return jnp.sum((x - 1) ** 2)


def sharding(axis, devices=None):
    """Split rows over the devices if `axis` is "members"; with None, give each device all."""
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("members",))
    return NamedSharding(mesh, PartitionSpec(axis) if axis else PartitionSpec())


def over_devices(fitness):
    """Shard `fitness(key, population)` by hand."""
    whole, rows = sharding(None), sharding("members")
    return jax.shard_map(
        fitness,
        mesh=rows.mesh,
        in_specs=(whole.spec, rows.spec),
        out_specs=rows.spec,
        check_vma=False,
    )


def evosax_fitness(env, policy, episodes=1):
    from evosax.problems import GymnaxProblem

    problem = GymnaxProblem(env, policy, num_rollouts=episodes, use_normalize_obs=False)
    state = problem.init(jax.random.key(0))
    # Returning the fitness alone lets XLA drop the trajectories that `eval` also returns.
    return problem, lambda key, population: problem.eval(key, population, state)[0]


def evosax_cartpole(episodes=1):
    from evosax.problems import MLP

    policy = MLP(layer_sizes=(16, 2), output_fn=lambda x, key: jnp.argmax(x))
    return evosax_fitness("CartPole-v1", policy, episodes)


def score(library, *, members, balanced, is_queued=False):
    """Score a population on one CartPole episode each; the result is the mean return."""
    problem = el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes=(16,)))
    weights = cartpole_weights(members, balanced=balanced)
    return scoring(library, problem, lambda: evosax_cartpole()[1], weights, is_queued=is_queued)


def scoring(library, problem, peer, weights, devices=None, num_keys=8, is_queued=False):
    """Score `weights` on our `problem`, or on the fitness function that `peer()` builds."""
    if library == "ours":
        evaluator = el.Evaluator(problem, devices=devices)
        population = np.concatenate([x.reshape(len(x), -1) for x in jax.tree.leaves(weights)], 1)

        def fitness(key, population):
            return evaluator(key, population).fitness
    else:
        fitness = jax.jit(over_devices(peer()) if library == "sharded" else peer())
        population = weights
    # Inputs already lie where each library wants them, as they do in a running loop.
    axis = "members" if library == "sharded" else None
    population = jax.device_put(population, sharding(axis, devices))
    keys = jax.device_put(episode_keys()[:num_keys], sharding(None, devices))
    if is_queued:  # A GPU then never waits for the host.
        return lambda: np.mean(jax.device_get([fitness(key, population) for key in keys]))
    return lambda: np.mean([np.asarray(fitness(key, population)) for key in keys])


def open_es(library, *, members=256, dim=100_000, generations=ES_GENERATIONS):
    """Run OpenES on a sphere; the result is the mean loss of the last generation."""
    import optax

    x0 = jnp.zeros(dim)
    if library == "ours":
        strategy = el.OpenES(pop_size=members, sigma=0.1, learning_rate=0.01)
        problem = el.FunctionProblem(sphere, x0, direction="minimize")
        return lambda: el.evolve(strategy, problem, generations=generations).history["mean"][-1]

    from evosax.algorithms import Open_ES

    es = Open_ES(members, x0, optimizer=optax.adam(0.01), std_schedule=optax.constant_schedule(0.1))

    def generation(state, key):
        ask_key, tell_key = jax.random.split(key)
        population, state = es.ask(ask_key, state, es.default_params)
        if library == "sharded":
            population = jax.lax.with_sharding_constraint(population, sharding("members"))
        losses = jax.vmap(sphere)(population)
        return es.tell(tell_key, population, losses, state, es.default_params)[0], losses.mean()

    @jax.jit
    def run(key):
        state = es.init(key, x0, es.default_params)
        return jax.lax.scan(generation, state, jax.random.split(key, generations))[1][-1]

    return lambda: run(jax.random.key(0))


def solve(library, *, seed):
    """Evolve until a policy averages 475 on 32 fresh episodes; the result is 32 more episodes."""
    if library == "ours":
        problem = el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes=(16,)))
        options = {"generations": 1000, "target": SOLVED, "seed": seed}
        return lambda: el.evolve(el.GA(pop_size=256), problem, **options).value

    import optax
    from evosax.algorithms import SimpleGA

    (problem, fitness), (_, validation) = evosax_cartpole(), evosax_cartpole(episodes=32)
    fitness = over_devices(fitness) if library == "sharded" else fitness
    fitness, validation = jax.jit(fitness), jax.jit(validation)

    def run():
        # A Python loop, as in evosax's README: a scan would compile the rollout once more.
        key, start_key = jax.random.split(jax.random.key(seed))
        population = jax.vmap(problem.sample)(jax.random.split(start_key, 256))
        ga = SimpleGA(256, jax.tree.map(lambda x: x[0], population), optax.constant_schedule(0.1))
        ga.elite_ratio, params = 0.2, ga.default_params.replace(crossover_rate=0.5)
        state = ga.init(key, population, -fitness(key, population), params)
        for generation in range(2, 1000):
            key, ask_key, eval_key, test_key = jax.random.split(key, 4)
            population, state = ga.ask(ask_key, state, params)
            returns = fitness(eval_key, population)
            state, _ = ga.tell(key, population, -returns, state, params)
            if generation % 10 == 0:
                row = int(np.argmax(returns))
                best = jax.tree.map(lambda x, i=row: np.asarray(x)[i : i + 1], population)
                if np.asarray(validation(test_key, best))[0] >= SOLVED:
                    return np.asarray(validation(key, best))[0]
        raise RuntimeError("evosax did not solve CartPole")

    return run


# name: (workload, how many scorings or generations one call holds)
WORKLOADS = {
    "random": (partial(score, members=1024, balanced=False), 8),
    "full": (partial(score, members=1024, balanced=True), 8),
    "openes": (open_es, ES_GENERATIONS),
    "openes-long": (partial(open_es, generations=2000), 2000),
    "openes-4096": (partial(open_es, members=4096, generations=200), 200),
    "random-65k": (partial(score, members=65_536, balanced=False), 8),
    "random-10k": (partial(score, members=10_240, balanced=False), 8),
    "full-10k": (partial(score, members=10_240, balanced=True), 8),
    "full-65k": (partial(score, members=65_536, balanced=True), 8),
    "queued-65k": (partial(score, members=65_536, balanced=True, is_queued=True), 8),
    "random-100k": (partial(score, members=102_400, balanced=False), 8),
    "full-100k": (partial(score, members=102_400, balanced=True), 8),
}
