"""Feeds a `StepDriver` with scores that come late: a generation is whichever rows are ready.

Rows are handed out from the newest proposal, and when that runs out the strategy is asked again.
So no generation waits for a particular row, and no row that comes back is dropped.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evojax_lab.core.plan import Plan
from evojax_lab.core.scorer import Evaluation
from evojax_lab.engine import generation, sizes
from evojax_lab.engine.drivers.step import StepDriver, Steps
from evojax_lab.engine.generation import Asked, Status
from evojax_lab.engine.optimizer.trials import Ledger, Point
from evojax_lab.engine.record import RunState
from evojax_lab.engine.restarts import searcher
from evojax_lab.engine.results import results_of
from evojax_lab.engine.runs.failures import reset_failures_if_converged
from evojax_lab.io.result import Result

NO_TRIAL = -1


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
    trial: int = NO_TRIAL  # the one whose result counts for it

    def of_trial(self, trial: int) -> "Row":
        return Row(*self[:-1], trial)


@dataclasses.dataclass
class Position:
    """Where a search is within a generation."""

    stage: int = 0  # the restarts so far
    proposals: int = 0  # so far; the newest has this number
    left: list[int] = dataclasses.field(default_factory=list)  # places, in the order to hand out
    wanted: int = 0  # how many of the first of those the strategy has asked to have scored
    due: int = 1  # the results at which it is consulted again
    evaluations: int = 0
    burst: int = 0  # the trials handed out since the last result
    calm: int = 0  # the latest trials, of which only a few have run at a time
    busiest: int = 0  # the most of those that have


class Generation(NamedTuple):
    """A population's worth of results, as `StepDriver.tell` takes them."""

    evaluation: Evaluation
    is_scored: np.ndarray
    rows: Asked


