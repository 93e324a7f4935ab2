"""Optimisers and sigma, with the structure of the params."""

import pathlib
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import evojax_lab as el
from evojax_lab.io.checkpoint_files import Directory
from tests.helpers import KEY, assert_same, gaussian, sphere
from tests.strategies.test_contract import ONE_OF_EACH, STRATEGIES

X0 = {"body": {"bias": np.zeros(3), "kernel": gaussian(4, 3)}, "head": gaussian(3, 5, seed=1)}
PROBLEM = el.FunctionProblem(sphere, X0, direction="minimize", behavior=lambda x: x["head"][0, :2])
KINDS = el.OpenES, el.PGPE, el.ARS, el.LowRankES


@pytest.fixture(scope="module")
def space():
    return el.Evaluator(PROBLEM).space


def stepped(strategy, space):
    rows, state = strategy.ask(strategy.init(KEY, space))
    return space.unflatten(strategy.tell(state, rows, np.arange(len(rows)) % 5).mean - space.x0)


@pytest.mark.parametrize("kind", KINDS)
def test_labels_reach_their_leaves(kind, space):
    parts = {"go": optax.adam(0.1), "stay": optax.set_to_zero()}
    optimizer = optax.partition(parts, {"body": "stay", "head": "go"})
    step = stepped(kind(pop_size=8, optimizer=optimizer), space)
    assert not any(map(np.any, jax.tree.leaves(step["body"])))
    np.testing.assert_allclose(np.abs(step["head"]), 0.1, rtol=1e-3)


def test_muon_takes_an_orthogonal_step(space):
    step = stepped(el.OpenES(pop_size=16, optimizer=optax.contrib.muon), space)["head"]
    singular = np.linalg.svd(step, compute_uv=False)
    assert singular.max() / singular.min() < 1.8 and np.std(np.abs(step)) > 0.1 * np.abs(step).max()


def test_the_built_in_optimisers_lose_nothing_by_a_vector(space):
    given = (
        el.OpenES(pop_size=8, optimizer=optax.adam(0.1)),
        el.OpenES(pop_size=8, learning_rate=0.1),
    )
    for a, b in zip(*(jax.tree.leaves(stepped(x, space)) for x in given), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_an_optimiser_for_a_vector_needs_flatten_and_a_wrong_mask_is_refused(space):
    first = optax.stateless(lambda gradient, _: gradient * (jnp.arange(30) == 0))
    with pytest.raises(TypeError, match=r"pass optax\.flatten"):
        stepped(el.OpenES(pop_size=8, optimizer=first), space)
    step = stepped(el.OpenES(pop_size=8, optimizer=optax.flatten(first)), space)
    assert np.flatnonzero(space.flatten(step)).tolist() == [0]
    with pytest.raises(ValueError, match="gets params of shapes"):
        el.OpenES(optimizer=optax.masked(optax.adam(0.1), {"haed": True})).init(KEY, space)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (i > 1)) for i, x in enumerate(ONE_OF_EACH)]
)
def test_a_pytree_of_sigmas_is_the_same_as_one_for_each_parameter(name, space):
    strategy, tree = STRATEGIES[name], {"body": 0.25, "head": np.arange(1, 6) / 8}

    def asked(sigma):
        inner = getattr(strategy, "inner", None)
        own = strategy.replace(
            **{"inner": inner.replace(sigma=sigma)} if inner else {"sigma": sigma}
        )
        rows, state = own.ask(own.init(KEY, space))
        return own.ask(own.tell(state, rows, el.Scores(rows[:, 0], rows[:, :2])))[0]

    if isinstance(strategy, el.LowRankES):
        with pytest.raises(ValueError, match="one sigma for each leaf"):
            asked(tree)
        np.testing.assert_allclose(asked({"body": 0.25, "head": 0.25}), asked(0.25), atol=1e-6)
    else:
        assert_same(asked(tree), asked([0.25] * 15 + [*tree["head"]] * 3))


