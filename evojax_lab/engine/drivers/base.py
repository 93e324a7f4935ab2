"""What the drivers share: starting, restarting and resuming a run, and keeping its record."""

import abc
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.accel import placement
from evojax_lab.accel.compiling.flags import Use
from evojax_lab.accel.programs import Programs
from evojax_lab.core import checks, devices
from evojax_lab.core.code import is_library_code
from evojax_lab.core.random import Stream, stream_key, stream_keys
from evojax_lab.core.strategy import Strategy
from evojax_lab.core.types import Numbers
from evojax_lab.engine import generation, history, record, restarts, sizes
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.generation import Carry, Setup, Status
from evojax_lab.engine.given import Given
from evojax_lab.engine.history import Columns, History
from evojax_lab.engine.observers import last_population, validation
from evojax_lab.engine.observers.validation import Retest
from evojax_lab.engine.record import Progress, RunState, StoredRun
from evojax_lab.engine.restarts import IPOP, Stage
from evojax_lab.engine.schedule import Schedule, ValidationCost
from evojax_lab.io import named_arrays, older_files

T = TypeVar("T")

_POPULATION_COPIES = 16  # that a restart leaves memory for


class Entry(NamedTuple):
    """What tells a run from the others of a sweep."""

    strategy: Strategy
    seed: int
    settings: dict[str, Any]  # its values from the sweep's grid


class RunSettings(NamedTuple):
    """What the programs need to know of runs, beside their problem.

    All but the `target` decides their course, and so is a part of a checkpoint's identity.
    """

    entries: Sequence[Entry]
    schedule: Schedule
    given: Given | None = None  # from `init=`
    target: float | None = None
    restarts: IPOP | None = None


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

    @classmethod
    def of(cls, setup: Setup, carry: Carry, is_just_validated: Any = False) -> "Standing":
        status = generation.status(setup, carry, is_just_validated)
        value = validation.unbiased_value(setup.problem, carry.validation)
        return cls(carry.generation, status, value)


