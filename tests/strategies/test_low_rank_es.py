import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import evojax_lab as el
from evojax_lab.accel import placement, programs
from evojax_lab.accel.scorers import ShardedScorer
from tests.helpers import KEY, gaussian, sphere

X, CLASSES, TOKENS = gaussian(6, 3, 20), np.arange(6) % 3, np.arange(18).reshape(6, 3)


class Mixed(nn.Module):
    """A user's module: layers that share their products, and one that cannot."""

    @nn.compact
    def __call__(self, x):
        x = nn.DenseGeneral((2, 6))(nn.Conv(12, (1, 2))(x[None])[0])
        x = nn.DenseGeneral(12, axis=(1, 2))(jnp.tanh(x))
        w = self.param("w", nn.initializers.normal(), (7, 12))
        return nn.Dense(3)((w @ x[0] + x[1] @ w.T) * jnp.abs(w).sum(axis=1))


def classifier(network, x=X, y=CLASSES):
    return lambda: el.SupervisedProblem(network, x, y, loss="cross_entropy", batch_size=5)


def penalised(kind, *args, **options):
    class Penalised(kind):
        def score_batch(self, key, params, stats):
            evaluation = super().score_batch(key, params, stats)
            return evaluation._replace(value=evaluation.value + 100)

    return Penalised(*args, **options)


def bowl(x0, **options):
    return lambda: el.FunctionProblem(sphere, x0, direction="minimize", **options)


PROBLEMS = {
    "linen": classifier(Mixed()),
    "nnx": classifier(el.from_nnx(nnx.Linear(20, 3, rngs=nnx.Rngs(0))), X[:, 0]),
    "narrow": lambda: el.SupervisedProblem(el.MLP(9), gaussian(32, 8), gaussian(32, 3), loss="mse"),
    "recurrent": classifier(el.RNN(8)),
    "transformer": classifier(el.Transformer(8, hidden_sizes=()), TOKENS, TOKENS),
    "environment": lambda: el.GymnaxProblem(
        "Pendulum-v1", el.RNN(6), max_steps=9, episodes=2, normalize_obs=True
    ),
    "subclass": lambda: penalised(el.SupervisedProblem, el.MLP(()), X, X[:, 0], loss="mse"),
    "bounds": bowl(np.zeros((5, 6)), bounds=(0, 0.1)),
    "bfloat16": bowl({"a": np.ones((5, 6), jnp.bfloat16), "b": 0.0}),
    "host": lambda: el.HostProblem(np.sum, np.zeros((5, 6)), direction="minimize"),
}


@pytest.mark.parametrize(("name", "rank"), [*((name, 1) for name in PROBLEMS), ("linen", 5)])
@pytest.mark.slow
@pytest.mark.default_flags
def test_scores_equal_those_of_the_members_built_in_full(name, rank):
    evaluator = el.Evaluator(PROBLEMS[name]())
    strategy = el.LowRankES(pop_size=5, rank=rank, sigma=0.2)
    space = jax.eval_shape(lambda: evaluator._bound.space(evaluator._bound.draw(KEY)))
    x0 = np.abs(gaussian(space.dim)) / 40 if name == "bounds" else gaussian(space.dim) / 3
    rows, state = strategy.ask(strategy.init(KEY, el.Space(x0, shapes=space.shapes)))
    genomes = jax.jit(jax.vmap(strategy.genome, (None, 0)))(state, rows)
    thin = evaluator.score_and_update(KEY, rows, asked=(strategy, state))
    for a, b in zip(
        *map(jax.tree.leaves, (thin, evaluator.score_and_update(KEY, genomes))), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=2e-4, atol=1e-5)
    assert rows.shape[1] < space.dim and len(set(thin[0].fitness.tolist())) == 5


@pytest.mark.parametrize("rank", [1, 3])
def test_noise_has_its_rank_and_sigma_and_comes_in_pairs(rank):
    strategy = el.LowRankES(pop_size=2001, rank=rank, sigma=0.5)
    space = el.Space(np.zeros(9 * 8 + 8 + 16), shapes=[(9, 8), (8,), (2, 2, 2, 2)])
    rows, state = strategy.ask(strategy.init(KEY, space))
    noise = np.asarray(jax.vmap(strategy.genome, (None, 0))(state, rows))
    assert rows.shape == (2001, rank * 17 + 8 + 16)
    assert np.linalg.matrix_rank(noise[0, :72].reshape(9, 8), tol=1e-5) == rank
    np.testing.assert_allclose(noise[:-1:2], -noise[1::2], atol=1e-6)
    np.testing.assert_allclose(np.cov(noise.T), 0.25 * np.eye(96), atol=0.09)
    assert not noise[-1].any()