@pytest.mark.slow
def test_each_leaf_gets_its_sigma_through_restarts_and_sweeps(space):
    strategy = el.LowRankES(pop_size=512, sigma={"body": 0.01, "head": 2.0})
    rows, state = strategy.ask(strategy.init(KEY, space))
    noise = jax.vmap(strategy.genome, (None, 0))(state, rows) - space.x0
    np.testing.assert_allclose([noise[:, :15].std(), noise[:, 15:].std()], [0.01, 2], rtol=0.15)
    flat = el.FunctionProblem(
        lambda x: 0 * sphere(x), [np.zeros(2), np.zeros(3)], direction="minimize"
    )
    result = el.evolve(el.SNES(sigma=[0.1, 0.2]), flat, generations=60, restarts=el.BIPOP())
    assert result.history["restarts"][-1] > 0
    grid = {"sigma": [{"body": 0.1, "head": x} for x in (0.1, 0.3)]}
    results = el.sweep(el.SimpleES(), PROBLEM, seeds=1, grid=grid, generations=1)
    assert [x.history["sigma"][0] for x in results] == pytest.approx([0.1, 0.2])


def test_a_wrong_sigma_is_refused_by_its_path(space):
    with pytest.raises(ValueError, match=r"sigma\['head'\] must be a finite"):
        el.GA(sigma={"body": 0.1, "head": -1})
    for wrong in [0.1, 0.2], {"body": 0.1}, {"body": 0.1, "head": np.ones(4)}:
        with pytest.raises(ValueError, match=r"params of shapes.*'kernel': \(4, 3\)"):
            el.GA(sigma=wrong).init(KEY, space)


@pytest.mark.parametrize("optimizer", [None, "adam"])
def test_defaults_follow_the_size_of_trained_weights(optimizer):
    def step(scale):
        x0 = np.r_[gaussian(600) * scale, gaussian(40, seed=1), np.zeros(5)]
        space = el.Space(x0, shapes=[(20, 30), (40,), (5,)], starts_trained=True)
        return stepped(el.LowRankES(pop_size=8, optimizer=optimizer), space)

    small, large = step(1e-3), step(10.0)
    np.testing.assert_allclose(large[0] / 1e4, small[0], atol=1e-8)
    np.testing.assert_allclose(large[1], small[1], atol=1e-6)
    assert 0.005 < np.std(large[0]) / 10 < 0.03 and np.all(small[2] != 0)


def test_an_optimiser_whose_state_is_none_gets_the_usual_gradient(space):
    descend = optax.GradientTransformation(
        lambda _: None, lambda gradient, *_: (optax.tree.scale(-0.1, gradient), None)
    )
    steps = (
        stepped(el.LowRankES(pop_size=8, optimizer=x), space) for x in (descend, optax.sgd(0.1))
    )
    assert_same(*steps)


def older(folder, generations):
    """Lamb scales by the norm of what it sees, and the leaf has four axes."""
    x0 = {"a": gaussian(2, 8, 2, 4), "b": np.ones(3)}
    problem = el.FunctionProblem(sphere, x0, direction="minimize")
    strategy = el.LowRankES(pop_size=8, optimizer=optax.lamb(0.05))
    return el.evolve(strategy, problem, generations=generations, checkpoint_dir=folder)


def test_an_older_checkpoint_keeps_the_moments_of_its_vector(tmp_path):
    fixture = pathlib.Path(__file__).parents[1] / "fixtures/checkpoint-v2-lamb"
    saved = Directory(fixture).read().arrays
    as_saved = older(shutil.copytree(fixture, tmp_path / "run"), 5)
    moments = jax.tree.leaves(as_saved.state.optimizer_state[0].mu)
    assert [x.shape for x in moments] == [(2, 8, 2, 4), (3,)]
    assert_same(
        np.concatenate([x.ravel() for x in moments]), saved["carry.state.optimizer_state[0].mu"]
    )
    assert older(tmp_path / "run", 12).value < as_saved.value
    assert older(tmp_path / "run", 13).generations == 13
