"""Advances the runs of a sweep together: the compiled driver's programs, under `vmap`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from evojax_lab.accel import placement
from evojax_lab.accel.compiling.flags import Use
from evojax_lab.core import devices
from evojax_lab.core.node import Node, static
from evojax_lab.core.random import Stream, stream_keys
from evojax_lab.core.strategy import Strategy
from evojax_lab.core.types import PyTree
from evojax_lab.engine import generation
from evojax_lab.engine.drivers import base, compiled
from evojax_lab.engine.drivers.base import Stop
from evojax_lab.engine.drivers.compiled import Block, CompiledDriver
from evojax_lab.engine.generation import Carry, Setup
from evojax_lab.engine.given import Given
from evojax_lab.engine.record import RunState
from evojax_lab.io import named_arrays

T = TypeVar("T")

_MAX_BLOCK = 64  # Under `vmap` each generation copies the log, so it is kept short.
_COPIES = 3  # of a sweep's states: before a block, in its loop, and after it


class StackedDriver(CompiledDriver):
    """Runs of one shape, each of which lies on one device. The carry has a first axis of runs.

    A restart would change one run's shapes, so stacked runs have none.
    """

    def advance(self, state: RunState, stop: Stop) -> RunState:
        return super().advance(
            state, stop._replace(generation=min(stop.generation, state.generation + _MAX_BLOCK))
        )

    def fetch(self, tree: T) -> T:
        return jax.device_get(tree)

    def put(self, tree: T) -> T:
        return self.place(tree)

    def split(self, tree: T) -> list[T]:
        return named_arrays.unstack(tree, len(self.strategies))

    def types_of_one(self, tree: T) -> T:
        return _types_of_one(tree)

    def for_caller(self, tree: T) -> T:
        return tree  # Putting the states of thousands of runs on a device would take long.

    def title(self) -> str:
        return f"{len(self.strategies)} runs of {super().title()}"

    def describe_entries(self) -> dict[str, Any]:
        entries = self.settings.entries
        seeds = dict.fromkeys(entry.seed for entry in entries)
        strategies = {id(entry.strategy): entry.strategy for entry in entries}
        return {"seeds": ", ".join(map(str, seeds)), "strategies": list(strategies.values())}

    def _first_carry(self) -> tuple[Carry, int]:
        self._try_gpu_kernel()
        seeds = [entry.seed for entry in self.settings.entries]
        self._stack = Stack.of(self.setup, self.strategies, seeds)
        carry, rows = self._call_once(start_stack, self._stack, self._given)
        pop_size = rows.shape[1]
        if self.problem.facts.is_light(pop_size, self.problem.mesh):
            self._programs = self._new_programs(Use.LIGHT_STACK)
        return carry, pop_size

    def _run(
        self, carry: Carry, stops: Any, stream: Stream = Stream.VALIDATION, validates: Any = False
    ) -> Block:
        orders = np.broadcast_to(
            compiled.orders_for(stops, stream, validates), (len(self.strategies), 3)
        )
        return self._programs(run_blocks, self._stack, carry, self.place(orders))

    def _resumed(self, state: RunState, arrays: named_arrays.Arrays) -> RunState:
        return state  # A run that a callback has stopped stays stopped, while the others go on.


class Stack(Node):
    """The first run's setup, and what the others have in its place."""

    setup: Setup
    keys: Any  # [runs, streams, 2]
    leaves: dict[int, Any]  # those of the strategy that differ, `[runs, ...]`, by their index
    mesh: Mesh = static()

    @classmethod
    def of(cls, first: Setup, strategies: Sequence[Strategy], seeds: Sequence[int]) -> "Stack":
        leaves = {}
        columns = zip(*map(jax.tree.leaves, strategies), strict=True)
        for i, column in enumerate(columns):
            if any(x is not column[0] and not np.array_equal(x, column[0]) for x in column):
                leaves[i] = np.stack(column)
        keys = np.stack([stream_keys(seed) for seed in seeds])
        # The runs are spread over the mesh, so each of them scores on one device.
        mesh = first.problem.mesh
        setup = first.replace(problem=first.problem.replace(mesh=placement.first_local(mesh)))
        keys, leaves = placement.replicate((keys, leaves), mesh)
        return cls(setup=setup, keys=keys, leaves=leaves, mesh=mesh)

    def setup_of(self, run: Array) -> Setup:
        leaves, treedef = jax.tree.flatten(self.setup.strategy)
        for i, column in self.leaves.items():
            # A Python number is weakly typed in a run of its own, and must promote alike here.
            is_weak = column.ndim == 1 and jax.typeof(leaves[i]).weak_type
            weak_zero = np.zeros((), column.dtype).item()
            leaves[i] = lax.full_like(weak_zero, column[run]) if is_weak else column[run]
        strategy = jax.tree.unflatten(treedef, leaves)
        return self.setup.replace(strategy=strategy, keys=self.keys[run])

    def map(self, fn: Callable[[Setup, Array, Any], T], shared: PyTree, bytes_per_run: int) -> T:
        """Return `fn(setup, run, shared)` for each run: as many at once as memory favours."""

        def on_runs(runs: Array, arguments: tuple[Stack, Any]) -> T:
            stack, shared = arguments

            def on_one(run: Array) -> T:
                return fn(stack.setup_of(run), run, shared)

            if len(runs) == 1:  # Even for one, `vmap` would turn branches into selections.
                return jax.tree.map(lambda x: x[None], on_one(runs[0]))
            return jax.vmap(on_one)(runs)

        runs = jnp.arange(len(self.keys))
        return placement.map_rows(on_runs, runs, (self, shared), self.mesh, bytes_per_run)


def start_stack(stack: Stack, given: Given | None) -> tuple[Carry, Array]:
    size = devices.size_in_bytes(jax.eval_shape(lambda: base.start(stack.setup, given)))
    devices.require_memory(
        f"A sweep of {len(stack.keys):,} runs",
        _COPIES * len(stack.keys) * size,
        "Sweep over fewer seeds or settings in each call.",
    )
    return stack.map(lambda setup, _, given: base.start(setup, given), given, size)


def run_blocks(stack: Stack, carry: Carry, orders: Array) -> Block:
    def run_own_block(setup: Setup, run: Array, shared: tuple[Carry, Array]) -> Block:
        own_carry, own_orders = jax.tree.map(lambda x: x[run], shared)
        return compiled.run_block(setup, own_carry, own_orders, _MAX_BLOCK)

    facts = stack.setup.problem.facts
    one_carry = _types_of_one(carry)
    population = generation.population_type(stack.setup.strategy, one_carry.state)
    size = devices.size_in_bytes((one_carry, population))
    size += len(population) * facts.bytes_per_member
    # One run's episodes fill a core's lanes, and under `vmap` all would wait for the longest.
    if placement.is_cpu(stack.mesh) and facts.work_per_member == math.inf:
        size = placement.ONE_AT_A_TIME
    return stack.map(run_own_block, (carry, orders), size)


def _types_of_one(tree: T) -> T:
    return jax.tree.map(lambda x: base.type_of(x, x.shape[1:]), tree)
