"""`RunState`, the record of a run between two generations, and its form in a file.

A checkpoint is this record and the run's identity. An `Optimizer`'s file adds the trials.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from evojax_lab.accel.packing import Packed
from evojax_lab.core.plan import Stage
from evojax_lab.core.strategy import State
from evojax_lab.engine.generation import Asked, Carry, Proposal, Status
from evojax_lab.engine.history import History
from evojax_lab.engine.observers.last_population import LastPopulation
from evojax_lab.engine.schedule import Schedule
from evojax_lab.engine.stages import StageRecord, stage_to_json
from evojax_lab.io import older_files
from evojax_lab.io.named_arrays import Arrays, to_arrays

KEPT = "kept"
STOP_REASONS = {Status.FAILED: "failed", Status.TARGET: "target", Status.EXHAUSTED: "exhausted"}


class Progress(NamedTuple):
    """How far one run has come. The generations and the status are copied from its carry."""

    generation: int = 0
    evaluations: int = 0  # the members that the search has scored
    calls: int = 0  # of the objective, those of validation included
    status: Status = Status.RUNNING
    is_dismissed: bool = False  # whether a callback has stopped it
    validated_at: int = 0  # the generation of its last validation


class PackedProposal(NamedTuple):
    """A `Proposal` in two parts, as Python reads only the second."""

    state: Packed[State]
    asked: Packed[Asked]

    def unpack(self) -> Proposal:
        return Proposal(self.state.unpack(), self.asked.unpack())


class Doubts(NamedTuple):
    """What a run still holds from before its objective may have changed."""

    has_old_elites: bool = False
    has_old_calls: bool = False


class Closing(NamedTuple):
    """The budget and the calls made when a run began its last validation.

    A scorer on the host remembers the calls since then. So if the same program is run again, ending
    the run once more is free, and must be allowed as many calls as it was the first time.
    """

    max_calls: int | None
    calls: int


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class RunState:
    """One run, or the runs of a sweep that advance together. Drivers turn one into the next.

    Attributes:
        stored_carry: the `carry`, in the form that the driver's programs take.
        proposal: the next generation's rows, if a `StepDriver` has drawn them already.
        runs: how far each run has come.
        history: shared with the earlier records of the same runs.
        stages: one for each search between restarts. The last is the present one.
        planned: the present stage, if the user gave a plan. A file holds it, so that the stage can
            go on even if the plan's rules have changed.
        kept: the states of the stages that a plan may resume, as `kept3.mean` for stage 3.
        schedule: when to validate, and what else followed from the first budget.
        num_constraints: those that the carry has slots for.
        doubts, closing: see their classes.
        is_cut: whether the budget cut the last generation short. Such a record is never saved.
        earlier_population: the last population before a restart, which stands in until the new
            search has one. It is not saved, as the next generation replaces it.
    """

    stored_carry: Carry | Packed[Carry]
    proposal: PackedProposal | None = None
    runs: tuple[Progress, ...]
    history: History
    stages: tuple[StageRecord, ...]
    planned: Stage | None = None
    kept: Arrays = dataclasses.field(default_factory=dict)
    schedule: Schedule
    num_constraints: int
    doubts: Doubts = dataclasses.field(default_factory=Doubts)
    closing: Closing | None = None
    is_cut: bool = False
    earlier_population: LastPopulation | None = None

    def replace(self, **changes: Any) -> "RunState":
        return dataclasses.replace(self, **changes)

    @functools.cached_property
    def carry(self) -> Carry:
        stored = self.stored_carry
        return stored.unpack() if isinstance(stored, Packed) else stored

    @functools.cached_property
    def own_reasons(self) -> list[str | None]:
        """Why each run is over whatever its budget, or None for one that can go on."""
        return [self._own_reason(run) for run in self.runs]

    @functools.cached_property
    def generation(self) -> int:
        """The lowest generation among the live runs, or with none the highest of all."""
        pairs = zip(self.runs, self.own_reasons, strict=True)
        live = [run.generation for run, reason in pairs if reason is None]
        return min(live) if live else self.furthest_generation

    @property
    def furthest_generation(self) -> int:
        """The highest generation of any run."""
        return max(run.generation for run in self.runs)

    @property
    def evaluations(self) -> int:
        """Those of the run that `generation` is of."""
        return next(run.evaluations for run in self.runs if run.generation == self.generation)

    @property
    def calls(self) -> int:
        """The most that any run has made."""
        return max(run.calls for run in self.runs)

    @property
    def is_live(self) -> bool:
        return None in self.own_reasons

    @property
    def has_failed(self) -> bool:
        return all(reason == "failed" for reason in self.own_reasons)

    @property
    def pop_size(self) -> int:
        return self.stages[-1].pop_size

    @property
    def stage_start(self) -> int:
        """The generations before the present stage."""
        return sum(stage.generations for stage in self.stages[:-1])

    @property
    def stage_number(self) -> int:
        """How many searches came before the present one. A change of size begins no new one."""
        return sum(not stage.is_resized for stage in self.stages) - 1

    def last_validated(self) -> np.ndarray:
        """Return the generation of each run's last validation."""
        if self.stages[-1].ending:
            return np.array([run.generation for run in self.runs])
        return np.maximum([run.validated_at for run in self.runs], self.stage_start)

    def spent_stages(self) -> tuple[StageRecord, ...]:
        """Return the stages, with what the present one has spent so far."""
        *earlier, stage = self.stages
        evaluations = self.evaluations - sum(x.evaluations for x in earlier)
        generations = self.generation - self.stage_start
        return *earlier, stage._replace(evaluations=evaluations, generations=generations)

    def _own_reason(self, run: Progress) -> str | None:
        if run.is_dismissed:
            return "callback"
        if run.status == Status.FAILED and self._has_had_a_sound_stage():
            return None  # The start of this stage may just be unlucky, so the next one begins.
        return STOP_REASONS.get(run.status)

    def _has_had_a_sound_stage(self) -> bool:
        """Whether there was a search before the present one, and it did not fail."""
        endings = [stage.ending for stage in self.stages[:-1] if stage.ending]
        return bool(endings) and endings[-1] != "failed"


