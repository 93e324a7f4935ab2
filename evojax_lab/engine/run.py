"""A run in progress, seen from the host: it launches blocks and keeps their history."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.accel import placement, programs
from evojax_lab.accel.distributed import Hosts
from evojax_lab.core import devices
from evojax_lab.core.problem import Problem
from evojax_lab.core.random import Stream, stream_key
from evojax_lab.core.strategy import State, Strategy
from evojax_lab.engine import block, identity, preparation, restarts
from evojax_lab.engine.identity import Identity
from evojax_lab.engine.options import Options
from evojax_lab.engine.restarts import Stage
from evojax_lab.engine.result import Result, verdict
from evojax_lab.io import snapshot
from evojax_lab.io.history import History
from evojax_lab.io.snapshot import Arrays, Snapshot

_POPULATION_COPIES = 16  # that a restart leaves memory for


class Entry(NamedTuple):
    """What tells a run from the others of a sweep."""

    strategy: Strategy
    seed: int
    settings: dict[str, Any]


class Run:
    is_dear = False  # whether a generation may cost too much to be run again as a check

    def __init__(self, entry: Entry, problem: Problem, options: Options) -> None:
        self._entry, self._problem, self._options = entry, problem, options
        self.strategy, mesh = entry.strategy, placement.make_mesh(options.devices)
        self.task, self._given = preparation.task_and_start(self.strategy, problem, options)
        self._hosts = Hosts(mesh)
        # Even if the run keeps to one device, its state must fit what an Evaluator returns.
        self._state_mesh = mesh if self._hosts.count == 1 else self.task.mesh
        with self._precision():
            self._setup = preparation.setup(self.strategy, self.task, entry.seed, options)
            given = self._placed(self._given)
            self._compile(given)
            self._carry = self._call(block.start, self._setup, *given)
            pop_size = block.pop_size(self.strategy, self._carry.state)
        self.generation, self._history = 0, History()
        self._stages = [Stage(pop_size, is_drawn=False)]

    @property
    def title(self) -> str:
        return f"{type(self.strategy).__name__} on {devices.as_text(self.task.mesh.devices)}"

    @property
    def pop_size(self) -> int:
        return self._stages[-1].pop_size

    members = pop_size  # that a generation scores

    @property
    def evaluations(self) -> int:
        return sum(stage.evaluations for stage in self._stages)

    @property
    def is_at_target(self) -> bool:
        contest = self._carry.contest
        numbers = contest.incumbent.fitness, contest.failures, self._setup.target
        return bool(block.is_at_target(*jax.device_get(numbers)))

    @property
    def is_failing(self) -> bool:
        """Whether nothing can be scored. A start that a restart drew may just be unlucky."""
        return self._scores_nothing and not self._stages[-1].is_drawn

    @property
    def _scores_nothing(self) -> bool:
        return jax.device_get(self._carry.failed_in_a_row) >= block.MAX_FAILED

    def latest(self) -> tuple[Any, Any]:
        """Return the last generation's best and mean value."""
        history = self._history.first(self.generation)
        return history["best"][-1], history["mean"][-1]

    def advance(self, stop: int) -> dict[str, np.ndarray]:
        """Run a block, to generation `stop` at most, and return its rows of the history.

        If that fails, the run stays as it was.
        """
        if self.generation == 0:  # The start competes too, so that a run never makes it worse.
            self._carry = self._validated(self._carry, Stream.VALIDATION)
        stage = self._stages[-1]
        allowed = (stage.max_evaluations - stage.evaluations) / stage.pop_size
        carry, log = self._block(self._carry, math.ceil(min(stop, self.generation + allowed)))
        generation, log = jax.device_get((carry.generation, log))
        count = int(generation) - self.generation
        rows = {name: column[:count] for name, column in log.items()}
        spent = np.arange(1, count + 1, dtype=np.int64) * stage.pop_size
        rows["evaluations"] = self.evaluations + spent
        if self._options.restarts is not None:
            rows["restarts"] = np.full(count, len(self._stages) - 1)
            rows["pop_size"] = np.full(count, stage.pop_size)
        self._history.write(self.generation, rows)
        self._stages[-1] = stage._replace(evaluations=stage.evaluations + count * stage.pop_size)
        self._carry, self.generation = carry, self.generation + count
        return rows

    def next_stage(self) -> Stage | None:
        """Return the stage to restart with, if the present one is over."""
        stage, schedule, layout = self._stages[-1], self._options.restarts, self.task.layout
        if schedule is None:
            return None
        if self._scores_nothing:
            return stage._replace(is_drawn=False, evaluations=0)
        is_stalled = jax.device_get(self._carry.watch.is_stalled)
        if stage.evaluations < stage.max_evaluations and not is_stalled:
            return None
        memory = min(self._hosts.gather(devices.device_memory))
        room = memory // (_POPULATION_COPIES * layout.dim * layout.dtype.itemsize)
        entropy = [*stream_key(self._entry.seed, Stream.STRATEGY), len(self._stages)]
        return schedule._next(self._stages, room, np.random.default_rng(entropy))

    def restart(self, stage: Stage) -> None:
        """Begin a new search. The winner, the statistics and the history go on."""
        self._validate()
        self._begin([*self._stages, stage])

    def report(self, asks_to_stop: Callable[[Result], bool]) -> bool:
        return asks_to_stop(*self.so_far())

    def finish(self, stop_reason: str) -> list[Result]:
        """Pick the winner, and score it once more on keys that played no part in that."""
        self._validate()
        if self.is_at_target and stop_reason in ("generations", "evaluations", "time"):
            stop_reason = "target"
        retest = None
        if self.task.stochastic:
            retest = self._validated(self._carry, Stream.FINAL).contest.retest
        return self.so_far(stop_reason, retest)

    def so_far(self, stop_reason: str | None = None, retest: Any = None) -> list[Result]:
        carry = self._carry
        contest, retest = jax.device_get((carry.contest._replace(shortlist=None), retest))
        state, stats = placement.replicate((self._state(), carry.stats), self._state_mesh)
        with self._precision():
            archive = self.strategy.elites(carry.state)
        result = Result(
            **verdict(self.task, contest, retest, self._options.repeats),
            **self._entry._replace(strategy=self.strategy)._asdict(),
            history=self._history.first(self.generation),
            elites=None if archive is None else self.task.elites(*archive, carry.stats),
            generations=self.generation,
            evaluations=self.evaluations,
            stop_reason=stop_reason,
            state=state,
            stats=stats,
        )
        return [result]

    def identity(self) -> Identity:
        own = {"strategy": self._entry.strategy, "seed": int(self._entry.seed)}
        return identity.describe(self._problem, self.task, self._options, self._given[0], **own)

    def snapshot(self) -> Snapshot:
        history = self._history.first(self.generation)
        trees = {"carry": self._carry, "history": history}
        # JSON has no infinity, and that is the default.
        stages = [{k: x for k, x in s._asdict().items() if x != math.inf} for s in self._stages]
        info = {"stages": stages, "columns": list(history)}
        return Snapshot(self.generation, trees, info)

    def restore(self, arrays: Arrays, info: dict[str, Any]) -> None:
        stages = [Stage(**stage) for stage in info["stages"]]
        if len(stages) > 1:
            self._begin(stages)
        self._carry = self._placed(snapshot.from_arrays(arrays, "carry", self._carry))
        self._history.restore(arrays, info["columns"])
        self._stages, self.generation = stages, int(arrays["carry.generation"])

    def _compile(self, given: Any) -> None:
        start, advance = (
            programs.compiled(f, self.task.mesh) for f in (block.start, block.advance)
        )
        orders = self._placed(np.zeros(3, np.int32))
        programs.compile_together(start, advance, self._setup, given, orders)

    def _begin(self, stages: list[Stage]) -> None:
        first, stage = self._entry.strategy, stages[-1]
        strategy = restarts.for_stage(first, stage)
        setup = self._placed(self._setup.replace(strategy=strategy))
        number, is_drawn = np.int32(len(stages) - 1), np.bool(stage.is_drawn)
        start = self._placed((number, self._given[0], restarts.first_sigma(first), is_drawn))
        self._carry = self._carry._replace(**self._call(block.restart, setup, *start))
        self.strategy, self._setup, self._stages = strategy, setup, stages

    def _state(self) -> State:
        return self._carry.state

    def _validate(self) -> None:
        if self.generation % self._options.validate_every:
            self._carry = self._validated(self._carry, Stream.VALIDATION)

    def _block(self, carry: block.Carry, stop: int) -> tuple[block.Carry, block.Log]:
        orders = self._placed(np.array([stop, Stream.VALIDATION, False], np.int32))
        return self._call(block.advance, self._setup, carry, orders)

    def _validated(self, carry: block.Carry, stream: Stream) -> block.Carry:
        orders = self._placed(np.array([self.generation, stream, True], np.int32))
        return self._call(block.advance, self._setup, carry, orders)[0]

    def _placed(self, tree: Any) -> Any:
        with self._precision():
            return placement.replicate(tree, self.task.mesh)

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        with self._precision():
            return programs.compiled(fn, self.task.mesh)(*args)

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()
