"""The engine's stepper, for scores that come late: a generation is whichever rows are ready.

Rows are handed out from the newest proposal, and when that runs out the strategy is asked again.
So no generation waits for a particular row, and no row that comes back is dropped.
"""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.core.node import carried_over
from evojax_lab.core.random import Stream
from evojax_lab.engine import sizes, stepper
from evojax_lab.engine.optimizer.trials import Ledger, ToldProblem
from evojax_lab.engine.options import Options
from evojax_lab.engine.runs.host_blocks import HostBlocks
from evojax_lab.engine.runs.run import Entry, Run
from evojax_lab.engine.stepper import Carry, Log, Proposal, Setup
from evojax_lab.io.result import Result


class TakesNoForeignPoints(ValueError):
    """The strategy's rows only stand for genomes, so not every point has a row."""


class Row(NamedTuple):
    """A row that the strategy has asked for."""

    stage: int
    proposal: int
    place: int
    numbers: np.ndarray  # as `ask` gave them
    genome: np.ndarray
    noise: np.ndarray  # empty if the strategy gives none
    is_added: bool
    trial: int = -1  # the one whose result counts for it


@dataclasses.dataclass
class Progress:
    """Where a search is within a generation."""

    stage: int = 0
    proposals: int = 0
    left: list[int] = dataclasses.field(default_factory=list)  # places, in the order to hand out
    wanted: int = 0  # how many of the first of those the strategy has asked to have scored
    due: int = 1  # the results at which it is consulted again
    evaluations: int = 0
    burst: int = 0  # the trials handed out since the last result
    calm: int = 0  # the latest trials, of which only a few have run at a time
    busiest: int = 0  # the most of those that have


class Batch(NamedTuple):
    """A population's worth of rows, as `stepper.absorb` takes them."""

    proposal: Proposal
    evaluation: Any
    is_scored: np.ndarray
    noise: np.ndarray | None
    is_late: bool


class _Blocks(HostBlocks):
    batch: Batch  # the next generation

    def step(self, fn: Any, *args: Any) -> Any:
        return self._call(fn, self.setup, *args)

    def _prepare(self, carry: Carry) -> None:
        self._programs.prepare(_propose, self.setup, carry)

    def _generation(self, carry: Carry, room: float) -> tuple[Carry, Log]:
        if self.batch.is_late:
            return self.step(_absorb_late, carry, *self.batch[:4])
        proposal, evaluation, is_scored, *_ = self.batch
        mask = [is_scored] if self.setup.strategy.traits().chooses_rows else []
        return self.step(stepper.absorb, carry, proposal, evaluation, *mask)