class Search:
    """Hands out rows, takes them back with their trials, and tells the driver when it can.

    Attributes:
        steps: how far the run has come.
        offered: the rows of the newest proposal, until the strategy is told.
        ready: rows with results, which it has not been told yet.
    """

    def __init__(self, driver: StepDriver, ledger: Ledger) -> None:
        self.driver = driver
        self.steps = Steps.after(driver.start())
        self.position = Position()
        self.offered: list[Row] = []
        self.ready: list[Row] = []
        self._ledger = ledger
        self._points: list[Point] = []  # those of the offered rows
        self._has_old_rows = False  # whether any ready row may be from before a restart

    @property
    def state(self) -> RunState:
        """The run's record."""
        self.steps = Steps.after(self.driver.record(self.steps))
        return self.steps.before

    @state.setter
    def state(self, state: RunState) -> None:
        self.steps = Steps.after(state)

    @property
    def pop_size(self) -> int:
        return self.steps.before.pop_size

    # Handing out rows

    def num_wanted(self) -> int:
        """Return the size of a generation, or for a strategy that chooses rows, of a round."""
        if not self.driver.chooses_rows:
            return self.pop_size
        if not self.position.left:
            self._propose()
        return max(self.position.wanted, 1)

    def next_row(self) -> tuple[Row, Point]:
        position = self.position
        if not position.left:
            self._propose()
        if not position.wanted:
            self._consult(counts_pending=True)
        position.wanted = max(position.wanted - 1, 0)
        place = position.left.pop(0)
        return self.offered[place], self._points[place]

    def offer(self, rows: list[Row], genomes: np.ndarray) -> None:
        """Make these the rows of the newest proposal."""
        self.offered = rows
        self._points = self._ledger.decode(genomes)

    def require_genome_rows(self) -> None:
        if not self._rows_are_genomes:
            raise TakesNoForeignPoints(
                f"{type(self.driver.strategies[0]).__name__} cannot learn from a point that it has "
                "not proposed. Use another strategy, such as CMAES or OpenES, or pass the point as "
                "init=."
            )

    def foreign_row(self, genome: np.ndarray) -> Row:
        """Return a row for a point that the strategy has not asked for."""
        if not self.offered:
            self._propose()
        like = self.offered[0]
        noise = np.full_like(like.noise, np.nan)
        genome = genome.astype(like.genome.dtype)
        return Row(like.stage, -1, len(self.offered), genome, genome, noise, False)

    def in_whole_generations(self, worst_first: list[int]) -> list[int]:
        """Return the order in which to add rows, so that the best are told last, and at once.

        Rows that do not fill a generation wait for more results. Those should be the worst.
        """
        if self.driver.chooses_rows:
            return worst_first
        left_over = (len(self.ready) + len(worst_first)) % self.pop_size
        return worst_first[left_over:] + worst_first[:left_over]

    # Taking them back

    def make_slots(self, num_constraints: int, behavior_size: int | None) -> None:
        """Shape the run by the first success, which tells these lengths."""
        problem = self.driver.problem
        if (num_constraints, behavior_size) != (problem.num_constraints, problem.behavior_size):
            self.state = self.driver.make_slots(self.state, num_constraints, behavior_size)

    def may_learn_from(self, count: int) -> bool:
        """Whether so many more results could complete a generation."""
        return len(self.ready) + count >= min(self.position.due, self.pop_size)

    def add(self, row: Row, more_follow: bool = False) -> None:
        """Take a row whose trial has been told, and run any generations that this completes.

        While `more_follow` at once, even a strategy that needs few rows gets whole generations.
        And no stage ends, as the next would ignore the rows that are still to come.
        """
        self.position.evaluations += 1
        self.ready.append(row)
        self._has_old_rows |= row.stage < self.position.stage
        # Before a success there is nothing to learn.
        while self.ready and self._ledger.has_success:
            if not self.offered:
                self._propose()
            if self._has_old_rows:
                self._note_old_rows()
            elif len(self.ready) >= self.pop_size or (not more_follow and self._is_content()):
                self._tell(may_restart=not more_follow)
            else:
                return

    def restore(self, ready: list[Row], position: Position) -> None:
        """Go on from what a file held."""
        self.ready = ready
        self.position = position
        self._has_old_rows = True

    def result(self) -> Result:
        """Return the run so far. Rows that are ready count for its winner and its elites."""
        (result,) = results_of(self.driver, self.state)
        has_front = bool(self.driver.problem.value_shape)
        if self._ledger.has_success and (self.ready or has_front):
            state = self._preview(self.ready) if self.ready else self.state
            if has_front:  # The winner of a front is whatever a validation finds recommended.
                state = self.driver.validate_now(state)
            (previewed,) = results_of(self.driver, state)
            result = dataclasses.replace(
                previewed, state=result.state, population=result.population
            )
        return dataclasses.replace(
            result,
            evaluations=self.position.evaluations,
            calls=len(self._ledger.outcomes),
            stop_reason="exhausted" if self._ledger.has_all_points(told=True) else None,
        )

    # The size of a population that the user has left to its default

    def follow_batch(self, count: int) -> None:
        """Let a default population grow to a batch of trials that is twice as large, or more.

        All of a batch is drawn around one mean. Told as many generations, it would have the search
        step again and again on what it knew before the first.
        """
        if count < 2 * self.pop_size or not self._may_resize:
            return
        has_learnt = self.steps.generation > 0 or self.driver.settings.given is not None
        if not (has_learnt and self._size_shapes_state):
            self._resize(range(count, 2 * count))

    def follow_pace(self, trial: int) -> None:
        """Fit a default population to how many trials run at a time, as this one's result shows."""
        position = self.position
        burst = position.burst
        if not burst:
            return
        position.burst = 0
        self.follow_batch(burst)  # They may have been asked for one at a time.
        handed_out_since = len(self._ledger.points) - trial
        position.busiest = max(position.busiest, burst, handed_out_since)
        position.calm += burst
        own_size = next(x.pop_size for x in reversed(self.steps.before.stages) if not x.is_resized)
        wanted = max(position.busiest, own_size)
        is_busy = 2 * wanted > self.pop_size
        if is_busy or position.calm >= 2 * wanted:
            position.busiest = position.calm = 0
            if not is_busy and not self._size_shapes_state:
                self._shrink(wanted)

    def _shrink(self, pop_size: int) -> None:
        # What is left of a large batch was drawn around one mean, so it makes one generation.
        if len(self.ready) > 2 * pop_size and self._ledger.has_success:
            if not self.offered:
                self._propose()
            self._tell()
        self._resize(range(pop_size, self.pop_size))

    def _resize(self, choices: range) -> None:
        pop_size = sizes.first_valid(self.driver.strategies[0], choices)
        if pop_size is not None:
            self._withdraw_offer()
            self.state = self.driver.resize(self.state, pop_size)

    @property
    def _may_resize(self) -> bool:
        """A plan does not know how many trials will run at a time, so its sizes are defaults."""
        driver = self.driver
        strategy = driver.settings.entries[0].strategy
        if driver.chooses_rows:
            return False
        if isinstance(strategy, Plan):
            return "pop_size" in vars(searcher(driver.stage.strategy))
        return sizes.is_default(strategy)

    @functools.cached_property
    def _size_shapes_state(self) -> bool:
        driver = self.driver
        return sizes.shapes_state(driver.strategies[0], driver.problem, self.pop_size)

    # Asking and telling the driver

    @functools.cached_property
    def _rows_are_genomes(self) -> bool:
        with self.driver.precision():
            return generation.rows_are_genomes(self.driver.strategies[0], self.state.carry.state)

    def _withdraw_offer(self) -> None:
        if self.offered:
            self.steps = self.driver.drop_proposal(self.steps)
        self.offered = []
        self.position.left = []

    def _propose(self) -> None:
        position = self.position
        self._withdraw_offer()
        self.steps, asked = self.driver.ask(self.steps)
        size = len(asked.population)
        genomes = np.asarray(asked.members.rows)
        noise = np.zeros((size, 0), np.float32) if asked.noise is None else np.asarray(asked.noise)
        is_added = [False] * size if asked.is_added is None else asked.is_added.tolist()
        position.proposals += 1
        columns = zip(np.asarray(asked.population), genomes, noise, is_added, strict=True)
        rows = [
            Row(position.stage, position.proposals, i, *parts) for i, parts in enumerate(columns)
        ]
        self.offer(rows, genomes)
        position.left = list(range(size))
        position.wanted = size
        position.due = size
        if self.driver.chooses_rows:
            self._consult(counts_pending=False)

    def _is_content(self) -> bool:
        """Whether the strategy needs no more results in this generation."""
        return len(self.ready) >= self.position.due and not self._consult(counts_pending=False)

    def _consult(self, counts_pending: bool) -> int:
        """Put the rows that the strategy wants scored next in front, and return their number."""
        position = self.position
        size = self.pop_size
        rows = [row for row in self.ready if row.stage == position.stage][:size]
        evaluation, is_scored, asked = self._generation_of(rows if self._ledger.has_success else [])
        if counts_pending:
            is_scored = is_scored | ~np.isin(np.arange(size), position.left)
        is_wanted = self.driver.choose(self.steps, evaluation, is_scored, asked)
        position.left.sort(key=lambda place: not is_wanted[place])
        position.wanted = int(is_wanted[position.left].sum())
        if not counts_pending:
            position.due = max(len(rows) + int(is_wanted.sum()), 1)
        return int(is_wanted.sum())

    def _tell(self, may_restart: bool = True) -> None:
        """Run a generation on the first of the ready rows, and restart if that is due."""
        driver = self.driver
        before = self.steps.before
        size = self.pop_size
        rows = self.ready[:size]
        is_newest = all(row.proposal == self.position.proposals for row in rows)
        if is_newest and (len(rows) == size or driver.chooses_rows):
            trials = np.full(size, NO_TRIAL)
            for row in rows:
                trials[row.place] = row.trial
            is_scored = trials != NO_TRIAL if driver.chooses_rows else None
            self.steps = driver.tell(
                self.steps, self._ledger.evaluation(trials.tolist()), is_scored
            )
        else:
            self.steps = driver.tell(self.steps, *self._generation_of(rows))
        self.ready = self.ready[size:]
        self.offered = []
        self.position.left = []
        if self.steps.status == Status.FAILED:
            self.state = reset_failures_if_converged(driver, before, self.state)
        if may_restart and driver.may_restart(self.steps):
            self._restart_if_over()

    def _restart_if_over(self) -> None:
        """If a plan has no more stages, its last search goes on for as long as it is asked."""
        driver = self.driver
        self.state = driver.end_stage_if_over(self.state)
        if stage := driver.next_stage(self.state):
            self.state = driver.restart(self.state, stage)
            vars(self).pop("_size_shapes_state", None)  # The next strategy may be of another kind.
            self.position.stage += 1
            self._has_old_rows = True

    def _note_old_rows(self) -> None:
        """Let rows from before a restart compete for the winner, but keep them from the strategy.

        They would draw the new search back to where the last one ended.
        """
        old = [row for row in self.ready if row.stage < self.position.stage][: self.pop_size]
        self._has_old_rows = bool(old)
        if not old:
            return
        after = self._preview(old).carry
        carry = self.state.carry._replace(validation=after.validation, coverage=after.coverage)
        self.state = self.driver.with_carry(self.state, carry)
        noted = set(map(id, old))
        self.ready = [row for row in self.ready if id(row) not in noted]

    def _preview(self, rows: Sequence[Row]) -> RunState:
        return self.driver.preview(self.steps, *self._generation_of(rows))

    def _generation_of(self, rows: Sequence[Row]) -> Generation:
        """Return the newest proposal, with `rows` in their own places as far as can be."""
        placed = list(self.offered)
        others = []
        for row in sorted(rows, key=lambda row: (-row.proposal, row.place)):
            # A strategy that chooses may have put its best guess anywhere, so that place stays.
            may_stay = row.proposal == self.position.proposals or not self.driver.chooses_rows
            if may_stay and row.place < len(placed) and placed[row.place].trial == NO_TRIAL:
                placed[row.place] = row
            else:
                others.append(row)
        free = [place for place, row in enumerate(placed) if row.trial == NO_TRIAL]
        for place, row in zip(free, others, strict=False):
            placed[place] = row

        _, asked = self.driver.ask(self.steps)
        is_added = np.array([row.is_added for row in placed])
        noise = np.array([row.noise for row in placed])
        noise[is_added] = np.nan  # The strategy has not drawn those.
        asked = asked._replace(
            population=np.array([row.numbers for row in placed]),
            members=asked.members.replace(rows=np.array([row.genome for row in placed])),
            is_added=None if asked.is_added is None else is_added,
            noise=noise if noise.size else None,
        )
        trials = [row.trial for row in placed]
        return Generation(self._ledger.evaluation(trials), np.not_equal(trials, NO_TRIAL), asked)
