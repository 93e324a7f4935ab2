"""What the drivers share: starting, restarting and resuming a run, and keeping its record."""

import abc
import contextlib
import dataclasses
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.accel import placement
from evojax_lab.accel.compiling.flags import Use
from evojax_lab.accel.programs import Programs
from evojax_lab.core import checks, devices, promotion
from evojax_lab.core.code import is_library_code
from evojax_lab.core.plan import Plan, Stage
from evojax_lab.core.random import Stream, stream_keys
from evojax_lab.core.strategy import Strategy
from evojax_lab.core.types import Numbers
from evojax_lab.engine import generation, history, record, validating
from evojax_lab.engine.binding import require_fit
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.generation import Carry, NewSearch, Origin, Setup, Status
from evojax_lab.engine.given import Given
from evojax_lab.engine.history import Columns, History
from evojax_lab.engine.observers import last_population, validation
from evojax_lab.engine.observers.validation import Retest
from evojax_lab.engine.planner import Planner
from evojax_lab.engine.record import Progress, RunState, StoredRun
from evojax_lab.engine.restarts import IPOP, resized
from evojax_lab.engine.schedule import Schedule, ValidationCost
from evojax_lab.engine.stages import StageRecord, stage_from_json, whole_stages
from evojax_lab.io import named_arrays, older_files

T = TypeVar("T")


class Entry(NamedTuple):
    """What tells a run from the others of a sweep."""

    strategy: Any  # a `Strategy`, or a `Plan`
    seed: int
    settings: dict[str, Any]  # its values from the sweep's grid
    name: str = ""  # of its strategy, in a sweep of several


class RunSettings(NamedTuple):
    """What the programs need to know of runs, beside their problem.

    All but the `target` decides their course, and so is a part of a checkpoint's identity.
    """

    entries: Sequence[Entry]
    schedule: Schedule
    given: Given | None = None  # from `init=`
    target: float | None = None
    restarts: IPOP | None = None
    planner: Planner | None = None  # if the run has more than one stage


class Stop(NamedTuple):
    """How far `Driver.advance` may go."""

    generation: int
    max_rows: float = math.inf  # the most that a generation may score
    # Whether to end the block early. Only a driver that is in Python between generations asks.
    is_urgent: Callable[[], bool] = lambda: False


class Standing(NamedTuple):
    """The few numbers of a carry that Python decides by. Every program of a driver returns them."""

    generation: Any
    status: Any
    value: Any  # the winner's, for the history
    validated_at: Any
    due: Any  # after the last generation, unless that has been seen to
    validation_calls: Any  # those that this program has made

    @classmethod
    def of(
        cls, setup: Setup, carry: Carry, is_just_validated: Any = False, calls: Any = 0
    ) -> "Standing":
        status = generation.status(setup, carry, is_just_validated)
        value = validation.unbiased_value(setup.problem, carry.validation)
        validated_at = generation.last_validation(setup, carry)
        due = validating.due(setup, carry)
        return cls(carry.generation, status, value, validated_at, due, jnp.int32(calls))


