"""The convolutional network."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import checks, promotion
from evojax_lab.networks import fields
from evojax_lab.networks.mlp import dense_layers


class CNN(nn.Module):
    """Stages of convolution, activation and max-pooling, then dense layers.

    It takes one image, `[height, width]` or `[height, width, channels]`.

    Attributes:
        channels: the filters of each stage. A convolution pads with zeros to keep the size.
        kernel_size: the side of a filter.
        pool_size: the side of a pooling window, which divides the size, rounding up; 1 for none.
        hidden_sizes: the width of each hidden dense layer.
        activation: `"relu"`, `"tanh"`, `"sigmoid"` or a function.
        out_features: the number of outputs; None lets the problem fill it in.

    >>> network, image = el.CNN(channels=(4,), out_features=10), np.ones((8, 8))
    >>> jax.eval_shape(network.init_with_output, jax.random.key(0), image)[0].shape
    (10,)
    """

    channels: Sequence[int] = (8, 16)
    kernel_size: int = 3
    pool_size: int = 2
    hidden_sizes: Sequence[int] = ()
    activation: fields.Activation = "relu"
    out_features: int | None = None

    def __post_init__(self) -> None:
        self.channels = fields.sizes("channels", self.channels, may_be_empty=False)
        self.kernel_size = checks.count("kernel_size", self.kernel_size)
        self.pool_size = checks.count("pool_size", self.pool_size)
        self.hidden_sizes = fields.sizes("hidden_sizes", self.hidden_sizes)
        self.activation = fields.named(self.activation)
        self.out_features = fields.optional_count("out_features", self.out_features)
        super().__post_init__()

    @nn.compact
    @promotion.relaxed
    def __call__(self, x: Array) -> Array:
        if jnp.ndim(x) not in (2, 3):
            raise ValueError(
                f"CNN takes one image, (height, width) or (height, width, channels); got shape "
                f"{jnp.shape(x)}. Reshape the data, or the observation with observe=; or use MLP."
            )
        x = jnp.atleast_3d(x)
        window = (self.kernel_size, self.kernel_size)
        for size in self.channels:
            x = nn.Conv(size, window, conv_general_dilated=_convolve)(x)
            x = _max_pool(fields.activation(self.activation)(x), self.pool_size)
        return dense_layers(x.ravel(), self.hidden_sizes, self.activation, fields.filled(self))


def _convolve(images: Array, kernel: Array, *args: Any, **options: Any) -> Array:
    """As a matrix product. XLA's own is slow for small filters that differ between members."""
    side = len(kernel)
    _, height, width, _ = images.shape
    margin = (side - 1) // 2, side // 2
    padded = jnp.pad(images, ((0, 0), margin, margin, (0, 0)))
    rows = jnp.concatenate([padded[:, :, j : j + width] for j in range(side)], axis=-1)
    patches = jnp.concatenate([rows[:, i : i + height] for i in range(side)], axis=-1)
    return jnp.dot(patches, kernel.reshape(-1, kernel.shape[-1]))


def _max_pool(x: Array, side: int) -> Array:
    """The last window of a row or column may be cut short.

    It is the maximum of shifted slices, as XLA's own pooling takes longer than the convolution.
    """
    if side == 1:
        return x
    padding = [(0, -size % side) for size in x.shape[:2]]
    x = jnp.pad(x, [*padding, (0, 0)], constant_values=-jnp.inf)
    rows = functools.reduce(jnp.maximum, [x[i::side] for i in range(side)])
    return functools.reduce(jnp.maximum, [rows[:, j::side] for j in range(side)])
