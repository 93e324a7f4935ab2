"""Training an agent until it solves its task, for `new_process.py`. See `workloads.py`.

Both libraries run OpenES with the same settings, which were chosen on seeds from 1,000. Each stops
when its policy reaches the threshold on fresh episodes. We test that by our default validation, and
evosax every ten generations.
"""

from functools import partial

import jax
import jax.numpy as jnp
import optax
from workloads import evosax_fitness, over_devices, sharding

import evojax_lab as el

MEMBERS = 256
SIGMA = 0.1
LEARNING_RATE = 0.02
CHECK_EVERY = 10
CHECK_EPISODES = 32
MAX_GENERATIONS = 200
# Gymnasium's reward threshold, and the number of actions
TASKS = {"CartPole-v1": (475, 2), "Acrobot-v1": (-100, 3)}


def ours(env, width, seed):
    threshold, _ = TASKS[env]
    problem = el.GymnaxProblem(env, el.MLP((width, width)), episodes=1)
    strategy = el.OpenES(pop_size=MEMBERS, sigma=SIGMA, learning_rate=LEARNING_RATE)
    result = el.evolve(strategy, problem, generations=MAX_GENERATIONS, target=threshold, seed=seed)
    if result.stop_reason != "target":
        raise RuntimeError(f"We did not solve {env}")
    return result.value


def with_fixed_types(tree):
    """A Python number has a weak type, and a program compiles again if that turns strong."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), tree)


def with_evosax(env, width, seed, is_sharded):
    from evosax.algorithms import Open_ES
    from evosax.problems import MLP

    threshold, actions = TASKS[env]
    policy = MLP(
        layer_sizes=(width, width, actions),
        kernel_init=jax.nn.initializers.lecun_normal(),
        output_fn=lambda x, key: jnp.argmax(x),
    )
    problem, fitness = evosax_fitness(env, policy)
    _, tested = evosax_fitness(env, policy, CHECK_EPISODES)
    if is_sharded:
        fitness = over_devices(fitness)
    key, start_key = jax.random.split(jax.random.key(seed))
    start = jax.jit(problem.sample)(start_key)
    es = Open_ES(MEMBERS, start, optimizer=optax.adam(LEARNING_RATE), std_schedule=lambda _: SIGMA)

    def generation(state, key):
        ask_key, score_key, tell_key = jax.random.split(key, 3)
        population, state = es.ask(ask_key, state, es.default_params)
        losses = -fitness(score_key, population)
        return es.tell(tell_key, population, losses, state, es.default_params)[0], None

    @partial(jax.jit, out_shardings=sharding(None))
    def advance(state, key):
        key, search_key, test_key = jax.random.split(key, 3)
        state, _ = jax.lax.scan(generation, state, jax.random.split(search_key, CHECK_EVERY))
        mean = jax.tree.map(lambda x: x[None], es.get_mean(state))
        return with_fixed_types(state), key, tested(test_key, mean)[0]

    state = with_fixed_types(es.init(key, start, es.default_params))
    state, key = jax.device_put((state, key), sharding(None))
    for _ in range(MAX_GENERATIONS // CHECK_EVERY):
        state, key, value = advance(state, key)
        if value >= threshold:
            return value
    raise RuntimeError(f"evosax did not solve {env}")


def train(library, *, env, width, seed):
    """The result is the policy's mean return in its last test."""
    if library == "ours":
        return partial(ours, env, width, seed)
    return partial(with_evosax, env, width, seed, library == "sharded")


WORKLOADS = {
    f"{env.removesuffix('-v1')}, {width} units": partial(train, env=env, width=width)
    for env in TASKS
    for width in (16, 64, 256)
}
