"""The strategies that keep members, in a user's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY, gaussian

DE = el.DifferentialEvolution(pop_size=32)
each = pytest.mark.parametrize(
    "strategy",
    [DE, el.NSGA2(pop_size=32), el.MAPElites(pop_size=32, archive=el.GridArchive(shape=2))],
    ids=lambda x: type(x).__name__,
)


@jax.jit
def search(strategy, space, optimum, unit=1.0, shuffles=False, repair=(-np.inf, np.inf), key=KEY):
    """Return the recommendation after 300 generations on a sphere, and all the rows asked for."""

    def generation(state, key):
        asked, state = strategy.ask(state)
        order = jnp.argsort(shuffles * jax.random.uniform(key, [len(asked)]))
        rows = jnp.clip(asked, *repair)[order]
        offsets = rows / unit - optimum
        scores = el.Scores(-jnp.sum(offsets**2, axis=1), rows[:, :1])
        return strategy.tell(state, rows, scores), asked

    state, asked = jax.lax.scan(generation, strategy.init(key, space), jax.random.split(KEY, 300))
    return strategy.recommend(state), asked


@each
def test_any_scale_any_order_and_repaired_rows(strategy):
    def run(unit, optimum=0.3, shuffles=False, repair=(-np.inf, np.inf)):
        space = el.Space([unit / 2] * 2, lower=0, upper=unit, behavior_size=1)
        best, asked = search(strategy, space, optimum, unit, shuffles, repair)
        assert all(0 <= x.min() <= x.max() <= np.float32(unit) for x in (best, asked))
        return np.asarray(best) / unit

    for unit in 1.0, 1e-20, 1e29:
        np.testing.assert_allclose(run(unit), 0.3, atol=0.01)
        np.testing.assert_allclose(run(unit, shuffles=True), 0.3, atol=0.01)
    np.testing.assert_allclose(run(1.0, shuffles=True, repair=(0.4, 1.0)), 0.4, atol=1e-3)
    run(1.0, optimum=5.0, repair=(2.0, 3.0))  # Rows from beyond the bounds do not lead out of them.


def test_a_trial_challenges_its_own_member_in_any_order():
    population, state = DE.ask(DE.init(KEY, np.zeros(20)))
    population, state = DE.ask(DE.tell(state, population, gaussian(32)))
    fitness, order = gaussian(32, seed=1), np.random.default_rng(0).permutation(32)
    expected = np.where((fitness >= gaussian(32))[:, None], population, state.members)
    np.testing.assert_array_equal(
        DE.tell(state, population[order], fitness[order]).members, expected
    )


@pytest.mark.parametrize(
    ("strategy", "dim"), [(el.DifferentialEvolution(), 1), (DE, 3), (DE.replace(base="best"), 2)]
)
def test_differential_evolution_travels_to_a_distant_optimum(strategy, dim):
    for seed, start in enumerate([90, 90, 90, -1e3, 1e4]):
        best, _ = search(strategy, el.Space([start] * dim), 0.0, key=jax.random.key(seed))
        assert np.abs(best).max() < 1e-3


@pytest.mark.parametrize("unit", [1e-20, 1e29])
def test_novelty_at_any_scale(unit):
    points = np.float32([[0], [1], [3], [np.nan]]) * np.float32(unit)
    found = el.operators.novelty(points, num_neighbors=1)
    np.testing.assert_allclose(np.asarray(found) / unit, [1, 1, 2, -np.inf], rtol=1e-5)
