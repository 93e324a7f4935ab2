"""Helpers for a strategy's `ask` and `tell`, which keep a large population's rows in place.

In a run on several devices, each draws and scores its own share of the rows. Left to itself, XLA
gathers them all whenever the devices do not divide them, or one is picked out. These functions send
only what is needed. On one device, for small arrays and outside a run, they are plain indexing.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

from evojax_lab.accel import internals, plain
from evojax_lab.core import devices
from evojax_lab.core.types import Numbers

__all__ = [
    "apart",
    "is_small",
    "map_groups",
    "num_shares",
    "only",
    "put",
    "put_here",
    "spread",
    "take",
    "whole",
]

AXIS = "members"

_SMALL_BYTES = 2**18  # Making such a population whole on every device beats exchanging it.
_ROUNDS = 16  # in which `put` would send every row


def spread_over(mesh: Mesh) -> contextlib.AbstractContextManager[Any]:
    """While tracing, tell the functions below about the devices."""
    if mesh.size == 1:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def is_small(rows: Numbers) -> bool:
    """Whether an array takes at most 256 KiB, and so is kept whole on every device.

    >>> el.sharding.is_small(jnp.zeros((128, 10)))
    True
    """
    return devices.size_in_bytes(rows) <= _SMALL_BYTES


def num_shares(rows: Numbers) -> int:
    """Return over how many devices an array of that shape and dtype is split.

    >>> el.sharding.num_shares(jnp.zeros((128, 10)))
    1
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_split = AXIS in mesh.auto_axes and not is_small(rows)
    return mesh.shape[AXIS] if is_split else 1


def apart(fn: Callable[..., Array], *args: Array) -> Array:
    """Return `fn(*args)`. A CPU computes that once, and not again in each operation that reads it.

    >>> el.sharding.apart(jnp.negative, jnp.ones(2)).tolist()
    [-1.0, -1.0]
    """

    def on_any_platform() -> Array:
        if plain.is_on():
            return fn(*args)
        return lax.platform_dependent(*args, cpu=partial(internals.unfused, fn), default=fn)

    return plain.Fallback().attempt(on_any_platform)  # A strategy may be called outside any run.


def spread(rows: Array) -> Array:
    """Have each device compute and hold its share of the rows.

    >>> noise = el.sharding.spread(jax.random.normal(jax.random.key(0), (128, 10)))
    """
    is_split = num_shares(rows) > 1
    return lax.with_sharding_constraint(rows, PartitionSpec(AXIS)) if is_split else rows


def whole(rows: Array) -> Array:
    """Have each device compute and hold all of them, even if it goes on to use only its share.

    >>> weights = el.sharding.whole(jnp.ones(128))
    """
    is_shared = AXIS in jax.sharding.get_abstract_mesh().auto_axes
    return lax.with_sharding_constraint(rows, PartitionSpec()) if is_shared else rows


