"""Large networks and other environments, for `speed.py`. See `workloads.py`."""

import time
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from workloads import evosax_fitness, scoring, sharding

import evojax_lab as el
from evojax_lab.experiments import datasets

MEMBERS, BATCH, GOAL = 256, 128, 0.88
NETWORK = el.MLP(hidden_sizes=(256,), activation="relu", out_features=10)
LARGE = NETWORK.clone(hidden_sizes=(1280,))
# On seeds from 1,000, low-rank and full noise both reach the goal in about 200 generations here.
SIGMA, RATE = 0.01, 0.005
CHECK_EVERY = 10


def classification(x, y, network=NETWORK):
    return el.SupervisedProblem(network, x, y, loss="cross_entropy", batch_size=BATCH)


def low_rank_es(members=MEMBERS):
    return el.LowRankES(pop_size=members, sigma=SIGMA, learning_rate=RATE)


def evosax_open_es(library, x, y):
    """Return `start(key) -> state`, `advance(state, key) -> (state, mean loss)` and the weights."""
    from evosax.algorithms import Open_ES

    x, y = jax.device_put((x, y), sharding(None))
    es = Open_ES(
        MEMBERS,
        NETWORK.init(jax.random.key(0), x[0]),
        optimizer=optax.adam(RATE),
        std_schedule=optax.constant_schedule(SIGMA),
    )

    def loss(params, x, y):
        logits = jax.vmap(NETWORK.apply, (None, 0))(params, x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def generation(x, y, state, key):
        ask_key, batch_key, tell_key = jax.random.split(key, 3)
        population, state = es.ask(ask_key, state, es.default_params)
        if library == "sharded":
            population = jax.lax.with_sharding_constraint(population, sharding("members"))
        rows = jax.random.randint(batch_key, (BATCH,), 0, len(x))
        losses = jax.vmap(loss, (0, None, None))(population, x[rows], y[rows])
        return es.tell(tell_key, population, losses, state, es.default_params)[0], losses.mean()

    @jax.jit
    def start(key):
        return es.init(key, NETWORK.init(key, np.zeros((28, 28))), es.default_params)

    @jax.jit
    def advance(x, y, state, key):
        keys = jax.random.split(key, CHECK_EVERY)
        state, losses = jax.lax.scan(partial(generation, x, y), state, keys)
        return state, losses[-1]

    return start, partial(advance, x, y), es.get_mean


def generations(library, *, count):
    """Run on MNIST from the start; the result is the mean loss of the tenth generation."""
    (x, y), _ = datasets.mnist()
    if library == "ours":
        problem = classification(x, y)
        run = partial(el.evolve, low_rank_es(), problem, generations=count)
        return lambda: run().history["mean"][CHECK_EVERY - 1]
    start, advance, _ = evosax_open_es(library, x, y)

    def run():
        state, losses = jax.device_put(start(jax.random.key(0)), sharding(None)), []
        for key in jax.random.split(jax.random.key(1), count // CHECK_EVERY):
            state, loss = advance(state, key)
            losses.append(loss)
        return jax.block_until_ready(losses)[0]

    return run


def to_accuracy(library, seed):
    """Return the seconds to the goal on held-out images, once compiled, and the generations."""
    (x, y), held_out = datasets.mnist()
    problem = classification(x, y)

    @jax.jit
    def accuracy(params, x, y):
        return (jax.vmap(NETWORK.apply, (None, 0))(params, x).argmax(axis=1) == jnp.ravel(y)).mean()

    held_out = jax.device_put(held_out)

    def ours(limit):
        def is_there(result):
            return bool(accuracy(result.solution.params, *held_out) >= GOAL)

        options = {"generations": limit, "seed": seed, "callback": is_there}
        return el.evolve(low_rank_es(), problem, **options).generations

    def theirs(limit):
        key, start_key = jax.random.split(jax.random.key(seed))
        state = jax.device_put(start(start_key), sharding(None))
        for done in range(CHECK_EVERY, limit + 1, CHECK_EVERY):
            state, _ = advance(state, jax.random.fold_in(key, done))
            if accuracy(weights(state), *held_out) >= GOAL:
                break
        return done

    if library != "ours":
        start, advance, weights = evosax_open_es(library, x, y)
    run, limit = ours if library == "ours" else theirs, 5000
    run(CHECK_EVERY)
    began = time.perf_counter()
    if (spent := run(limit)) == limit:
        raise RuntimeError(f"{library} did not reach {GOAL} in {limit} generations")
    return time.perf_counter() - began, spent


def million_weights(library, *, count):
    """Run 4,096 members of a 784-1280-10 network; the result is the number of weights."""
    problem = classification(*datasets.mnist()[0], LARGE)
    return lambda: el.evolve(low_rank_es(4096), problem, generations=count).state.mean.size


class PlainCNN(nn.Module):
    """The recipe's network for Breakout on Flax's own operations, as evosax's users write it."""

    like: el.CNN

    @nn.compact
    def __call__(self, x, key):
        side = (self.like.pool_size,) * 2
        for size in self.like.channels:
            x = nn.max_pool(nn.relu(nn.Conv(size, (3, 3))(x)), side, side)
        x = x.ravel()
        for size in self.like.hidden_sizes:
            x = nn.relu(nn.Dense(size)(x))
        return jnp.argmax(nn.Dense(self.like.out_features)(x))


def control(library, *, env):
    """Score members with N(0, 1) weights on one episode each; the result is the mean return."""
    is_grid = env.endswith("MinAtar")
    network = el.experiments.get("breakout-cnn").problem.network if is_grid else el.MLP((16,))
    problem, rng = el.GymnaxProblem(env, network), np.random.default_rng(0)
    weights = jax.tree.map(
        lambda x: rng.standard_normal((MEMBERS, *x.shape), np.float32),
        jax.eval_shape(problem.init, jax.random.key(0)),
    )

    def peer():
        from evosax.problems import MLP

        def act(x, key):
            return jnp.argmax(x)

        sizes = 16, problem.network.out_features
        policy = PlainCNN(network) if is_grid else MLP(layer_sizes=sizes, output_fn=act)
        return evosax_fitness(env, policy)[1]

    return scoring(library, problem, peer, weights)


WORKLOADS = {
    "low-rank": (partial(generations, count=30), 30),
    "million": (partial(million_weights, count=10), 10),
    "acrobot": (partial(control, env="Acrobot-v1"), 8),
    "breakout": (partial(control, env="Breakout-MinAtar"), 8),
}
