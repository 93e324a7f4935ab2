"""A default sigma is narrower in many dimensions, and along a parameter that starts small."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import KEY

NARROWED = [el.GA, el.SimpleES, el.SNES, el.CRFMNES, el.DifferentialEvolution]
ADAPTIVE = [el.CMAES, el.SepCMAES, el.SNES, el.CRFMNES]


def first_spread(strategy, space):
    rows, _ = jax.jit(lambda: strategy.ask(strategy.init(KEY, space)))()
    return np.std(np.asarray(rows)[1:])


@pytest.mark.parametrize("kind", NARROWED)
def test_the_default_noise_is_as_long_in_4000_dimensions_as_in_1000(kind):
    spread = first_spread(kind(pop_size=4), el.Space(np.zeros(4000)))
    assert spread == pytest.approx(kind().sigma / 2, rel=0.05)


def test_what_keeps_the_whole_sigma_in_many_dimensions():
    x0 = np.zeros(4000)
    for strategy, space in [
        (el.GA(pop_size=4), el.Space(x0[:1000])),
        (el.GA(pop_size=4, sigma=0.1), el.Space(x0)),
        (el.GA(pop_size=4, mutation_probability=0.25), el.Space(x0)),
        (el.GA(pop_size=4), el.Space(x0, starts_trained=True)),
        (el.GA(pop_size=4), el.Space(x0, sample=lambda key: jnp.zeros(4000))),
    ]:
        state = jax.jit(strategy.init)(KEY, space)
        assert state.sigma * state.scale == pytest.approx(0.1)


@jax.jit
def distance_left(strategy, space):
    """Return the squared distance from (1, 1, ...) after 400 generations."""

    def generation(state, _):
        rows, state = strategy.ask(state)
        scores = el.Scores(-jnp.sum((rows - 1) ** 2, axis=1))
        return strategy.tell_as_asked(state, rows, scores), None

    state, _ = jax.lax.scan(generation, strategy.init(KEY, space), length=400)
    return jnp.sum((strategy.recommend(state) - 1) ** 2)


def test_differential_evolution_lowers_its_default_rates():
    @jax.jit
    def members_and_trials(strategy, space):
        members, state = strategy.ask(strategy.init(KEY, space))
        state = strategy.tell_as_asked(state, members, el.Scores(-jnp.arange(4.0)))
        return members, strategy.ask(state)[0]

    def rates(dim, **given):
        """Return the trials' distance from their base, and their share of new genes."""
        strategy = el.DifferentialEvolution(pop_size=4, base="best", sigma=1, **given)
        members, trials = map(np.asarray, members_and_trials(strategy, el.Space(np.zeros(dim))))
        is_new = trials != members
        return np.std((trials - members[0])[is_new]), is_new.mean()

    usual_distance, _ = rates(1000)
    assert rates(4000) == pytest.approx((usual_distance / 2, 0.7), rel=0.06)
    assert rates(4000, crossover_probability=0.9)[1] == pytest.approx(0.9, rel=0.03)


def test_a_start_of_mixed_sizes_is_fitted():
    """The model and the start are those of NIST's Misra1a. Wide noise lands on a plateau."""
    x = np.linspace(80, 760, 14)
    y = 240 * (1 - np.exp(-5.5e-4 * x))

    def residual(b):
        return jnp.sum((b[0] * (1 - jnp.exp(-b[1] * x)) - y) ** 2)

    problem = el.FunctionProblem(residual, [500, 1e-4], direction="minimize")
    result = el.evolve(el.CMAES(), problem, generations=300)
    np.testing.assert_allclose(result.solution.params, [240, 5.5e-4], rtol=0.01)


def test_which_numbers_count_as_small():
    np.testing.assert_allclose(
        el.Space([500, 0.02, -1e-5, 1e-9, 0]).smallness, [1, 0.2, 0.01, 1, 1]
    )
    for space in [
        el.Space([0.01, -0.02, 0.005]),
        el.Space([1, 1e-4], lower=0, upper=2),
        el.Space([1, 1e-4], starts_trained=True),
        el.Space([1] + [1e-4] * 20),
    ]:
        assert np.all(space.smallness == 1)


def test_only_a_default_sigma_that_can_grow_again_follows_a_small_start():
    space = el.Space([1, 1e-4])
    np.testing.assert_allclose(el.SNES().init(KEY, space).sigma, [0.5, 0.005])
    np.testing.assert_allclose(el.SNES(sigma=0.5).init(KEY, space).sigma, 0.5)
    np.testing.assert_allclose(el.SNES().init(KEY, el.Space([1, 1e-4], stochastic=True)).sigma, 0.5)
    np.testing.assert_allclose(el.PGPE().init(KEY, space).sigma, 0.2)
    np.testing.assert_allclose(el.SimpleES().init(KEY, space).scale, 1)


@pytest.mark.parametrize("kind", ADAPTIVE)
def test_a_start_that_is_small_by_accident_freezes_no_axis(kind):
    assert distance_left(kind(), el.Space([2, 2, 1e-3, 1e-6, 1e-9, 0])) < 1e-4