@pytest.mark.parametrize("rank", [1, 2])
def test_the_update_is_the_true_gradient(rank):
    problem = el.SupervisedProblem(el.MLP(6), X[:, 0, :8], X[:, 1, :5], loss="mse")
    evaluator = el.Evaluator(problem)
    strategy = el.LowRankES(
        pop_size=40_000, rank=rank, sigma=0.01, shaping="raw", optimizer=optax.sgd(1.0)
    )
    rows, state = strategy.ask(strategy.init(KEY, evaluator.space))
    told = strategy.tell(state, rows, evaluator(KEY, rows, asked=(strategy, state)))
    loss = jax.grad(lambda x: problem.score(KEY, evaluator._bound.layout.unflatten(x), {}).value)
    gradient = jax.jit(loss)(state.mean)
    assert np.linalg.norm(told.mean - state.mean + gradient) < 0.1 * np.linalg.norm(gradient)


@pytest.mark.cpu_only
def test_chunks_share_one_product_and_the_run_learns(monkeypatch):
    monkeypatch.setattr(placement, "_CPU_CHUNK_BYTES", 2**16)
    x = gaussian(64, 21)
    problem = el.SupervisedProblem(el.MLP(13), x, x[:, 0] > 0, loss="cross_entropy", batch_size=32)
    strategy, evaluator = el.LowRankES(pop_size=63), el.Evaluator(problem, devices=1)
    result = el.evolve(strategy, problem, generations=100)
    assert el.accuracy(problem, result, x, x[:, 0] > 0) > 0.95

    rows, state = strategy.ask(result.state)
    bound = evaluator._bound
    traced = jax.make_jaxpr(bound.scorer())(
        KEY, bound.members_asked(strategy, state, rows), {}
    ).jaxpr
    names = [(eqn.primitive.name, eqn.outvars[0].aval.shape) for eqn in traced.eqns]
    assert ("dot_general", (32, 13)) in names and "scan" in dict(names)
    with pytest.raises(ValueError, match=r"asked=\(strategy, state\)"):
        evaluator(KEY, rows)
    with pytest.raises(ValueError, match="pass on what ask returns"):
        evaluator(KEY, rows[:, 1:], asked=(strategy, state))


def test_skipping_candidates_changes_neither_the_winner_nor_its_value(monkeypatch):
    def run():
        result = el.evolve(el.LowRankES(pop_size=8), classifier(el.MLP(()))(), generations=15)
        return result.value, result.failure_rate, result.solution.params

    skipping = run()
    monkeypatch.setattr(ShardedScorer, "validate", lambda self, *args: self.repeat(*args[:3]))
    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    chex.assert_trees_all_close(skipping, run(), rtol=1e-5)


def test_validation_follows_a_subclasss_score_too():
    problem = penalised(el.GymnaxProblem, "CartPole-v1", el.MLP(()), max_steps=1)
    assert el.evaluate(problem, problem.init(KEY), repeats=2, devices=1).tolist() == [101, 101]


def test_refusals():
    with pytest.raises(ValueError, match="rank must be"):
        el.LowRankES(rank=0)
    with pytest.raises(ValueError, match="sigma must be a number, got"):
        el.LowRankES(sigma=np.ones(2))
    with pytest.raises(ValueError, match="sigma has shape"):
        el.LowRankES(sigma=[1, 2]).replace(rank=2).init(KEY, [0, 0])
    problem = el.HostProblem(np.sum, np.zeros((2000, 2000)), direction="minimize")
    with pytest.raises(ValueError, match=r"whole members.*GiB"):
        el.evolve(el.LowRankES(pop_size=20_000), problem, generations=1)


@pytest.mark.default_flags
@pytest.mark.usefixtures("exact_products")
@pytest.mark.parametrize("rank", [1, 2])
def test_trained_weights_step_in_pieces_as_whole_members_say(rank):
    shapes = [(5,), (2501, 1000), (3, 500, 1024), (6, 7)]  # With a last short piece, and without.
    x0 = gaussian(sum(map(np.prod, shapes)))
    strategy = el.LowRankES(
        pop_size=4, rank=rank, sigma=0.1, learning_rate=0.3, weight_decay=0.5, shaping=lambda x: x
    )
    rows, state = strategy.ask(strategy.init(KEY, el.Space(x0, shapes=shapes, starts_trained=True)))
    fitness = np.float32([3, 0, 1, 2])
    noise = np.array([strategy.genome(state, row) - x0 for row in rows]) / 0.1
    direction = (fitness - fitness.mean()) / fitness.std() @ noise / 4

    def tell(state, fitness):
        return strategy.tell_as_asked(state, rows, el.Scores(fitness)).mean

    compiled = jax.jit(tell).lower(state, fitness).compile()
    expected = x0 + 0.3 * (direction - 0.5 * x0)
    np.testing.assert_allclose(compiled(state, fitness), expected, atol=1e-4)
    np.testing.assert_array_equal(compiled(state, fitness * np.nan), x0)
    default = el.LowRankES().init(KEY, el.Space(x0, shapes=shapes, starts_trained=True))
    sizes = [np.sqrt(np.mean(x**2)) for x in state.structure.split(x0)]
    np.testing.assert_allclose(default.sigma, 0.04 * np.array(sizes), rtol=1e-4)
    assert compiled.memory_analysis().temp_size_in_bytes < x0.nbytes / 2
