"""The stepper, compiled for a block of generations, alone or stacked. `host_blocks` has the rest.

To the host all are alike. Each holds some runs, and takes and gives one number for each of them.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from evojax_lab.accel import placement
from evojax_lab.accel.compiling.options import Use
from evojax_lab.accel.programs import Programs
from evojax_lab.core import devices
from evojax_lab.core.code import is_library_code
from evojax_lab.core.node import Node, static
from evojax_lab.core.random import Stream
from evojax_lab.core.scorer import Members
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import stepper
from evojax_lab.engine.scoring import Scoring
from evojax_lab.engine.stepper import Carry, Log, Setup
from evojax_lab.engine.validation import is_at_target, is_up_to_date
from evojax_lab.io import snapshot

MAX_BLOCK = 1024  # generations; the size of a block's log
MAX_FAILED = 50  # generations in a row in which every member fails

_STACKED_BLOCK = 64  # Under `vmap` each generation copies the log, so it is kept short.
_COPIES = 3  # of a sweep's states: before a block, in its loop, and after it


class Blocks:
    """One run, whose generations and validations are one compiled loop."""

    is_cut = False  # whether the last generation had too little room

    def __init__(self, scoring: Scoring, strategy: Strategy) -> None:
        self._scoring = scoring
        # A user's own strategy or operator may close over data, as an objective may.
        is_stock = is_library_code(jax.tree.structure(strategy))
        self._is_private = scoring.task.facts.may_hold_data or not is_stock
        self._programs = self._new_programs(Use.SEARCH)
        self._starts = self._new_programs(Use.START)

    def start(self, setups: Sequence[Setup], given: Any) -> tuple[Carry, int]:
        """Return the first carry, from what `init=` gave, and the size of a population."""
        self.setup, self._given = self.place((setups[0], given))
        self._try_kernel(self._given)
        self._prepare(self._starts.prepare(start, self.setup, *self._given)[0])
        carry, rows = self._call(start, self.setup, *self._given)
        return carry, len(rows)

    def restart(self, carry: Carry, strategy: Strategy, *start: Any) -> Carry:
        setup = self.place(self.setup.replace(strategy=strategy))
        carry = carry._replace(**self._call(stepper.restart, setup, *self.place(start)))
        self.setup = setup
        return carry

    def advance(self, carry: Carry, stops: np.ndarray, room: float = math.inf) -> tuple[Carry, Log]:
        """Run to the generations `stops` at most. The log has a row for each, and maybe more.

        A strategy that chooses its rows may have `room` of them scored.
        """
        return self._run(carry, stops, Stream.VALIDATION, False)

    def validate(self, carry: Carry, stream: Stream, is_wanted: Any = True) -> Carry:
        return self._run(carry, 0, stream, is_wanted)[0]

    def fetch(self, tree: Any) -> Any:
        """Return a part of the carry or the log in NumPy, with a first axis of runs."""
        return jax.tree.map(lambda x: np.asarray(x)[None], tree)

    def put(self, tree: Any) -> Any:
        """The inverse of `fetch`."""
        return self.place(jax.tree.map(lambda x: x[0, ...], tree))

    def split(self, tree: Any) -> list[Any]:
        """Return each run's part of the carry."""
        return [tree]

    def place(self, tree: Any) -> Any:
        with self.precision():
            return placement.replicate(tree, self._scoring.task.mesh)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def _new_programs(self, use: Use) -> Programs:
        scoring = self._scoring
        return Programs(scoring.task.mesh, scoring.fallback, use, self._is_private)

    def _prepare(self, carry: Carry) -> None:
        """Trace the next program while the first compiles."""
        self._programs.prepare(advance, self.setup, carry, np.zeros(3, np.int32))

    def _try_kernel(self, given: Any) -> None:
        """Let the run use the GPU kernel, if that matches XLA on the first population."""
        self._scoring.try_kernel(lambda: self._call(first_members, self.setup, *given))
        traced = self.setup.task.traced.replace(may_fuse=self._scoring.task.traced.may_fuse)
        self.setup = self.setup.replace(task=self.setup.task.replace(traced=traced))

    def _run(self, carry: Carry, stops: Any, stream: Stream, must_validate: Any) -> Any:
        plan = np.hstack([stops, stream, must_validate]).astype(np.int32)
        return self._call(advance, self.setup, carry, self.place(plan))

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        programs = self._starts if fn in (start, start_stack, stepper.restart) else self._programs
        with self.precision():
            return programs(fn, *args)


