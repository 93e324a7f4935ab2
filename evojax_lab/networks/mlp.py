"""The multilayer perceptron."""

from collections.abc import Callable, Sequence

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "sigmoid": nn.sigmoid,
    "tanh": nn.tanh,
}


class MLP(nn.Module):
    """Dense layers on the flattened input, with no activation after the last.

    Attributes:
        hidden_sizes: the width of each hidden layer; `()` gives a linear model.
        activation: `"tanh"`, `"relu"`, `"sigmoid"` or a function.
        out_features: the number of outputs; None lets the problem fill it in.
    """

    hidden_sizes: Sequence[int] = (16,)
    activation: str | Callable[[Array], Array] = "tanh"
    out_features: int | None = None

    def __post_init__(self) -> None:
        sizes = np.ravel(self.hidden_sizes).tolist()
        self.hidden_sizes = tuple(checks.count("each of hidden_sizes", size) for size in sizes)
        # A function that has a name is stored by it, so that a saved network rebuilds itself.
        function = checks.lookup("activation", self.activation, ACTIVATIONS)
        self.activation = next((k for k, v in ACTIVATIONS.items() if v is function), function)
        if self.out_features is not None:
            self.out_features = checks.count("out_features", self.out_features)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        if self.out_features is None:
            raise ValueError("Outside a problem, an MLP needs its size: MLP(out_features=...).")
        activation = checks.lookup("activation", self.activation, ACTIVATIONS)
        x = jnp.ravel(x)
        for size in self.hidden_sizes:
            x = activation(nn.Dense(size)(x))
        return nn.Dense(self.out_features)(x)