class Driver(abc.ABC):
    """Compiles the pure generation, and with it turns one `RunState` into the next.

    A method that fails leaves the record that it was given as it was.

    Attributes:
        problem, settings: what it runs.
        stage: the present one.
        strategies: each run's strategy, as it is in the present stage.
        setup: what the programs of the present stage take.
        use: what its programs are for, which decides the compiler's options.
        cost: the most calls that a validation takes. `start` sets it.
        has_stats: whether the problem keeps running statistics. `start` sets it.
        chooses_rows: whether only the rows that the present strategy asks for are scored.
        idle_generations: the latest generations in a row that met only remembered values.
    """

    use = Use.SEARCH
    cost: ValidationCost
    has_stats: bool
    chooses_rows: bool
    idle_generations = 0

    def __init__(self, problem: BoundProblem, settings: RunSettings) -> None:
        self.problem = problem
        self.settings = settings
        self._planner = settings.planner
        self._is_given_plan = isinstance(settings.entries[0].strategy, Plan)
        if self._planner is None:
            self.strategies = [settings.schedule.fitted(x.strategy) for x in settings.entries]
            self.stage = Stage(self.strategies[0])
        else:
            self.stage = self._planner.first
            self.strategies = [self.stage.strategy]
        self._programs = self._new_programs(self.use)
        self._start_programs = self._new_programs(Use.START)
        self._given = self.place(settings.given)
        self._set_up()

    # What each driver does in its own way

    @property
    def may_cut_generation(self) -> bool:
        """Whether a last generation may be scored in part, to spend `max_calls`."""
        return False

    @abc.abstractmethod
    def advance(self, state: RunState, stop: Stop) -> RunState:
        """Run at least one generation and at most to `stop`, with the validations that fall due."""

    @abc.abstractmethod
    def _first_carry(self) -> tuple[Carry, int]:
        """Return the carry before the first generation, and the size of a population."""

    @abc.abstractmethod
    def _validated(
        self, state: RunState, stream: Stream, is_due: Sequence[bool]
    ) -> tuple[RunState, Standing]:
        """Validate the runs that are due. The record that is returned has only a new carry."""

    @abc.abstractmethod
    def _holding(self, state: RunState, carry: Carry) -> tuple[RunState, Standing]:
        """Put a carry into the record, in the form that the programs take."""

    @abc.abstractmethod
    def _calls_after(self, run: Progress, compiled_calls: int) -> int:
        """Return a run's calls after work that, if it was compiled, has taken so many."""

    # Starting and restarting

    def start(self) -> RunState:
        """Return the record before the first generation. Nothing is scored."""
        carry, pop_size = self._first_carry()
        count = len(self.settings.entries)
        state = RunState(
            stored_carry=carry,
            runs=(Progress(),) * count,
            history=History(count),
            stages=(StageRecord(pop_size),),
            planned=self.stage if self._is_given_plan else None,
            schedule=self.settings.schedule,
            num_constraints=self.problem.num_constraints,
        )
        if self._planner is not None:
            state = state.replace(stages=(StageRecord(pop_size, first_winner=_checksum(state)),))
        first = state.carry.validation
        self.cost = self.setup.validation_cost(first)
        # Under noise only a validation measures the winner, and then fills in the rows before it.
        self._writes_value_back = first.shortlist is not None
        self.has_stats = bool(jax.tree.leaves(state.carry.stats))
        if self.stage.start in ("random", "zeros"):
            search, _ = self._new_search(state, self.stage, number=0)
            state = self._with_search(state, search)
        self.problem.python.revalidate_cache()
        return state

    def end_stage_if_over(self, state: RunState) -> RunState:
        """Validate a stage that has converged, failed or used its share, and note how it went."""
        ending = self._ending(state)
        if not ending:
            return state
        state = self.validate(state)
        *earlier, last = state.spent_stages()
        last = last._replace(ending=ending, has_won=_checksum(state) != last.first_winner)
        kept = state.kept
        if self.stage.keep:
            name = f"{record.KEPT}{state.stage_number}"
            kept = kept | named_arrays.to_arrays({name: state.carry.state})
        return state.replace(stages=(*earlier, last), kept=kept)

    def next_stage(self, state: RunState) -> Stage | None:
        """Return the stage to go on with, if the present one has ended and the plan has another."""
        if self._planner is None or not state.stages[-1].ending:
            return None
        return self._planner.after(state.stages)

    def restart(self, state: RunState, stage: Stage) -> RunState:
        """Begin a new search. The winner, the stats and the history go on."""
        last = jax.device_get(state.carry.last_population)
        if last is not None and last.is_scored.any():
            state = state.replace(earlier_population=last)
        search, pop_size = self._new_search(state, stage, number=len(state.stages))
        if stage._resumes is not None:
            state, search = _with_kept_search(state, search, stage._resumes)
        begun = StageRecord(pop_size, first_winner=_checksum(state))
        return self._with_search(state.replace(stages=(*state.stages, begun)), search)

    def resume(self, first: RunState, stored: StoredRun, version: int) -> RunState:
        """Return the record in a file of that version, for a run whose `first` record this is.

        Raises:
            LookupError: if the carry there has other shapes than this run's. It says which.
        """
        state = self._with_constraint_slots(record.from_stored(stored, first))
        if len(state.stages) > 1 or self._is_given_plan:
            stage = self._stage_under_way(state, stored.info.get("planned"))
            search, _ = self._new_search(state, stage, number=len(state.stages) - 1)
            state = self._with_search(state, search)
        arrays = older_files.fitted_arrays(stored.arrays, state.carry, version)
        state = self.with_carry(state, named_arrays.from_arrays(arrays, "carry", state.carry))
        return self._resumed(state, arrays)

    # Validating

    def validate_start(self, state: RunState) -> RunState:
        """Let the start compete for the winner, so that a run never makes it worse."""
        state, standing = self._validated(state, Stream.VALIDATION, [True] * len(state.runs))
        state = self._updated(state, standing)
        planner = self._planner
        if planner is None or not self._is_given_plan or planner.first is self.stage:
            return state
        # That call has shown constraints, and so the plan has begun again.
        search, pop_size = self._new_search(state, planner.first, number=0)
        first = state.stages[0]._replace(pop_size=pop_size)
        return self._with_search(state.replace(stages=(first,)), search)

    def validate(self, state: RunState) -> RunState:
        """Validate the runs whose last generation was not followed by a validation."""
        is_due = [run.generation != run.validated_at for run in state.runs]
        if not any(is_due) or state.stages[-1].ending:
            return state
        state, standing = self._validated(state, Stream.VALIDATION, is_due)
        if self._writes_value_back:
            generations, runs = _spans(state.last_validated(), standing.generation)
            state.history.write_back(generations, runs, standing.value[runs])
        return self._updated(state, standing)

    def retest_winners(self, state: RunState) -> tuple[RunState, Retest]:
        """Score each winner on keys that played no part in choosing it. Only the calls change."""
        after, standing = self._validated(state, Stream.FINAL, [True] * len(state.runs))
        state = self._with_calls(state, standing.validation_calls.tolist())
        return state, self.fetch(after.carry.validation.retest)

    # Reading and changing a record

    def with_carry(self, state: RunState, carry: Carry) -> RunState:
        """Return the record with a carry that Python has changed."""
        state, standing = self._holding(state, carry)
        return self._updated(state, standing)

    def so_far(self, state: RunState) -> RunState:
        """Return the record with all that a block from it has done, if one failed or is under way.

        The calls of a generation count even if it is unfinished.
        """
        return self._with_calls(state, [0] * len(state.runs))

    def fetch(self, tree: T) -> T:
        """Return a part of the carry in NumPy, with a first axis of runs."""
        return jax.tree.map(lambda x: x[None], jax.device_get(tree))

    def put(self, tree: T) -> T:
        """The inverse of `fetch`."""
        return self.place(jax.tree.map(lambda x: x[0, ...], tree))

    def split(self, tree: T) -> list[T]:
        """Return each run's own part of the carry."""
        return [tree]

    def types_of_one(self, tree: T) -> T:
        """Return the shapes of one run's part of the carry, with dtypes as the user has them."""
        return jax.tree.map(lambda x: type_of(x, x.shape), tree)

    def for_caller(self, tree: T) -> T:
        """Return a run's state so that it fits what an `Evaluator` gives, in dtypes and devices."""
        python = self.problem.python
        mesh = python.chosen_mesh if python.processes.count == 1 else self.problem.mesh
        with promotion.users_precision():
            return placement.replicate(jax.tree.map(_narrowed, tree), mesh)

    def place(self, tree: T) -> T:
        """Put arrays where the programs run."""
        with self.precision():
            return placement.replicate(tree, self.problem.mesh)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which to compute on the carry."""
        return contextlib.nullcontext()

    def title(self) -> str:
        name = type(self.settings.entries[0].strategy).__name__
        return f"{name} on {devices.as_text(self.problem.mesh.devices)}"

    def describe_entries(self) -> dict[str, Any]:
        """Return the strategy and the seed, as settings for a checkpoint's identity."""
        entry = self.settings.entries[0]
        return {"strategy": entry.strategy, "seed": int(entry.seed)}

    def is_built_in(self) -> bool:
        """Whether no user has written any of the strategy, or of the plan."""
        first = self.settings.entries[0].strategy
        return is_library_code(type(first) if self._is_given_plan else jax.tree.structure(first))

    # Helpers for the drivers

    def _new_programs(self, use: Use) -> Programs:
        # A user's own strategy or operator may close over data, as an objective may.
        is_private = self.problem.facts.may_hold_data or not self.is_built_in()
        return Programs(self.problem.mesh, self.problem.python.fallback, use, is_private)

    def _set_up(self) -> None:
        """Make the `setup` for the present problem and strategies."""
        # A compiled program scores every row, whichever a later stage would have asked for.
        is_compiled = self.problem.facts.is_compiled
        self.chooses_rows = self.strategies[0].traits().chooses_rows and not is_compiled
        with self.precision():  # The target is rounded to that.
            self.setup = self.place(new_setup(self.problem, self.strategies[0], self.settings))

    def _end_of_block(self, state: RunState, stop: Stop) -> int:
        """Return the generation of `stop`, or that in which the stage has used its evaluations."""
        generations = max(self.stage.max_evaluations / state.pop_size, 1)
        return math.ceil(min(stop.generation, state.stage_start + generations))

    def _call_once(self, fn: Callable[..., T], *args: Any) -> T:
        """Call a program that runs once in a stage, and so is compiled for a quick start."""
        with self.precision():
            return self._start_programs(fn, *args)

    def _with_constraint_slots(self, state: RunState) -> RunState:
        """Return a record whose carry has slots for the constraints that the record counts."""
        return state

    def _resumed(self, state: RunState, arrays: named_arrays.Arrays) -> RunState:
        """Finish `resume`. A single run that a callback has stopped goes on when it is resumed."""
        return state.replace(runs=(state.runs[0]._replace(is_dismissed=False),))

    def _ending(self, state: RunState) -> str:
        """Return why the present stage must end now, if it must."""
        if self._planner is None or state.stages[-1].ending or state.is_cut or not state.is_live:
            return ""
        status = state.runs[0].status
        if status != Status.RUNNING:
            return "failed" if status == Status.FAILED else "converged"
        if self.stage.max_evaluations == math.inf:
            return ""
        spent = whole_stages(state.spent_stages())[-1].evaluations
        return "spent" if spent >= max(self.stage.max_evaluations, 1) else ""

    def _stage_under_way(self, state: RunState, saved: dict[str, Any] | None) -> Stage:
        """Return the present stage of a record that was read from a file."""
        stage = self.stage
        if self._planner is not None:
            began = max(i for i, x in enumerate(state.stages) if not x.is_resized)
            stage = self._planner.after(state.stages[:began]) or stage
        stage = stage_from_json(saved, stage)
        if saved is None or state.stages[-1].is_resized:
            stage = dataclasses.replace(stage, strategy=resized(stage.strategy, state.pop_size))
        return stage

    def _new_search(self, state: RunState, stage: Stage, number: int) -> tuple[NewSearch, int]:
        """Make this the present stage. Return its first search, and the size of its population."""
        if self._is_given_plan:
            require_fit(stage.strategy, self.problem)
        self.stage = stage
        self.strategies = [stage.strategy]
        self._set_up()
        winner = state.carry.validation.incumbent.genome[0]
        origin = Origin(
            is_drawn=np.bool(stage.start == "random"),
            spread=stage.spread,
            is_at_genome=np.bool(stage.start in ("best", "zeros")),
            genome=np.zeros(winner.shape, winner.dtype) if stage.start == "zeros" else winner,
        )
        arguments = self.place((np.int32(number), origin))
        search, rows = self._call_once(restart, self.setup, self._given, *arguments)
        return search, len(rows)

    def _with_search(self, state: RunState, search: NewSearch) -> RunState:
        carry = state.carry._replace(**search._asdict())
        planned = self.stage if self._is_given_plan else None
        return self.with_carry(state.replace(planned=planned, proposal=None), carry)

    def _with_calls(self, state: RunState, calls: Sequence[int]) -> RunState:
        pairs = zip(state.runs, calls, strict=True)
        runs = [run._replace(calls=self._calls_after(run, own)) for run, own in pairs]
        return state.replace(runs=tuple(runs))

    def _updated(self, state: RunState, standing: Standing) -> RunState:
        """Return the record with a new standing, after work that had no generation."""
        runs = [self._progress(run, standing, i, scored=0) for i, run in enumerate(state.runs)]
        return state.replace(runs=tuple(runs))

    def _progress(self, run: Progress, standing: Standing, index: int, scored: int) -> Progress:
        """Return how far the run of that index has come, after scoring so many more members."""
        return Progress(
            generation=standing.generation.item(index),
            evaluations=run.evaluations + scored,
            calls=self._calls_after(run, scored + standing.validation_calls.item(index)),
            status=Status(standing.status.item(index)),
            is_dismissed=run.is_dismissed,
            validated_at=standing.validated_at.item(index),
        )

    def _log_block(
        self, before: RunState, standing: Standing, log: dict[str, Any]
    ) -> tuple[Progress, ...]:
        """Add a block's `log` `[generations, runs]` to the history, and return the new progress."""
        starts = [run.generation for run in before.runs]
        evaluations = self._evaluations_column(before, log)
        rows = log | {"evaluations": evaluations}
        if self._planner is not None:
            rows["restarts"] = np.full(evaluations.shape, before.stage_number)
            rows["pop_size"] = np.full(evaluations.shape, before.pop_size)
        if self._writes_value_back:
            rows[history.VALUE] = np.full_like(log[history.VALUE], np.nan)
        before.history.add(starts, rows)
        if self._writes_value_back:
            _write_back(before, standing.validated_at, log)

        runs = []
        for i, run in enumerate(before.runs):
            count = standing.generation.item(i) - run.generation
            scored = evaluations.item(count - 1, i) - run.evaluations if count else 0
            runs.append(self._progress(run, standing, i, scored))
        return tuple(runs)

    def _evaluations_column(self, before: RunState, log: Columns) -> np.ndarray:
        """Return the evaluations so far. A generation logs its own only if it left rows out."""
        earlier = np.array([run.evaluations for run in before.runs])
        if "evaluations" in log:
            return earlier + np.cumsum(log["evaluations"], axis=0)
        step = before.pop_size
        return earlier + np.arange(step, step * len(log["best"]) + 1, step)[:, None]


