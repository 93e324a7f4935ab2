import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el

X0 = {"a": el.Integer(0, 9), "b": el.Choice([1, 2, 4]), "c": el.Permutation(3)}
POINTS = set(itertools.product(range(10), [1, 2, 4], itertools.permutations(range(3))))


def needle(x, xp=np):
    """All slopes lead away from the best point."""
    value = x["a"] + x["b"] + x["c"][0]
    return xp.where((value == 15) & (x["c"][1] == 1), -1.0, value)


def test_a_search_that_has_converged_is_shown_the_rest_and_ends(tmp_path):
    calls = []

    def fn(x):
        calls.append((x["a"], x["b"], tuple(x["c"])))
        return needle(x)

    problem, strategy = el.HostProblem(fn, X0, direction="minimize"), el.CMAES()
    result = el.evolve(strategy, problem, target=-2, checkpoint_dir=tmp_path)
    assert (result.stop_reason, result.value) == ("exhausted", -1)
    assert set(calls) == POINTS and len(calls) == len(POINTS) == result.calls
    again = el.evolve(strategy, problem, target=-2, checkpoint_dir=tmp_path)
    assert (again.stop_reason, again.generations) == ("exhausted", result.generations)


def test_each_run_of_a_sweep_ends_with_its_own_last_point():
    problem = el.FunctionProblem(lambda x: needle(x, jnp), X0, direction="minimize")
    results = el.sweep(el.SimpleES(pop_size=8), problem, seeds=3, generations=10_000)
    assert {(x.stop_reason, x.value) for x in results} == {("exhausted", -1)}
    assert len({x.generations for x in results}) > 1


@pytest.mark.slow
def test_noise_never_uses_a_space_up():
    problem = el.HostProblem(
        lambda x, seed: x + seed % 2, el.Integer(0, 1), direction="minimize", stochastic=True
    )
    result = el.evolve(el.GA(pop_size=4), problem, generations=20, repeats=2)
    assert result.stop_reason == "generations"


@pytest.mark.slow
def test_the_front_of_a_space_that_is_used_up_is_whole():
    def fn(x):
        return x % 16, 15 - x % 16 + (x // 16 != x % 16)

    problem = el.HostProblem(fn, el.Integer(0, 255), direction=("minimize", "minimize"))
    result = el.evolve(el.NSGA2(pop_size=20), problem, generations=10_000)
    assert result.stop_reason == "exhausted"
    assert sorted(result.elites.params) == list(range(0, 256, 17))
