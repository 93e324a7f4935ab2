"""Structural mutations, and their innovation numbers (sections 3.1 and 3.2 of the paper)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import random
from evojax_lab.core.node import keep_if
from evojax_lab.neat.tables import Tables, innovation_number

_TRIES = 8  # pairs of nodes that are drawn to find one that can be joined
_SPLIT_ROWS = 3


class _Plan(NamedTuple):
    """What one member is about to gain."""

    splits: Array
    connects: Array
    is_refused: Array  # for want of room
    row: Array  # the connection to split
    source: Array
    target: Array
    name: Array  # [2], the same for the same mutation in any member


def grow(
    key: Array, members: Tables, count: Array, wants_node: Array, wants_connection: Array
) -> tuple[Tables, Array, Array]:
    """Add a node to some members, and a connection to others, where their tables have room.

    Also return the `count` of innovations after that, and how many members had no room.
    """
    plan_key, place_key, weight_key = jax.random.split(key, 3)
    n = len(wants_node)
    draws = random.uniform(plan_key, (n, 2, _TRIES))
    plans = jax.vmap(_plan)(members, draws, wants_node, wants_connection & ~wants_node)
    first, count = _number(plans.name, _SPLIT_ROWS * plans.splits + plans.connects, count)
    numbers = innovation_number(first[:, None] + jnp.arange(_SPLIT_ROWS, dtype=jnp.int32))
    draws = random.uniform(place_key, (n,)), random.normal(weight_key, (n,))
    grown = jax.vmap(_carry_out)(members, plans, numbers, *draws)
    return grown, count, plans.is_refused.sum(dtype=jnp.int32)


def _pick(is_eligible: Array, draws: Array) -> Array:
    """Return eligible rows, one for each of the uniform `draws`."""
    passed = jnp.cumsum(is_eligible, dtype=jnp.int32)
    return jnp.sum(passed < draws[..., None] * passed[-1], axis=-1, dtype=jnp.int32)


def _plan(member: Tables, draws: Array, wants_node: Array, wants_connection: Array) -> _Plan:
    node = member.node
    position = member.position
    row = _pick(member.enabled > 0, draws[0, 0])
    wants_node &= (member.enabled > 0).any()

    source = _pick((node > 0) & (position < len(node)), draws[0])
    target = _pick(position > 0, draws[1])
    is_there = (member.source == source[:, None]) & (member.target == target[:, None])
    is_open = (position[source] < position[target]) & ~is_there.any(axis=1)
    source = source[jnp.argmax(is_open)]
    target = target[jnp.argmax(is_open)]
    wants_connection &= is_open.any()

    room = jnp.sum(member.innovation == 0)
    splits = wants_node & (room >= _SPLIT_ROWS) & (node[-1] == 0)
    connects = wants_connection & (room > 0)
    is_refused = (wants_node & ~splits) | (wants_connection & ~connects)
    name = jnp.stack([node[source], node[target]]) * connects
    name = name.at[0].add(member.innovation[row] * splits)
    return _Plan(splits, connects, is_refused, row, source, target, name)


def _number(names: Array, needed: Array, count: Array) -> tuple[Array, Array]:
    """Return the first of the numbers that each member needs; equal mutations share theirs."""
    order = jnp.lexsort(names.T)
    is_new = jnp.any(jnp.diff(names[order], axis=0, prepend=-1) != 0, axis=1)
    last = count + jnp.cumsum(is_new * needed[order], dtype=jnp.int32)
    first = (last - needed[order] + 1).astype(jnp.int32)
    return first.at[order].set(first), jnp.minimum(last[-1], 2**30)


def _carry_out(member: Tables, plan: _Plan, numbers: Array, draw: Array, weight: Array) -> Tables:
    joined = _connected(member, (numbers[0], plan.source, plan.target, weight))
    split = _split(member, plan.row, numbers, draw)
    return keep_if(plan.splits, split, keep_if(plan.connects, joined, member))


def _split(member: Tables, row: Array, numbers: Array, draw: Array) -> Tables:
    """Replace a connection by a node that passes its signal on, and has a bias of 0."""
    source, target = (end[row].astype(jnp.int32) for end in (member.source, member.target))
    position = member.position
    new = jnp.sum(member.node > 0)
    low = position[source]
    high = jnp.minimum(position[target], member.is_hidden.sum() + 1)
    place = low + jnp.ceil(draw * (high - low))
    is_new = jnp.arange(len(position)) == new
    position += member.is_hidden & (position >= place)
    bias = jnp.argmax(position > 0) - 1
    split = member._replace(
        enabled=member.enabled * (jnp.arange(len(member.enabled)) != row),
        node=jnp.where(is_new, numbers[0], member.node),
        position=jnp.where(is_new, place, position).astype(position.dtype),
    )
    links = (numbers[0], source, new, 1), (numbers[1], new, target, member.weight[row])
    # A node that splits a connection from the bias has its bias already.
    split = _connected(split, *links)
    return keep_if(source != bias, _connected(split, (numbers[2], bias, new, 0)), split)


def _connected(member: Tables, *links: tuple[Any, ...]) -> Tables:
    """Append connections, each `(innovation, source, target, weight)`."""
    place = jnp.arange(len(member.weight)) - jnp.sum(member.innovation > 0)
    columns = list(member[:5])
    for i, link in enumerate(links):
        for j, x in enumerate((1, *link)):
            columns[j] = jnp.where(place == i, jnp.asarray(x, columns[j].dtype), columns[j])
    return Tables._make([*columns, *member[5:]])
