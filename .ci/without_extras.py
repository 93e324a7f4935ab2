"""What `wheel` runs: each kind of part that a user writes or saves, with no extra installed."""

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, struct
from gymnax.environments import environment, spaces

import evojax_lab as el


class NoisyBowl(el.Problem):
    direction = "minimize"
    stochastic = True

    def init(self, key):
        return {"w": jax.random.normal(key, (3,))}

    def score(self, key, params, stats):
        noise = 0.1 * jax.random.normal(key, (3,))
        return el.Evaluation(jnp.sum((params["w"] + noise) ** 2))


class Outbid(NoisyBowl):
    direction = "maximize"
    stochastic = False

    def score_together(self, key, params, stats):
        bids = jnp.tanh(params["w"][:, 0])
        return el.Evaluation(jnp.mean(bids[:, None] > bids, axis=1))

    def score(self, key, params, stats):
        return el.Evaluation(jnp.mean(jnp.tanh(params["w"][0]) > jnp.linspace(-1, 1, 100)))


class InNumPy(el.Scorer):
    def __call__(self, key, members, stats):
        return el.Evaluation(np.sum((members.params()["w"] - 1) ** 2, axis=1))


class Outside(NoisyBowl):
    stochastic = False

    def scorer(self):
        return InNumPy()


class LeastCost(el.Problem):
    direction = "minimize"
    stochastic = True
    policy = el.Policy(el.MLP(), el.Box(-9, 9, (2,)), el.Box(-1, 1, (1,)))

    def init(self, key):
        return self.policy.init(key)

    def score(self, key, params, stats):
        def step(episode):
            steps, state, carry, cost = episode
            carry, action = self.policy.step(params, stats, carry, state)
            state = state + 0.1 * jnp.array([state[1], 2 * action[0]])
            return steps + 1, state, carry, cost + jnp.sum(state**2)

        state = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        start = 0, state, self.policy.initial_carry(), 0.0
        *_, cost = el.rollout(lambda episode: episode[0] < 40, step, start)
        return el.Evaluation(cost)


def check_problems():
    assert el.evolve(el.GA(), NoisyBowl(), generations=30).value < 0.1
    assert el.evolve(el.OpenES(), Outbid(), generations=60).value > 0.9
    assert el.evolve(el.GA(), Outside(), generations=30).value < 0.01
    el.evolve(el.OpenES(), LeastCost(), generations=50).save("pilot")
    assert el.load("pilot")([1.0, 0.0]) < 0


class Gated(nn.Module):
    out_features: int | None = None

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.out_features)(nn.Dense(8)(x) * nn.sigmoid(nn.Dense(8)(x)))


@struct.dataclass
class Position(environment.EnvState):
    x: jax.Array


class Homing(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=20)

    def reset_env(self, key, params):
        x = jax.random.uniform(key, (2,), minval=-1, maxval=1)
        return x, Position(time=0, x=x)

    def step_env(self, key, state, action, params):
        x = state.x + 0.2 * action
        return x, Position(time=state.time + 1, x=x), -jnp.sum(x**2), False, {}

    def action_space(self, params):
        return spaces.Box(-1, 1, (2,))


def check_networks_and_environments():
    problem = el.GymnaxProblem(Homing(), Gated(), episodes=4)
    assert el.evolve(el.OpenES(), problem, generations=50).value > -2

    model = el.from_nnx(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    problem = el.SupervisedProblem(model, [1, 2], [2, 4], loss="mse")
    assert el.evolve(el.OpenES(), problem, generations=200, show_progress=True).value < 0.1

    problem = el.GymnasiumProblem("CartPole-v1", el.MLP(), max_steps=20)
    assert el.evolve(el.GA(), problem, generations=3, repeats=2).value == 20


class HillClimber(el.Strategy):
    pop_size: int = 16
    sigma: float = 0.1

    def init(self, key, space):
        return key, space.x0

    def ask(self, state):
        key, center = state
        key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, (self.pop_size, len(center)))
        return center + self.sigma * noise, (key, center)

    def tell(self, state, population, scores):
        return state[0], population[jnp.argmax(scores.fitness)]

    def recommend(self, state):
        return state[1]


class Impatient(el.StrategyWrapper):
    patience: int = 20

    def init(self, key, space):
        return self.inner.init(key, space), -jnp.inf, 0

    def inner_state(self, state):
        return state[0]

    def ask(self, state):
        population, inner = self.inner.ask(state[0])
        return population, (inner, *state[1:])

    def tell(self, state, population, scores):
        inner, best, waited = state
        top = scores.fitness.max()
        waited = jnp.where(top > best, 0, waited + 1)
        return self.inner.tell(inner, population, scores), jnp.maximum(top, best), waited

    def converged(self, state):
        return super().converged(state) | (state[2] >= self.patience)


def check_strategies():
    el.testing.check_strategy(HillClimber())
    problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    assert el.evolve(HillClimber(), problem, generations=50).value < 0.01
    restarts = el.IPOP(factor=1)
    result = el.evolve(Impatient(HillClimber()), problem, generations=200, restarts=restarts)
    assert result.history["restarts"][-1] > 1


def check_a_saved_agent_in_gymnasium():
    problem = el.GymnaxProblem("CartPole-v1", el.MLP(hidden_sizes=(16,)))
    el.evolve(el.GA(pop_size=256), problem, generations=100, target=500).save("agent")
    agent = el.load("agent")
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    carry = agent.initial_carry()
    for _ in range(201):
        carry, action = agent.step(carry, observation)
        observation, _, has_fallen, *_ = env.step(action)
        assert not has_fallen


if __name__ == "__main__":
    check_problems()
    check_networks_and_environments()
    check_strategies()
    check_a_saved_agent_in_gymnasium()
