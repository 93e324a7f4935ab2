"""Parameters of any size, and of very different sizes, are searched as well as those near 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY

KINDS = [
    *(el.CMAES, el.SepCMAES, el.SNES, el.CRFMNES, el.CMAMAE),
    *(el.OpenES, el.PGPE, el.ARS, el.LowRankES, el.SimpleES, el.GA),
]
OPTIMUM = np.float32([0.3, -0.6, 0.5, 0.1])
MIXED = np.float32([1e-20, 1e-3, 1, 1e29])


@jax.jit
def error(strategy, space, unit):
    """Return how far from the optimum a search ends, in units of each parameter's size."""

    def generation(state, _):
        rows, state = strategy.ask(state)
        x = jax.vmap(strategy.genome, (None, 0))(state, rows) / unit
        scores = el.Scores(-jnp.sum((x - OPTIMUM) ** 2, axis=1), x[:, :2])
        return strategy.tell_as_asked(state, rows, scores), None

    state = jax.lax.scan(generation, strategy.init(KEY, space), length=150)[0]
    return jnp.abs(strategy.recommend(state) / unit - OPTIMUM).max()


def assert_as_near_one(errors):
    assert errors[0] < 0.15 and np.max(errors) < max(3 * errors[0], 1e-4), errors


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_sigma_follows_the_bounds(kind):
    units = [np.full(4, x, np.float32) for x in (1, 1e-20, 1e29)] + [MIXED]
    spaces = [
        el.Space(np.zeros(4), lower=-x, upper=x, shapes=[(2, 2)], behavior_size=2) for x in units
    ]
    assert_as_near_one(
        [error(kind(pop_size=32), *args) for args in zip(spaces, units, strict=True)]
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_given_sigma_of_any_size_works_without_bounds(kind):
    space, sigma = el.Space(np.zeros(4), behavior_size=2), kind().sigma
    units = 1.0, 1e-20, 1e29
    assert_as_near_one([error(kind(pop_size=32, sigma=sigma * x), space, x) for x in units])


@pytest.mark.parametrize(
    ("kind", "optimizer"), [(el.OpenES, "adam"), (el.PGPE, "adam"), (el.OpenES, "clipup")]
)
def test_a_given_learning_rate_of_any_size_works(kind, optimizer):
    space, units = el.Space(np.zeros(4), behavior_size=2), (1.0, 1e-20, 1e29)
    made = [
        kind(pop_size=32, optimizer=optimizer, sigma=0.2 * x, learning_rate=0.02 * x) for x in units
    ]
    assert_as_near_one([error(s, space, x) for s, x in zip(made, units, strict=True)])


def test_given_numbers_keep_their_meaning_inside_bounds():
    space = el.Space([0, 0], lower=-1000, upper=1000)
    for strategy, sigma, step in [
        (el.OpenES(), 200, 50),
        (el.OpenES(sigma=0.2), 0.2, 0.05),
        (el.OpenES(learning_rate=0.05), 200, 0.05),
    ]:
        rows, state = strategy.ask(strategy.init(KEY, space))
        assert np.std(rows) == pytest.approx(sigma, rel=0.3)
        assert strategy.metrics(state)["sigma"] == pytest.approx(sigma)
        assert strategy.tell(state, rows, rows[:, 0]).mean[0] == pytest.approx(step, rel=1e-3)
    assert el.OpenES().sigma == 0.2


@pytest.mark.parametrize("kind", [el.SimpleES, el.PGPE])
def test_a_default_sigma_decays_to_a_given_minimum(kind):
    strategy = kind(pop_size=4, sigma_decay=0.5, sigma_min=3e-12)
    state = strategy.init(KEY, el.Space([0, 0], lower=-1e-9, upper=1e-9))
    for _ in range(12):
        rows, state = strategy.ask(state)
        state = strategy.tell(state, rows, np.zeros(4))
    assert strategy.metrics(state)["sigma"] == pytest.approx(3e-12, rel=1e-4, abs=0)


def test_bounds_that_stand_for_no_limit_set_no_scale():
    x0, upper = [0, 1, 0, 2e29, 0, 0, 0], np.array([1e30, 1e20, 3e38, 1e30, 1e29, np.inf, 0])
    space = el.Space(x0, lower=-upper, upper=upper)
    np.testing.assert_allclose(space.scale, [1, 1, 1, 1e30, 1e29, 1, 1], rtol=1e-6)
    assert np.abs(space.sample(KEY)[:3]).max() < 10
    assert np.isfinite(np.subtract(*space.finite_bounds())).all()


def test_generous_bounds_do_not_keep_a_search_from_a_small_optimum():
    space = el.Space(np.zeros(4), lower=-1e12, upper=1e12, shapes=[(2, 2)], behavior_size=2)
    state = el.CMAES().init(KEY, space)
    assert state.sigma.min() > 1e11 and state.limits.floor.max() < 1e-14


def test_ranges_of_one_and_of_billions():
    def fn(x):
        return (x[0] - 0.3) ** 2 + (x[1] / 1e9 - 1.93) ** 2

    problem = el.FunctionProblem(fn, [0.5, 3e9], bounds=([0, 1e9], [1, 5e9]), direction="minimize")
    result = el.evolve(el.CMAES(), problem, generations=300)
    np.testing.assert_allclose(result.solution.params, [0.3, 1.93e9], rtol=1e-5)
