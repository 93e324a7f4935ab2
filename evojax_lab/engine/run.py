"""A run in progress, seen from the host: it launches blocks and keeps their history."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.devices import device_memory
from evojax_lab.core.problem import Problem
from evojax_lab.core.random import Stream, stream_key
from evojax_lab.core.strategy import State, Strategy
from evojax_lab.engine import block, placement, restarts
from evojax_lab.engine.elites import Elites
from evojax_lab.engine.history import History
from evojax_lab.engine.restarts import IPOP, Stage
from evojax_lab.engine.result import Result, given_members
from evojax_lab.engine.solution import Solution
from evojax_lab.engine.task import Task
from evojax_lab.strategies import neat

_SMALL_POPULATION = 32  # stands in for a size that follows from the dimension
_POPULATION_COPIES = 16  # that a restart leaves memory for


class Run:
    def __init__(
        self,
        strategy: Strategy,
        problem: Problem,
        *,
        devices: int | Sequence[Any] | None,
        seed: int,
        init: Any,
        schedule: IPOP | None,
        target: float | None,
        validate_every: int,
        repeats: int,
    ) -> None:
        task = Task.of(problem, devices, getattr(strategy, "pop_size", None) or _SMALL_POPULATION)
        neat.check_pairing(strategy, task.layout)
        self.strategy, self.task, self._mesh = strategy, task, placement.make_mesh(devices)
        self.validate_every = checks.count("validate_every", validate_every, maximum=2**30)
        given = (None, None) if init is None else given_members(task, init, "init")
        with self._precision():
            setup = block.Setup(
                strategy=strategy,
                task=task,
                keys=np.stack([stream_key(seed, stream) for stream in Stream]),
                target=_as_fitness(target, task.signs),
                validate_every=np.int32(self.validate_every),
                repeats=checks.count("repeats", repeats, maximum=2**20),
                has_restarts=schedule is not None,
            )
            self._setup, given = placement.replicate((setup, given), task.mesh)
            self._carry = self._call(block.start, self._setup, *given)
            pop_size = len(jax.eval_shape(type(strategy).ask, strategy, self._carry.state)[0])
        self.generation, self.evaluations, self._history = 0, 0, History()
        self._schedule, self._stages = schedule, [Stage(pop_size, is_drawn=False)]
        self._seed, self._first_strategy, self._first_members = seed, strategy, given[0]

    @property
    def pop_size(self) -> int:
        return self._stages[-1].pop_size

    @property
    def is_validated(self) -> bool:
        return self.generation % self.validate_every == 0

    @property
    def is_at_target(self) -> bool:
        contest = self._carry.contest
        numbers = contest.incumbent.fitness, contest.failures, self._setup.target
        return bool(block.is_at_target(*map(np.asarray, numbers)))

    @property
    def is_failing(self) -> bool:
        """Whether nothing can be scored. A start that a restart drew may just be unlucky."""
        return self._scores_nothing and not self._stages[-1].is_drawn

    @property
    def _scores_nothing(self) -> bool:
        return int(self._carry.failed_in_a_row) >= block.MAX_FAILED

    @property
    def history(self) -> dict[str, np.ndarray]:
        return self._history.first(self.generation)

    def advance(self, stop: int) -> None:
        """Run a block, to generation `stop` at most. If that fails, the run stays as it was."""
        if self.generation == 0:  # The start competes too, so that a run never makes it worse.
            self._carry = self._validated(self._carry, Stream.VALIDATION)
        stage = self._stages[-1]
        allowed = (stage.max_evaluations - stage.evaluations) / stage.pop_size
        carry, log = self._block(self._carry, math.ceil(min(stop, self.generation + allowed)))
        count = int(carry.generation) - self.generation
        rows = {name: np.asarray(log[name])[:count] for name in log}
        spent = np.arange(1, count + 1, dtype=np.int64) * stage.pop_size
        rows["evaluations"] = self.evaluations + spent
        if self._schedule is not None:
            rows["restarts"] = np.full(count, len(self._stages) - 1)
            rows["pop_size"] = np.full(count, stage.pop_size)
        self._history.write(self.generation, rows)
        self._stages[-1] = stage._replace(evaluations=stage.evaluations + count * stage.pop_size)
        self._carry, self.generation = carry, self.generation + count
        self.evaluations += count * stage.pop_size

    def next_stage(self) -> Stage | None:
        """Return the stage to restart with, if the present one is over."""
        stage = self._stages[-1]
        if self._schedule is None:
            return None
        if self._scores_nothing:
            return stage._replace(is_drawn=False, evaluations=0)
        if stage.evaluations < stage.max_evaluations and not self._carry.watch.is_stalled:
            return None
        layout = self.task.layout
        room = device_memory() // (_POPULATION_COPIES * layout.dim * layout.dtype.itemsize)
        rng = np.random.default_rng([*stream_key(self._seed, Stream.STRATEGY), len(self._stages)])
        return self._schedule._next(self._stages, room, rng)

    def restart(self, stage: Stage) -> None:
        """Begin a new search. The winner, the statistics and the history go on."""
        self._validate()
        strategy = restarts.for_stage(self._first_strategy, stage)
        with self._precision():
            setup = placement.replicate(self._setup.replace(strategy=strategy), self.task.mesh)
        number, sigma = np.int32(len(self._stages)), restarts.first_sigma(self._first_strategy)
        start = self._first_members, sigma, np.bool(stage.is_drawn)
        self._carry = self._carry._replace(**self._call(block.restart, setup, number, *start))
        self.strategy, self._setup = strategy, setup
        self._stages.append(stage)

    def finish(self, stop_reason: str) -> Result:
        """Pick the winner, and score it once more on keys that played no part in that."""
        self._validate()
        if self.is_at_target and stop_reason in ("generations", "evaluations", "time"):
            stop_reason = "target"
        if not self.task.stochastic:
            return self.result(stop_reason)
        return self.result(stop_reason, self._validated(self._carry, Stream.FINAL).contest.retest)

    def result(self, stop_reason: str | None = None, retest: Any = None) -> Result:
        incumbent = jax.tree.map(lambda x: np.asarray(x)[0], self._carry.contest.incumbent)
        fitness, failures = retest or (incumbent.fitness, self._carry.contest.failures)
        fitness = np.asarray(fitness, float)
        has_winner = np.isfinite(fitness) & np.isfinite(incumbent.fitness)
        value = np.where(has_winner, self.task.flip(fitness), np.nan)
        # Even if the run kept to one device, its state must fit what an Evaluator returns.
        state, stats = placement.replicate((self._state(), self._carry.stats), self._mesh)
        with self._precision():
            archive = self.strategy.elites(self._carry.state)
        return Result(
            solution=Solution._of(self.task, incumbent.genome, incumbent.stats),
            value=value if value.ndim else float(value),
            failure_rate=int(failures) / (self._setup.repeats if self.task.stochastic else 1),
            history=self.history,
            elites=None if archive is None else Elites._of(self.task, *archive, self._carry.stats),
            generations=self.generation,
            evaluations=self.evaluations,
            stop_reason=stop_reason,
            strategy=self.strategy,
            state=state,
            stats=stats,
        )

    def _state(self) -> State:
        return self._carry.state

    def _validate(self) -> None:
        if not self.is_validated:
            self._carry = self._validated(self._carry, Stream.VALIDATION)

    def _block(self, carry: block.Carry, stop: int) -> tuple[block.Carry, block.Log]:
        stream = np.int32(Stream.VALIDATION)
        return self._call(block.advance, self._setup, carry, np.int32(stop), stream, np.False_)

    def _validated(self, carry: block.Carry, stream: Stream) -> block.Carry:
        stop = np.int32(self.generation)
        return self._call(block.advance, self._setup, carry, stop, np.int32(stream), np.True_)[0]

    def _call(self, fn: Callable[..., Any], *args: Any) -> Any:
        with self._precision():
            return placement.compiled(fn, self.task.mesh)(*args)

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()


def _as_fitness(target: float | None, signs: tuple[int, ...]) -> np.ndarray:
    """Round a target up to the device's precision, so that reaching it there means reaching it."""
    if target is not None and len(signs) > 1:
        raise ValueError(
            f"A target is for one objective, but the problem has {len(signs)}. Give generations, "
            "max_evaluations or max_seconds, or stop from a callback."
        )
    dtype = jax.dtypes.canonicalize_dtype(float)
    exact = math.inf if target is None else signs[0] * checks.real("target", target)
    with np.errstate(over="ignore"):
        near = np.array(exact, dtype)
    return np.asarray(np.nextafter(near, dtype.type(np.inf))) if float(near) < exact else near
