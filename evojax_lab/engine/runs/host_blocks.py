"""The stepper driven from Python, a generation at a time, for a scorer on the host."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from evojax_lab.core.node import carried_over
from evojax_lab.core.random import Stream
from evojax_lab.core.scorer import Evaluation
from evojax_lab.engine import stepper
from evojax_lab.engine.runs import blocks
from evojax_lab.engine.stepper import Carry


class _FoundConstraints(Exception):
    """The scorer has given constraints, for which the carry has no place yet."""


class HostBlocks(blocks.Blocks):
    """One run, whose scorer is called in the caller's thread.

    So the scorer may use JAX itself, and debuggers and Ctrl-C reach it.
    """

    def advance(self, carry: Carry, stops: np.ndarray, room: float = math.inf) -> tuple[Carry, Any]:
        carry, entry = self._step(lambda carry: self._generation(carry, room), carry)
        if np.asarray(carry.generation) % np.asarray(self.setup.validate_every) == 0:
            carry = self.validate(carry, Stream.VALIDATION)
        return carry, {name: np.asarray(x)[None] for name, x in entry.items()}

    def validate(self, carry: Carry, stream: Stream, is_wanted: Any = True) -> Carry:
        def step(carry: Carry) -> Carry:
            score = self._watched(self._scoring.on_host.validate, carry)
            return stepper.validate(self.setup, carry, np.int32(stream), score, self._call)

        return self._step(step, carry)

    def constrain(self, carry: Carry, count: int) -> Carry:
        """Return the carry with a place for `count` constraints, of which it knew nothing."""
        if np.isfinite(self.fetch(carry.validation.incumbent.fitness)).any():
            raise ValueError(
                f"The problem gave no constraints before, and now gives {count}. Give the same "
                "number for every member, with 0 for one that does not apply."
            )
        scoring = self._scoring
        scoring.task = scoring.task.replace(num_constraints=count)
        scoring.on_host.num_constraints = count
        self.setup = self.setup.replace(task=self.setup.task.replace(num_constraints=count))
        return carried_over(carry, self._call(blocks.start, self.setup, *self._given)[0])

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        # Values stay float64, whatever the genomes are: float32 cannot rank 1000 + 1e-5.
        return jax.enable_x64(True)

    def _prepare(self, carry: Carry) -> None:
        self._programs.prepare(stepper.propose, self.setup, carry)

    def _generation(self, carry: Carry, room: float) -> tuple[Carry, stepper.Log]:
        if self.setup.strategy.traits().chooses_rows or room < math.inf:
            return self._generation_in_rounds(carry, room)
        score = self._watched(self._scoring.on_host, carry)
        return stepper.generation(self.setup, carry, score, self._call)

    def _step(self, step: Callable[[Carry], Any], carry: Carry) -> Any:
        """Only a call that succeeds tells of constraints. The step is then taken again."""
        with contextlib.suppress(_FoundConstraints):
            return step(carry)
        return step(self.constrain(carry, self._scoring.on_host.num_constraints))

    def _watched(self, score: Callable[..., Evaluation], carry: Carry) -> Callable[..., Evaluation]:
        def watched(*args: Any) -> Evaluation:
            evaluation = score(*args)
            if evaluation.constraints is not None and carry.validation.incumbent.violation is None:
                raise _FoundConstraints
            return evaluation

        return watched

    def _generation_in_rounds(self, carry: Carry, room: float) -> tuple[Carry, stepper.Log]:
        """Score the rows that the strategy asks for, until it wants no more or `room` is used.

        A strategy that does not choose its rows comes here only for the last of `max_calls`. A row
        whose value is remembered then takes no room.
        """
        chooses_rows = self.setup.strategy.traits().chooses_rows
        calls_before = self._scoring.on_host.calls
        on_host, size = self._scoring.on_host, self.setup.task.facts.behavior_size
        proposal, key = self._call(stepper.propose, self.setup, carry)
        members, score = jax.tree.map(np.asarray, proposal.members), self._watched(on_host, carry)
        is_scored, whole = np.zeros(len(members), bool), on_host.blank(len(members))
        whole = whole._replace(behavior=np.full((len(members), size), np.nan) if size else None)
        while not is_scored.all():
            wanted = np.flatnonzero(
                self._call(stepper.choose, self.setup, proposal, whole, is_scored)
            )
            if not is_scored.any() and not wanted.size:  # No budget would end such a run.
                wanted = np.arange(1)
            used = is_scored.sum() if chooses_rows else on_host.calls - calls_before
            rows = wanted[: int(np.clip(room - used, 0, len(wanted)))]
            self.is_cut = len(rows) < len(wanted)
            if rows.size:
                part = score(key, members[rows], carry.stats)._replace(observed=None)
                part = part if size else part._replace(behavior=None)
                if part.steps is not None and whole.steps is None:
                    whole = whole._replace(steps=np.zeros(len(members), part.steps.dtype))
                whole = jax.tree.map(
                    lambda x, new, rows=rows: _with_rows(x, rows, new), whole, part
                )
                is_scored = _with_rows(is_scored, rows, True)
            if (self.is_cut and chooses_rows) or not rows.size:
                break
        return self._call(stepper.absorb, self.setup, carry, proposal, whole, is_scored)


def _with_rows(x: np.ndarray, rows: np.ndarray, new: Any) -> np.ndarray:
    x = x.copy()  # A program may still be reading it.
    x[rows] = new
    return x
