"""Advances a run whose problem is compiled, by blocks: many generations in one program."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from evojax_lab.core.random import Stream
from evojax_lab.core.scorer import Members, Stats
from evojax_lab.engine import generation, history, validating
from evojax_lab.engine.drivers import base
from evojax_lab.engine.drivers.base import Driver, Standing, Stop
from evojax_lab.engine.generation import Carry, Log, Setup, Status
from evojax_lab.engine.given import Given
from evojax_lab.engine.observers import validation
from evojax_lab.engine.record import Progress, RunState
from evojax_lab.engine.validating import Due

MAX_BLOCK = 1024  # generations; the rows of a block's log

Block = tuple[Carry, Log, Standing]


class CompiledDriver(Driver):
    """Runs everything through one program, `run_block`.

    A validation alone, or a look at the status, is a block that stops at 0 and so has no
    generations. That saves compiling a program for each.
    """

    def advance(self, state: RunState, stop: Stop) -> RunState:
        end = self._end_of_block(state, stop)
        stops = [0 if run.is_dismissed else end for run in state.runs]
        carry, log, standing = self._run(state.carry, stops)
        log, standing = self.fetch((log, standing))
        count = (standing.generation - [run.generation for run in state.runs]).max()
        log = {name: column.swapaxes(0, 1)[:count] for name, column in log.items()}
        runs = self._log_block(state, standing, log)
        return state.replace(stored_carry=carry, runs=runs, closing=None)

    def _first_carry(self) -> tuple[Carry, int]:
        self._try_gpu_kernel()
        # `run_block` is traced now, and compiles in another thread, while `start` still compiles.
        carry_type, _ = self._start_programs.prepare(base.start, self.setup, self._given)
        self._programs.prepare(run_block, self.setup, carry_type, orders_for(0))
        carry, rows = self._call_once(base.start, self.setup, self._given)
        return carry, len(rows)

    def _validated(
        self, state: RunState, stream: Stream, is_due: Sequence[bool]
    ) -> tuple[RunState, Standing]:
        carry, _, standing = self._run(state.carry, 0, stream, is_due)
        return state.replace(stored_carry=carry), self.fetch(standing)

    def _holding(self, state: RunState, carry: Carry) -> tuple[RunState, Standing]:
        carry, _, standing = self._run(self.place(carry), stops=0)
        return state.replace(stored_carry=carry), self.fetch(standing)

    def _calls_after(self, run: Progress, compiled_calls: int) -> int:
        return run.calls + compiled_calls

    def _run(
        self, carry: Carry, stops: Any, stream: Stream = Stream.VALIDATION, validates: Any = False
    ) -> Block:
        """Call `run_block`. `stops` and `validates` are one for all runs, or one for each."""
        orders = orders_for(stops, stream, validates).reshape(3)
        return self._programs(run_block, self.setup, carry, self.place(orders))

    def _try_gpu_kernel(self) -> None:
        """Let the run use the GPU kernel, if that matches XLA on the first population."""
        problem = self.problem.with_gpu_kernel(
            lambda: self._programs(first_members, self.setup, self._given)
        )
        if problem is not self.problem:
            self.problem = problem
            self._set_up()


def orders_for(
    stops: ArrayLike, stream: Stream = Stream.VALIDATION, validates: ArrayLike = False
) -> np.ndarray:
    """Return what `run_block` is to do, as one array, `[..., 3]`."""
    return np.stack(np.broadcast_arrays(stops, stream, validates), axis=-1).astype(np.int32)


class _Loop(NamedTuple):
    carry: Carry
    log: Log
    must_validate: Array
    validation_calls: Array


def run_block(setup: Setup, carry: Carry, orders: Array, length: int = MAX_BLOCK) -> Block:
    """Run a block, and log each generation in a row, from row 0.

    Validations fall on multiples of `validate_every`, wherever blocks begin and end.

    Args:
        setup, carry: the run.
        orders: `[stop, stream, validates]`. The block ends at generation `stop`, or when the status
            says so. With `validates` it begins with a validation, on keys from `stream`.
        length: the rows of the log, and so the most generations that `stop` may be away.
    """
    stop, stream, validates = orders
    first = carry.generation
    # Under `jit`, the one trace gives the log's types and then serves the loop.
    traced_generation = jax.jit(lambda setup, carry: generation.run_generation(setup, carry))
    _, row_type = jax.eval_shape(traced_generation, setup, carry)
    log = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), row_type)
    log[history.VALIDATED] = jnp.zeros(length, bool)

    def goes_on(carry: Carry) -> Array:
        return (carry.generation < stop) & (generation.status(setup, carry) == Status.RUNNING)

    def one_generation(loop: tuple[Carry, Log]) -> tuple[Carry, Log]:
        carry, log = loop
        index = carry.generation - first
        carry, row = traced_generation(setup, carry)
        return carry, log | {name: log[name].at[index].set(x) for name, x in row.items()}

    def has_work(loop: _Loop) -> Array:
        return goes_on(loop.carry) | loop.must_validate

    def to_next_validation(loop: _Loop) -> _Loop:
        end = (loop.carry.generation // setup.validate_every + 1) * setup.validate_every
        carry, log = lax.while_loop(
            lambda inner: goes_on(inner[0]) & (inner[0].generation < end),
            one_generation,
            (loop.carry, loop.log),
        )
        due = jnp.where(loop.must_validate, Due.VALIDATION, validating.due(setup, carry))
        carry, calls = validating.validate_if(due != Due.NOTHING, setup, carry, stream, due)

        # A generation's row has the winner's value as it is after the validation that follows it.
        closing = {
            history.VALUE: validation.unbiased_value(setup.problem, carry.validation),
            history.VALIDATED: carry.generation == generation.last_validation(setup, carry),
        }
        index = carry.generation - first - 1
        log = log | {name: log[name].at[index].set(x) for name, x in closing.items()}
        return _Loop(carry, log, jnp.array(False), loop.validation_calls + calls)

    begun = _Loop(carry, log, validates != 0, jnp.int32(0))
    carry, log, _, calls = lax.while_loop(has_work, to_next_validation, begun)
    return carry, log, Standing.of(setup, carry, begun.must_validate, calls)


def first_members(setup: Setup, given: Given | None) -> tuple[Array, Members, Stats]:
    """Return the key, the members and the stats with which the first generation is scored."""
    carry = generation.start(setup, given)
    asked = generation.propose(setup, carry).asked
    return asked.key, asked.members, carry.stats
