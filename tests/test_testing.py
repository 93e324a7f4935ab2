"""The checks that users get pass sound parts, and name the fault of each broken one."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import gaussian


class HillClimber(el.Strategy):
    pop_size: int = 16
    sigma: float = 0.1

    def init(self, key, space):
        return key, space.x0

    def ask(self, state):
        key, noise_key = jax.random.split(state[0])
        noise = jax.random.normal(noise_key, (self.pop_size, len(state[1])))
        return state[1] + self.sigma * noise, (key, state[1])

    def tell(self, state, population, scores):
        return state[0], population[jnp.argmax(scores.fitness)]

    def recommend(self, state):
        return state[1]


class Bowl(el.Problem):
    direction, stochastic = "minimize", False

    def init(self, key):
        return {"w": jnp.ones(3)}

    def score(self, key, params, stats):
        return el.Evaluation(jnp.sum(params["w"] ** 2))


def changed(base, **members):
    return type("Mine", (base,), members)()


def moving_to(mean):
    return {"tell": lambda self, state, x, scores: (state[0], mean(state[1], x, scores.fitness))}


def stored_noise(self, state, population, scores):
    noise = jax.random.normal(state[0], population.shape)
    return state[0], state[1] + 0.1 * noise[jnp.argmax(scores.fitness)]


def ask_storing_noise(self, state):
    key = jax.random.split(state[0])[0]
    return state[1] + 0.1 * jax.random.normal(key, (16, len(state[1]))), (key, state[1])


def weighted(mean, x, fitness):
    return mean + (fitness - fitness.mean()) @ (x - mean) / (1 + fitness.std())


def unbatchable(self, state):
    checked = jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct((10,), np.float32), state[1])
    return HillClimber.ask(self, (state[0], checked))


COUNT = itertools.count()
BROKEN_STRATEGIES = {
    "init or ask failed": {"ask": lambda self, state: (state[1][None] * float(state[1][0]), state)},
    "a member must be 10": {"genome": lambda self, state, row: row[:3]},
    "tell failed": moving_to(lambda mean, x, fitness: x[int(fitness.argmax())]),
    "changes shape or dtype": moving_to(lambda mean, x, fitness: x[:1]),
    "recommend must": {"recommend": lambda self, state: state[1][None]},
    "dict of scalars": {"metrics": lambda self, state: {"mean": state[1]}},
    "elites must": {"elites": lambda self, state: (np.zeros((2, 10)), el.Scores(np.zeros(3)))},
    "tied scores": moving_to(lambda mean, x, fitness: mean + fitness @ x / fitness.std()),
    "arithmetic on it": moving_to(weighted),
    "member that failed": moving_to(lambda mean, x, fitness: x[fitness.argmin()]),
    "failed whole": {"traits": lambda self: el.Traits(handles_failures=True)},
    "same noise again": {"ask": lambda self, state: (HillClimber.ask(self, state)[0], state)},
    "under vmap": {"ask": unbatchable},
    "agree with tell": {"tell_as_asked": lambda self, state, population, scores: state},
    "does not descend a bowl. ": moving_to(lambda mean, x, fitness: mean),
    "another order": {"ask": ask_storing_noise, "tell": stored_noise},
    "same key gave another": {
        "init": lambda self, key, space: (key, space.x0 + 1e-9 * next(COUNT))
    },
}


class LostInBounds(HillClimber):
    def init(self, key, space):
        return key, space.x0, jnp.array(space.lower is None)

    def ask(self, state):
        population, moved = super().ask(state)
        return population, (*moved, state[2])

    def tell(self, state, population, scores):
        return state[0], population[jnp.argmax(scores.fitness)] * state[2], state[2]


def test_a_sound_strategy_passes():
    el.testing.check_strategy(HillClimber())


@pytest.mark.parametrize("cause", [*BROKEN_STRATEGIES, "bowl with bounds"])
def test_a_broken_strategy_is_told_why(cause):
    members = BROKEN_STRATEGIES.get(cause)
    strategy = changed(HillClimber, **members) if members else LostInBounds()
    with pytest.raises(AssertionError, match=rf"^\w+: [^\n]*{cause}"):
        el.testing.check_strategy(strategy)


def test_a_float_that_decides_a_size_is_told_to_be_static():
    class Truncating(HillClimber):
        def tell(self, state, population, scores):
            return state[0], population[: int(self.sigma * self.pop_size)].mean(axis=0)

    with pytest.raises(AssertionError, match=r"el\.static"):
        el.testing.check_strategy(Truncating())


def test_an_encoding_of_ones_own_needs_a_space():
    moves = el.Encoding("a list of moves", like={"own moves": 0}, fix="Use Tabu.")
    with pytest.raises(ValueError, match=r"a list of moves.*space="):
        el.testing.check_strategy(changed(HillClimber, traits=lambda _: el.Traits(encoding=moves)))


def valued(fn):
    return {"score": lambda self, key, params, stats: el.Evaluation(fn(key, params["w"]))}


def batched(fn):
    return {"score_batch": lambda self, key, params, stats: el.Evaluation(fn(params["w"] ** 2))}


BROKEN_PROBLEMS = {
    "cannot be set up": {"direction": "down"},
    "other params": {"init": lambda self, key: {"w": jnp.ones(3) * next(COUNT)}},
    "leaves the bounds": {"bounds": (-0.5, 0.5)},
    "NaN or infinite": valued(lambda key, w: jnp.log(-w.sum())),
    "like those of init_stats": {
        "init_stats": lambda self: 0,
        "update_stats": lambda self, stats, observed: stats + 0.5,
    },
    "stochastic is False": valued(lambda key, w: jax.random.normal(key)),
    "stochastic is True": {"stochastic": True},
    "same key gave other": {"stochastic": True}
    | valued(lambda key, w: jax.random.normal(key) + next(COUNT)),
    "depends on the others": batched(lambda x: x.sum(axis=1) / x.sum()),
    "disagree": batched(lambda x: x.mean(axis=1)),
}


@pytest.mark.parametrize("cause", BROKEN_PROBLEMS)
def test_a_broken_problem_is_told_why(cause):
    with pytest.raises(AssertionError, match=rf"^Mine: [^\n]*{cause}"):
        el.testing.check_problem(changed(Bowl, **BROKEN_PROBLEMS[cause]))


def test_values_of_the_wrong_shape_and_a_host_function_that_is_noisy_in_secret():
    with pytest.raises(AssertionError, match="shape"):
        el.testing.check_problem(changed(Bowl, **valued(lambda key, w: w)))
    rng = np.random.default_rng(0)
    with pytest.raises(AssertionError, match="stochastic is False"):
        el.testing.check_problem(el.HostProblem(lambda x: rng.random(), [0], direction="minimize"))


SOUND_PROBLEMS = {
    "own": Bowl,
    "function": lambda: el.FunctionProblem(
        lambda x: (x.sum(), x[0]), [0, 1], direction=("minimize",) * 2, bounds=(0, 1), behavior=abs
    ),
    "host": lambda: el.HostProblem(lambda x: float(np.sum(x)), [0, 1], direction="minimize"),
    "data": lambda: el.SupervisedProblem(
        el.MLP((2,)), gaussian(9, 2), gaussian(9), loss="mse", batch_size=4
    ),
    "environment": lambda: el.GymnaxProblem(
        "Pendulum-v1", el.MLP((2,)), normalize_obs=True, max_steps=5
    ),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x == "environment")) for x in SOUND_PROBLEMS],
)
def test_a_sound_problem_passes(name):
    el.testing.check_problem(SOUND_PROBLEMS[name]())