class StoredRun(NamedTuple):
    """A record as a file holds it. docs/reference/files.md lists the names."""

    arrays: Arrays
    info: dict[str, Any]  # for JSON


def to_stored(state: RunState) -> StoredRun:
    columns = state.history.first(state.furthest_generation)
    counts = {
        name: np.array([getattr(run, name) for run in state.runs])
        for name in ("evaluations", "calls", "is_dismissed")
    }
    proposal = state.proposal and state.proposal.unpack()
    arrays = to_arrays(
        {"carry": state.carry, "proposal": proposal, "runs": counts, "history": columns}
    )
    info = {
        "columns": list(columns),
        "curves": state.history.curves,
        "stages": [stage._asdict() for stage in state.spent_stages()],
        "planned": state.planned and stage_to_json(state.planned),
        "schedule": state.schedule._asdict(),
        "num_constraints": state.num_constraints,
        "doubts": state.doubts._asdict(),
        "closing": state.closing and state.closing._asdict(),
    }
    return StoredRun(arrays | state.kept, info)


def from_stored(stored: StoredRun, first: RunState) -> RunState:
    """Return the record that was stored, but with the carry of the run's `first` record.

    Only a driver knows the carry's shapes in a later stage, so `Driver.resume` puts that in.
    """
    arrays, info = stored
    names = "evaluations", "calls", "is_dismissed"
    evaluations, calls, dismissed = (arrays[f"runs[{name!r}]"].tolist() for name in names)
    runs = [
        Progress(evaluations=evaluations[i], calls=calls[i], is_dismissed=dismissed[i])
        for i in range(len(first.runs))
    ]
    columns = {name: arrays[f"history[{name!r}]"] for name in info["columns"]}
    stages = older_files.upgraded_stages(info["stages"])
    return first.replace(
        runs=tuple(runs),
        history=History(len(runs), columns, info["curves"]),
        stages=tuple(StageRecord(**stage) for stage in stages) or first.stages,
        kept={name: x for name, x in arrays.items() if name.startswith(KEPT)},
        num_constraints=info["num_constraints"] or first.num_constraints,
        doubts=Doubts(**info["doubts"]),
        closing=info["closing"] and Closing(**info["closing"]),
    )
