import cma
import numpy as np
import pytest

import evojax_lab as el
from tests.helpers import DIM, KEY, gaussian

POP = 21


def covariance(state):
    sigma = np.asarray(state.sigma, float)
    if state.model.covariance is None:
        return sigma**2
    factor, pending, _ = (np.asarray(x, float) for x in state.model.covariance)
    return np.outer(sigma, sigma) * (factor @ pending.reshape(factor.shape) @ factor.T)


class Textbook:
    """Hansen's tutorial in float64, on C itself; with a Cholesky factor as C's root."""

    def __init__(self, n, members, sigma, *, active, separable, gap):
        self.n, self.mu, self.separable, self.gap, self.g = n, members // 2, separable, gap, 0
        w = np.log((members + 1) / 2) - np.log(np.arange(1, members + 1))
        good, bad = w[: self.mu], w[self.mu :]
        self.mu_eff = mu_eff = good.sum() ** 2 / (good**2).sum()
        self.cs = (mu_eff + 2) / (n + mu_eff + 5)
        self.ds = 1 + 2 * max(0, np.sqrt((mu_eff - 1) / (n + 1)) - 1) + self.cs
        self.cc = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        faster = (n + 2) / 3 if separable else 1
        self.c1 = faster * 2 / ((n + 1.3) ** 2 + mu_eff)
        self.cmu = faster * 2 * (mu_eff + 1 / mu_eff - 1.75) / ((n + 2) ** 2 + mu_eff)
        alpha = min(
            1 + self.c1 / self.cmu,
            1 + 2 * bad.sum() ** 2 / (bad**2).sum() / (mu_eff + 2),
            (1 - self.c1 - self.cmu) / (n * self.cmu),
        )
        self.w = np.r_[good / good.sum(), active * alpha * bad / -bad.sum()]
        self.m, self.sigma, self.ps, self.pc = np.zeros(n), sigma, np.zeros(n), np.zeros(n)
        self.C = np.ones(n) if separable else np.eye(n)

    def tell(self, x, fitness):
        n, w, cs, cc = self.n, self.w, self.cs, self.cc
        if self.g % self.gap == 0:
            self.root = np.sqrt(self.C) if self.separable else np.linalg.cholesky(self.C)
        y = (x[np.argsort(-fitness)] - self.m) / self.sigma
        z = y / self.root if self.separable else np.linalg.solve(self.root, y.T).T
        y_w, z_w, self.g = w[: self.mu] @ y[: self.mu], w[: self.mu] @ z[: self.mu], self.g + 1
        self.m = self.m + self.sigma * y_w
        self.ps = (1 - cs) * self.ps + np.sqrt(cs * (2 - cs) * self.mu_eff) * z_w
        ratio = np.linalg.norm(self.ps) / (np.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)))
        self.sigma *= np.exp(cs / self.ds * (ratio - 1))
        h = ratio / np.sqrt(1 - (1 - cs) ** (2 * self.g)) < 1.4 + 2 / (n + 1)
        self.pc = (1 - cc) * self.pc + h * np.sqrt(cc * (2 - cc) * self.mu_eff) * y_w
        scaled = np.where(w < 0, w * n / (z**2).sum(axis=1), w)
        one = self.pc**2 if self.separable else np.outer(self.pc, self.pc)
        many = scaled @ y**2 if self.separable else (y.T * scaled) @ y
        kept = 1 + self.c1 * ((1 - h) * cc * (2 - cc) - 1) - self.cmu * w.sum()
        self.C = kept * self.C + self.c1 * one + self.cmu * many


@pytest.mark.parametrize(
    ("kind", "dim", "active", "gap"),
    [
        (el.CMAES, DIM, True, 1),
        (el.CMAES, 30, False, 3),
        (el.SepCMAES, DIM, True, 1),
        (el.SepCMAES, 50_000, True, 1),
    ],
)
def test_follows_the_tutorial(kind, dim, active, gap):
    es = kind(pop_size=POP, active=active, step_size="cumulative")
    book = Textbook(dim, POP, 0.5, active=active, separable=kind is el.SepCMAES, gap=gap)
    state, slope = es.init(KEY, el.Space(np.zeros(dim), behavior_size=2)), gaussian(dim)
    for _ in range(14):  # On a slope the path grows long, so that h_sigma turns off.
        population, state = es.ask(state)
        x = np.asarray(population, float)
        state = es.tell(state, population, x @ slope)
        book.tell(x, x @ slope)
    np.testing.assert_allclose(state.mean / book.sigma, book.m / book.sigma, atol=1e-3)
    np.testing.assert_allclose(covariance(state) / book.sigma**2, book.C, atol=1e-4)


