"""CartPole as an outsider would write it, from the public API, beside the same task in gymnax."""

import jax
import jax.numpy as jnp
from workloads import cartpole_weights, scoring

import evojax_lab as el

NETWORK = el.MLP(hidden_sizes=(16,))


def start(key):
    return jax.random.uniform(key, (4,), minval=-0.05, maxval=0.05)


def push(state, action):
    """Return the next state, and whether the pole has fallen (Barto et al. 1983)."""
    _, speed, angle, spin = state
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    pull = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
    swing = (9.8 * sin - cos * pull) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    state = state + 0.02 * jnp.stack([speed, pull - 0.05 * swing * cos / 1.1, spin, swing])
    return state, (abs(state[0]) > 2.4) | (abs(state[2]) > jnp.pi / 15)


class CartPole(el.Environment):
    action_space, max_steps = el.Discrete(2), 500

    def reset(self, key):
        state = start(key)
        return state, state

    def step(self, key, state, action):
        state, has_fallen = push(state, action)
        return state, state, 1.0, has_fallen


class Balancing(el.Problem):
    direction, stochastic = "maximize", True
    policy = el.Policy(NETWORK, el.Box(-jnp.inf, jnp.inf, (4,)), el.Discrete(2))

    def init(self, key):
        return self.policy.init(key)

    def score(self, key, params, stats):
        def step(episode):
            steps, state, _ = episode
            return steps + 1, *push(state, self.policy.step(params, stats, None, state)[1])

        steps, *_ = el.rollout(lambda x: (x[0] < 500) & ~x[2], step, (0, start(key), False))
        return el.Evaluation(steps)


PROBLEMS = {
    "ours": lambda: el.GymnaxProblem("CartPole-v1", NETWORK),
    "own-environment": lambda: el.EnvironmentProblem(CartPole(), NETWORK),
    "own-problem": Balancing,
}


def own(library):
    """Score 1,024 full-length episodes; the target is within 1.2 times the time of gymnax's."""
    return scoring("ours", PROBLEMS[library](), None, cartpole_weights(1024, balanced=True))


WORKLOADS = {"own": (own, 8)}
