"""A user's own strategy and environment, and what is said of the usual slips in them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct
from gymnax.environments import environment, spaces

import evojax_lab as el
from tests.helpers import DIM, KEY, Landscape


class Climber(el.Strategy):
    pop_size: int = 4

    def init(self, key, space):
        return {"mean": space.x0, "step": 1.0}

    def ask(self, state):
        return state["mean"] + state["step"] * jnp.eye(self.pop_size, len(state["mean"])), state

    def tell(self, state, population, scores):
        return {"mean": population[jnp.argmax(scores.fitness)], "step": 0.9 * state["step"]}

    def recommend(self, state):
        return state["mean"]


class Swapped(Climber):
    def ask(self, state):
        return super().ask(state)[::-1]


class WholeStep(Climber):
    def init(self, key, space):
        return {"mean": space.x0, "step": 1}


class Weighted(Climber):
    def tell(self, state, population, scores):
        return state | {"mean": scores.fitness @ population / scores.fitness.sum()}


@pytest.mark.filterwarnings("ignore:Some values")
@pytest.mark.parametrize(
    ("strategy", "error", "message"),
    [
        (Swapped(), TypeError, r"Swapped.ask must return \(population, state\)"),
        (WholeStep(), TypeError, r"state\['step'\] changes from int32\[\] to float32"),
        (Weighted(), el.EvolutionError, "state of Weighted holds NaN"),
    ],
)
def test_slips_in_a_strategy(strategy, error, message):
    with pytest.raises(error, match=message):
        el.evolve(strategy, Landscape(bad_above=0.5), generations=100)


def test_a_metric_cannot_hide_the_historys_own():
    class Boastful(Climber):
        def metrics(self, state):
            return {"best": -1.0, "step": state["step"]}

    with pytest.warns(RuntimeWarning, match=r"\['best'\], so Boastful's"):
        history = el.evolve(Boastful(), Landscape(), generations=1).history
    assert (history["best"][0], history["step"][0]) == (DIM - 1, pytest.approx(0.9))


def test_a_metric_that_restarts_would_overwrite_is_dropped_with_a_warning():
    class Counting(Climber):
        def metrics(self, state):
            return {"pop_size": 99}

    with pytest.warns(RuntimeWarning, match=r"\['pop_size'\], so Counting's"):
        el.evolve(Counting(), Landscape(), generations=1, restarts=el.IPOP())


def test_a_strategy_of_several_objectives():
    class Summing(Climber):
        def fitness_shape(self, state):
            return (2,)

        def tell(self, state, population, scores):
            return state | {"mean": population[jnp.argmax(scores.fitness.sum(1))]}

    problem = el.FunctionProblem(
        lambda x: x * np.float32([1, -2]), [0, 0], direction=("maximize", "minimize")
    )
    np.testing.assert_array_equal(el.evolve(Summing(), problem, generations=3).value, [0, -6])
    with pytest.raises(ValueError, match="Climber optimises one objective"):
        el.evolve(Climber(), problem, generations=1)


@struct.dataclass
class State(environment.EnvState):
    x: jax.Array


class Line(environment.Environment):
    default_params = environment.EnvParams(max_steps_in_episode=3)

    def reset_env(self, key, params):
        return jnp.zeros(2), State(time=0, x=jnp.zeros(2))

    def action_space(self, params):
        return spaces.Box(-1, 1, (1,))


class NoInfo(Line):
    def step_env(self, key, state, action, params):
        return state.x, state, 0.0, False


class Growing(Line):
    def step_env(self, key, state, action, params):
        return state.x, state.replace(x=jnp.stack([action, action, action])), 0.0, False, {}


@pytest.mark.parametrize(
    ("env", "error", "message"),
    [
        (Line, TypeError, r"Pass an instance: Line\(\)"),
        (object(), TypeError, "use GymnasiumProblem"),
        (NoInfo(), ValueError, "NoInfo.step_env must return .* but gave 4 values"),
        (Growing(), ValueError, r"state\.x changes from shape \(2,\) to \(3, 1\)"),
    ],
)
def test_slips_in_an_environment(env, error, message):
    with pytest.raises(error, match=message):
        problem = el.GymnaxProblem(env, el.MLP(hidden_sizes=()))
        problem.score(KEY, problem.init(KEY), problem.init_stats())
