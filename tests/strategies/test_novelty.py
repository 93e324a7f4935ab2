from functools import partial

import jax
import numpy as np
import pytest
from scipy.stats import rankdata
from sklearn.neighbors import NearestNeighbors

import evojax_lab as el
from tests.helpers import KEY, assert_same, gaussian, is_finite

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


@pytest.mark.parametrize(("size", "offset"), [(2, 0), (2, 1e6), (20, 1e4)])
def test_neighbors_are_scikit_learns_over_several_tiles(size, offset):
    points = gaussian(3000, size) * 50 + np.float32(offset)
    found = jax.jit(partial(el.operators.novelty, num_neighbors=15))(
        points[:401], archive=points[401:]
    )
    tree = NearestNeighbors(algorithm="kd_tree").fit(points.astype(float))
    distances, _ = tree.kneighbors(points[:401].astype(float), 16)
    np.testing.assert_allclose(found, distances[:, 1:].mean(axis=1), rtol=1e-5)


def test_memory_for_neighbors_is_far_below_that_of_all_pairs():
    shapes = [jax.ShapeDtypeStruct((n, 8), np.float32) for n in (4096, 65_536)]
    search = jax.jit(lambda a, b: el.operators.novelty(a, num_neighbors=15, archive=b))
    assert search.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 2**26


def test_more_neighbors_than_points_and_equal_behaviors():
    fields = {"num_neighbors": 99, "archive_capacity": 8, "archive_admission": "threshold"}
    search, state, _ = told([0] * 4, **fields)
    assert search.metrics(state)["novelty"] == pytest.approx((14 + 12 + 12 + 26) / 12)
    search, state, _ = told([0] * 4, 0 * BEHAVIOR, **fields)
    assert is_finite(state) and state.mean_novelty == state.archive.size == 0


@pytest.mark.parametrize(
    ("start", "admitted", "after"), [(0, [10], 7), (1.5, [3, 10], 1.8), (20, [], 19)]
)
def test_the_threshold_admits_the_novel_and_adapts(start, admitted, after):
    fields = {"archive_threshold": start, "archive_probability": 0.25}
    search, state, _ = told([0] * 4, archive_capacity=8, archive_admission="threshold", **fields)
    assert np.ravel(state.archive.behavior)[: state.archive.size].tolist() == admitted
    assert search.metrics(state)["archive_threshold"] == pytest.approx(after)


@pytest.mark.parametrize("weight", [0, 0.3, 1])
def test_the_es_steps_on_the_blend_of_ranks(weight):
    """Conti et al.'s update, with the fitness on a scale that would drown novelty."""
    es = el.OpenES(pop_size=4, mirrored=False, shaping="raw", optimizer="sgd", learning_rate=1)
    search, fitness = el.NoveltySearch(es, num_neighbors=1, fitness_weight=weight), [5e9, 9e9, 1, 0]
    population, state = search.ask(search.init(KEY, np.zeros(3)))
    mean = search.tell(state, population, el.Scores(fitness, BEHAVIOR)).inner.mean
    blend = weight * rankdata(fitness) + (1 - weight) * rankdata([1, 1, 2, 7])
    step = (blend - 2.5) / 3 @ np.asarray(population) / (4 * es.sigma**2)
    np.testing.assert_allclose(mean, step, rtol=1e-4)


def test_the_adaptive_weight_falls_while_stalled_and_rises_with_records():
    search = el.NoveltySearch(
        el.OpenES(pop_size=4), adapt_fitness_weight=True, fitness_weight_step=0.4, patience=2
    )
    state, weights = search.init(KEY, np.zeros(3)), []
    for best in [1, 1, 1, 0, 1, 1, 1, 2, 2, 3]:
        population, state = search.ask(state)
        state = search.tell(state, population, el.Scores([best, 0, 0, 0], BEHAVIOR))
        weights.append(search.metrics(state)["fitness_weight"])
    np.testing.assert_allclose(weights, [1, 1, 0.6, 0.6, 0.2, 0.2, 0, 0.4, 0.4, 0.8], atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fitness_weight": 2}, r"fitness_weight .* \[0, 1\]"),
        ({"archive_admission": "treshold"}, "Did you mean 'threshold'"),
        ({"archive_admission": "threshold"}, "archive_capacity"),
    ],
)
def test_bad_settings(fields, message):
    with pytest.raises(ValueError, match=message):
        el.NoveltySearch(el.GA(), **fields)