class StackedBlocks(Blocks):
    """Runs of one shape under `vmap`, each of which lies on one device."""

    def start(self, setups: Sequence[Setup], given: Any) -> tuple[Carry, int]:
        self.setup, self._count = self.place(setups[0]), len(setups)
        given = self.place(given)
        self._try_kernel(given)
        self._stack = Stack.of(self.setup, setups)
        carry, rows = self._call(start_stack, self._stack, *given)
        task, size = self._scoring.task, rows.shape[1]
        if task.facts.is_light(size, task.mesh):
            self._programs = self._new_programs(Use.LIGHT_STACK)
        return carry, size

    def advance(self, carry: Carry, stops: np.ndarray, room: float = math.inf) -> tuple[Carry, Log]:
        return super().advance(
            carry, np.minimum(stops, self.fetch(carry.generation) + _STACKED_BLOCK)
        )

    def fetch(self, tree: Any) -> Any:
        return jax.device_get(tree)

    def put(self, tree: Any) -> Any:
        return self.place(tree)

    def split(self, tree: Any) -> list[Any]:
        return snapshot.unstack(tree, self._count)

    def _run(self, carry: Carry, stops: Any, stream: Stream, must_validate: Any) -> Any:
        plans = np.empty((self._count, 3), np.int32)
        plans[:, 0], plans[:, 1], plans[:, 2] = stops, stream, must_validate
        return self._call(advance_stack, self._stack, carry, self.place(plans))


def start(setup: Setup, members: Array | None, stats: Any) -> tuple[Carry, Array]:
    """Also return an empty row for each member: a cached program then tells their number."""
    carry = stepper.start(setup, members, stats)
    return carry, jnp.zeros((len(stepper.asked_rows(setup.strategy, carry.state)), 0))


def first_members(setup: Setup, members: Array | None, stats: Any) -> tuple[Array, Members, Any]:
    """Return the key, the members and the stats with which the first generation is scored."""
    carry = stepper.start(setup, members, stats)
    proposal, key = stepper.propose(setup, carry)
    return key, proposal.members, carry.stats


