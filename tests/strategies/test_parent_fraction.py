"""Selection pressure in `CMAES`, `SepCMAES` and `SNES`."""

import jax
import numpy as np
import pytest
from cma.recombination_weights import RecombinationWeights

import evojax_lab as el
from evojax_lab.strategies.cma import Rates
from tests.helpers import DIM, KEY, Landscape, gaussian, is_finite

POP = 40
each_class = pytest.mark.parametrize("kind", [el.CMAES, el.SepCMAES, el.SNES])


def first_generation(strategy):
    """Return the members, the best first, and the mean that they lead to."""
    population, state = strategy.ask(strategy.init(KEY, np.zeros(DIM)))
    fitness = gaussian(POP)
    mean = strategy.tell(state, population, fitness).mean
    return np.asarray(population)[np.argsort(-fitness)], mean


@pytest.mark.parametrize("kind", [el.CMAES, el.SepCMAES])
@pytest.mark.parametrize(("fraction", "parents"), [(0.001, 1), (0.1, 4), (0.5, 20), (1, 40)])
def test_the_mean_is_that_of_so_many_parents_under_the_weights_of_pycma(kind, fraction, parents):
    members, mean = first_generation(kind(pop_size=POP, parent_fraction=fraction))
    weights = np.array(RecombinationWeights(2 * parents)[:parents])
    np.testing.assert_allclose(mean, weights @ members[:parents], atol=1e-5)


def test_snes_gives_its_utilities_to_the_parents():
    members, mean = first_generation(el.SNES(pop_size=POP, parent_fraction=0.1))
    weights = np.log(5 / np.arange(1, 5))
    expected = weights / weights.sum() @ members[:4] - members.mean(axis=0)
    np.testing.assert_allclose(mean, expected, atol=1e-5)


def test_only_the_worse_half_shrinks_the_covariance():
    _, bad = Rates.of(DIM, POP, active=True, parent_fraction=0.1).weights
    assert np.flatnonzero(bad).tolist() == list(range(POP // 2, POP))


@each_class
@pytest.mark.parametrize("fraction", [0.001, 0.1, 1])
def test_any_pressure_solves_a_bowl_with_failures(kind, fraction):
    strategy = kind(pop_size=POP, parent_fraction=fraction)
    result = el.evolve(strategy, Landscape(), generations=300)
    assert result.value < 1e-4
    with pytest.warns(RuntimeWarning, match="NaN or infinite"):
        result = el.evolve(strategy, Landscape(bad_above=-0.2), generations=50)
    assert is_finite(result.state)


def test_a_sweep_shows_that_harder_selection_climbs_a_slope_faster():
    grid = {"parent_fraction": [0.1, 0.5]}
    slope = Landscape(bowl=0.0, slope=1.0)
    hard, usual = el.sweep(el.SepCMAES(pop_size=POP), slope, seeds=1, grid=grid, generations=2)
    assert hard.history["mean"][1] < 1.3 * usual.history["mean"][1] < 0


def test_harder_selection_helps_snes_with_many_parameters_and_few_generations():
    problem = el.FunctionProblem(el.functions.sphere, np.full(1000, 10.0), direction="minimize")
    grid = {"parent_fraction": [0.1, 0.5]}
    hard, usual = el.sweep(el.SNES(pop_size=256), problem, seeds=1, grid=grid, generations=20)
    assert hard.value < usual.value


@each_class
def test_a_bad_fraction_is_refused(kind):
    for fraction in (0, 1.5, "half"):
        with pytest.raises(ValueError, match="parent_fraction must be"):
            kind(parent_fraction=fraction)
    with pytest.raises(TypeError, match="parent_fraction is compiled in"):
        jax.jit(lambda x: kind(parent_fraction=x))(0.1)
