"""The last population of a run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el


def bowl(x):
    return ((x - 0.3) ** 2).sum()


def compiled(**options):
    return el.FunctionProblem(bowl, [1, 1, 1], direction="minimize", **options)


@pytest.mark.parametrize(
    ("strategy", "problem"),
    [
        (el.GA(pop_size=12, sigma=2.0), compiled(bounds=(-1, 1), behavior=jnp.tanh)),
        (el.OpenES(pop_size=12), compiled()),
        (el.CMAES(pop_size=12), el.HostProblem(bowl, [1.0, 1, 1], direction="minimize")),
    ],
)
def test_it_is_what_the_last_generation_scored(strategy, problem):
    result = el.evolve(strategy, problem, generations=7)
    members, history = result.population, result.history
    assert len(members) == 12
    np.testing.assert_allclose(members.value, [bowl(x) for x in members.params], rtol=1e-5)
    np.testing.assert_allclose(members.value.min(), history["best"][-1], rtol=1e-6)
    np.testing.assert_allclose(members.value.mean(), history["mean"][-1], rtol=1e-5)
    if members.behavior is not None:
        np.testing.assert_allclose(members.behavior, np.tanh(members.params), atol=1e-6)
        assert np.abs(members.params).max() <= 1


def test_a_failure_is_nan_and_variables_have_their_types():
    x0 = {"n": el.Integer(1, 4), "kind": el.Choice(["a", "b"])}
    problem = el.HostProblem(
        lambda x: np.nan if x["kind"] == "a" else x["n"], x0, direction="maximize"
    )
    with pytest.warns(Warning):
        members = el.evolve(el.GA(pop_size=16), problem, generations=1).population
    is_a = members.params["kind"] == "a"
    assert 0 < is_a.sum() < 16 and np.isnan(members.value[is_a]).all()
    assert members.value[~is_a].tolist() == members.params["n"][~is_a].tolist()


def test_rows_that_a_surrogate_did_not_score_are_left_out():
    problem = el.HostProblem(bowl, [1.0, 1.0], direction="minimize")
    result = el.evolve(el.SurrogateCMAES(pop_size=8), problem, generations=8)
    assert len(result.population) == np.diff(result.history["evaluations"])[-1] < 8


def test_a_finished_run_that_is_resumed_has_it_and_it_starts_another(tmp_path):
    strategy, options = el.OpenES(pop_size=12), {"generations": 7, "checkpoint_dir": tmp_path}
    first, again = (el.evolve(strategy, compiled(), **options).population for _ in range(2))
    np.testing.assert_array_equal(first.params, again.params)
    later = el.evolve(el.GA(pop_size=12), compiled(), generations=1, init=first)
    np.testing.assert_allclose(later.population.value, np.sort(first.value), rtol=1e-5)


def test_each_run_of_a_sweep_has_its_own():
    runs = el.sweep(el.OpenES(pop_size=12), compiled(), seeds=2, generations=7)
    means = [run.population.value.mean() for run in runs]
    np.testing.assert_allclose(means, [run.history["mean"][-1] for run in runs], rtol=1e-5)
    assert means[0] != means[1]


def test_infeasible_members_show_it_and_start_last():
    problem = compiled(constraints=lambda x: 1 - x[:1])
    members = el.evolve(el.GA(pop_size=12), problem, generations=1).population
    np.testing.assert_allclose(members.violation, np.maximum(1 - members.params[:, 0], 0))
    assert members.violation[np.argmin(members.value)] > 0 and len(members[:3].violation) == 3
    later = el.evolve(el.GA(pop_size=12), problem, generations=1, init=members).population
    np.testing.assert_array_equal(later.violation, np.sort(members.violation))


def test_an_optimizer_has_its_last_whole_generation_even_across_a_restart():
    optimizer = el.Optimizer(
        el.CMAES(pop_size=4), [1.0, 1], direction="minimize", restarts=el.IPOP()
    )
    sizes = []
    while len(sizes) < 200 and 8 not in sizes:
        optimizer.tell(*optimizer.ask(1), 1.0)
        sizes.append(len(optimizer.result.population or ()))
    assert sorted(sizes) == sizes and set(sizes) == {0, 4, 8} and sizes.count(0) == 3


def test_a_healthy_run_has_no_nan_to_debug():
    with jax.debug_nans(True):
        assert len(el.evolve(el.GA(pop_size=6), compiled(), generations=2).population) == 6


def test_a_wrapper_with_elites_of_its_own_has_no_cells():
    class Narrow(el.StrategyWrapper):
        def elites(self, state):
            genomes, scores = super().elites(state)
            return genomes, scores._replace(behavior=scores.behavior[:, :1])

    inner = el.MAPElites(pop_size=8, archive=el.GridArchive(shape=(2, 2, 2), lower=-1, upper=1))
    elites = el.evolve(Narrow(inner=inner), compiled(behavior=jnp.tanh), generations=2).elites
    assert elites.cell is None and elites.behavior.shape[1] == 1


def test_a_large_one_is_not_kept():
    problem = el.FunctionProblem(bowl, np.ones(2**14 + 1), direction="minimize")
    assert el.evolve(el.OpenES(pop_size=64), problem, generations=1).population is None
