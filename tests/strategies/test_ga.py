import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, gaussian

POP, DIM = 40, 50
# Every gene of member i is i, and so is its fitness: a gene tells whose it was.
MEMBERS = np.arange(POP, dtype=np.float32)[:, None].repeat(DIM, axis=1)


def next_generation(**fields):
    ga = el.GA(**{"pop_size": POP, "parent_fraction": 0.25, "mutation_probability": 0} | fields)
    population, state = ga.ask(ga.init(KEY, el.Space(MEMBERS[0], members=MEMBERS)))
    np.testing.assert_array_equal(population, MEMBERS)
    state = ga.tell(state, population, np.arange(POP))
    np.testing.assert_array_equal(ga.recommend(state), MEMBERS[-1])
    return np.asarray(ga.ask(state)[0])


@pytest.mark.parametrize(("crossover", "cuts"), [("none", {0}), ("one_point", {0, 1})])
def test_parents_are_kept_and_children_come_from_them(crossover, cuts):
    population = next_generation(crossover=crossover)
    np.testing.assert_array_equal(population[:10], MEMBERS[:-11:-1])
    assert set(population[10:].ravel()) <= set(range(30, 40))
    assert len(set(population[10:, 0])) > 5
    assert set(np.count_nonzero(np.diff(population), axis=1)) == cuts


def test_uniform_crossover_mixes_two_parents_evenly():
    children = next_generation(crossover="uniform")[10:]
    assert max(len(set(child)) for child in children) == 2
    shares = [np.mean(child == child.max()) for child in children if len(set(child)) == 2]
    assert np.mean(shares) == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("num_elites", [0, 15])
def test_only_elites_escape_mutation(num_elites):
    population = next_generation(num_elites=num_elites, mutation_probability=1, sigma=0.01)
    np.testing.assert_array_equal(population[:num_elites], MEMBERS[::-1][:num_elites])
    assert (population[num_elites:] % 1 != 0).mean() > 0.99
    np.testing.assert_array_equal(population[:10].round(), MEMBERS[:-11:-1])


def test_mutation_has_its_probability_and_a_decaying_sigma():
    for sigma_min, expected in (0, 0.02), (0.03, 0.03):
        fields = {"sigma": 0.04, "sigma_decay": 0.5, "sigma_min": sigma_min}
        population = next_generation(mutation_probability=0.3, **fields)[1:]
        steps = population - population.round()
        assert (steps != 0).mean() == pytest.approx(0.3, abs=0.04)
        assert steps[steps != 0].std() == pytest.approx(expected, rel=0.1)


def test_tournaments_let_weaker_members_breed_and_keep_the_elite():
    weak, strong = (
        next_generation(selection="tournament", tournament_size=size, parent_fraction=1)
        for size in (1, 8)
    )
    assert weak[0, 0] == strong[0, 0] == POP - 1
    assert weak.mean() < 25 and 32 < strong.mean() < 38


def test_operators_can_be_swapped():
    population = next_generation(
        selection=lambda key, fitness: fitness.argsort(),
        crossover=lambda key, mothers, fathers: -mothers,
        mutation=lambda key, population, sigma, probability: population + 0.5,
        num_elites=0,
    )
    np.testing.assert_array_equal(population[:10], MEMBERS[:10] + 0.5)
    assert population[10:].max() <= 0.5


def test_failed_members_never_breed():
    ga = el.GA(pop_size=POP, parent_fraction=1, mutation_probability=0)
    population, state = ga.ask(ga.init(KEY, el.Space(MEMBERS[0], members=MEMBERS)))
    state = ga.tell(state, population, np.where(np.arange(POP) < 3, 1, np.nan))
    assert set(np.ravel(ga.ask(state)[0]).tolist()) == {0, 1, 2}


@pytest.mark.parametrize(
    ("initializer", "kernel", "bias"),
    [("zeros", 0, 0), ("normal", 1, 1), ("he", (2 / 8) ** 0.5, 0), ("xavier", (2 / 40) ** 0.5, 0)],
)
def test_initializers(initializer, kernel, bias):
    ga = el.GA(pop_size=POP, initializer=initializer)
    space = el.Space(np.ones(288), shapes=[(32,), (8, 32)])
    population = np.asarray(ga.init(KEY, space).members)
    assert np.sqrt(np.mean(population[:, :32] ** 2)) == pytest.approx(bias, rel=0.05)
    assert np.sqrt(np.mean(population[:, 32:] ** 2)) == pytest.approx(kernel, rel=0.05)


def test_given_members_are_filled_up_but_never_dropped():
    space = el.Space(np.full(DIM, 5), members=(members := gaussian(3, DIM)))
    population = np.asarray(el.GA(pop_size=POP).init(KEY, space).members)
    np.testing.assert_array_equal(population[:3], members)
    assert (population[3:] - 5).std() == pytest.approx(0.1, rel=0.1)
    with pytest.raises(ValueError, match="3 starting members do not fit in pop_size=2"):
        el.GA(pop_size=2).init(KEY, space)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"parent_fraction": 0}, r"parent_fraction .* \(0, 1\], got 0"),
        ({"parent_fraction": 50}, r"parent_fraction .* \(0, 1\], got 50"),
        ({"num_elites": 128}, r"num_elites .* \[0, 127\]"),
        ({"selection": "turnament"}, "Did you mean 'tournament'"),
        ({"crossover": "one-point"}, "Did you mean 'one_point'"),
        ({"initializer": "He"}, "Did you mean 'he'"),
    ],
)
def test_bad_arguments(fields, message):
    with pytest.raises(ValueError, match=message):
        el.GA(**fields)
