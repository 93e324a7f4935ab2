"""How often a classifier is right, on data that it was not evolved on."""

from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core import checks, promotion
from evojax_lab.core.types import PyTree
from evojax_lab.engine.binding import bind
from evojax_lab.engine.given import given_solution
from evojax_lab.io.solution import in_order, program
from evojax_lab.policy import columns
from evojax_lab.policy.policy import Policy, squeezed
from evojax_lab.policy.sequences import EachStep, NextToken, SourceToTarget
from evojax_lab.problems import ragged
from evojax_lab.problems.supervised import SupervisedProblem

_BATCH = 256


@promotion.relaxed
def accuracy(
    problem: SupervisedProblem, solution: Any, x: Any, y: Any = None, *, mask: Any = None
) -> float:
    """Return the share of the labels `y` that a `Solution` or params predict from `x`.

    A single logit predicts class 1 if it is positive. A network that generates is right only if
    its whole sequence is, padding aside; one for next tokens, at each. NaN outputs are wrong.

    Args:
        problem: the problem that it was evolved on.
        solution: a `Solution`, a `Result` or params.
        x, y, mask: examples, in any form that the problem takes. DataFrames are read by name.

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
    bound = bind(problem, jax.local_devices()[:1])
    policy = problem.policy
    genomes, stats = given_solution(bound, solution)
    names = columns.of_table(x), columns.of_table(y)
    ends = ragged.Ends(policy._start_token, policy._end_token, problem.pad_token)
    kind = (
        type(policy) if type(policy) is NextToken else ragged.reading(policy.network, y, mask, ends)
    )
    x, y, mask, _ = ragged.examples(kind, x, y, mask, ends, type(policy) is EachStep)
    x = in_order(policy, "x", x, names[0])
    y = in_order(policy, "y", y, names[1])
    x, y = problem._cleaned(type(policy), x, y)
    policy._check(x)
    if type(policy) is Policy and squeezed(x.shape[1:]) != squeezed(policy.input_shape):
        raise ValueError(
            f"x has examples of shape {x.shape[1:]}, but the problem's have shape "
            f"{policy.input_shape}. Prepare it as the problem's data was."
        )
    if isinstance(policy, SourceToTarget):
        policy = policy.with_length(y.shape[1])
    params = bound.layout.unflatten(genomes[0])
    outputs = np.asarray(program(_predict, policy)(params, bound.stats(stats), (x, y, mask)))

    counts = problem._counted(y, mask)
    if kind is SourceToTarget:
        return float(np.all(outputs == y, axis=1, where=True if counts is None else counts).mean())
    is_right = _is_right(problem.loss, outputs, y, policy.head.shape)
    return float((is_right if counts is None else is_right[counts]).mean())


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


def _predict(policy: Policy, params: PyTree, stats: Any, examples: Any) -> Array:
    def predict(example: Any) -> Array:
        if type(policy) is SourceToTarget:  # It must not see the target.
            return policy._predict(params, stats, example[0])
        return policy._outputs(params, stats, *example)

    return jax.lax.map(predict, examples, batch_size=_BATCH)
