"""The loss of a network on a data set."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.genome import Params
from evojax_lab.core.scorer import Evaluation, Stats
from evojax_lab.policy import columns
from evojax_lab.policy.policy import Policy
from evojax_lab.policy.sequences import EachStep, LastStep, SourceToTarget, generates
from evojax_lab.policy.spaces import Head
from evojax_lab.problems import data
from evojax_lab.problems.network import NetworkProblem


def _cross_entropy(logits: Array, y: Array) -> Array:
    if y.shape == logits.shape:
        return optax.softmax_cross_entropy(logits, y)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


_LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "mse": optax.squared_error,
    "binary_cross_entropy": optax.sigmoid_binary_cross_entropy,
    "cross_entropy": _cross_entropy,
}


class SupervisedProblem(NetworkProblem):
    """Minimises the mean loss of `network` on inputs `x` and targets `y`.

    Args:
        network: a Flax module from one example to raw outputs; a classifier returns logits.
            A recurrent one reads each example as a sequence. One that generates, as a
            `Transformer` does, learns to write the tokens `y` from the tokens `x`.
        x: `[n, ...]` inputs, as an array, lists or a DataFrame; `[n, steps, ...]` for sequences.
        y: `[n, ...]` targets; `[n, 1]` is the same as `[n]`. For `"cross_entropy"`, classes
            0, 1, ... or one-hot rows.
        loss: `"mse"`, `"binary_cross_entropy"`, `"cross_entropy"`, or a function of a batch's
            `(outputs, targets)`, whose result is averaged. Single outputs arrive as `[n]`.
        batch_size: examples drawn, with replacement, for each generation; None for all of them.
        per_step: whether a recurrent network has a target at each step, or one after the last.
            By default, at each step if `y` is `[n, steps, ...]`.

    >>> problem = el.SupervisedProblem(el.MLP(), [[0, 1], [1, 0]], [0, 2], loss="cross_entropy")
    >>> problem.network.out_features, problem.stochastic
    (3, False)
    """

    direction = "minimize"

    def __init__(
        self,
        network: nn.Module,
        x: Any,
        y: Any,
        *,
        loss: str | Callable[[Array, Array], Array],
        batch_size: int | None = None,
        per_step: bool | None = None,
    ) -> None:
        checks.lookup("loss", loss, _LOSSES)
        self.loss = loss
        self.pad_token = getattr(network, "pad_token", None) if generates(network) else None
        names = columns.of_table(x), columns.of_table(y)
        x, y = data.examples(x, y, self.pad_token)
        kind = self._kind(network, x, y, per_step)
        x, y = self._cleaned(kind, x, y)

        output_shape = y.shape[2 if kind is EachStep else 1 :]
        has_classes = kind is SourceToTarget or (loss == "cross_entropy" and y.dtype.kind == "i")
        if has_classes:
            output_shape += (max(int(y.max()) + 1, (self.pad_token or 0) + 1, 2),)
        input_shape = x.shape[2:] or (1,) if issubclass(kind, LastStep) else x.shape[1:]
        head = Head("raw", output_shape)
        policy = kind._of(network, input_shape, x.dtype.name, head, _columns=names)
        if isinstance(policy, SourceToTarget):
            policy = policy.with_vocabulary(max(int(x.max()), self.pad_token or 0) + 1)
        policy._check(x)
        if has_classes and getattr(network, "out_features", 0) is not None:
            # The network may know classes that this data happens to lack.
            classes = max((*policy._sized(None).head.shape[-1:], output_shape[-1]))
            policy = policy._replace(head=Head("raw", (*output_shape[:-1], classes)))
        # A user's loss may want other outputs than targets, such as a mean and a variance.
        self._policy = policy._sized(
            None if callable(loss) else f"{loss} with y of shape {y.shape}"
        )

        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        self.stochastic = self.batch_size is not None and self.batch_size < len(x)
        self.x, self.y = jax.device_put((x, y))

    def score(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        x, y = self.x, self.y
        if self.stochastic and self.batch_size:
            rows = jax.random.randint(key, (self.batch_size,), 0, len(x))
            x, y = x[rows], y[rows]
        outputs = jax.vmap(self._acting._outputs, (None, None, 0, 0))(params, stats, x, y)
        losses = checks.lookup("loss", self.loss, _LOSSES)(outputs, y)
        if self.pad_token is None:
            return Evaluation(jnp.mean(losses))
        if jnp.shape(losses) != y.shape:
            raise ValueError(
                f"With a pad_token, loss must give a number for each token, {y.shape}, so that the "
                f"padding can be left out; got {jnp.shape(losses)}. Do not average inside it."
            )
        is_real = y != self.pad_token
        return Evaluation(jnp.sum(losses, where=is_real) / jnp.maximum(is_real.sum(), 1))

    def _kind(
        self, network: nn.Module, x: np.ndarray, y: np.ndarray, per_step: bool | None
    ) -> type[Policy]:
        """Return how the network reads an example."""
        if not hasattr(network, "initialize_carry"):
            if per_step is not None:
                raise ValueError("per_step is for recurrent networks, such as GRU(). Leave it out.")
            if generates(network) and self.loss in ("mse", "binary_cross_entropy"):
                raise ValueError(f"Tokens need loss='cross_entropy', got {self.loss!r}.")
            return SourceToTarget if generates(network) else Policy
        has_steps = y.shape[1:2] == x.shape[1:2]
        if per_step and not has_steps:
            raise ValueError(
                f"per_step needs y of shape ({len(x)}, {x.shape[1]}, ...), a target for each step "
                f"of x; got {y.shape}."
            )
        if per_step is None and has_steps and self.loss == "cross_entropy" and _is_one_hot(y):
            raise ValueError(
                f"y of shape {y.shape} could be one-hot rows, or a class for each step of x. "
                "Pass per_step=False or per_step=True."
            )
        is_each = has_steps and x.shape[1] > 1 if per_step is None else per_step
        return EachStep if is_each else LastStep

    def _cleaned(
        self, kind: type[Policy], x: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return examples and targets as the loss takes them. Only classes are integers."""
        if kind is SourceToTarget:
            return data.tokens("x", x), data.tokens("y", y)
        leading = 2 if kind is EachStep else 1
        y = y[..., 0] if y.shape[leading:] == (1,) else y
        if callable(self.loss):
            return x, y
        if self.loss == "cross_entropy" and y.ndim == leading:
            return x, data.labels("y", y, "cross_entropy")
        if self.loss != "mse" and (y.min() < 0 or y.max() > 1):
            raise ValueError(
                f"{self.loss} needs targets between 0 and 1, but y spans [{y.min()}, {y.max()}]. "
                "Map two classes to 0 and 1; for more, use loss='cross_entropy' with classes 0, 1, "
                "2, ...."
            )
        return x, y.astype(jax.dtypes.canonicalize_dtype(float))


def _is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.allclose(y.sum(axis=1), 1))
