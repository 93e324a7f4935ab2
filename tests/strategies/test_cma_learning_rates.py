"""Learning-rate adaptation, against the `cmaes` package and against CMA-ES without it."""

import cmaes
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import DIM, KEY

START = np.full(DIM, 3.0)


def on_a_noisy_sphere(strategy, generations):
    """Return the mean's true value and the metrics, after a search under noise of scale 1."""

    def generation(state, key):
        rows, state = strategy.ask(state)
        values = jnp.sum(rows**2, axis=1) + jax.random.normal(key, (len(rows),))
        return strategy.tell_as_asked(state, rows, el.Scores(-values)), None

    keys = jax.random.split(jax.random.key(1), generations)
    state, _ = jax.lax.scan(generation, strategy.init(KEY, START), keys)
    return np.sum(state.mean**2), strategy.metrics(state)


@pytest.mark.parametrize("kind", [el.CMAES, el.SepCMAES])
def test_under_noise_it_goes_on_where_a_fixed_rate_stalls(kind):
    stalled, plain_metrics = on_a_noisy_sphere(kind(sigma=2), 2000)
    value, metrics = on_a_noisy_sphere(kind(sigma=2, adapt_learning_rate=True), 2000)
    assert value < stalled / 5
    assert metrics["covariance_learning_rate"] < 0.1
    assert list(plain_metrics) == ["sigma"]


def test_under_noise_it_slows_down_as_the_cmaes_package_does():
    peer = cmaes.CMA(START.copy(), 2.0, seed=0, lr_adapt=True)
    rng = np.random.default_rng(0)
    for _ in range(500):
        rows = [peer.ask() for _ in range(peer.population_size)]
        peer.tell([(x, x @ x + rng.normal()) for x in rows])

    value, metrics = on_a_noisy_sphere(el.CMAES(sigma=2, adapt_learning_rate=True), 500)
    assert value < 3 * peer.mean @ peer.mean
    assert metrics["learning_rate"] == pytest.approx(peer._eta_mean, rel=0.3)
    assert metrics["sigma"] == pytest.approx(peer._sigma, rel=0.4)
