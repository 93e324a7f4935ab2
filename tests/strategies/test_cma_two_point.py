import pathlib
import shutil

import cma
import numpy as np
import pytest

import evojax_lab as el
from evojax_lab.io import older_files
from evojax_lab.strategies.operators.told import Samples
from tests.helpers import DIM, KEY, gaussian

POP = 21
FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "checkpoint-v2-cma"
PAIRED = el.SepCMAES(pop_size=POP, step_size="two_point")


def after_a_step(strategy):
    population, state = strategy.ask(strategy.init(KEY, np.zeros(DIM)))
    return strategy.ask(strategy.tell(state, population, gaussian(POP)))


@pytest.mark.parametrize("kind", [el.CMAES, el.SepCMAES])
def test_the_pair_lies_on_the_last_shift_and_moves_sigma_as_pycmas(kind):
    es = kind(pop_size=POP, step_size="two_point")
    state, means = es.init(KEY, np.zeros(DIM)), [np.zeros(DIM)]
    peer = cma.sigma_adaptation.CMAAdaptSigmaTPA(DIM, popsize=POP).initialize()
    options = cma.CMAEvolutionStrategy(np.zeros(DIM), 1, {"verbose": -9, "seed": 1})
    for generation in range(6):
        population, state = es.ask(state)
        fitness, pair, change = gaussian(POP, seed=generation), state.model.two_point, 0
        if generation:
            shift, (ahead, behind) = means[-1] - means[-2], np.asarray(population[:2]) - means[-1]
            np.testing.assert_allclose(ahead, -behind, atol=1e-5)
            unit = shift / np.linalg.norm(shift)
            np.testing.assert_allclose(ahead / np.linalg.norm(ahead), unit, atol=1e-5)
            change = np.log(peer.update2(options, -fitness))
        samples = Samples(population, population, fitness)
        assert pair.updated(pair.shift, samples, 0)[1] == pytest.approx(change, abs=1e-6)
        state = es.tell(state, population, fitness)
        means.append(np.asarray(state.mean))
    assert state.model.two_point.lead == pytest.approx(peer.s, abs=1e-6)


def test_the_pair_is_found_in_any_order():
    (population, state), fitness = after_a_step(PAIRED), gaussian(POP, seed=1)
    order = np.random.default_rng(0).permutation(POP)
    expected = PAIRED.tell(state, population, fitness)
    told = PAIRED.tell(state, population[order], fitness[order])
    assert told.model.two_point.lead == expected.model.two_point.lead != 0
    np.testing.assert_allclose(told.sigma, expected.sigma, rtol=1e-6)


def test_without_its_pair_a_generation_adapts_cumulatively():
    (population, state), fitness = after_a_step(PAIRED), gaussian(POP, seed=1)
    population = population.at[:2].set(state.mean + state.sigma * gaussian(2, DIM, seed=2))
    plain = state._replace(model=state.model._replace(two_point=None))
    expected = PAIRED.tell(plain, population, fitness).sigma
    np.testing.assert_allclose(PAIRED.tell(state, population, fitness).sigma, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("dim", "pop_size", "has_pair"), [(299, None, False), (300, None, True), (300, 3, False)]
)
def test_auto_takes_two_points_where_pycma_does(dim, pop_size, has_pair):
    model = el.SepCMAES(pop_size=pop_size).init(KEY, np.zeros(dim)).model
    assert (model.two_point is not None) == has_pair
    assert cma.evolution_strategy.TPA_dimension == 300


def test_a_wrong_step_size_is_refused():
    with pytest.raises(ValueError, match="two_point"):
        el.CMAES(step_size="two-point")
    with pytest.raises(ValueError, match="pop_size of at least 4, got 3"):
        el.CMAES(pop_size=3, step_size="two_point")


def test_a_released_checkpoint_goes_on_cumulatively_and_a_new_run_gets_further(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)  # Its run is in generation 3.
    problem = el.FunctionProblem(el.functions.sphere, np.ones(300), direction="minimize")
    for generations in 5, 200:
        resumed = el.evolve(
            el.SepCMAES(), problem, generations=generations, checkpoint_dir=tmp_path
        )
    old = el.evolve(el.SepCMAES(step_size="cumulative"), problem, generations=200)
    np.testing.assert_allclose(resumed.history["sigma"][:9], old.history["sigma"][:9], rtol=1e-5)
    assert el.evolve(el.SepCMAES(), problem, generations=200).value < 0.7 * resumed.value


def test_version_2_changes_only_the_default_step_size():
    wrapped, paired = older_files.strategies_as_they_began(
        [el.NoveltySearch(el.CMAES()), PAIRED], 2
    )
    assert wrapped.inner.step_size == "cumulative" and wrapped.inner.is_default("sigma")
    assert paired is PAIRED
