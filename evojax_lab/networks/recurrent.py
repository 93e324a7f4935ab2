"""Networks with memory: a stack of Flax's cells, and a linear layer on the last one's output."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import promotion
from evojax_lab.networks import fields


class _Recurrent(nn.Module):
    hidden_sizes: Sequence[int] = (16,)
    out_features: int | None = None

    def __post_init__(self) -> None:
        self.hidden_sizes = fields.sizes("hidden_sizes", self.hidden_sizes, may_be_empty=False)
        self.out_features = fields.optional_count("out_features", self.out_features)
        super().__post_init__()

    @nn.compact
    @promotion.relaxed
    def __call__(self, carry: tuple[Any, ...], x: Array) -> tuple[tuple[Any, ...], Array]:
        """Take one step on the flattened input. The carry has an entry for each cell."""
        x = jnp.ravel(x)
        carries = []
        for size, own in zip(self.hidden_sizes, carry, strict=True):
            own, x = self._cell(size)(own, x)
            carries.append(own)
        return tuple(carries), nn.Dense(fields.filled(self))(x)

    @nn.nowrap
    def initialize_carry(self, rng: Array, input_shape: tuple[int, ...]) -> tuple[Any, ...]:
        """Return the memory before the first step: zeros."""
        cells = (self._cell(size, parent=None) for size in self.hidden_sizes)
        return tuple(cell.initialize_carry(rng, (1,)) for cell in cells)

    @nn.nowrap
    def _cell(self, size: int, **options: Any) -> Any:
        raise NotImplementedError


class RNN(_Recurrent):
    """Elman's network, `h = f(W x + U h + b)`.

    Attributes:
        hidden_sizes: the units of each cell; a cell reads the output of the one before.
        out_features: the number of outputs; None lets the problem fill it in.
        activation: `f`, which is `"tanh"`, `"relu"`, `"sigmoid"` or a function.

    >>> carry = el.RNN(hidden_sizes=(8,)).initialize_carry(jax.random.key(0), (4,))
    >>> jax.tree.map(jnp.shape, carry)
    ((8,),)
    """

    activation: fields.Activation = "tanh"

    def __post_init__(self) -> None:
        self.activation = fields.named(self.activation)
        super().__post_init__()

    @nn.nowrap
    def _cell(self, size: int, **options: Any) -> Any:
        return nn.SimpleCell(size, activation_fn=fields.activation(self.activation), **options)


class LSTM(_Recurrent):
    """Long short-term memory, with a forget gate.

    Attributes:
        hidden_sizes: the units of each cell; a cell reads the output of the one before.
        out_features: the number of outputs; None lets the problem fill it in.

    >>> carry = el.LSTM(hidden_sizes=(8,)).initialize_carry(jax.random.key(0), (4,))
    >>> jax.tree.map(jnp.shape, carry)
    (((8,), (8,)),)
    """

    @nn.nowrap
    def _cell(self, size: int, **options: Any) -> Any:
        return nn.LSTMCell(size, **options)


class GRU(_Recurrent):
    """Gated recurrent units (Cho et al. 2014).

    Attributes:
        hidden_sizes: the units of each cell; a cell reads the output of the one before.
        out_features: the number of outputs; None lets the problem fill it in.

    >>> carry = el.GRU(hidden_sizes=(8,)).initialize_carry(jax.random.key(0), (4,))
    >>> jax.tree.map(jnp.shape, carry)
    ((8,),)
    """

    @nn.nowrap
    def _cell(self, size: int, **options: Any) -> Any:
        return nn.GRUCell(size, **options)
