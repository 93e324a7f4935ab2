"""A network's topology as padded tables, which `NEAT` edits and `NEATNetwork` reads.

The used rows of a table come first, and the others are zero. Every column is float, as params are.

Nodes lie in the order: inputs, a bias of 1, outputs, hidden. A connection leads to a node of a
higher `position`, so there is never a cycle.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core.genome import Encoding

_WHOLE = 2**24  # float32 holds every whole number up to here


class Tables(NamedTuple):
    """The columns, in the order of the genome. They may have leading axes."""

    # [connections]
    enabled: Array
    innovation: Array  # rises from row to row
    source: Array  # a row of the nodes
    target: Array
    weight: Array
    # [nodes]
    node: Array  # its innovation number
    position: (
        Array  # 0 for inputs and the bias, 1 to h for hidden nodes, the table's length for outputs
    )

    @classmethod
    def minimal(cls, weight: Array, nodes: int, connections: int) -> "Tables":
        """Return the network that joins each input to each output, by `[inputs + 1, outputs]`."""
        sources, outputs = weight.shape
        source, target = np.indices(weight.shape).reshape(2, -1)
        node = 1 + np.arange(sources + outputs)
        innovation = 1 + len(node) + np.arange(weight.size)
        links = np.ones(weight.size), innovation, source, sources + target, weight.ravel()

        def padded(column: Any, rows: int) -> Array:
            return jnp.pad(jnp.asarray(column, jnp.float32), (0, rows - len(column)))

        return cls(
            *(padded(column, connections) for column in links),
            *(padded(column, nodes) for column in (node, (node > sources) * nodes)),
        )

    @classmethod
    def of_params(cls, params: Mapping[str, Any]) -> "Tables":
        nodes = params["nodes"]
        return cls(**params["connections"], node=nodes["innovation"], position=nodes["position"])

    def as_params(self) -> dict[str, Any]:
        nodes = {"innovation": self.node, "position": self.position}
        return {"connections": dict(zip(self._fields[:5], self, strict=False)), "nodes": nodes}

    @classmethod
    def of_genomes(cls, genomes: Array, lengths: Sequence[int]) -> "Tables":
        return cls(*jnp.split(genomes, np.cumsum(lengths)[:-1], axis=-1))

    def genomes(self) -> Array:
        return jnp.concatenate(self, axis=-1)

    @property
    def lengths(self) -> list[int]:
        return [column.shape[-1] for column in self]

    @property
    def is_hidden(self) -> Array:
        return (self.position > 0) & (self.position < self.position.shape[-1])

    def take(self, members: Any) -> "Tables":
        return jax.tree.map(lambda column: column[members], self)


ENCODING = Encoding(
    "the tables of a NEATNetwork",
    like=Tables(*range(7)).as_params(),
    fix="Use NEAT with NEATNetwork() as the whole network, or another strategy with a network of "
    "a fixed shape, such as MLP().",
)


def innovation_number(count: Array) -> Array:
    """Return the `count`th whole float32. They stay distinct, and in order, for 889 million."""
    bits = np.float32(_WHOLE).view(np.int32) + jnp.minimum(count - _WHOLE, 0x33FFFFFF)
    beyond = jax.lax.bitcast_convert_type(bits.astype(jnp.int32), jnp.float32)
    return jnp.where(count <= _WHOLE, count.astype(jnp.float32), beyond)


def innovation_count(number: Array) -> Array:
    """The inverse of `innovation_number`."""
    bits = jax.lax.bitcast_convert_type(number.astype(jnp.float32), jnp.int32)
    beyond = _WHOLE + (bits - np.float32(_WHOLE).view(np.int32))
    return jnp.where(number <= _WHOLE, number.astype(jnp.int32), beyond)
