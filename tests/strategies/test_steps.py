"""One step of each of the smaller strategies, against its paper's equations or a peer."""

import itertools

import numpy as np
import pytest
from crfmnes import CRFMNES

import evojax_lab as el
from tests.helpers import DIM, KEY, gaussian

POP, X0, FITNESS = 21, gaussian(DIM, seed=1), gaussian(21, seed=2)
SIGMA = np.linspace(0.1, 1, DIM)


def one_step(strategy, fitness=FITNESS):
    population, state = strategy.ask(strategy.init(KEY, X0))
    return np.asarray(population, float), strategy.tell(state, population, fitness)


def test_simple_es_moves_to_the_best():
    population, state = one_step(el.SimpleES(pop_size=POP, sigma_decay=0.5))
    np.testing.assert_array_equal(state.mean, population[FITNESS.argmax()])
    assert state.sigma == pytest.approx(0.05)


@pytest.mark.parametrize("rate", [None, 0.7])
def test_snes(rate):
    es = el.SNES(pop_size=POP, sigma=SIGMA, learning_rate=0.5, sigma_learning_rate=rate)
    population, state = one_step(es)
    z = ((population - X0) / SIGMA)[np.argsort(-FITNESS)]
    utility = np.maximum(0, np.log(POP / 2 + 1) - np.log(np.arange(1, POP + 1)))
    utility = utility / utility.sum() - 1 / POP
    rate = rate or (3 + np.log(DIM)) / (5 * np.sqrt(DIM))
    np.testing.assert_allclose(state.mean, X0 + 0.5 * SIGMA * (utility @ z), atol=1e-5)
    np.testing.assert_allclose(state.sigma, SIGMA * np.exp(rate / 2 * utility @ (z**2 - 1)), 1e-5)


def test_pgpe():
    options = {"optimizer": "sgd", "learning_rate": 2, "sigma_learning_rate": 0.5}
    es = el.PGPE(pop_size=POP, sigma=SIGMA, shaping="raw", sigma_max_change=0.15, **options)
    population, state = one_step(es, 100 + FITNESS)
    eps, high, low = population[0:20:2] - X0, FITNESS[0:20:2], FITNESS[1:20:2]
    np.testing.assert_allclose(state.mean, X0 + 2 * (high - low) / 2 @ eps / 10, atol=1e-4)
    advantage = ((high + low) / 2 - FITNESS.mean()) / FITNESS.std()
    change = 0.5 * advantage @ ((eps**2 - SIGMA**2) / SIGMA) / 10
    assert 0 < np.sum(np.abs(change) > 0.15 * SIGMA) < DIM
    expected = SIGMA + np.clip(change, -0.15 * SIGMA, 0.15 * SIGMA)
    np.testing.assert_allclose(state.sigma, expected, atol=1e-4)
    floored = one_step(es.replace(sigma_min=5), FITNESS)[1].sigma
    np.testing.assert_allclose(floored, np.maximum(expected, SIGMA), atol=1e-4)


def test_clipup_ignores_the_gradients_length_and_limits_the_speed():
    optimizer = el.operators.clipup(0.1)
    state, steps = optimizer.init(np.zeros(2, np.float32)), []
    for length in 0, 1e-6, 1e6, 1:
        step, state = optimizer.update(np.float32([0.6, 0.8]) * length, state)
        steps.append(step)
    np.testing.assert_allclose(steps, np.outer([0, 0.1, 0.19, 0.2], [-0.6, -0.8]), atol=1e-6)
    _, state = one_step(el.PGPE(pop_size=POP, optimizer="clipup", learning_rate=0.3))
    assert np.linalg.norm(state.mean - X0) == pytest.approx(0.3, rel=1e-5)


def test_ars_steps_along_its_best_directions_alone():
    fitness, rewards = FITNESS.copy(), FITNESS[:20].reshape(10, 2)
    order = np.argsort(-rewards.max(axis=1))
    fitness[2 * order[-1]] = -1e30
    population, state = one_step(el.ARS(pop_size=POP, parent_fraction=0.3), fitness)
    delta, rewards = ((population[0:20:2] - X0) / 0.1)[order[:3]], rewards[order[:3]]
    step = 0.05 / (3 * rewards.std()) * (rewards[:, 0] - rewards[:, 1]) @ delta
    np.testing.assert_allclose(state.mean, X0 + step, atol=1e-5)


def test_crfmnes_equals_its_authors_package_on_the_same_noise(monkeypatch):
    def loss(x):
        return float(np.sum((x.ravel() - 3) ** 2 * np.arange(1, DIM + 1)))

    es = el.CRFMNES()
    state, lengths = es.init(KEY, np.zeros(DIM)), []
    v = np.asarray(state.model.v, float)[:, None]
    root = (1 + np.sum(v**2)) ** (0.5 / DIM)
    peer = CRFMNES(DIM, loss, np.zeros((DIM, 1)), 0.5 * root, 10, v=v)
    peer.D /= root
    for _ in range(25):
        population, state = es.ask(state)
        noise = np.asarray(es.asked_noise(state), float)[::2].T
        monkeypatch.setattr(np.random, "randn", lambda *_, z=noise: z)
        peer.one_iteration()
        state = es.tell(state, population, [-loss(x) for x in np.asarray(population)])
        lengths.append(np.linalg.norm(peer.ps) / peer.chiN)
    assert min(lengths) < 1 < max(lengths)
    np.testing.assert_allclose(state.mean, peer.m.ravel(), atol=1e-3)
    np.testing.assert_allclose(state.model.v, peer.v.ravel(), atol=1e-3)
    np.testing.assert_allclose(state.sigma, peer.sigma * peer.D.ravel(), rtol=1e-3)


@pytest.mark.parametrize("base", ["random", "best"])
def test_differential_evolution(base):
    de = el.DifferentialEvolution(
        pop_size=4, base=base, crossover_probability=1, differential_weight=0.6
    )
    members, state = one_step(de, [0, 3, 1, 2])
    np.testing.assert_array_equal(members[0], X0)
    for _ in range(10):
        trials, state = de.ask(state)
        for i, trial in enumerate(np.asarray(trials)):
            others = itertools.permutations({0, 1, 2, 3} - {i})
            mutants = [
                members[1 if base == "best" else a] + 0.6 * (members[b] - members[c])
                for a, b, c in others
            ]
            assert np.abs(mutants - trial).max(axis=1).min() < 1e-5
    told = de.tell(state, trials, [0, 2, np.nan, 5])
    np.testing.assert_array_equal(told.members, np.where([[1], [0], [0], [1]], trials, members))
    np.testing.assert_array_equal(de.recommend(told), np.asarray(trials)[3])
    one_gene = de.replace(crossover_probability=0).ask(state)[0]
    assert np.sum(np.asarray(one_gene) != members, axis=1).tolist() == [1] * 4


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (el.ARS, "parent_fraction", 0),
        (el.PGPE, "sigma_max_change", 2),
        (el.PGPE, "sigma_learning_rate", -1),
        (el.SNES, "learning_rate", 0),
        (el.DifferentialEvolution, "pop_size", 3),
        (el.DifferentialEvolution, "crossover_probability", 1.5),
        (el.DifferentialEvolution, "base", "rand"),
    ],
)
def test_bad_arguments(kind, name, value):
    with pytest.raises(ValueError, match=rf"{name}.*{value}"):
        kind(**{name: value})
