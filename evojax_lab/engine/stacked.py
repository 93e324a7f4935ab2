"""The compiled part of a sweep: `block`, mapped over runs, each of which lies on one device."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from evojax_lab.accel import placement
from evojax_lab.core import devices
from evojax_lab.core.node import Node, static
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import block

BLOCK = 64  # Under `vmap` each generation copies the log, so it is kept short.
_COPIES = 3  # of the states: before a block, in its loop, and after it


class Stack(Node):
    """The first run's setup, and what the others have in its place."""

    setup: block.Setup
    keys: Any  # [runs, streams, 2]
    leaves: Any  # those of the strategy that differ, `[runs, ...]`, by their index
    mesh: Mesh = static()

    @classmethod
    def of(cls, setup: block.Setup, strategies: Sequence[Strategy], keys: np.ndarray) -> "Stack":
        mesh, leaves = setup.task.mesh, {}
        for i, column in enumerate(zip(*map(jax.tree.leaves, strategies), strict=True)):
            if any(x is not column[0] for x in column):
                leaves[i] = np.stack(column)
        task = setup.task.replace(mesh=placement.first_local(mesh))
        keys, leaves = placement.replicate((keys, leaves), mesh)
        return cls(setup=setup.replace(task=task), keys=keys, leaves=leaves, mesh=mesh)

    def setup_of(self, run: Array) -> block.Setup:
        leaves, treedef = jax.tree.flatten(self.setup.strategy)
        for i, column in self.leaves.items():
            # A Python number is weakly typed in a run of its own, and must promote alike here.
            is_weak = column.ndim == 1 and jax.typeof(leaves[i]).weak_type
            zero = np.zeros((), column.dtype).item()
            leaves[i] = lax.full_like(zero, column[run]) if is_weak else column[run]
        strategy = jax.tree.unflatten(treedef, leaves)
        return self.setup.replace(strategy=strategy, keys=self.keys[run])


def start(stack: Stack, members: Array | None, stats: Any) -> block.Carry:
    carry = jax.eval_shape(block.start, stack.setup, members, stats)
    devices.require_memory(
        f"A sweep of {len(stack.keys):,} runs",
        _COPIES * len(stack.keys) * devices.size_in_bytes(carry),
        "Sweep over fewer seeds or settings in each call.",
    )

    def one(setup: block.Setup, run: Array, given: Any) -> block.Carry:
        return block.start(setup, *given)

    return _map_runs(one, stack, (members, stats), devices.size_in_bytes(carry))


def advance(stack: Stack, carry: block.Carry, orders: Array) -> tuple[block.Carry, block.Log]:
    """As `block.advance`, with a carry and orders for each run."""

    def one(setup: block.Setup, run: Array, shared: Any) -> tuple[block.Carry, block.Log]:
        carry, orders = jax.tree.map(lambda x: x[run], shared)
        return block.advance(setup, carry, orders, BLOCK)

    facts, strategy = stack.setup.task.facts, stack.setup.strategy
    first = types_of_one(carry)
    rows = jax.eval_shape(type(strategy).ask, strategy, first.state)[0]
    size = devices.size_in_bytes((first, rows)) + len(rows) * facts.bytes_per_member
    # One run's episodes fill a core's lanes, and under `vmap` all would wait for the longest.
    is_long = placement.is_cpu(stack.mesh) and facts.work_per_member == math.inf
    if is_long or stack.setup.task.takes_turns:
        size = placement.ONE_AT_A_TIME
    return _map_runs(one, stack, (carry, orders), size)


def types_of_one(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)


def _map_runs(fn: Callable[..., Any], stack: Stack, shared: Any, bytes_per_run: int) -> Any:
    """Return `fn(setup, run, shared)` for each run: as many at once as memory favours."""

    def on_runs(runs: Array, everything: Any) -> Any:
        def one(run: Array) -> Any:
            return fn(everything[0].setup_of(run), run, everything[1])

        if len(runs) == 1:  # Even for one, `vmap` would turn branches into selections.
            return jax.tree.map(lambda x: x[None], one(runs[0]))
        return jax.vmap(one)(runs)

    runs = jnp.arange(len(stack.keys))
    return placement.map_rows(on_runs, runs, (stack, shared), stack.mesh, bytes_per_run)