def advance(setup: Setup, carry: Carry, plan: Array, length: int = MAX_BLOCK) -> tuple[Carry, Log]:
    """Follow the `plan`, `[stop, stream, must_validate]`; log each generation from row 0.

    It runs until generation `stop`, at most `length` away, or until the run must end.
    Validation falls on multiples of `validate_every`, wherever blocks begin and end. With
    `must_validate` it happens at once, on `stream`, so the end of a run needs no other program.
    """
    first, (stop, stream, must_validate) = carry.generation, plan
    # Its trace gives the log's types, and then serves the loop.
    generation = jax.jit(lambda setup, carry: stepper.generation(setup, carry, setup.task.scorer()))
    entry = jax.eval_shape(generation, setup, carry)[1]
    log = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), entry)
    # A low-rank candidate is built in full, which costs enough to skip it where that can be.
    scorer = setup.task.scorer(in_turn=setup.strategy.low_rank_center(carry.state) is not None)

    def goes_on(carry: Carry) -> Array:
        is_current = is_up_to_date(setup.task, carry.generation, setup.validate_every)
        is_over = is_at_target(carry.validation, setup.target) & is_current
        is_over |= carry.failed_in_a_row >= MAX_FAILED
        if carry.stagnation is not None:
            is_over |= carry.stagnation.is_stalled
        if carry.coverage is not None:
            is_over |= carry.coverage.is_complete
        return (carry.generation < stop) & (~is_over | (carry.generation == 0))

    def search(carry: Carry, log: Log) -> tuple[Carry, Log]:
        row = carry.generation - first
        carry, entry = generation(setup, carry)
        return carry, jax.tree.map(lambda column, x: column.at[row].set(x), log, entry)

    def search_and_validate(loop: tuple[Carry, Log, Array]) -> tuple[Carry, Log, Array]:
        carry, log, is_forced = loop
        due = (carry.generation // setup.validate_every + 1) * setup.validate_every
        carry, log = lax.while_loop(
            lambda x: goes_on(x[0]) & (x[0].generation < due), lambda x: search(*x), (carry, log)
        )
        validation = lax.cond(
            is_forced | (carry.generation == due),
            lambda: stepper.validate(setup, carry, stream, scorer.validate).validation,
            lambda: carry.validation,
        )
        return carry._replace(validation=validation), log, jnp.array(False)

    loop = carry, log, must_validate != 0
    return lax.while_loop(lambda x: goes_on(x[0]) | x[2], search_and_validate, loop)[:2]


class Stack(Node):
    """The first run's setup, and what the others have in its place."""

    setup: Setup
    keys: Any  # [runs, streams, 2]
    leaves: Any  # those of the strategy that differ, `[runs, ...]`, by their index
    mesh: Mesh = static()

    @classmethod
    def of(cls, first: Setup, setups: Sequence[Setup]) -> "Stack":
        mesh, leaves = first.task.mesh, {}
        columns = zip(*(jax.tree.leaves(x.strategy) for x in setups), strict=True)
        for i, column in enumerate(columns):
            if any(x is not column[0] and not np.array_equal(x, column[0]) for x in column):
                leaves[i] = np.stack(column)
        task = first.task.replace(mesh=placement.first_local(mesh))
        keys, leaves = placement.replicate((np.stack([x.keys for x in setups]), leaves), mesh)
        return cls(setup=first.replace(task=task), keys=keys, leaves=leaves, mesh=mesh)

    def setup_of(self, run: Array) -> Setup:
        leaves, treedef = jax.tree.flatten(self.setup.strategy)
        for i, column in self.leaves.items():
            # A Python number is weakly typed in a run of its own, and must promote alike here.
            is_weak = column.ndim == 1 and jax.typeof(leaves[i]).weak_type
            zero = np.zeros((), column.dtype).item()
            leaves[i] = lax.full_like(zero, column[run]) if is_weak else column[run]
        strategy = jax.tree.unflatten(treedef, leaves)
        return self.setup.replace(strategy=strategy, keys=self.keys[run])

    def map(self, fn: Callable[..., Any], shared: Any, bytes_per_run: int) -> Any:
        """Return `fn(setup, run, shared)` for each run: as many at once as memory favours."""

        def on_runs(runs: Array, everything: Any) -> Any:
            def one(run: Array) -> Any:
                return fn(everything[0].setup_of(run), run, everything[1])

            if len(runs) == 1:  # Even for one, `vmap` would turn branches into selections.
                return jax.tree.map(lambda x: x[None], one(runs[0]))
            return jax.vmap(one)(runs)

        runs = jnp.arange(len(self.keys))
        return placement.map_rows(on_runs, runs, (self, shared), self.mesh, bytes_per_run)


def start_stack(stack: Stack, members: Array | None, stats: Any) -> tuple[Carry, Array]:
    size = devices.size_in_bytes(jax.eval_shape(lambda: start(stack.setup, members, stats)))
    devices.require_memory(
        f"A sweep of {len(stack.keys):,} runs",
        _COPIES * len(stack.keys) * size,
        "Sweep over fewer seeds or settings in each call.",
    )
    return stack.map(lambda setup, _, given: start(setup, *given), (members, stats), size)


def advance_stack(stack: Stack, carry: Carry, plans: Array) -> tuple[Carry, Log]:
    def one(setup: Setup, run: Array, shared: Any) -> tuple[Carry, Log]:
        carry, plan = jax.tree.map(lambda x: x[run], shared)
        return advance(setup, carry, plan, _STACKED_BLOCK)

    facts, first = stack.setup.task.facts, _types_of_one(carry)
    rows = stepper.asked_rows(stack.setup.strategy, first.state)
    size = devices.size_in_bytes((first, rows)) + len(rows) * facts.bytes_per_member
    # One run's episodes fill a core's lanes, and under `vmap` all would wait for the longest.
    if placement.is_cpu(stack.mesh) and facts.work_per_member == math.inf:
        size = placement.ONE_AT_A_TIME
    return stack.map(one, (carry, plans), size)


def _types_of_one(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)
