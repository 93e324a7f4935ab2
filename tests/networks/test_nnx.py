import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import evojax_lab as el
from evojax_lab.networks.weights import by_path
from tests.helpers import KEY, assert_same, gaussian

X = gaussian(30, 2)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List([nnx.Linear(2, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)])
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.layers[1](self.dropout(self.norm(self.layers[0](x))))


def test_a_model_is_evolved_from_its_weights_and_comes_back(tmp_path):
    model = Model(nnx.Rngs(1))
    model.norm.mean[...] += 3
    before, network = jax.device_get(nnx.state(model, nnx.Param)), el.from_nnx(model)
    problem = el.SupervisedProblem(network, X, X.sum(axis=1), loss="mse")
    assert_same(nnx.state(network.to_nnx(problem.init(KEY)), nnx.Param), before)
    assert el.Evaluator(problem).space._sample is None  # So a GA adds noise to its copies.

    result = el.evolve(el.OpenES(sigma=0.05), problem, generations=200)
    assert result.value < 0.05
    np.testing.assert_allclose(
        network.to_nnx(result.solution.params)(X[0]), result.solution(X[0]), atol=1e-5
    )
    assert_same(jax.device_get(nnx.state(model, nnx.Param)), before)
    assert not model.dropout.deterministic

    result.save(tmp_path / "model")
    loaded = el.load(tmp_path / "model", network=el.from_nnx(Model(nnx.Rngs(2))))
    assert loaded(X[0]) == pytest.approx(result.solution(X[0]))


def test_a_builder_gives_each_key_its_own_weights_and_a_cell_keeps_its_memory():
    network = el.from_nnx(lambda rngs: nnx.SimpleCell(2, 1, rngs=rngs))
    problem = el.SupervisedProblem(network, X.reshape(10, 3, 2), np.zeros(10), loss="mse")
    evaluator = el.Evaluator(problem)
    first, second = jax.jit(jax.vmap(evaluator.space.sample))(jax.random.split(KEY))
    assert not np.allclose(first, second)
    solution, h = evaluator.solution(first), np.zeros(1)
    for x in X[:3]:
        h, _ = network.to_nnx(solution.params)(h, x)
    np.testing.assert_allclose(solution(X[:3]), h, atol=1e-6)


def test_mistakes_name_the_adapter():
    with pytest.raises(TypeError, match="from_nnx"):
        el.SupervisedProblem(Model(nnx.Rngs(0)), X, X, loss="mse")
    for wrong in Model, nn.Dense(1):
        with pytest.raises(TypeError, match="lambda rngs"):
            el.from_nnx(wrong)


def test_a_linen_module_in_training_mode_is_refused():
    network = nn.Sequential([nn.Dense(2), nn.Dropout(0.5, deterministic=False)])
    with pytest.raises(ValueError, match="deterministic=True"):
        el.Evaluator(el.SupervisedProblem(network, X, X, loss="mse"))


def test_a_model_that_generates_writes_tokens():
    class Copier(nnx.Module):
        def __init__(self):
            self.table = nnx.Param(jax.numpy.eye(4))

        def __call__(self, source, target):
            return self.table[...][source]

        def generate(self, source, length):
            return self(source, None).argmax(axis=1)[:length]

    tokens = [[0, 1], [2, 1]]
    problem = el.SupervisedProblem(el.from_nnx(Copier()), tokens, tokens, loss="cross_entropy")
    assert el.accuracy(problem, problem.init(KEY), [[3, 0], [1, 2]], [[3, 0], [1, 1]]) == 0.5


class Twins(nnx.Module):
    """Two layers share a kernel, and the first is also reached through a block with two names."""

    def __init__(self, rngs):
        self.a, self.b = nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
        self.b.kernel = self.a.kernel
        self.block = nnx.List([self.a])
        self.copy = self.block

    def __call__(self, x):
        return self.b(self.a(x))


@pytest.mark.parametrize(
    ("frozen", "evolved"),
    [
        ("nothing", {"a/bias", "a/kernel", "b/bias"}),
        ("a/", {"b/bias"}),
        ("b/", {"a/bias"}),
        ("block/0/kernel", {"a/bias", "b/bias"}),
        ("copy/0/", {"b/bias"}),
    ],
)
def test_a_shared_weight_is_frozen_if_any_of_its_paths_is(frozen, evolved):
    network = el.from_nnx(Twins(nnx.Rngs(0)), trainable=lambda path: not path.startswith(frozen))
    params = el.SupervisedProblem(network, X, X, loss="mse").init(KEY)
    assert set(by_path(params["params"]["model"])) == evolved
    model = network.to_nnx(params)
    assert model.a.kernel is model.b.kernel


def test_choosing_one_path_of_a_shared_weight_names_the_others():
    with pytest.raises(ValueError, match=r"all of its paths.*'a/kernel', 'b/kernel'"):
        el.from_nnx(Twins(nnx.Rngs(0)), trainable=lambda path: path == "b/kernel")
