"""How often a classifier is right, on data that it was not evolved on."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core import checks
from evojax_lab.engine.given import given_solution
from evojax_lab.engine.task import Task
from evojax_lab.policy.policy import Head, Policy, squeezed
from evojax_lab.policy.sequences import SourceToTarget
from evojax_lab.problems import data
from evojax_lab.problems.supervised import SupervisedProblem

_BATCH = 256


def accuracy(problem: SupervisedProblem, solution: Any, x: Any, y: Any) -> float:
    """Return the share of the labels `y` that a `Solution` or params predict from `x`.

    A single logit predicts class 1 if it is positive. A network that generates is right only if
    its whole sequence is, padding aside. NaN outputs are wrong.

    Args:
        problem: the problem that it was evolved on.
        x, y: examples, in any form that the problem takes.
    """
    checks.instance("problem", problem, SupervisedProblem, "the one that was evolved on")
    if problem.loss == "mse":
        raise ValueError(
            "Accuracy is for classifiers, and this problem's loss is 'mse'. For the loss on other "
            "data, evaluate the solution on a SupervisedProblem of that data."
        )
    task, policy = Task.of(problem, devices=jax.local_devices()[:1]), problem.policy
    genomes, stats = given_solution(task, solution)
    x, y = problem._prepared(type(policy), *data.examples(x, y, problem.pad_token))
    policy.check(x)
    if type(policy) is Policy and squeezed(x.shape[1:]) != squeezed(policy.input_shape):
        raise ValueError(
            f"x has examples of shape {x.shape[1:]}, but the problem's have shape "
            f"{policy.input_shape}. Prepare it as the problem's data was."
        )
    if isinstance(policy, SourceToTarget):
        head = Head("raw", (y.shape[1], policy.head.shape[1]))
        policy = dataclasses.replace(policy, head=head)
    outputs = np.asarray(_predict(policy, task.layout.unflatten(genomes[0]), task.stats(stats), x))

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


@functools.partial(jax.jit, static_argnums=0)
def _predict(policy: Policy, params: Any, stats: Any, x: Array) -> Array:
    predict = functools.partial(policy.predict, params, stats)
    return jax.lax.map(predict, x, batch_size=_BATCH)
