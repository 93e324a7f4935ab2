"""Species, and how many children each has (section 3.3 of the paper)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.neat import genes
from evojax_lab.neat.tables import Tables


class Species(NamedTuple):
    """The living ones are the first `size`, and the oldest of them come first."""

    representative: Tables  # [species, ...]
    record: Array  # [species], the highest fitness that it has had
    stalled: Array  # [species], generations since then
    size: Array


def assign(
    species: Species, members: Tables, is_usable: Array, threshold: Array, weight_coefficient: Any
) -> tuple[Array, Array]:
    """Return each member's species `[pop]`, and how many members found no room for their own.

    A member joins the first species that is near enough, or else founds one. Once the table is
    full, it joins the nearest. One that failed gets the table's length.
    """
    room = len(species.record)

    def visit(loop: Any) -> Any:
        i, label, nearest, is_waiting = loop
        known = species.representative.take(i)
        founder = members.take(jnp.argmax(is_waiting))
        one = jax.tree.map(lambda a, b: jnp.where(i < species.size, a, b), known, founder)
        distance = genes.distance(members, one, weight_coefficient).astype(nearest.dtype)
        label = jnp.where(is_waiting & (distance < nearest), i, label)
        return i + 1, label, jnp.minimum(nearest, distance), is_waiting & (distance >= threshold)

    n = len(is_usable)
    start = jnp.int32(0), jnp.full(n, room, jnp.int32), jnp.full(n, jnp.inf, jnp.float32), is_usable
    _, label, _, is_waiting = lax.while_loop(lambda x: (x[0] < room) & x[3].any(), visit, start)
    return label, is_waiting.sum(dtype=jnp.int32)


def quotas(shares: Array, total: int) -> Array:
    """Divide `total` places by `shares`. Rounding their running sum loses none and adds none."""
    running = jnp.cumsum(shares)
    # A device may sum in any order, and its running sum then need not be monotone.
    ends = lax.cummax(jnp.where(shares > 0, jnp.round(running / running[-1] * total), 0))
    ends = jnp.where(ends == ends[-1], total, ends).astype(jnp.int32)
    return jnp.diff(ends, prepend=jnp.int32(0))
