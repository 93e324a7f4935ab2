"""`SupervisedProblem` on sequences and source-target pairs, and accuracy on other data."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.metrics import accuracy_score

import evojax_lab as el
from tests.helpers import KEY, assert_same, gaussian, random_params

XS = gaussian(12, 4, 2)
STEPS = np.arange(48).reshape(12, 4) % 3
SOURCES, TARGETS = [[1, 2, 3], [4], [2, 1]], [[3, 2], [4, 1, 1], [1]]
PADDED = el.Transformer(4, hidden_sizes=(), pad_token=0)


def drawn(problem):
    return el.Solution(random_params(problem.init), {}, problem.policy)


def value(problem, solution):
    return jax.jit(problem.score)(KEY, solution.params, {}).value


def cross_entropy(logits, labels):
    return -np.take_along_axis(log_softmax(logits, axis=-1), labels[..., None], axis=-1)


def stepped(solution, xs):
    carry, ys = solution.initial_carry(), []
    for x in xs:
        carry, y = solution.step(carry, x)
        ys.append(y)
    return np.array(ys)


@pytest.mark.parametrize(
    ("x", "y", "loss", "options", "expected"),
    [
        (XS, STEPS[:, 0], "cross_entropy", {}, lambda z: cross_entropy(z[:, -1], STEPS[:, 0])),
        (XS, STEPS[..., None], "cross_entropy", {}, lambda z: cross_entropy(z, STEPS)),
        (XS[..., 0], STEPS, "mse", {}, lambda z: (z - STEPS) ** 2),
        (XS, STEPS, "mse", {"per_step": False}, lambda z: (z[:, -1] - STEPS) ** 2),
    ],
    ids=["last", "each", "scalar-steps", "vector-as-long-as-the-sequence"],
)
def test_a_sequence_is_read_step_by_step_from_a_fresh_carry(x, y, loss, options, expected):
    problem = el.SupervisedProblem(el.RNN(3), x, y, loss=loss, **options)
    solution = drawn(problem)
    outputs = np.array([stepped(solution, xs) for xs in x])
    assert value(problem, solution) == pytest.approx(expected(outputs).mean(), rel=1e-5)
    answer = solution(x[0, :3])
    np.testing.assert_allclose(
        answer, outputs[0, :3] if answer.ndim > outputs.ndim - 2 else outputs[0, 2], atol=1e-6
    )


@pytest.mark.slow
def test_padding_is_added_and_counts_for_nothing():
    problem = el.SupervisedProblem(PADDED, SOURCES, TARGETS, loss="cross_entropy")
    series = el.SupervisedProblem(PADDED, *map(pd.Series, (SOURCES, TARGETS)), loss="cross_entropy")
    frames = pd.DataFrame(np.float64(problem.x)), pd.DataFrame(problem.y).astype(object)
    for other in series, el.SupervisedProblem(PADDED, *frames, loss="cross_entropy"):
        assert_same((other.x, other.y), (problem.x, problem.y))
    solution, logits = drawn(problem), jax.jit(problem.network.apply)
    losses = [
        cross_entropy(logits(solution.params, source, target), target)
        for source, target in zip(map(np.array, SOURCES), map(np.array, TARGETS), strict=True)
    ]
    assert value(problem, solution) == pytest.approx(np.concatenate(losses).mean(), rel=1e-5)

    written = solution([2, 1])
    written[written == 0] = 5  # Padding in a target would be right, whatever was written.
    wrong_at_the_end = [*written[:2], written[2] % 4 + 1]
    targets = [written, written[:1], wrong_at_the_end, written]
    assert el.accuracy(problem, solution, [[2, 1]] * 4, targets) == 0.75
    with pytest.raises(ValueError, match="from 0 to 4, got 5"):
        solution([1, 5])


@pytest.mark.parametrize(
    ("network", "x", "y"),
    [
        (el.LSTM(3), XS, STEPS),
        (el.GRU((2, 3)), XS, STEPS[:, 0]),
        (el.CNN(2, hidden_sizes=3), np.uint8(XS > 0), STEPS[:, 0]),
        (PADDED, SOURCES, TARGETS),
    ],
    ids=["LSTM", "GRU", "CNN", "Transformer"],
)
def test_saved_networks_rebuild_themselves(network, x, y, tmp_path):
    solution = drawn(el.SupervisedProblem(network, x, y, loss="cross_entropy"))
    solution.save(tmp_path / "net")
    loaded = el.load(tmp_path / "net")
    assert loaded._policy == solution._policy
    np.testing.assert_array_equal(loaded(x[0]), solution(x[0]))


@pytest.mark.parametrize(
    ("loss", "encode", "decode"),
    [
        ("cross_entropy", lambda y: y[:, None], lambda z: z.argmax(axis=1)),
        ("cross_entropy", lambda y: np.eye(2)[y], lambda z: z.argmax(axis=1)),
        ("binary_cross_entropy", lambda y: y == 1, lambda z: z > 0),
        (optax.softmax_cross_entropy, lambda y: np.eye(2)[y], lambda z: z.argmax(axis=1)),
    ],
)
def test_accuracy_equals_scikit_learns(loss, encode, decode):
    x, y = gaussian(300, 2), (gaussian(300, seed=1) > 0).astype(int)
    problem = el.SupervisedProblem(el.MLP(()), x[:9], encode(y[:9]), loss=loss)
    solution = drawn(problem)
    expected = accuracy_score(y, decode(np.asarray(jax.vmap(solution)(x))))
    assert el.accuracy(problem, solution, pd.DataFrame(x), encode(y).tolist()) == expected


def test_several_labels_at_once_count_one_by_one():
    x = gaussian(20, 3)
    problem = el.SupervisedProblem(nn.Dense(3), x, x > 0, loss=optax.sigmoid_binary_cross_entropy)
    params = {"params": {"kernel": np.diag([1.0, 1, -1]), "bias": np.zeros(3)}}
    assert el.accuracy(problem, params, x, x > 0) == pytest.approx(2 / 3)


def test_a_network_may_know_more_classes_than_the_data():
    problem = el.SupervisedProblem(nn.Dense(5), XS[:, 0], STEPS[:, 0], loss="cross_entropy")
    assert drawn(problem)(XS[0, 0]).shape == (5,)


def test_a_method_named_generate_does_not_make_a_network_one_of_tokens():
    class Autoencoder(el.MLP):
        def generate(self, code): ...

    problem = el.SupervisedProblem(Autoencoder(), XS[:, 0], XS[:, 0], loss="mse")
    assert drawn(problem)(XS[0, 0]).shape == (2,)
    assert el.GymnaxProblem("CartPole-v1", Autoencoder()).network.out_features == 2


def test_a_loss_that_would_count_the_padding_is_refused():
    problem = el.SupervisedProblem(PADDED, SOURCES, TARGETS, loss=lambda z, y: z.mean())
    with pytest.raises(ValueError, match=r"each token or step, \(3, 3\)"):
        el.Evaluator(problem)


def test_accuracy_refuses_regression_and_other_shapes():
    x, y = XS[:, 0], STEPS[:, 0]
    for loss, held_out, message in (
        ("mse", (x, y), "for classifiers"),
        ("cross_entropy", (x[:, :1], y), r"shape \(2,\)"),
        ("cross_entropy", (x, np.eye(4)[y]), r"y has shape \(12, 4\)"),
        ("cross_entropy", (x, y + 1), "labels 0 to 2, but y has 3"),
        (optax.huber_loss, (x, y / 4), "for classifiers"),
    ):
        problem = el.SupervisedProblem(el.MLP(()), x, y, loss=loss)
        with pytest.raises(ValueError, match=message):
            el.accuracy(problem, drawn(problem), *held_out)


@pytest.mark.parametrize(
    ("network", "x", "y", "options", "message"),
    [
        (el.GRU(), XS, np.eye(4)[STEPS[:, 0]], {}, "per_step=False or per_step=True"),
        (el.GRU(), XS, STEPS[:, :2], {"per_step": True}, r"\(12, 4, ...\)"),
        (el.MLP(), XS, 255 * np.eye(3)[STEPS[:, 0]], {}, "between 0 and 1"),
        (el.MLP(), XS, STEPS, {"per_step": True}, "for recurrent networks"),
        (el.Transformer(), SOURCES, TARGETS, {}, "pad_token"),
        (el.Transformer(), XS[..., 0], STEPS, {}, "classes 0, 1"),
        (el.Transformer(), np.eye(3)[STEPS], STEPS, {}, "argmax"),
        (el.Transformer(), STEPS * 10**9, STEPS, {}, "GiB"),
        (el.Transformer(), STEPS, STEPS, {"loss": "mse"}, "need loss='cross_entropy'"),
        (el.Transformer(vocab_size=2), STEPS, STEPS, {}, "from 0 to 1, got 2"),
        (el.Transformer(out_features=2), STEPS, STEPS, {}, r"\(4, 2\).*\(4, 3\)"),
    ],
)
def test_bad_sequences(network, x, y, options, message):
    with pytest.raises(ValueError, match=message):
        el.SupervisedProblem(network, x, y, **{"loss": "cross_entropy"} | options)
