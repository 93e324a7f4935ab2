"""How often a classifier is right, on data that it was not evolved on."""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core import checks
from evojax_lab.engine.scoring import Scoring
from evojax_lab.io.solution import in_order, program
from evojax_lab.policy import columns
from evojax_lab.policy.policy import Policy, squeezed
from evojax_lab.policy.sequences import SourceToTarget
from evojax_lab.policy.spaces import Head
from evojax_lab.problems import data
from evojax_lab.problems.supervised import SupervisedProblem

_BATCH = 256


def accuracy(problem: SupervisedProblem, solution: Any, x: Any, y: Any) -> float:
    """Return the share of the labels `y` that a `Solution` or params predict from `x`.

    A single logit predicts class 1 if it is positive. A network that generates is right only if
    its whole sequence is, padding aside. NaN outputs are wrong.

    Args:
        problem: the problem that it was evolved on.
        solution: a `Solution`, a `Result` or params.
        x, y: examples, in any form that the problem takes. DataFrames are read by their names.

    >>> x, y = [-1, 1], [0, 1]
    >>> problem = el.SupervisedProblem(el.Polynomial(), x, y, loss="binary_cross_entropy")
    >>> el.accuracy(problem, {"params": {"coefficients": np.array([0.0, 1.0])}}, [-2, 3], [0, 0])
    0.5
    """
    checks.instance("problem", problem, SupervisedProblem, "the one that was evolved on")
    if problem.loss == "mse":
        raise ValueError(
            "Accuracy is for classifiers, and this problem's loss is 'mse'. For the loss on other "
            "data, evaluate the solution on a SupervisedProblem of that data."
        )
    scoring, policy = Scoring(problem, jax.local_devices()[:1]), problem._acting
    task, (genomes, stats) = scoring.task, scoring.given_solution(solution)
    names = columns.of_table(x), columns.of_table(y)
    x, y = data.examples(x, y, problem.pad_token)
    x, y = in_order(policy, "x", x, names[0]), in_order(policy, "y", y, names[1])
    x, y = problem._cleaned(type(policy), x, y)
    policy._check(x)
    if type(policy) is Policy and squeezed(x.shape[1:]) != squeezed(policy.input_shape):
        raise ValueError(
            f"x has examples of shape {x.shape[1:]}, but the problem's have shape "
            f"{policy.input_shape}. Prepare it as the problem's data was."
        )
    if isinstance(policy, SourceToTarget):
        head = Head("raw", (y.shape[1], policy.head.shape[1]))
        policy = policy._replace(head=head)
    params = task.layout.unflatten(genomes[0])
    outputs = np.asarray(program(_predict, policy)(params, task.stats(stats), x))

    if isinstance(policy, SourceToTarget):
        return float(np.all((outputs == y) | (y == problem.pad_token), axis=1).mean())
    return float(_is_right(problem.loss, outputs, y, policy.head.shape).mean())


def _is_right(loss: Any, outputs: np.ndarray, y: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Compare outputs `[..., *shape]` with classes, one-hot rows or binary labels."""
    are_classes = bool(shape) and outputs.shape[:-1] == y.shape
    if not are_classes and outputs.shape != y.shape:
        raise ValueError(
            f"y has shape {y.shape}, but the outputs have {outputs.shape}. Give targets in the "
            "form that the problem has them."
        )
    labels = np.arange(shape[-1] if are_classes else 2)
    if (are_classes or callable(loss)) and (wrong := y[~np.isin(y, labels)]).size:
        raise ValueError(
            f"Accuracy is for classifiers. This one has the labels 0 to {labels[-1]}, but y has "
            f"{wrong[0]}. Number the classes as they were for the search."
        )
    if not are_classes:
        is_one_hot = callable(loss) and shape and np.all(y.sum(axis=-1) == 1)
        if loss != "cross_entropy" and not is_one_hot:
            return np.where(y > 0.5, outputs > 0, outputs <= 0)
        y = y.argmax(axis=-1)
    return (outputs.argmax(axis=-1) == y) & ~np.isnan(outputs).any(axis=-1)


def _predict(policy: Policy, params: Any, stats: Any, x: Array) -> Array:
    predict = functools.partial(policy._predict, params, stats)
    return jax.lax.map(predict, x, batch_size=_BATCH)