def new_setup(problem: BoundProblem, strategy: Strategy, settings: RunSettings) -> Setup:
    """Return the setup of the first of the runs."""
    schedule = settings.schedule
    return Setup(
        strategy=strategy,
        problem=problem,
        keys=stream_keys(settings.entries[0].seed),
        target=_as_fitness(settings.target, problem.signs),
        validate_every=np.int32(schedule.validate_every),
        repeats=schedule.repeats,
        has_restarts=settings.planner is not None,
        is_spaced_by_cost=schedule.is_spaced_by_cost,
        may_race=schedule.may_race,
        max_population_bytes=last_population.MAX_BYTES // len(settings.entries),
    )


def start(setup: Setup, given: Given | None) -> tuple[Carry, Array]:
    """The program that starts a run. It also returns an empty row for each member.

    The shape of those tells the population's size, even when the program comes from a cache.
    """
    carry = generation.start(setup, given)
    pop_size = len(generation.population_type(setup.strategy, carry.state))
    return carry, jnp.zeros((pop_size, 0))


def restart(
    setup: Setup, given: Given | None, number: Array, origin: Origin
) -> tuple[NewSearch, Array]:
    """As `start`, for a later stage."""
    search = generation.restart(setup, given, number, origin)
    pop_size = len(generation.population_type(setup.strategy, search.state))
    return search, jnp.zeros((pop_size, 0))