def on_each_device(
    fn: Callable[..., Any], in_specs: Any, out_specs: Any, mesh: Mesh | None = None
) -> Callable[..., Any]:
    """As `jax.shard_map`, but the empty arrays that `fn` uses are made inside it.

    On jax 0.11 an empty operand crashes the compiler, and the process with it. Code as plain as
    `x.at[:].set(y)` has such a constant, for its indices.
    """

    def mapped(*args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(args)
        specs = jax.tree.leaves(jax.tree.broadcast(in_specs, args))
        is_empty = [not jnp.size(x) and not len(y) for x, y in zip(leaves, specs, strict=True)]
        passed = [i for i in range(len(leaves)) if not is_empty[i]]

        @jax.jit  # It keeps the constants that `shard_map` would turn into operands.
        def local(*shares: Any) -> Any:
            own = dict(zip(passed, shares, strict=True))
            filled = [
                own[i] if i in own else jnp.zeros(x.shape, x.dtype) for i, x in enumerate(leaves)
            ]
            return fn(*jax.tree.unflatten(treedef, filled))

        passed_specs = tuple(specs[i] for i in passed)
        on_devices = jax.shard_map(
            local, mesh=mesh, in_specs=passed_specs, out_specs=out_specs, check_vma=False
        )
        return on_devices(*(leaves[i] for i in passed))

    return mapped


def map_groups(fn: Callable[..., Any], groups: Array, *args: Any) -> Any:
    """Return `vmap(fn)(*args)`, whose first axis is that of the rows in `groups` `[k, n, dim]`.

    Each device keeps to its own groups. If the devices do not divide them, each computes all.

    >>> groups = jnp.ones((2, 3, 4))
    >>> el.sharding.map_groups(jnp.sum, groups, groups).tolist()
    [12.0, 12.0]
    """
    if (shares := num_shares(groups)) == 1:
        return jax.vmap(fn)(*args)
    spec = PartitionSpec() if len(groups) % shares else PartitionSpec(AXIS)
    return on_each_device(jax.vmap(fn), spec, spec)(*args)


def take(rows: Array, indices: Array) -> Array:
    """Return `rows[indices]`, sending those rows between devices and no others.

    >>> el.sharding.take(jnp.eye(3), jnp.array([2])).tolist()
    [[0.0, 0.0, 1.0]]
    """
    if (shares := num_shares(rows)) == 1:
        return rows[indices]

    def local(rows: Array, indices: Array) -> Array:
        indices = indices - lax.axis_index(AXIS) * len(rows)
        own = rows.at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return lax.psum(own, AXIS)

    specs = PartitionSpec(AXIS), PartitionSpec()
    taken = on_each_device(local, specs, specs[1])
    return taken(_with_zeros(rows, shares), indices)


def put(table: Array, places: Array, rows: Array) -> Array:
    """Return `table` with `rows` at `places`. A row whose place is past the end is not sent.

    In each round every device sends its next few rows, until none has any left.

    >>> el.sharding.put(jnp.zeros((2, 1)), jnp.array([1, 2]), jnp.ones((2, 1))).tolist()
    [[0.0], [1.0]]
    """
    if (shares := num_shares(rows)) == 1:
        return put_here(table, places, rows)
    places = jnp.pad(places, (0, -len(places) % shares), constant_values=len(table))

    def local(table: Array, places: Array, rows: Array) -> Array:
        is_sent = places < len(table)
        width = -(-len(rows) // _ROUNDS)
        order = jnp.argsort(~is_sent, axis=1)

        def one_round(i: Array, table: Array) -> Array:
            chosen = lax.dynamic_slice_in_dim(order, i * width, width, axis=1)
            sent = lax.all_gather(rows[chosen[lax.axis_index(AXIS)]], AXIS)
            return put_here(table, jnp.take_along_axis(places, chosen, axis=1), sent)

        return lax.fori_loop(0, -(-is_sent.sum(axis=1).max() // width), one_round, table)

    specs = PartitionSpec(), PartitionSpec(), PartitionSpec(AXIS)
    filled = on_each_device(local, specs, specs[0])
    return filled(table, places.reshape(shares, -1), _with_zeros(rows, shares))


def put_here(table: Array, places: Array, rows: Array) -> Array:
    """As `put`, for rows that every device has.

    >>> el.sharding.put_here(jnp.zeros(2), jnp.array([1, 2]), jnp.ones(2)).tolist()
    [0.0, 1.0]
    """
    return table.at[places].set(rows, mode="drop")


def only(rows: Array, is_wanted: Array, others: Array | None = None) -> Array:
    """Return the wanted rows on every device. The rest are those of `others`, or else any.

    >>> el.sharding.only(jnp.ones((2, 1)), jnp.array([True, False]), jnp.zeros((2, 1))).tolist()
    [[1.0], [0.0]]
    """
    if num_shares(rows) == 1:
        return rows if others is None else jnp.where(is_wanted[:, None], rows, others)
    places = jnp.where(is_wanted, jnp.arange(len(rows)), len(rows))
    return put(jnp.zeros_like(rows) if others is None else others, places, rows)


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
