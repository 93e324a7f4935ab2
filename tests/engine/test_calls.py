import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el

GA = el.GA(pop_size=6)


def counted(stochastic=False):
    calls = []

    def bowl(x, seed=None):
        calls.append(x)
        return x @ x + (np.random.default_rng(seed).normal() if stochastic else 0)

    return el.HostProblem(bowl, [1.0, 1.0], direction="minimize", stochastic=stochastic), calls


class Frugal(el.StrategyWrapper):
    """Has the first row scored, and then the next two."""

    def traits(self):
        return dataclasses.replace(super().traits(), chooses_rows=True)

    def to_score(self, state, population, scores):
        return jnp.arange(len(population)) < jnp.where(scores.is_scored[0], 3, 1)


FRUGAL = Frugal(el.SimpleES(pop_size=6))


@pytest.mark.parametrize("stochastic", [False, True])
def test_max_calls_caps_every_call(stochastic):
    for cap in 120, 133:
        problem, calls = counted(stochastic)
        result = el.evolve(GA, problem, max_calls=cap)
        assert 0.75 * cap <= result.calls == len(calls) <= cap
        assert result.stop_reason == "calls" and result.evaluations >= cap / 2
    with pytest.raises(ValueError, match="max_calls=5 is less than"):
        el.evolve(GA, problem, max_calls=5)
    assert len(calls) == result.calls


def test_compiled_calls_are_counted():
    calls = []

    def noisy(x, key):
        jax.debug.callback(calls.append, x)
        return x @ x + jax.random.normal(key)

    problem = el.FunctionProblem(noisy, [1, 1], direction="minimize", stochastic=True)
    result = el.evolve(GA, problem, max_calls=400, devices=1)
    jax.effects_barrier()
    assert 300 <= result.calls == len(calls) <= 400


def test_only_the_chosen_rows_are_scored_and_counted(tmp_path):
    problem, calls = counted()
    whole = el.evolve(FRUGAL, problem, max_evaluations=50)
    assert whole.history["evaluations"].tolist() == [*range(3, 50, 3), 50]
    assert (whole.evaluations, whole.calls, len(calls)) == (50, 51, 51)
    assert not whole.history["failed"].any() and whole.value == min(x @ x for x in calls)

    # The first budget cuts a generation short, which the second completes.
    problem, calls = counted()
    el.evolve(FRUGAL, problem, max_evaluations=20, checkpoint_dir=tmp_path)
    resumed = el.evolve(FRUGAL, problem, max_evaluations=50, checkpoint_dir=tmp_path)
    np.testing.assert_equal(resumed.history, whole.history)
    assert resumed.calls == len(calls) <= 54


@pytest.mark.slow
def test_a_compiled_problem_scores_only_the_chosen_rows():
    calls = []

    def bowl(x):
        jax.debug.callback(calls.append, x)
        return x @ x

    problem = el.FunctionProblem(bowl, [1, 1], direction="minimize")
    (result,) = el.sweep(FRUGAL, problem, seeds=1, max_calls=50)
    jax.effects_barrier()
    assert result.calls == len(calls) == 50 and isinstance(result.solution.params, jax.Array)
