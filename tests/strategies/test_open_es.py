import numpy as np
import optax
import pytest

import evojax_lab as el
from tests.helpers import DIM, KEY, Landscape, gaussian


def one_step(es, fitness, x0):
    population, state = es.ask(es.init(KEY, x0))
    population = np.asarray(population)
    return population, np.asarray(es.recommend(es.tell(state, population, fitness(population))))


@pytest.mark.parametrize("mirrored", [True, False])
def test_raw_step_is_the_gradient_of_a_linear_function(mirrored):
    slope = np.array([3.0, -1.0, 0.5])
    es = el.OpenES(
        pop_size=20_001,
        mirrored=mirrored,
        sigma=[0.1, 0.2, 0.1],
        shaping="raw",
        optimizer=optax.sgd,
        learning_rate=0.5,
    )
    _, mean = one_step(es, lambda x: x @ slope + 100, [0, 0, 0])
    np.testing.assert_allclose(mean, 0.5 * slope, atol=0.05)


@pytest.mark.parametrize("shaping", ["centered_ranks", "standardized"])
def test_step_follows_the_paper(shaping):
    es = el.OpenES(pop_size=7, sigma=0.3, shaping=shaping, optimizer=optax.sgd(0.1))
    fitness, x0 = gaussian(7), gaussian(4, seed=1)
    population, mean = one_step(es, lambda _: fitness, x0)
    noise = (population - x0) / 0.3
    np.testing.assert_allclose(noise[0:6:2], -noise[1::2], atol=1e-6)
    np.testing.assert_array_equal(population[-1], x0)
    weights = {
        "centered_ranks": fitness.argsort().argsort() / 6 - 0.5,
        "standardized": (fitness - fitness.mean()) / fitness.std(),
    }[shaping]
    np.testing.assert_allclose(mean, x0 + 0.1 * weights @ noise / (7 * 0.3), atol=1e-6)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_weight_decay_shrinks_the_mean(direction):
    flat, start = Landscape(bowl=0, direction=direction), np.full(DIM, 3.0)
    still, shrunk = (
        el.evolve(el.OpenES(pop_size=21, weight_decay=decay), flat, generations=30, init=start)
        for decay in (0, 0.1)
    )
    np.testing.assert_array_equal(still.state.mean, start)
    assert np.linalg.norm(shrunk.state.mean) < 0.7 * np.linalg.norm(start)


def test_sigma_anneals_to_its_minimum():
    es = el.OpenES(pop_size=21, sigma=1, sigma_decay=0.5, sigma_min=0.1)
    sigmas = el.evolve(es, Landscape(), generations=5).history["sigma"]
    np.testing.assert_allclose(sigmas, [0.5, 0.25, 0.125, 0.1, 0.1])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"optimizer": optax.adam(0.1), "learning_rate": 0.2}, "would be ignored"),
        ({"optimizer": "clip_up"}, "Did you mean 'clipup'"),
        ({"shaping": "centred_ranks"}, "Did you mean 'centered_ranks'"),
        ({"weight_decay": -1}, "weight_decay"),
    ],
)
def test_bad_arguments(fields, message):
    with pytest.raises(ValueError, match=message):
        el.OpenES(**fields)
