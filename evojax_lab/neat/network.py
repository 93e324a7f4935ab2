"""The network whose topology `NEAT` evolves."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.core import checks, random
from evojax_lab.neat.tables import Tables
from evojax_lab.networks import fields

_MAX_HIDDEN = 256


class NEATNetwork(nn.Module):
    """A feed-forward network of any topology, which starts with no hidden node.

    Its params are tables of a fixed size, which only `NEAT` can evolve. Outputs have no activation.

    Attributes:
        max_hidden: room for hidden nodes. A step's time grows with the square of this.
        max_connections: room for connections, those from the bias included. By default, those of
            the start, from each input to each output, and six more for each hidden node.
        activation: of hidden nodes: `"tanh"`, `"relu"`, `"sigmoid"` or a function.
        out_features: the number of outputs; None lets the problem fill it in.

    >>> problem = el.SupervisedProblem(el.NEATNetwork(max_hidden=4), [[0, 1]], [1], loss="mse")
    >>> jax.eval_shape(problem.init, jax.random.key(0))["params"]["nodes"]["position"].shape
    (8,)
    """

    max_hidden: int = 16
    max_connections: int | None = None
    activation: fields.Activation = "tanh"
    out_features: int | None = None

    def __post_init__(self) -> None:
        self.max_hidden = checks.count(
            "max_hidden", self.max_hidden, minimum=0, maximum=_MAX_HIDDEN
        )
        self.max_connections = fields.optional_count("max_connections", self.max_connections)
        self.activation = fields.named(self.activation)
        self.out_features = fields.optional_count("out_features", self.out_features)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = jnp.ravel(x)
        if self.is_initializing():
            for name, table in self._minimal(len(x)).as_params().items():
                self.put_variable("params", name, table)
        wiring = self._wiring(Tables.of_params(self.variables["params"]))
        if len(x) != len(wiring["kernel"]):
            raise ValueError(f"These params are for {len(wiring['kernel'])} inputs, got {len(x)}.")

        def fire(sums: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
            is_used, weights = node
            value = jnp.where(is_used, fields.activation(self.activation)(sums[0]), 0)
            return jnp.concatenate([sums[1:], sums[:1]]) + value * weights, None

        sums = x @ wiring["kernel"] + wiring["bias"]
        return lax.scan(fire, sums, wiring["hidden"], unroll=16)[0][: self.out_features]

    @nn.nowrap
    def _wiring(self, tables: Tables) -> dict[str, Any]:
        """Return the weights as matrices, to hidden nodes in order and then to outputs.

        The sums move up a place as each hidden node fires, so its row starts at the node after it.
        They depend on the params alone, so a rollout makes them once for an episode.
        """
        outputs = fields.filled(self)
        sources = len(tables.node) - outputs - self.max_hidden
        slot = jnp.arange(len(tables.node))
        place = tables.position.astype(jnp.int32) - 1
        row = jnp.where(tables.is_hidden, sources + place, slot)
        column = jnp.where(tables.is_hidden, place, self.max_hidden + slot - sources)
        row = row[tables.source.astype(jnp.int32)]
        column = column[tables.target.astype(jnp.int32)]
        column -= jnp.maximum(row - sources + 1, 0)
        matrix = jnp.zeros((sources + self.max_hidden, self.max_hidden + outputs), jnp.float32)
        matrix = matrix.at[row, column].add(tables.enabled * tables.weight)
        hidden = tables.is_hidden[len(slot) - self.max_hidden :], matrix[sources:]
        return {"kernel": matrix[: sources - 1], "bias": matrix[sources - 1], "hidden": hidden}

    @nn.nowrap
    def _minimal(self, inputs: int) -> Tables:
        shape = inputs + 1, fields.filled(self)
        needed = shape[0] * shape[1]
        if (room := self.max_connections or needed + 6 * self.max_hidden) < needed:
            raise ValueError(
                f"max_connections={room} cannot join {inputs} inputs and a bias to {shape[1]} "
                f"output(s). Give more than {needed}, or leave it out."
            )
        weight = random.normal(self.make_rng("params"), shape) / shape[0] ** 0.5
        return Tables.minimal(weight, sum(shape) + self.max_hidden, room)
