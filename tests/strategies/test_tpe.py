"""TPE needs bounds and scores only some members, so it gets the contract's faults here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import evojax_lab as el
from evojax_lab.strategies.parzen import Numbers
from tests.helpers import KEY, assert_same

SPACE = {
    "kind": el.Choice([{"a": el.Real(0, 1)}, {"b": el.Real(0, 1)}, {"c": el.Integer(0, 9)}]),
    "rate": el.Real(1e-4, 1, log=True),
}


def loss(x):
    own = abs(x["kind"]["b"] - 0.9) if "b" in x["kind"] else 0.5
    return np.nan if x["rate"] > 0.5 else own + abs(np.log10(x["rate"]) + 3)


def search(**options):
    return el.minimize(loss, SPACE, strategy=el.TPE(), **options)


@pytest.mark.filterwarnings("ignore:Some values")
def test_finds_the_option_and_its_own_variable_and_resumes(tmp_path):
    result = search(max_evaluations=90)
    assert result.value < 0.05  # A random point is that good once in 2,400 draws.
    search(max_evaluations=25, checkpoint_dir=tmp_path)
    assert_same(search(max_evaluations=90, checkpoint_dir=tmp_path).state, result.state)


def test_a_density_has_a_mass_of_one_and_its_samples_follow_it():
    estimator = Numbers.fit(jnp.array([0.02, 0.1, 0.15, 0.9]), jnp.array([1, 1, 0.5, 0]))
    grid = np.linspace(0, 1, 2001)
    density = estimator.density(grid)
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    samples = jax.vmap(estimator.sample)(jax.random.split(KEY, 200))
    assert samples.mean() == pytest.approx(np.trapezoid(density * grid, grid), abs=0.01)


@pytest.mark.parametrize("count", [1, 32, 33, 70])
def test_a_density_of_the_first_points_is_a_mixture_of_scipys_truncated_normals(count):
    rng = np.random.default_rng(0)
    weights = rng.random(70, np.float32) * (np.arange(70) < count)
    estimator = Numbers.fit(jnp.array(rng.random(70, np.float32)), jnp.array(weights))
    centers, widths, _ = map(np.asarray, estimator)
    x = np.linspace(0, 1, 9, dtype=np.float32)
    kernels = stats.truncnorm(-centers / widths, (1 - centers) / widths, centers, widths)
    expected = (1 + kernels.pdf(x[:, None]) @ weights) / (1 + weights.sum())
    np.testing.assert_allclose(estimator.density(x, jnp.int32(count)), expected, rtol=1e-4)


def test_each_of_several_choices_finds_its_own_option():
    sizes = [2, 3, 2, 4, 3]
    wanted = [1, 0, 0, 3, 2]
    x0 = [el.Choice(range(size)) for size in sizes]
    points = np.random.default_rng(0).integers(0, sizes, (200, len(sizes)))
    optimizer = el.Optimizer(el.TPE(), x0, direction="minimize")
    optimizer.add(points.tolist(), (points != wanted).sum(axis=1))
    proposed = optimizer.result.strategy.ask(optimizer.result.state)[0]
    ends = np.cumsum(sizes)[:-1]
    chosen = [keys.argmax(axis=1) for keys in np.split(np.asarray(proposed), ends, axis=1)]
    assert stats.mode(chosen, axis=1).mode.tolist() == wanted


@pytest.mark.slow
def test_passes_the_checks_that_users_get():
    el.testing.check_strategy(el.TPE(), el.Space(np.zeros(2), lower=-1, upper=1))


def test_refuses_a_space_without_bounds():
    with pytest.raises(ValueError, match=r"needs bounds.*SurrogateCMAES"):
        el.TPE().init(KEY, np.zeros(2))
