"""Structural mutations, and their innovation numbers (sections 3.1 and 3.2 of the paper)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.core import random
from evojax_lab.neat import arrays
from evojax_lab.neat.tables import Tables, innovation_count, innovation_number

_TRIES = 8  # pairs of nodes that are drawn to find one that can be joined
_SPLIT_ROWS = 3


class _Sizes(NamedTuple):
    """How many of each a member has."""

    connections: Array
    enabled: Array
    inputs: Array  # with the bias
    outputs: Array
    hidden: Array

    @classmethod
    def of(cls, member: Tables) -> "_Sizes":
        is_input = (member.node > 0) & (member.position == 0)
        return cls(
            *arrays.count(member.innovation > 0, member.enabled > 0),
            *arrays.count(is_input, member.position == len(member.node), member.is_hidden),
        )


class _Plan(NamedTuple):
    """What one member is about to gain."""

    splits: Array
    connects: Array
    is_refused: Array  # for want of room
    row: Array  # the connection to split
    source: Array  # of that connection, or of the new one
    target: Array
    weight: Array  # of the one to split
    name: tuple[Array, Array]  # the same for the same mutation in any member


def grow(
    keys: Array, members: Tables, count: Array, wants_node: Array, wants_connection: Array
) -> tuple[Tables, Array, Array]:
    """Add a node to some members, and a connection to others, where their tables have room.

    It takes three `keys`. Also return the `count` of innovations after that, and how many members
    had no room.
    """
    plan_key, place_key, weight_key = keys
    n, sizes = len(wants_node), jax.vmap(_Sizes.of)(members)
    draws = arrays.uniform(plan_key, (n, 2, _TRIES))
    plans = jax.vmap(_plan)(members, sizes, draws, wants_node, wants_connection & ~wants_node)
    first, count = _number(plans.name, _SPLIT_ROWS * plans.splits + plans.connects, count)
    numbers = innovation_number(first[:, None] + jnp.arange(_SPLIT_ROWS, dtype=jnp.int32))
    places, weights = arrays.uniform(place_key, (n,)), random.normal(weight_key, (n,))
    grown = jax.vmap(_carry_out)(members, sizes, plans, numbers, places, weights)
    return grown, count, plans.is_refused.sum(dtype=jnp.int32)


def _plan(
    member: Tables, sizes: _Sizes, draws: Array, wants_node: Array, wants_connection: Array
) -> _Plan:
    node, position = member.node, member.position
    is_passed = arrays.running(member.enabled > 0) >= draws[0, 0] * sizes.enabled
    row, innovation, *ends, weight = arrays.first(is_passed, *member[1:5])
    wants_node &= sizes.enabled > 0

    # A source is any node but an output, and a target any but an input.
    source = arrays.index(draws[0], sizes.inputs + sizes.hidden)
    source += sizes.outputs * (source >= sizes.inputs)
    target = sizes.inputs + arrays.index(draws[1], sizes.outputs + sizes.hidden)
    (twins,) = arrays.count((member.source == source[:, None]) & (member.target == target[:, None]))
    low, high = arrays.look_up(position, source, target)
    tries, source, target = arrays.first((low < high) & (twins == 0), source, target)
    wants_connection &= tries < _TRIES

    room = len(member.innovation) - sizes.connections
    has_room = sizes.inputs + sizes.outputs + sizes.hidden < len(node)
    splits = wants_node & (room >= _SPLIT_ROWS) & has_room
    connects = wants_connection & (room > 0)
    is_refused = (wants_node & ~splits) | (wants_connection & ~connects)
    tail, head = arrays.look_up(innovation_count(node), source, target)
    name = head * connects, tail * connects + innovation_count(innovation) * splits
    source, target = (
        jnp.where(splits, end.astype(jnp.int32), x)
        for end, x in zip(ends, (source, target), strict=True)
    )
    return _Plan(splits, connects, is_refused, row, source, target, weight, name)


def _number(name: tuple[Array, Array], needed: Array, count: Array) -> tuple[Array, Array]:
    """Return the first of the numbers that each member needs; equal mutations share theirs."""
    members = jnp.arange(len(needed), dtype=jnp.int32)
    head, tail, needed, order = lax.sort((*name, needed.astype(jnp.int32), members), num_keys=2)
    is_new = (jnp.diff(head, prepend=-1) != 0) | (jnp.diff(tail, prepend=-1) != 0)
    last = count + arrays.running(is_new * needed)
    return members.at[order].set(last - needed + 1), jnp.minimum(last[-1], 2**30)


def _carry_out(
    member: Tables, sizes: _Sizes, plan: _Plan, numbers: Array, draw: Array, weight: Array
) -> Tables:
    """Append a connection, or replace one by a node that passes its signal on, with a bias of 0."""
    splits, connects, _, row, source, target, *_ = plan
    position, new = member.position, sizes.inputs + sizes.outputs + sizes.hidden
    low, high = arrays.look_up(position, source, target)
    place = low + 1 + arrays.index(draw, jnp.minimum(high, sizes.hidden + 1) - low)
    is_new = splits & (jnp.arange(len(position)) == new)
    position += splits & member.is_hidden & (position >= place)

    bias, head = sizes.inputs - 1, jnp.where(splits, new, target)
    links = (  # Whether each is added, and then its innovation, source, target and weight.
        (splits | connects, numbers[0], source, head, jnp.where(splits, 1, weight)),
        (splits, numbers[1], new, target, plan.weight),
        # A node that splits a connection from the bias has its bias already.
        (splits & (source != bias), numbers[2], bias, new, 0),
    )
    rows = jnp.arange(len(member.weight))
    columns = [member.enabled * ~(splits & (rows == row)), *member[1:5]]
    for i, (is_added, *link) in enumerate(links):
        is_row = is_added & (rows == sizes.connections + i)
        columns = [
            jnp.where(is_row, jnp.asarray(x, column.dtype), column)
            for x, column in zip((1, *link), columns, strict=True)
        ]
    node = jnp.where(is_new, numbers[0], member.node)
    return Tables._make([*columns, node, jnp.where(is_new, place, position).astype(position.dtype)])
