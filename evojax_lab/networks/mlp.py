"""The multilayer perceptron."""

from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import promotion
from evojax_lab.networks import fields


class MLP(nn.Module):
    """Dense layers on the flattened input, with no activation after the last.

    Attributes:
        hidden_sizes: the width of each hidden layer; `()` gives a linear model.
        activation: `"tanh"`, `"relu"`, `"sigmoid"` or a function.
        out_features: the number of outputs; None lets the problem fill it in.

    >>> network = el.MLP(hidden_sizes=(8, 8), out_features=2)
    >>> outputs, params = jax.eval_shape(network.init_with_output, jax.random.key(0), np.ones(4))
    >>> outputs.shape
    (2,)
    """

    hidden_sizes: Sequence[int] = (16,)
    activation: fields.Activation = "tanh"
    out_features: int | None = None

    def __post_init__(self) -> None:
        self.hidden_sizes = fields.sizes("hidden_sizes", self.hidden_sizes)
        self.activation = fields.named(self.activation)
        self.out_features = fields.optional_count("out_features", self.out_features)
        super().__post_init__()

    @nn.compact
    @promotion.relaxed
    def __call__(self, x: Array) -> Array:
        return dense_layers(jnp.ravel(x), self.hidden_sizes, self.activation, fields.filled(self))


def dense_layers(
    x: Array, hidden_sizes: Sequence[int], activation: fields.Activation, out_features: int
) -> Array:
    """Apply new layers, which belong to the calling module, to the last axis of `x`."""
    for size in hidden_sizes:
        x = fields.activation(activation)(nn.Dense(size)(x))
    return nn.Dense(out_features)(x)
