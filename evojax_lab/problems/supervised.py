"""The loss of a network on a data set."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from evojax_lab.core import checks, devices
from evojax_lab.core.genome import Params
from evojax_lab.core.policy import Head, Policy
from evojax_lab.core.problem import Evaluation, Stats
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
        x: `[n, ...]` inputs, as an array, lists or a DataFrame.
        y: `[n, ...]` targets; `[n, 1]` is the same as `[n]`. For `"cross_entropy"`, classes
            0, 1, ... or one-hot rows.
        loss: `"mse"`, `"binary_cross_entropy"`, `"cross_entropy"`, or a function of a batch's
            `(outputs, targets)`, whose result is averaged. Single outputs arrive as `[n]`.
        batch_size: examples drawn, with replacement, for each generation; None for all of them.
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
    ) -> None:
        checks.lookup("loss", loss, _LOSSES)
        x, y = _numbers("x", x), _numbers("y", y)
        if len(x) != len(y):
            raise ValueError(
                f"x has {len(x)} examples and y has {len(y)}. Give one target for each example, "
                "with examples along the first axis."
            )
        x = x[:, None] if x.ndim == 1 else x
        y = y[:, 0] if y.shape[1:] == (1,) else y
        y, output_shape = _targets(y, loss, getattr(network, "out_features", None))
        if hasattr(network, "initialize_carry"):
            raise ValueError(
                "SupervisedProblem passes one whole example to the network. Wrap the recurrent "
                "cell in a module that scans it over the sequence, as flax.linen.RNN does."
            )
        policy = Policy(network, x.shape[1:], x.dtype.name, Head("raw", output_shape))
        # A user's loss may want other outputs than targets, such as a mean and a variance.
        self._policy = policy.sized(None if callable(loss) else f"{loss} with y of shape {y.shape}")
        self.loss = loss
        self.batch_size = None if batch_size is None else checks.count("batch_size", batch_size)
        self.stochastic = self.batch_size is not None and self.batch_size < len(x)
        self.x, self.y = jax.device_put((x, y))

    def init_stats(self) -> Stats:
        return self._policy.init_stats()

    def score(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        x, y = self.x, self.y
        if self.stochastic and self.batch_size:
            rows = jax.random.randint(key, (self.batch_size,), 0, len(x))
            x, y = x[rows], y[rows]
        weights = self._policy.bind(params, stats)
        outputs = jax.vmap(lambda x: self._policy.act(weights, None, x)[1])(x)
        return Evaluation(jnp.mean(checks.lookup("loss", self.loss, _LOSSES)(outputs, y)))


def _numbers(name: str, data: Any) -> np.ndarray:
    """Return `data` as a finite array `[n, ...]` in the dtype that the device will hold."""
    try:
        array = np.asarray(data)
        if array.dtype.kind not in "iuf":
            array = array.astype(float, casting="same_kind" if array.dtype != object else "unsafe")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be numbers, in rows of equal length ({error}). "
            "Encode text as numbers, and fill or drop missing values."
        ) from error
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must hold at least one example, got shape {array.shape}.")
    if array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) >= 2**31:
        array = array.astype(float)  # These would wrap around as int32.
    with np.errstate(over="ignore"):
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if not (is_finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise ValueError(
            f"{name} has NaN or infinity in {np.sum(~is_finite)} row(s), the first being row "
            f"{np.argmin(is_finite)}. Fill or drop them."
        )
    return array


def _targets(y: np.ndarray, loss: Any, out_features: int | None) -> tuple[np.ndarray, Any]:
    """Return the targets as `loss` takes them, and the shape of one example's outputs."""
    if loss == "cross_entropy" and y.ndim == 1:
        if (wrong := y[(y < 0) | (y % 1 > 0)]).size:
            raise ValueError(
                f"cross_entropy needs classes 0, 1, 2, ..., but y has {wrong[0]}. "
                "Renumber them with numpy.unique(y, return_inverse=True), or use loss='mse'."
            )
        classes = max(int(y.max()) + 1, out_features or 0, 2)
        devices.require_memory(
            f"One member's logits for classes up to {classes - 1}",
            4 * classes * len(y),
            "Renumber the classes with numpy.unique(y, return_inverse=True).",
        )
        return y.astype(np.int32), (classes,)
    if callable(loss):
        return y, y.shape[1:]
    if loss != "mse" and (y.min() < 0 or y.max() > 1):
        raise ValueError(
            f"{loss} needs targets between 0 and 1, but y spans [{y.min()}, {y.max()}]. Map two "
            "classes to 0 and 1; for more, use loss='cross_entropy' with classes 0, 1, 2, ...."
        )
    return y.astype(jax.dtypes.canonicalize_dtype(float)), y.shape[1:]
