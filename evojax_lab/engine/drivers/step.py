"""Advances a run one generation at a time: `ask` gives rows, and `tell` takes their scores.

It serves whatever is scored from Python: a problem on the host, a strategy that chooses its rows,
and an `Optimizer`. The scorer is called in the caller's thread, so it may use JAX itself, and
debuggers and Ctrl-C reach it.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from evojax_lab.accel.compiling.flags import Use
from evojax_lab.accel.packing import Packed, pack, unpack_all
from evojax_lab.core.node import carried_over
from evojax_lab.core.random import Stream, as_key
from evojax_lab.core.scorer import Evaluation, with_same_metrics
from evojax_lab.engine import history, sizes
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.drivers import step_programs as programs
from evojax_lab.engine.drivers.base import Driver, RunSettings, Standing, Stop
from evojax_lab.engine.drivers.step_validation import (
    CandidateScorer,
    Genomes,
    LargeCandidates,
    SmallCandidates,
)
from evojax_lab.engine.generation import MAX_FAILED, Asked, Carry, Log, Status
from evojax_lab.engine.record import PackedProposal, Progress, RunState, StoredRun
from evojax_lab.engine.restarts import resized
from evojax_lab.engine.stages import StageRecord
from evojax_lab.engine.validating import Due
from evojax_lab.io import named_arrays

T = TypeVar("T")

_MAX_UNLOGGED = 64  # generations


class Steps(NamedTuple):
    """A record, and the generations that have been told since. `StepDriver.record` joins them.

    Making a record takes longer than a small generation does, so `ask` and `tell` pass this on.
    """

    before: RunState
    carry: Packed[Carry]
    proposal: PackedProposal | None
    reports: tuple[Packed[tuple[Log, Standing]], ...]  # one for each of those generations
    status: int

    @classmethod
    def after(cls, state: RunState) -> "Steps":
        assert isinstance(state.stored_carry, Packed)
        return cls(state, state.stored_carry, state.proposal, (), state.runs[0].status)

    @property
    def generation(self) -> int:
        return self.before.runs[0].generation + len(self.reports)


class StepDriver(Driver):
    """One run, whose carry and proposal are packed.

    Args:
        problem, settings: as for any driver.
        keeps_noise: whether `ask` gives the rows' noise too, so that they can be told late.
    """

    use = Use.STEP

    def __init__(
        self, problem: BoundProblem, settings: RunSettings, keeps_noise: bool = False
    ) -> None:
        self._keeps_noise = keeps_noise
        self._scorer = problem.python.divided_scorer
        self._earlier_calls = 0  # those that a checkpoint has counted
        self._under_way: Steps | None = None  # how far `advance` has come, until it returns
        self._candidate_scorer = CandidateScorer(self._scorer)
        # For a scorer that uses no key, as the programs then give none.
        self._any_key = as_key(np.zeros(2, np.uint32))
        super().__init__(problem, settings)

    @property
    def may_cut_generation(self) -> bool:
        facts = self.problem.facts
        takes_any_number = not (facts.needs_population or facts.maps_members or self.has_stats)
        # A user who has given a `pop_size` gets whole generations of it.
        is_our_size = self._is_given_plan or sizes.is_default(self.settings.entries[0].strategy)
        return self.chooses_rows or (takes_any_number and is_our_size)

    def advance(self, state: RunState, stop: Stop) -> RunState:
        steps = Steps.after(state)
        end = self._end_of_block(state, stop)
        if end > state.generation + 1:  # For a block of one generation, this only takes time.
            end = min(end, _before_failing(state))
        if self.problem.has_large_genomes:
            # The caller holds `state`. A longer block would hold two later carries beside it.
            end = min(end, state.generation + 1)
        rows_left = stop.max_rows
        is_cut = False
        while True:
            calls_before = self._scorer.calls
            steps, asked = self.ask(steps)
            if rows_left < math.inf or self.chooses_rows:
                steps, is_cut = self._score_in_rounds(steps, asked, rows_left)
                # This is the most that the generation can have taken from either limit.
                rows_left -= max(state.pop_size, self._scorer.calls - calls_before)
                # Near a limit the next generation may be cut, and only the budget can tell where.
                # It may also come to reserve the calls of one more validation.
                if rows_left < state.pop_size + self.cost.all_candidates:
                    end = steps.generation
            else:
                stats = steps.carry.unpack().stats if self.has_stats else self._empty_stats
                steps = self.tell(steps, self._scorer(self._key_of(asked), asked.members, stats))
            self.idle_generations += 1
            if self._scorer.calls != calls_before:
                self.idle_generations = 0
            if state.doubts.has_old_calls:
                # Only the unfinished generation could use the calls from before an edit.
                self.problem.python.scorer.forget()
                end = steps.generation
            if steps.generation >= end or steps.status != Status.RUNNING or stop.is_urgent():
                break
            self._under_way = steps
        self._under_way = None
        return self.record(steps).replace(
            is_cut=is_cut,
            closing=state.closing if is_cut else None,
            doubts=state.doubts._replace(has_old_calls=False),
        )

    def so_far(self, state: RunState) -> RunState:
        steps = self._under_way
        return super().so_far(state if steps is None else self.record(steps))

    # Asking and telling

    def ask(self, steps: Steps) -> tuple[Steps, Asked]:
        """Return the rows of the next generation, and the steps to pass to `tell`."""
        proposal = steps.proposal
        if proposal is None:
            proposal = self._call(programs.propose, steps.carry)
            steps = steps._replace(proposal=proposal)
        return steps, proposal.asked.unpack()

    def tell(
        self,
        steps: Steps,
        evaluation: Evaluation,
        is_scored: np.ndarray | None = None,
        late: Asked | None = None,
    ) -> Steps:
        """Finish a generation, with its validation if one is due.

        Args:
            steps: what `ask` gave.
            evaluation: a row for each member, with NaN for one that was not scored.
            is_scored: which were scored, if not all.
            late: the rows that were scored, if they are not those of the last `ask`.
        """
        steps = self._with_slots_for(steps, evaluation)
        told = self._absorb(steps, evaluation, is_scored, late)
        if steps.reports and steps.reports[0].contents is not told.report.contents:
            steps = Steps.after(self.record(steps))  # Another program's log has other columns.
        reports = (*steps.reports, told.report)
        steps = Steps(
            steps.before, told.carry, told.proposal, reports, int(np.asarray(told.status))
        )
        may_validate = steps.generation % steps.before.schedule.validate_every == 0
        if may_validate or len(reports) >= _MAX_UNLOGGED:
            return Steps.after(self.record(steps, may_validate))
        return steps

    def record(self, steps: Steps, may_validate: bool = False) -> RunState:
        """Return the record after the steps, whose generations this adds to the history."""
        before = steps.before
        state = before.replace(stored_carry=steps.carry, proposal=steps.proposal)
        if not steps.reports:
            return state
        rows, standings = unpack_all(steps.reports)
        log: dict[str, Any] = rows
        standing = Standing(*(column[-1] for column in standings))
        log[history.VALIDATED] = np.zeros(standings.generation.shape, bool)
        if may_validate and standing.due[0] != Due.NOTHING:
            is_check = standing.due[0] == Due.CHECK
            state, standing = self._judged(state, Stream.VALIDATION, is_check)
            log[history.VALIDATED][-1] = standing.validated_at == standing.generation
            # Those steps lack this validation, so recording them again would undo its values.
            self._under_way = None
            log[history.VALUE] = np.concatenate([log[history.VALUE][:-1], standing.value[None]])
        return state.replace(runs=self._log_block(before, standing, log))

    def may_restart(self, steps: Steps) -> bool:
        """Whether the stage could be over. That needs a record, and this does not."""
        is_limited = self.stage.max_evaluations < math.inf
        return self.setup.has_restarts and (steps.status != Status.RUNNING or is_limited)

    def choose(
        self, steps: Steps, evaluation: Evaluation, is_scored: np.ndarray, late: Asked | None = None
    ) -> np.ndarray:
        """Return which rows the strategy wants scored next. The arguments are those of `tell`."""
        proposal = self._proposal_with(steps, late)
        return np.asarray(self._call(programs.choose, proposal, evaluation, is_scored))

    def drop_proposal(self, steps: Steps) -> Steps:
        """Go on as if the rows of `ask` had never come back, so that the next ones are others."""
        assert steps.proposal is not None
        carry = steps.carry.unpack()._replace(state=steps.proposal.state.unpack())
        return steps._replace(carry=self._packed(carry), proposal=None)

    def preview(
        self, steps: Steps, evaluation: Evaluation, is_scored: np.ndarray, late: Asked
    ) -> RunState:
        """Return the record with the carry that `tell` would lead to, and all else as it is."""
        told = self._absorb(steps, evaluation, is_scored, late)
        return self.record(steps).replace(stored_carry=told.carry)

    def validate_now(self, state: RunState) -> RunState:
        """As `preview`, for a validation."""
        return self._validated(state, Stream.VALIDATION, [True])[0]

    def _absorb(
        self, steps: Steps, evaluation: Evaluation, is_scored: np.ndarray | None, late: Asked | None
    ) -> programs.Told:
        program = programs.tell if late is None else programs.tell_late
        proposal = self._proposal_with(steps, late)
        return self._call(program, steps.carry, proposal, evaluation, is_scored)

    def _key_of(self, asked: Asked) -> Array:
        return self._any_key if asked.key is None else asked.key

    def _proposal_with(self, steps: Steps, late: Asked | None) -> PackedProposal:
        assert steps.proposal is not None
        if late is None:
            return steps.proposal
        # One program reads these rows, and takes NumPy's arrays faster than `place` does.
        packed = self.problem.python.fallback.attempt(lambda: pack(late))
        return steps.proposal._replace(asked=packed)

    def _score_in_rounds(self, steps: Steps, asked: Asked, max_rows: float) -> tuple[Steps, bool]:
        """Score the rows that the strategy asks for, until it wants no more or has `max_rows`.

        A strategy that does not choose its rows comes here only for the last of `max_calls`. A row
        whose value is remembered then does not count. Also return whether any were cut off.
        """
        members = asked.members
        if not isinstance(members.rows, np.ndarray):
            members = jax.tree.map(np.asarray, members)
        calls_before = self._scorer.calls
        is_scored = np.zeros(len(members), bool)
        whole = self.problem.unscored(len(members), np)
        is_cut = False
        while not is_scored.all():
            if asked.is_first is None or is_scored.any():
                wanted = np.flatnonzero(self.choose(steps, whole, is_scored))
            else:
                wanted = np.flatnonzero(asked.is_first)
            if not is_scored.any() and not wanted.size:
                wanted = np.arange(1)  # No budget would end a run that scores nothing.
            used = is_scored.sum() if self.chooses_rows else self._scorer.calls - calls_before
            rows = wanted[: int(min(max(max_rows - used, 0), len(wanted)))]
            is_cut = len(rows) < len(wanted)
            if not rows.size:
                break
            part = self._scorer(self._key_of(asked), members[rows], self._empty_stats)
            steps = self._with_slots_for(steps, part)
            whole = _with_part(whole, rows, part)
            is_scored = _with_rows(is_scored, rows, True)
            if is_cut and self.chooses_rows:
                break
        return self.tell(steps, whole, is_scored), is_cut

    # Changing the shapes of a run

    def make_slots(
        self, state: RunState, num_constraints: int, behavior_size: int | None
    ) -> RunState:
        """Give the carry slots for constraints and behaviours of these lengths.

        Python code tells them only by succeeding. Until then the search has learnt nothing, so
        those parts of the carry that depend on the lengths can simply begin anew.
        """
        if np.isfinite(state.carry.validation.incumbent.fitness).any():
            raise ValueError(
                f"The problem gave no constraints before, and now gives {num_constraints}. Give "
                "the same number for every member, with 0 for one that does not apply."
            )
        self.problem = self.problem.replace(
            num_constraints=num_constraints, behavior_size=behavior_size
        )
        self._scorer.num_constraints = num_constraints
        self._set_up()
        if self._planner is not None and num_constraints:
            self._planner.note_constraints()
        fresh = self._call_once(programs.start, self._packed_setup, self._given)[0].unpack()
        proposal = state.proposal
        if proposal is not None:
            after_ask = carried_over(proposal.state.unpack(), fresh.state)
            proposal = proposal._replace(state=self._packed(after_ask))
        return state.replace(
            stored_carry=self._packed(carried_over(state.carry, fresh)),
            proposal=proposal,
            num_constraints=num_constraints,
        )

    def resize(self, state: RunState, pop_size: int) -> RunState:
        """Go on with another population size.

        A state whose shapes depend on the size begins anew, so the caller resizes such a strategy
        only before its first generation.
        """
        old = state.carry
        stages = state.spent_stages()
        stage = dataclasses.replace(self.stage, strategy=resized(self.stage.strategy, pop_size))
        search, _ = self._new_search(state, stage, number=len(stages))
        going_on = StageRecord(pop_size, first_winner=stages[-1].first_winner, is_resized=True)
        state = self._with_search(state.replace(stages=(*stages, going_on)), search)
        if sizes.shapes(old.state) != sizes.shapes(state.carry.state):
            return state
        carry = state.carry._replace(state=old.state, stagnation=old.stagnation)
        return self.with_carry(state, carry)

    def _with_slots_for(self, steps: Steps, evaluation: Evaluation) -> Steps:
        if not _lacks_slots(steps.before, evaluation):
            return steps
        return Steps.after(self._with_slots_of(self.record(steps), evaluation))

    def _with_slots_of(self, state: RunState, evaluation: Evaluation) -> RunState:
        assert evaluation.constraints is not None
        return self.make_slots(state, evaluation.constraints.shape[-1], self.problem.behavior_size)

    def _with_constraint_slots(self, state: RunState) -> RunState:
        if state.num_constraints == self.problem.num_constraints:
            return state
        return self.make_slots(state, state.num_constraints, self.problem.behavior_size)

    # What every driver has

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        # Values stay float64, whatever the genomes are: float32 cannot rank 1000 + 1e-5.
        return jax.enable_x64(True)

    def split(self, tree: T) -> list[T]:
        return [self.place(tree)]  # A strategy's methods expect JAX's arrays, not NumPy's.

    def _first_carry(self) -> tuple[Any, int]:
        setup = self._packed_setup
        with self.precision():
            # The next programs are traced now, and compile in other threads, while `start` does.
            carry_type, _ = self._start_programs.prepare(programs.start, setup, self._given)
            self._programs.prepare(programs.propose, setup, carry_type)
        carry, rows = self._call_once(programs.start, setup, self._given)
        self._empty_stats = carry.unpack().stats
        return carry, len(rows)

    def _validated(
        self, state: RunState, stream: Stream, is_due: Sequence[bool]
    ) -> tuple[RunState, Standing]:
        return self._judged(state, stream, is_check=False)

    def _judged(self, state: RunState, stream: Stream, is_check: bool) -> tuple[RunState, Standing]:
        genomes = self._genomes_to_judge(state)
        carry = genomes.for_programs(state)
        nomination = self._call(
            programs.nominate, carry, np.int32(stream), genomes.recommended_number
        )
        scored = self._candidate_scorer.scored(
            self.setup, state, stream, nomination.unpack(), genomes, is_check
        )
        if _lacks_slots(state, scored.fresh):
            state = self._with_slots_of(state, scored.fresh)
            carry = genomes.for_programs(state)
        carry, standing = self._call(programs.judge, carry, nomination, scored, np.bool(is_check))
        with self.precision():
            return state.replace(stored_carry=genomes.restored(carry)), standing.unpack()

    def _genomes_to_judge(self, state: RunState) -> Genomes:
        if not self.problem.has_large_genomes:
            return SmallCandidates(self._scorer)
        # A race scores its candidates side by side, and comes with a far larger population.
        if self.setup.is_race(state.carry.validation.num_candidates):
            return SmallCandidates(self._scorer)
        recommended = self._call(programs.recommend, state.stored_carry)
        return LargeCandidates(state.carry, recommended, self._scorer, self._packed)

    def _holding(self, state: RunState, carry: Carry) -> tuple[RunState, Standing]:
        packed = self._packed(carry)
        standing = self._call_once(programs.standing_of, self._packed_setup, packed)
        return state.replace(stored_carry=packed), standing.unpack()

    def _calls_after(self, run: Progress, compiled_calls: int) -> int:
        # The scorer counts for itself, as a remembered value costs no call.
        return self._earlier_calls + self._scorer.calls

    def resume(self, first: RunState, stored: StoredRun, version: int) -> RunState:
        self._earlier_calls = int(stored.arrays["runs['calls']"][0])
        return super().resume(first, stored, version)

    def _resumed(self, state: RunState, arrays: named_arrays.Arrays) -> RunState:
        state = super()._resumed(state, arrays)
        if not any(name.startswith("proposal") for name in arrays):
            return state
        # Drawn again by another program, the rows might round differently. The run would then
        # differ from an unbroken one, and the calls made for those rows would be lost.
        like = self._call(programs.propose, state.stored_carry).unpack()
        arrays = named_arrays.to_arrays({"proposal": like}) | arrays
        proposal = named_arrays.from_arrays(arrays, "proposal", like)
        return state.replace(proposal=PackedProposal(*map(self._packed, proposal)))

    def _set_up(self) -> None:
        super()._set_up()
        gives_keys = self.problem.python.scorer.uses_key
        self.setup = self.setup.replace(keeps_noise=self._keeps_noise, gives_keys=gives_keys)
        self._packed_setup = self._packed(self.setup)

    def _packed(self, tree: T) -> Packed[T]:
        return self.place(self.problem.python.fallback.attempt(lambda: pack(tree)))

    def _call(self, program: Callable[..., T], *args: Any) -> T:
        with self.precision():
            return self._programs(program, self._packed_setup, *args)


def _lacks_slots(state: RunState, evaluation: Evaluation) -> bool:
    """Whether the evaluation is the first to have constraints, for which the carry has no room."""
    return evaluation.constraints is not None and not state.num_constraints


def _before_failing(state: RunState) -> int:
    """Return the generation after which the next could end the run as failed.

    A failed run is saved as it was before its last block. That block is one generation, so that
    what is saved does not depend on the clock.
    """
    sure_to_pass = MAX_FAILED - 1 - int(state.carry.failed_in_a_row)
    return state.generation + max(sure_to_pass, 1)


def _with_part(whole: Evaluation, rows: np.ndarray, part: Evaluation) -> Evaluation:
    """Return a generation's evaluation with that of some of its rows filled in."""
    count = len(whole.value)
    whole, part = with_same_metrics([whole, part])
    if part.steps is not None and whole.steps is None:
        whole = whole._replace(steps=np.zeros(count, part.steps.dtype))
    if part.constraints is not None and whole.constraints is None:
        whole = whole._replace(constraints=np.full((count, part.constraints.shape[1]), np.nan))
    behavior = None if whole.behavior is None else part.behavior
    part = part._replace(behavior=behavior, observed=None)
    return jax.tree.map(lambda old, new: _with_rows(old, rows, new), whole, part)


def _with_rows(x: np.ndarray, rows: np.ndarray, new: np.ndarray | bool) -> np.ndarray:
    x = x.copy()  # A program may still be reading the old array.
    x[rows] = new
    return x