class Driver(abc.ABC):
    """Compiles the pure generation, and with it turns one `RunState` into the next.

    A method that fails leaves the record that it was given as it was.

    Attributes:
        problem, settings: what it runs.
        strategies: each run's strategy, as it is in the present stage.
        setup: what the programs of the present stage take.
        use: what its programs are for, which decides the compiler's options.
        cost: the calls that a validation takes. `start` sets it.
        has_stats: whether the problem keeps running statistics. `start` sets it.
        may_cut_generation: whether a last generation may be scored in part, to spend `max_calls`.
        idle_generations: the latest generations in a row that met only remembered values.
    """

    use = Use.SEARCH
    cost: ValidationCost
    has_stats: bool
    may_cut_generation = False
    idle_generations = 0

    def __init__(self, problem: BoundProblem, settings: RunSettings) -> None:
        self.problem = problem
        self.settings = settings
        self._first_strategies = [entry.strategy for entry in settings.entries]
        if pop_size := settings.schedule.pop_size:
            self._first_strategies = [sizes.resized(x, pop_size) for x in self._first_strategies]
        self.strategies = self._first_strategies
        self.chooses_rows = self.strategies[0].traits().chooses_rows
        self._restarts = settings.restarts
        if self._restarts is None and settings.schedule.restarts_itself:
            self._restarts = IPOP(factor=1)
        self._programs = self._new_programs(self.use)
        self._start_programs = self._new_programs(Use.START)
        self._given = self.place(settings.given)
        self._set_up()

    # What each driver does in its own way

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
    def _calls_after(self, run: Progress, planned: int) -> int:
        """Return a run's calls after work that was planned to take so many."""

    # Starting and restarting

    def start(self) -> RunState:
        """Return the record before the first generation. Nothing is scored."""
        carry, pop_size = self._first_carry()
        count = len(self.settings.entries)
        state = RunState(
            stored_carry=carry,
            runs=(Progress(),) * count,
            history=History(count),
            stages=(Stage(pop_size, is_drawn=False),),
            schedule=self.settings.schedule,
            num_constraints=self.problem.num_constraints,
        )
        first = state.carry.validation
        self.cost = ValidationCost.of(self.problem, first.num_candidates, state.schedule.repeats)
        # Under noise only a validation measures the winner, and then fills in the rows before it.
        self._writes_value_back = first.shortlist is not None
        self.has_stats = bool(jax.tree.leaves(state.carry.stats))
        self.problem.python.revalidate_cache()
        return state

    def next_stage(self, state: RunState) -> Stage | None:
        """Return the stage to restart with, if the run restarts and its present stage is over."""
        if self._restarts is None:
            return None
        status = state.runs[0].status
        if status == Status.RUNNING and state.stages[-1].max_evaluations == math.inf:
            return None
        stages = state.spent_stages()
        stage = stages[-1]
        if status == Status.FAILED:  # Nothing could be scored there, so try the run's own start.
            return stage._replace(is_drawn=False, evaluations=0, is_resized=False)
        if status != Status.CONVERGED and stage.evaluations < stage.max_evaluations:
            return None
        layout = self.problem.layout
        memory = min(self.problem.python.processes.gather(devices.device_memory))
        most_members = memory // (_POPULATION_COPIES * layout.dim * layout.dtype.itemsize)
        entropy = [*stream_key(self.settings.entries[0].seed, Stream.STRATEGY), len(stages)]
        return self._restarts._next(stages, most_members, np.random.default_rng(entropy))

    def restart(self, state: RunState, stage: Stage) -> RunState:
        """Begin a new search. The winner, the stats and the history go on."""
        state = self.validate(state)
        last = jax.device_get(state.carry.last_population)
        if last is not None and last.is_scored.any():
            state = state.replace(earlier_population=last)
        return self._begin_stage(state, (*state.spent_stages(), stage))

    def resume(self, first: RunState, stored: StoredRun, version: int) -> RunState:
        """Return the record in a file of that version, for a run whose `first` record this is.

        Raises:
            LookupError: if the carry there has other shapes than this run's. It says which.
        """
        state = self._with_constraint_slots(record.from_stored(stored, first))
        if len(state.stages) > 1:
            state = self._begin_stage(state, state.stages)
        arrays = older_files.fitted_arrays(stored.arrays, state.carry, version)
        state = self.with_carry(state, named_arrays.from_arrays(arrays, "carry", state.carry))
        return self._resumed(state, arrays)

    # Validating

    def validate_start(self, state: RunState) -> RunState:
        """Let the start compete for the winner, so that a run never makes it worse."""
        state, standing = self._validated(state, Stream.VALIDATION, [True] * len(state.runs))
        return self._updated(state, standing, [self.cost.one_candidate] * len(state.runs))

    def validate(self, state: RunState) -> RunState:
        """Validate the runs whose last generation was not followed by a validation."""
        is_due = [run.generation % state.schedule.validate_every != 0 for run in state.runs]
        if not any(is_due):
            return state
        state, standing = self._validated(state, Stream.VALIDATION, is_due)
        if self._writes_value_back:
            generations, runs = _spans(state.last_validated(), standing.generation)
            state.history.write_back(generations, runs, standing.value[runs])
        return self._updated(state, standing, [due * self.cost.all_candidates for due in is_due])

    def retest_winners(self, state: RunState) -> tuple[RunState, Retest]:
        """Score each winner on keys that played no part in choosing it. Only the calls change."""
        after, _ = self._validated(state, Stream.FINAL, [True] * len(state.runs))
        state = self._with_calls(state, self.cost.one_candidate)
        return state, self.fetch(after.carry.validation.retest)

    # Reading and changing a record

    def with_carry(self, state: RunState, carry: Carry) -> RunState:
        """Return the record with a carry that Python has changed."""
        state, standing = self._holding(state, carry)
        return self._updated(state, standing, [0] * len(state.runs))

    def so_far(self, state: RunState) -> RunState:
        """Return the record with all that a block from it has done, if one failed or is under way.

        The calls of a generation count even if it is unfinished.
        """
        return self._with_calls(state, 0)

    def fetch(self, tree: T) -> T:
        """Return a part of the carry in NumPy, with a first axis of runs."""
        return jax.tree.map(lambda x: np.asarray(x)[None], tree)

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
        return placement.replicate(jax.tree.map(_narrowed, tree), mesh)

    def place(self, tree: T) -> T:
        """Put arrays where the programs run."""
        with self.precision():
            return placement.replicate(tree, self.problem.mesh)

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which to compute on the carry."""
        return contextlib.nullcontext()

    def title(self) -> str:
        name = type(self.strategies[0]).__name__
        return f"{name} on {devices.as_text(self.problem.mesh.devices)}"

    def describe_entries(self) -> dict[str, Any]:
        """Return the strategy and the seed, as settings for a checkpoint's identity."""
        entry = self.settings.entries[0]
        return {"strategy": entry.strategy, "seed": int(entry.seed)}

    # Helpers for the drivers

    def _new_programs(self, use: Use) -> Programs:
        # A user's own strategy or operator may close over data, as an objective may.
        is_built_in = is_library_code(jax.tree.structure(self.strategies[0]))
        is_private = self.problem.facts.may_hold_data or not is_built_in
        return Programs(self.problem.mesh, self.problem.python.fallback, use, is_private)

    def _set_up(self) -> None:
        """Make the `setup` for the present problem and strategies."""
        with self.precision():  # The target is rounded to that.
            self.setup = self.place(new_setup(self.problem, self.strategies[0], self.settings))

    def _end_of_block(self, state: RunState, stop: Stop) -> int:
        """Return the generation of `stop`, or that in which the stage has used its evaluations."""
        stage = state.stages[-1]
        end_of_stage = state.stage_start + stage.max_evaluations / stage.pop_size
        return math.ceil(min(stop.generation, end_of_stage))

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

    def _begin_stage(self, state: RunState, stages: tuple[Stage, ...]) -> RunState:
        first = self._first_strategies[0]
        stage = stages[-1]
        self.strategies = [restarts.for_stage(first, stage)]
        self._set_up()
        number = np.int32(len(stages) - 1)
        start = self.place((number, restarts.first_sigma(first), np.bool(stage.is_drawn)))
        search = self._call_once(generation.restart, self.setup, self._given, *start)
        carry = state.carry._replace(**search._asdict())
        return self.with_carry(state.replace(stages=stages, proposal=None), carry)

    def _with_calls(self, state: RunState, planned: int) -> RunState:
        runs = [run._replace(calls=self._calls_after(run, planned)) for run in state.runs]
        return state.replace(runs=tuple(runs))

    def _updated(self, state: RunState, standing: Standing, calls: Sequence[int]) -> RunState:
        """Return the record with a new standing, after work that was planned to take `calls`."""
        columns = state.runs, standing.generation.tolist(), standing.status.tolist(), calls
        runs = [
            run._replace(generation=at, status=Status(code), calls=self._calls_after(run, planned))
            for run, at, code, planned in zip(*columns, strict=True)
        ]
        return state.replace(runs=tuple(runs))

    def _log_block(
        self, before: RunState, standing: Standing, log: dict[str, Any]
    ) -> tuple[Progress, ...]:
        """Add a block's `log` `[generations, runs]` to the history, and return the new progress."""
        every = before.schedule.validate_every
        starts = [run.generation for run in before.runs]
        evaluations = self._evaluations_column(before, log)
        rows = log | {"evaluations": evaluations}
        if self._restarts is not None:
            searches = sum(not stage.is_resized for stage in before.stages)
            rows["restarts"] = np.full(evaluations.shape, searches - 1)
            rows["pop_size"] = np.full(evaluations.shape, before.pop_size)
        if self._writes_value_back:
            rows[history.VALUE] = np.full_like(log[history.VALUE], np.nan)
        before.history.add(starts, rows)
        if self._writes_value_back:
            _write_back(before, standing.generation, log[history.VALUE])

        runs = []
        columns = before.runs, standing.generation.tolist(), standing.status.tolist()
        for i, (run, end, code) in enumerate(zip(*columns, strict=True)):
            count = end - run.generation
            scored = evaluations.item(count - 1, i) - run.evaluations if count else 0
            validations = end // every - run.generation // every
            calls = self._calls_after(run, scored + validations * self.cost.all_candidates)
            runs.append(
                Progress(end, run.evaluations + scored, calls, Status(code), run.is_dismissed)
            )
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
        has_restarts=settings.restarts is not None or schedule.restarts_itself,
        max_population_bytes=last_population.MAX_BYTES // len(settings.entries),
    )


def start(setup: Setup, given: Given | None) -> tuple[Carry, Array]:
    """The program that starts a run. It also returns an empty row for each member.

    The shape of those tells the population's size, even when the program comes from a cache.
    """
    carry = generation.start(setup, given)
    pop_size = len(generation.population_type(setup.strategy, carry.state))
    return carry, jnp.zeros((pop_size, 0))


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


def _write_back(before: RunState, ends: np.ndarray, logged: np.ndarray) -> None:
    """Credit what each validation of a block measured to the generations that it followed."""
    every = before.schedule.validate_every
    starts = np.array([run.generation for run in before.runs])
    last_validation = ends // every * every
    until = np.where(last_validation > starts, last_validation, 0)
    generations, runs = _spans(before.last_validated(), until)
    next_validation = (generations // every + 1) * every
    before.history.write_back(generations, runs, logged[next_validation - starts[runs] - 1, runs])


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
