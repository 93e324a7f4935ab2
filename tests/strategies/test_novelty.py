import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, assert_same, gaussian

BEHAVIOR = np.float32([[0], [1], [3], [10]])


def told(fitness, behavior=BEHAVIOR, generations=1, **fields):
    search = el.NoveltySearch(el.GA(pop_size=4), **{"num_neighbors": 1} | fields)
    state = search.init(KEY, el.Space(np.zeros(3), members=gaussian(4, 3), behavior_size=1))
    for i in range(generations):
        population, state = search.ask(state)
        state = search.tell(state, population, el.Scores(np.float32(fitness), behavior + 100 * i))
    return search, state, population


def test_selects_on_novelty_and_recommends_on_fitness():
    search, state, population = told([0, 9, 0, 0])
    np.testing.assert_array_equal(search.inner.recommend(state.inner), population[3])
    np.testing.assert_array_equal(search.recommend(state), population[1])
    assert search.metrics(state)["novelty"] == (1 + 1 + 2 + 7) / 4
    assert_same(state.inner, told([5, 1, 7, -3])[1].inner)


def test_failed_members_and_behaviors_are_neither_novel_nor_neighbors():
    search, state, _ = told([0, 0, 0, 0])
    scores = el.Scores(np.float32([0, -np.inf, 0, 0]), np.float32([[0], [1], [3], [np.nan]]))
    np.testing.assert_array_equal(search.novelty(state, scores), [3, -np.inf, 3, -np.inf])


def test_archive_keeps_the_newest_and_lowers_novelty():
    search, state, _ = told([0] * 4, generations=2, archive_capacity=6, archive_probability=1)
    assert sorted(np.ravel(state.archive.behavior)) == [3, 10, 100, 101, 103, 110]
    novelty = search.novelty(state, el.Scores(np.zeros(4), BEHAVIOR))
    np.testing.assert_array_equal(novelty, [1, 1, 0, 0])


def test_archive_admits_at_its_rate_and_its_empty_places_are_not_neighbors():
    search, state, _ = told([0] * 4, generations=50, archive_capacity=200, archive_probability=0.25)
    assert 30 < search.metrics(state)["archive_size"] < 70
    empty = search.init(KEY, el.Space(np.zeros(3), behavior_size=1))
    np.testing.assert_array_equal(
        search.novelty(empty, el.Scores(np.zeros(4), BEHAVIOR)), [1, 1, 2, 7]
    )


@pytest.mark.parametrize("archive_capacity", [0, 8])
def test_needs_a_behavior(archive_capacity):
    search = el.NoveltySearch(el.OpenES(pop_size=4), archive_capacity=archive_capacity)
    with pytest.raises(ValueError, match="behavior="):
        population, state = search.ask(search.init(KEY, np.zeros(2)))
        search.tell(state, population, np.zeros(4))


def test_inner_must_be_a_strategy():
    with pytest.raises(TypeError, match="got the class GA"):
        el.NoveltySearch(el.GA)


def test_a_run_counts_behaviors_that_are_not_finite_as_failures():
    problem = el.FunctionProblem(abs, 1, direction="minimize", behavior=lambda x: x * np.nan)
    with pytest.warns(RuntimeWarning), pytest.raises(el.EvolutionError, match="behaviour"):
        el.evolve(el.NoveltySearch(el.OpenES(pop_size=4)), problem, generations=100)