def test_a_step_equals_pycmas_on_the_same_samples():
    es = el.CMAES(pop_size=POP)
    population, state = es.ask(es.init(KEY, np.zeros(DIM)))
    peer = cma.CMAEvolutionStrategy(np.zeros(DIM), 0.5, {"popsize": POP, "verbose": -9, "seed": 1})
    peer.ask()
    peer.tell(list(np.asarray(population, float)), (-gaussian(POP)).tolist(), check_points=False)
    state = es.tell(state, population, gaussian(POP))
    np.testing.assert_allclose(state.mean, peer.mean, atol=1e-6)
    # The step sizes are left out: pycma's has other constants than the tutorial's.
    own, theirs = covariance(state), peer.sm.covariance_matrix
    np.testing.assert_allclose(own / np.trace(own), theirs / np.trace(theirs), atol=1e-4)


@pytest.mark.parametrize("condition", [1e6, 1e10])
def test_solves_a_rotated_ellipsoid_in_float32(condition):
    scales = np.diag(np.sqrt(condition) ** np.linspace(0, 1, DIM))
    fn = el.functions.transform(
        el.functions.sphere, rotation=scales @ el.functions.random_rotation(DIM)
    )
    problem = el.FunctionProblem(fn, np.ones(DIM), direction="minimize")
    result = el.evolve(el.CMAES(), problem, target=1e-6, max_evaluations=750 * np.log10(condition))
    assert (result.stop_reason, result.history["evaluations"][0]) == ("target", 10)
    for state in result.state, el.evolve(el.CMAES(), problem, generations=5000).state:
        factor, pending, _ = map(np.asarray, state.model.covariance)
        assert np.diag(factor).min() > 0 < np.linalg.eigvalsh(pending.reshape(DIM, DIM)).min()
    assert np.linalg.cond(covariance(result.state)) > condition / 10


def test_a_huge_population_keeps_its_step_size_under_control():
    problem = el.FunctionProblem(el.functions.sphere, np.ones(40), direction="minimize")
    result = el.evolve(el.CMAES(pop_size=4000), problem, generations=100, devices=1)
    assert result.history["sigma"].max() < 5 and result.value < 1e-8


@pytest.mark.parametrize("kind", [el.CMAES, el.SepCMAES])
def test_a_lone_survivor_takes_the_mean_and_leaves_the_covariance_its_rank(kind):
    strategy = kind(pop_size=1000, active=False)
    population, state = strategy.ask(strategy.init(KEY, np.zeros(5)))
    told = strategy.tell(state, population, np.r_[0, np.full(999, np.nan)])
    np.testing.assert_allclose(told.mean, population[0], atol=1e-4)
    assert np.linalg.cond(np.cov(strategy.ask(told)[0].T)) < 2


@pytest.mark.filterwarnings("ignore:Some values", "ignore:.* runs")
def test_an_optimum_on_the_edge_of_failure_does_not_draw_the_search_over_it():
    problem = el.FunctionProblem(
        lambda x: (x**2).sum() + (x.sum() - 1) ** 0.5, np.ones(DIM), direction="minimize"
    )
    results = el.sweep(el.CMAES(), problem, seeds=range(16), generations=2500)
    assert np.median([x.value for x in results]) == pytest.approx(1 / DIM, rel=1e-3)
    assert all(
        np.isfinite(x.value) and x.value <= np.nanmin(x.history["best"]) * 1.001 for x in results
    )
    assert sum(x.stop_reason == "failed" for x in results) <= 3  # Rounding can still do it.


@pytest.mark.parametrize("dim", [30_000, 50_000])
def test_a_full_covariance_that_cannot_fit_is_refused(dim, monkeypatch):
    monkeypatch.setattr("evojax_lab.core.devices.device_memory", lambda: 2**34)
    problem = el.FunctionProblem(el.functions.sphere, np.ones(dim), direction="minimize")
    with pytest.raises(ValueError, match=r"needs \d+\.\d GiB.*Use SepCMAES"):
        el.evolve(el.CMAES(), problem, generations=1)


def test_sigma_fits_into_the_bounds():
    space = el.Space([0, 0, 0], lower=[0, 0, 0], upper=[3e-3, np.inf, 0])
    sigma = np.asarray(el.SepCMAES(sigma=0.5).init(KEY, space).sigma)
    np.testing.assert_allclose(sigma, [1e-3, 0.5, 0], atol=1e-9)
    assert sigma.min() > 0