def type_of(leaf: Numbers, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(shape, dtype)


def _as_fitness(target: float | None, signs: tuple[int, ...]) -> np.ndarray:
    """Round a target up to the device's precision, so that reaching it there means reaching it."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    if target is None:
        return np.array(np.inf, dtype)
    if len(signs) > 1:
        raise ValueError(
            f"A target is for one objective, but the problem has {len(signs)}. Give generations, "
            "max_evaluations or max_seconds, or stop from a callback."
        )
    exact = signs[0] * checks.real("target", target)
    with np.errstate(over="ignore"):
        nearest = np.array(exact, dtype)
    if float(nearest) >= exact:
        return nearest
    return np.asarray(np.nextafter(nearest, dtype.type(np.inf)))


def _checksum(state: RunState) -> int:
    """Return a number that changes when the winner does."""
    return zlib.crc32(np.ascontiguousarray(state.carry.validation.incumbent.genome).data)


def _with_kept_search(
    state: RunState, search: NewSearch, number: int
) -> tuple[RunState, NewSearch]:
    """Move the state that a stage has kept out of the record, and into the new search."""
    name = f"{record.KEPT}{number}"
    names = named_arrays.to_arrays({name: search.state}).keys()
    if not names <= state.kept.keys():
        raise ValueError(
            f"Stage {number} has been resumed already. Resume the latest outcome of that search."
        )
    search = search._replace(state=named_arrays.from_arrays(state.kept, name, search.state))
    others = {key: x for key, x in state.kept.items() if key not in names}
    return state.replace(kept=others), search


def _write_back(before: RunState, validated_at: np.ndarray, log: Columns) -> None:
    """Credit what each validation of a block measured to the generations that it followed."""
    is_validated = log[history.VALIDATED]
    if not is_validated.any():
        return
    starts = np.array([run.generation for run in before.runs])
    until = np.where(validated_at > starts, validated_at, 0)
    generations, runs = _spans(before.last_validated(), until)
    next_rows = np.maximum(generations - starts[runs], 0)
    measuring_rows = history.next_true(is_validated, np)[next_rows, runs]
    before.history.write_back(generations, runs, log[history.VALUE][measuring_rows, runs])


def _spans(since: np.ndarray, until: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of a generation and a run, for each run from `since` to before `until`."""
    since = np.maximum(since, 1)  # The start has no row in the history.
    lengths = until - since
    offsets, runs = np.nonzero(np.arange(lengths.max())[:, None] < lengths)
    return since[runs] + offsets, runs


def _narrowed(leaf: Any) -> Any:
    """Return a float64 or int64 array in the precision that the user has set."""
    if leaf.dtype not in (np.float64, np.int64):
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.asarray(leaf).clip(limits.min, limits.max).astype(dtype)
