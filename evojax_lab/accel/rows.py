"""Keeps the rows of a large population on the devices that made them.

Left to itself, XLA gathers them whenever the devices do not divide them, or one is picked out.
Outside `spread_over`, and for small arrays, all of this is plain indexing.
"""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from evojax_lab.core import devices

AXIS = "members"

_SMALL_BYTES = 2**18  # Making such a population whole on every device beats exchanging it.


def spread_over(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """While tracing, tell the functions below about the devices."""
    if mesh.size == 1:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def num_shares(rows: Any) -> int:
    """Return over how many devices an array of that shape and dtype is split."""
    mesh = jax.sharding.get_abstract_mesh()
    is_split = AXIS in mesh.auto_axes and devices.size_in_bytes(rows) > _SMALL_BYTES
    return mesh.shape[AXIS] if is_split else 1


def spread(rows: Array) -> Array:
    """Have each device compute and hold its share."""
    is_split = num_shares(rows) > 1
    return lax.with_sharding_constraint(rows, PartitionSpec(AXIS)) if is_split else rows


def take(rows: Array, indices: Array) -> Array:
    """Return `rows[indices]`, sending those rows between devices and no others."""
    if (shares := num_shares(rows)) == 1:
        return rows[indices]

    def local(rows: Array, indices: Array) -> Array:
        indices = indices - lax.axis_index(AXIS) * len(rows)
        own = rows.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum(own, AXIS)

    specs = PartitionSpec(AXIS), PartitionSpec()
    taken = jax.shard_map(local, in_specs=specs, out_specs=specs[1], check_vma=False)
    return taken(_with_zeros(rows, shares), indices)


def padded(rows: Array, shares: int) -> Array:
    """Repeat the last row until `shares` divides the rows: a problem sees only real members."""
    extra = -len(rows) % shares
    if not extra or num_shares(rows) == 1:
        return jnp.concatenate([rows, *[rows[-1:]] * extra])
    is_real = jnp.arange(len(rows) + extra) < len(rows)
    last = take(rows, jnp.array([len(rows) - 1]))
    return jnp.where(jnp.expand_dims(is_real, range(1, rows.ndim)), _with_zeros(rows, shares), last)


def _with_zeros(rows: Array, shares: int) -> Array:
    return spread(jnp.pad(spread(rows), [(0, -len(rows) % shares)] + [(0, 0)] * (rows.ndim - 1)))
