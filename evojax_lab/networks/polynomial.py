"""A polynomial of one variable."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import checks, promotion


class Polynomial(nn.Module):
    """`c[0] + c[1] x + ... + c[degree] x^degree`, whose `coefficients` start as N(0, 1) draws.

    Attributes:
        degree: the highest power.

    >>> params = {"params": {"coefficients": np.array([1.0, 0.0, 3.0])}}
    >>> el.Polynomial(degree=2).apply(params, 2.0).tolist()
    [13.0]
    """

    degree: int = 1

    def __post_init__(self) -> None:
        self.degree = checks.count("degree", self.degree, minimum=0)
        super().__post_init__()

    @nn.compact
    @promotion.relaxed
    def __call__(self, x: Array) -> Array:
        if jnp.size(x) != 1:
            raise ValueError(
                f"Polynomial takes one number, got shape {jnp.shape(x)}. For several features, "
                "MLP(hidden_sizes=()) is a linear model."
            )
        coefficients = self.param("coefficients", nn.initializers.normal(1.0), (self.degree + 1,))
        # Horner's rule, written out: the loop in `jnp.polyval` would not fuse with the loss.
        return functools.reduce(lambda y, c: y * jnp.ravel(x) + c, coefficients[::-1], jnp.zeros(1))