class Search:
    """Hands out rows, takes them back with their trials, and advances a `Run` when it can.

    Attributes:
        offered: the rows of the newest proposal, until the strategy is told.
        ready: rows with results, which it has not been told yet.
    """

    def __init__(self, entry: Entry, problem: ToldProblem, options: Options, size: int | None):
        self.ledger: Ledger = problem.ledger
        self._entry, self._problem, self._options = entry, problem, options
        self.run, self.progress = self._new_run(size), Progress()
        self.offered: list[Row] = []
        self.ready: list[Row] = []

    def next_row(self) -> Row:
        progress = self.progress
        if not progress.left:
            self._propose()
        if not progress.wanted:
            self._consult(counts_pending=True)
        progress.wanted = max(progress.wanted - 1, 0)
        return self.offered[progress.left.pop(0)]

    def num_wanted(self) -> int:
        """Return the size of a generation, or for a strategy that chooses rows, of a round."""
        if not self.run.chooses_rows:
            return self.run.pop_size
        if not self.progress.left:
            self._propose()
        return max(self.progress.wanted, 1)

    def follow_batch(self, count: int) -> None:
        """Let a default population grow to a batch of trials that is twice as large, or more.

        All of a batch is drawn around one mean. Told as many generations, it would have the search
        step again and again on what it knew before the first.
        """
        run = self.run
        if count < 2 * run.pop_size or not self._may_resize:
            return
        has_learnt = run.generation > 0 or run.given[0] is not None
        if not (has_learnt and self._state_depends_on_size):
            self._resize(range(count, 2 * count))

    def follow_pace(self, trial: int) -> None:
        """Fit a default population to how many trials run at a time, as this one's result shows."""
        progress = self.progress
        burst = progress.burst
        if not burst:
            return
        progress.burst = 0
        self.follow_batch(burst)  # They may have been asked for one at a time.
        handed_out_since = len(self.ledger.trials) - trial
        progress.busiest = max(progress.busiest, burst, handed_out_since)
        progress.calm += burst
        wanted = max(progress.busiest, self.run.unresized_pop_size)
        is_busy = 2 * wanted > self.run.pop_size
        if is_busy or progress.calm >= 2 * wanted:
            progress.busiest = progress.calm = 0
            if not is_busy and not self._state_depends_on_size:
                self._shrink(wanted)

    def require_genome_rows(self) -> None:
        strategy = self.run.strategy
        if self._has_own_rows:
            raise TakesNoForeignPoints(
                f"{type(strategy).__name__} cannot learn from a point that it has not proposed. "
                "Use another strategy, such as CMAES or OpenES, or pass the point as init=."
            )

    def foreign_row(self, genome: np.ndarray, trial: int) -> Row:
        """Return a row for a point that the strategy has not asked for."""
        if not self.offered:
            self._propose()
        like = self.offered[0]
        noise = np.full_like(like.noise, np.nan)
        genome = genome.astype(like.genome.dtype)
        return Row(like.stage, -1, len(self.offered), genome, genome, noise, False, trial)

    def shape(self, behavior_size: int | None, num_constraints: int) -> None:
        """Make room for what the first success brings. Nothing has been learnt until then."""
        run, old = self.run, self.run.carry
        if behavior_size != run.task.facts.behavior_size:
            run = self._new_run(behavior_size)
            if run.pop_size != self.run.pop_size:
                run.resize(self.run.pop_size)
        carry = carried_over(old, run.carry)
        if num_constraints:
            carry = self._blocks(run).constrain(carry, num_constraints)
        run.adopt(carry)
        self.run = run

    def add(self, row: Row) -> None:
        """Take a row whose trial has been told, and run any generations that this completes."""
        self.progress.evaluations += 1
        self.ready.append(row)
        while self.ready and self.ledger.outputs:
            if not self.offered:
                self._propose()
            if old := [x for x in self.ready if x.stage < self.progress.stage][: self.run.pop_size]:
                # They would draw a restarted search back to where the last one ended.
                after = self._tried(old)
                carry = self.run.carry
                self.run.adopt(carry._replace(validation=after.validation, coverage=after.coverage))
                self.ready = [x for x in self.ready if not any(x is y for y in old)]
            elif len(self.ready) >= self.run.pop_size or self._is_content():
                self._advance()
            else:
                return

    def result(self) -> Result:
        """Return the run so far. Rows that are ready count for its winner and its elites."""
        run = self.run
        (result,) = run.so_far()
        if self.ledger.outputs and (self.ready or run.task.value_shape):
            run, carry = copy.copy(run), self._tried(self.ready) if self.ready else run.carry
            if run.task.value_shape:
                carry = run.blocks.validate(carry, Stream.VALIDATION)
            run.adopt(carry._replace(generation=self.run.carry.generation))
            kept: dict[str, Any] = {"state": result.state, "population": result.population}
            result = dataclasses.replace(run.so_far()[0], **kept)
        return dataclasses.replace(
            result,
            evaluations=self.progress.evaluations,
            calls=self.ledger.num_told,
            stop_reason="exhausted" if self.ledger.has_all_points(told=True) else None,
        )

    def _new_run(self, behavior_size: int | None) -> Run:
        self.ledger.behavior_size = behavior_size
        return Run([self._entry], self._problem, self._options, host_kind=_Blocks)

    def _blocks(self, run: Run | None = None) -> Any:
        return (run or self.run).blocks

    def _propose(self) -> None:
        run, progress = self.run, self.progress
        proposal, noise = self._blocks().step(_propose, run.carry)
        size = len(proposal.population)
        is_added = np.zeros(size, bool) if proposal.is_added is None else proposal.is_added
        noise = np.zeros((size, 0), np.float32) if noise is None else noise
        columns = jax.device_get((proposal.population, proposal.members.rows, noise, is_added))
        run.carry = run.carry._replace(state=proposal.state)
        progress.proposals += 1
        self.offered = [
            Row(progress.stage, progress.proposals, place, *parts)
            for place, parts in enumerate(zip(*columns, strict=True))
        ]
        progress.left, progress.wanted, progress.due = list(range(size)), size, size
        if run.chooses_rows:
            self._consult(counts_pending=False)

    def _is_content(self) -> bool:
        """Whether the strategy needs no more results in this generation."""
        return len(self.ready) >= self.progress.due and not self._consult(counts_pending=False)

    def _consult(self, counts_pending: bool) -> int:
        """Put the rows that the strategy wants scored next in front, and return their number."""
        progress, size = self.progress, self.run.pop_size
        rows = [x for x in self.ready if x.stage == progress.stage][:size]
        proposal, evaluation, is_scored, *_ = self._batch(rows if self.ledger.outputs else [])
        if counts_pending:
            is_scored = is_scored | ~np.isin(np.arange(size), progress.left)
        is_wanted = np.asarray(self._blocks().step(stepper.choose, proposal, evaluation, is_scored))
        progress.left.sort(key=lambda place: not is_wanted[place])
        progress.wanted = int(is_wanted[progress.left].sum())
        if not counts_pending:
            progress.due = max(len(rows) + int(is_wanted.sum()), 1)
        return int(is_wanted.sum())

    def _advance(self) -> None:
        run, size = self.run, self.run.pop_size
        batch = self._batch(self.ready[:size])
        is_short = len(self.ready) < size and not run.chooses_rows
        self._blocks().batch = batch._replace(is_late=batch.is_late or is_short)
        run.advance(run.generation + 1)
        self.ready, self.offered, self.progress.left = self.ready[size:], [], []
        if (stage := run.next_stage()) is not None:
            run.restart(stage)
            self.progress.stage += 1

    def _shrink(self, pop_size: int) -> None:
        # What is left of a large batch was drawn around one mean, so it makes one generation.
        if len(self.ready) > 2 * pop_size and self.ledger.outputs:
            if not self.offered:
                self._propose()
            self._advance()
        self._resize(range(pop_size, self.run.pop_size))

    def _resize(self, choices: range) -> None:
        if pop_size := sizes.first_valid(self.run.strategy, choices):
            self.run.resize(pop_size)
            self.offered = []
            self.progress.left = []

    @functools.cached_property
    def _has_own_rows(self) -> bool:
        with self.run.blocks.precision():
            return not stepper.rows_are_genomes(self.run.strategy, self.run.carry.state)

    @functools.cached_property
    def _may_resize(self) -> bool:
        return sizes.is_default(self._entry.strategy) and not self.run.chooses_rows

    @functools.cached_property
    def _state_depends_on_size(self) -> bool:
        return self.run.state_depends_on_size()

    def _tried(self, rows: Sequence[Row]) -> Carry:
        """Return the carry as it would be, were the generation to end with these rows."""
        return self._blocks().step(_absorb_late, self.run.carry, *self._batch(rows)[:4])[0]

    def _batch(self, rows: Sequence[Row]) -> Batch:
        """Return the newest proposal, with `rows` in their own places as far as can be."""
        run, newest, placed, others = self.run, self.progress.proposals, list(self.offered), []
        for row in sorted(rows, key=lambda x: (-x.proposal, x.place)):
            # A strategy that chooses may have put its best guess anywhere, so that place stays.
            may_stay = row.proposal == newest or not run.chooses_rows
            if may_stay and row.place < len(placed) and placed[row.place].trial < 0:
                placed[row.place] = row
            else:
                others.append(row)
        free = [place for place, row in enumerate(placed) if row.trial < 0]
        for place, row in zip(free, others, strict=False):
            placed[place] = row
        columns = Row(*map(np.array, zip(*placed, strict=True)))  # type: ignore[arg-type]
        is_added: Any = columns.is_added
        members = run.task.members(columns.genome).replace(_box=None)
        added = None if run.carry.coverage is None else is_added
        return Batch(
            Proposal(columns.numbers, run.carry.state, members, added),  # type: ignore[arg-type]
            self.ledger.evaluation([row.trial for row in placed]),
            np.asarray(columns.trial) >= 0,
            np.where(is_added[:, None], np.nan, columns.noise) if columns.noise.size else None,
            is_late=any(row.proposal != newest for row in rows),
        )


def _propose(setup: Setup, carry: Carry) -> tuple[Proposal, Any]:
    proposal, _ = stepper.propose(setup, carry)
    return proposal, setup.strategy.asked_noise(proposal.state)


def _absorb_late(setup: Setup, *args: Any) -> tuple[Carry, Log]:
    return stepper.absorb(setup, *args, as_asked=False)
