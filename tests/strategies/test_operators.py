import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import rankdata
from sklearn.neighbors import NearestNeighbors

from evojax_lab import operators
from evojax_lab.strategies.operators.ranks import by_rank
from tests.helpers import KEY, gaussian

SHAPINGS = [jax.jit(f) for f in (operators.centered_ranks, operators.standardized, operators.raw)]


@pytest.mark.parametrize("n", [9, 600])
def test_ties_share_their_rank(n):
    fitness = gaussian(n).round()
    fitness[:2] = -np.inf
    expected = (rankdata(fitness) - 1) / (n - 1) - 0.5
    np.testing.assert_allclose(SHAPINGS[0](fitness), expected, atol=1e-6)


@given(st.lists(st.sampled_from([-np.inf, -1e36, -1, 0, 0.1, 7, 1e36]), min_size=6, max_size=6))
def test_shaping_is_finite_ordered_and_sums_to_zero(values):
    fitness = np.sort(np.float32(values))
    for shaping in SHAPINGS:
        weights = np.asarray(shaping(fitness), float)
        assert np.isfinite(weights).all()
        assert (np.diff(weights) >= 0).all()
        assert (np.diff(weights)[fitness[1:] == fitness[:-1]] == 0).all()
        assert abs(weights.sum()) <= 1e-5 * np.abs(weights).max()


@given(st.lists(st.sampled_from([-np.inf, -1, 0, 1e-30, 1e36]), min_size=6, max_size=6))
def test_tied_members_get_the_mean_weight_of_their_places(values):
    fitness, weights = np.float32(values), np.float32([32, 16, 8, 4, 2, -1])
    places = np.sort(fitness)[::-1]
    expected = [weights[places == x].mean() for x in fitness]
    np.testing.assert_allclose(by_rank(fitness, weights, np.float32), expected, rtol=1e-6)


def test_a_constant_gets_no_weight():
    for shaping in SHAPINGS:
        np.testing.assert_array_equal(shaping(np.full(6, 0.1, np.float32)), 0)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_novelty_equals_scikit_learn(offset):
    # Enough points for several tiles, and a last one that is not full.
    behavior, archive = gaussian(701, 3) + offset, gaussian(5000, 3, seed=1) + offset
    points = np.concatenate([behavior, archive]).astype(float)
    distances, _ = NearestNeighbors(n_neighbors=5, algorithm="kd_tree").fit(points).kneighbors()
    novelty = operators.novelty(behavior, num_neighbors=5, archive=archive)
    np.testing.assert_allclose(novelty, distances[:701].mean(axis=1), rtol=1e-5)


def test_novelty_with_twins_and_too_few_neighbors():
    behavior = np.float32([[0], [0], [6]])
    np.testing.assert_array_equal(operators.novelty(behavior, num_neighbors=1), [0, 0, 6])
    np.testing.assert_array_equal(operators.novelty(behavior, num_neighbors=15), [3, 3, 6])


def test_tournament_wins_follow_the_closed_form():
    n = 4000
    winners = operators.tournament(KEY, jnp.arange(n, dtype=float), size=3)
    assert np.mean(winners) / n == pytest.approx(3 / 4, abs=0.01)
