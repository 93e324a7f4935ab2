import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error

import evojax_lab as el
from evojax_lab.accel import placement, programs
from evojax_lab.engine.bound_problem import score_rows
from tests.helpers import KEY, assert_same, gaussian

X, LINEAR = gaussian(30, 2), el.MLP(hidden_sizes=())
CLASSES = np.arange(30) % 3


def draw(problem):
    return jax.tree.map(lambda x: gaussian(*x.shape, seed=1), jax.eval_shape(problem.init, KEY))


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        ("mse", X[:, 0], mean_squared_error),
        ("mse", X, mean_squared_error),
        ("binary_cross_entropy", CLASSES == 0, lambda y, z: log_loss(y, expit(z))),
        ("cross_entropy", CLASSES, lambda y, z: log_loss(y, softmax(z, axis=1))),
        ("cross_entropy", np.eye(3)[CLASSES], lambda y, z: log_loss(y, softmax(z, axis=1))),
        (lambda outputs, y: jnp.abs(outputs - y), X[:, :1], mean_absolute_error),
    ],
)
def test_losses_equal_scikit_learn(loss, y, expected):
    problem = el.SupervisedProblem(LINEAR, X, y, loss=loss)
    params = draw(problem)
    layer = params["params"]["Dense_0"]
    value = jax.jit(problem.score)(KEY, params, {}).value
    assert value == pytest.approx(expected(y, X @ layer["kernel"] + layer["bias"]), rel=1e-5)


@pytest.mark.parametrize("loss", ["mse", "cross_entropy"])
@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.tolist(), CLASSES.tolist()),
        (X.astype(float), CLASSES[:, None].astype(float)),
        (pd.DataFrame(X), pd.Series(CLASSES, index=range(30, 0, -1))),
        (pd.DataFrame(X).astype("Float64"), pd.DataFrame({"y": CLASSES}).astype("Int64")),
    ],
)
def test_data_as_users_bring_it(x, y, loss):
    clean, brought = (el.SupervisedProblem(LINEAR, *d, loss=loss) for d in ((X, CLASSES), (x, y)))
    assert_same((clean.x, clean.y), (brought.x, brought.y))
    assert clean.policy == brought.policy._replace(_columns=(None, None))


def test_minibatches_follow_the_key_and_average_to_the_whole():
    whole, batched = (
        el.SupervisedProblem(LINEAR, X, CLASSES, loss="mse", batch_size=n) for n in (30, 8)
    )
    assert batched.stochastic and not whole.stochastic
    values = el.evaluate(batched, draw(whole), repeats=2000)
    assert values.std() > 0.1
    assert values.mean() == pytest.approx(el.evaluate(whole, draw(whole))[0], rel=0.03)


def test_new_data_of_the_same_shape_compiles_nothing(compilations):
    first, second = (el.SupervisedProblem(LINEAR, X, y, loss="mse") for y in (CLASSES, -CLASSES))
    params = draw(first)
    before = el.evaluate(first, params)
    with compilations() as compiled:
        assert el.evaluate(second, params)[0] != before[0]
    assert compiled == []


def test_the_data_goes_to_the_device_once_and_stays_out_of_the_program():
    x = gaussian(20_000, 8)
    evaluator = el.Evaluator(el.SupervisedProblem(LINEAR, x, x[:, 0], loss="mse", batch_size=4))
    bound = evaluator._bound
    key, rows = placement.replicate((KEY, gaussian(2, bound.layout.dim)), bound.mesh)
    assert len(jax.jit(score_rows).lower(bound, key, rows, None, {}).as_text()) < x.nbytes / 8
    first = evaluator(key, rows).fitness
    with jax.transfer_guard("disallow_explicit"):
        again = programs.Programs(bound.mesh)(score_rows, bound, key, rows, None, {})[0].fitness
    np.testing.assert_array_equal(first, again)


def test_modules_that_hold_arrays():
    class Projected(nn.Module):
        matrix: np.ndarray

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x @ self.matrix)

    problems = [
        el.SupervisedProblem(Projected(k * np.eye(2)), X, CLASSES, loss="mse") for k in (1, 2)
    ]
    assert len({el.evaluate(problem, draw(problem))[0] for problem in problems}) == 2


def test_collections_other_than_params_are_not_evolved():
    network = nn.Sequential([nn.BatchNorm(use_running_average=True), nn.Dense(1)])
    problem = el.SupervisedProblem(network, X, X.sum(axis=1), loss="mse")
    result = el.evolve(el.OpenES(), problem, generations=100)
    assert result.value < 0.01 and list(result.solution.params) == ["params"]
    assert result.solution([1, 2]) == pytest.approx(3, abs=0.3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": np.where(X > 1.5, np.nan, X)}, "x has NaN"),
        ({"y": [None] + [1] * 29}, "y has NaN.*row 0"),
        ({"x": X[:29]}, "29 examples and y has 30"),
        ({"x": [[1, 2], [3]]}, "equal length"),
        ({"x": []}, "at least one example"),
        ({"y": ["cat"] * 30}, "must be numbers"),
        ({"loss": "MSE"}, "Did you mean 'mse'"),
        ({"loss": "binary_cross_entropy"}, "between 0 and 1"),
        ({"loss": "cross_entropy", "y": CLASSES - 1}, "y has -1"),
        ({"loss": "cross_entropy", "y": CLASSES * 1e12}, "GiB"),
        ({"loss": "cross_entropy", "network": el.MLP(out_features=2)}, r"\(2,\).*needs \(3,\)"),
        ({"network": nn.Dense(30)}, r"\(30,\).*needs \(1,\)"),
    ],
)
def test_bad_data(arguments, message):
    with pytest.raises(ValueError, match=message):
        el.SupervisedProblem(**{"network": LINEAR, "x": X, "y": CLASSES, "loss": "mse"} | arguments)
