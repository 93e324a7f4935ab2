"""Scoring policies of ordinary size on full-length episodes, for `speed.py`. See `workloads.py`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from workloads import evosax_fitness, scoring

import evojax_lab as el

MEMBERS = 256
KEYS = 2  # that each timed call scores the population on
WIDTHS = 16, 24, 32, 48, 64, 100, 128, 256
POPULATIONS = 16, 64, 1024, 4096


def random_weights(problem, members):
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: 0.1 * rng.standard_normal((members, *x.shape), np.float32),
        jax.eval_shape(problem.init, jax.random.key(0)),
    )


def two_layers(library, *, env, width, episodes, members=MEMBERS):
    """Score two tanh layers on a task that never ends early; the result is the mean return."""
    problem = el.GymnaxProblem(env, el.MLP((width, width)), episodes=episodes)

    def peer():
        from evosax.problems import MLP

        limit = problem.env.action_space(problem.env_params).high
        sizes = width, width, problem.network.out_features
        policy = MLP(layer_sizes=sizes, output_fn=lambda x, key: limit * jnp.tanh(x))
        return evosax_fitness(env, policy, episodes)[1]

    return scoring(library, problem, peer, random_weights(problem, members), num_keys=KEYS)


def beside_a_scan(library, *, env, network):
    """Score 200 steps, as ours or as a `vmap` of a `scan`; the result is the mean return."""
    problem = el.GymnaxProblem(env, network, max_steps=200)
    simulator, policy = problem.env, problem.policy

    def episode(key, params):
        def step(carry, key):
            observation, state, memory = carry
            memory, action = policy.step(params, None, memory, observation)
            observation, state, reward, *_ = simulator.step(key, state, action, problem.env_params)
            return (observation, state, memory), reward

        (key,) = jax.random.split(key, 1)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(problem.max_steps + 1))
        first = *simulator.reset(keys[0], problem.env_params), policy.initial_carry()
        return jax.lax.scan(step, first, keys[1:])[1].sum()

    def peer():
        return jax.vmap(episode, (None, 0))

    return scoring(library, problem, peer, random_weights(problem, MEMBERS), num_keys=KEYS)


def _named(env, width, episodes, members=MEMBERS):
    title = f"{env.partition('-')[0]}, {width} units"
    if episodes > 1:
        title += f", {episodes} episodes"
    if members != MEMBERS:
        title += f", {members:,} members"
    work = partial(two_layers, env=env, width=width, episodes=episodes, members=members)
    return title, (work, KEYS)


# The layouts were tuned on Pendulum, and Reacher shows whether that carries over.
LAYERS = dict(
    _named("Pendulum-v1", width, episodes) for episodes in (1, 8) for width in (32, 64, 128, 256)
)
SIZES = dict(_named("Reacher-misc", width, episodes) for episodes in (1, 4) for width in WIDTHS)
OTHER_SIZES = dict(
    [
        *(_named("Reacher-misc", width, episodes) for episodes in (1, 4) for width in (8, 512)),
        *(_named("Reacher-misc", 64, 1, members) for members in POPULATIONS),
    ]
)
OTHER_NETWORKS = {
    name: (partial(beside_a_scan, env=env, network=network), KEYS)
    for name, env, network in [
        ("GRU of 32, Pendulum", "Pendulum-v1", el.GRU(32)),
        ("GRU of 64, Pendulum", "Pendulum-v1", el.GRU(64)),
        ("LSTM of 32, Pendulum", "Pendulum-v1", el.LSTM(32)),
        ("LSTM of 64, Pendulum", "Pendulum-v1", el.LSTM(64)),
        ("CNN(), Freeway", "Freeway-MinAtar", el.CNN()),
        ("CNN of 16 filters and 32 units, Freeway", "Freeway-MinAtar", el.CNN(16, 3, 1, 32)),
    ]
}
WORKLOADS = LAYERS | SIZES | OTHER_SIZES | OTHER_NETWORKS
