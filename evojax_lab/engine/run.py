"""A run in progress, seen from the host: it launches blocks and keeps their history."""

import math
from typing import Any

import jax
import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.random import Stream, stream_key
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import block, placement
from evojax_lab.engine.result import Elites, Result, given_members
from evojax_lab.engine.solution import Solution
from evojax_lab.engine.task import Task


class Run:
    def __init__(
        self,
        strategy: Strategy,
        task: Task,
        *,
        seed: int,
        init: Any,
        target: float | None,
        validate_every: int,
        repeats: int,
    ) -> None:
        self.strategy, self.task = strategy, task
        self.validate_every = checks.count("validate_every", validate_every, maximum=2**30)
        setup = block.Setup(
            strategy=strategy,
            task=task,
            keys=np.stack([stream_key(seed, stream) for stream in Stream]),
            target=_as_fitness(target, task.signs[0]),
            validate_every=np.int32(self.validate_every),
            repeats=checks.count("repeats", repeats, maximum=2**20),
        )
        given = (None, None) if init is None else given_members(task, init, "init")
        self._setup, given = placement.replicate((setup, given), task.mesh)
        self._carry = placement.compiled(block.start, task.mesh)(self._setup, *given)
        self.pop_size = len(jax.eval_shape(type(strategy).ask, strategy, self._carry.state)[0])
        self.generation = 0
        self._columns: dict[str, np.ndarray] = {}

    @property
    def is_validated(self) -> bool:
        return self.generation % self.validate_every == 0

    @property
    def is_at_target(self) -> bool:
        contest = self._carry.contest
        numbers = jax.device_get((contest.incumbent.fitness, contest.failures, self._setup.target))
        return bool(block.is_at_target(*numbers))

    @property
    def is_failing(self) -> bool:
        return int(self._carry.failed_in_a_row) >= block.MAX_FAILED

    @property
    def history(self) -> dict[str, np.ndarray]:
        return {name: column[: self.generation] for name, column in self._columns.items()}

    def advance(self, stop: int) -> None:
        """Run a block. If that is interrupted, the run stays as it was."""
        if self.generation == 0:  # The start competes too, so that a run never makes it worse.
            self._carry = self._validated(Stream.VALIDATION)
        carry, log = self._launch(self._carry, stop, Stream.VALIDATION, must_validate=False)
        first, last = self.generation, int(carry.generation)
        rows = {name: np.asarray(log[name])[: last - first] for name in log}
        rows["evaluations"] = np.arange(first + 1, last + 1, dtype=np.int64) * self.pop_size
        for name in dict.fromkeys(["best", "mean", "failed", "evaluations", *rows]):
            column = self._columns.get(name, rows[name][:0])
            if len(column) < last:  # Doubling keeps the copying linear.
                column = np.resize(column, (2 * last, *column.shape[1:]))
            column[first:last] = rows[name]
            self._columns[name] = column
        self._carry, self.generation = carry, last

    def finish(self, stop_reason: str) -> Result:
        """Pick the winner, and score it once more on keys that played no part in that."""
        if not self.is_validated:
            self._carry = self._validated(Stream.VALIDATION)
        if self.is_at_target and stop_reason in ("generations", "evaluations", "time"):
            stop_reason = "target"
        retest = self._validated(Stream.FINAL).contest.retest if self.task.stochastic else None
        return self.result(stop_reason, retest)

    def result(self, stop_reason: str | None = None, retest: Any = None) -> Result:
        incumbent = jax.tree.map(lambda x: np.asarray(x)[0], self._carry.contest.incumbent)
        fitness, failures = map(float, retest or (incumbent.fitness, self._carry.contest.failures))
        has_winner = math.isfinite(fitness) and math.isfinite(incumbent.fitness)
        return Result(
            solution=Solution._of(self.task, incumbent.genome, incumbent.stats),
            value=fitness * self.task.signs[0] if has_winner else math.nan,
            failure_rate=failures / self._setup.repeats,
            history=self.history,
            elites=self._elites(),
            generations=self.generation,
            evaluations=self.generation * self.pop_size,
            stop_reason=stop_reason,
            strategy=self.strategy,
            state=self._carry.state,
            stats=self._carry.stats,
        )

    def _elites(self) -> Elites | None:
        archive = self.strategy.elites(self._carry.state)
        return None if archive is None else Elites._of(self.task, *archive, self._carry.stats)

    def _validated(self, stream: Stream) -> block.Carry:
        return self._launch(self._carry, self.generation, stream, must_validate=True)[0]

    def _launch(self, carry: block.Carry, stop: int, stream: Stream, must_validate: bool) -> Any:
        advance = placement.compiled(block.advance, self.task.mesh)
        return advance(self._setup, carry, np.int32(stop), np.int32(stream), np.bool(must_validate))


def _as_fitness(target: float | None, sign: int) -> np.ndarray:
    """Round a target up to the device's precision, so that reaching it there means reaching it."""
    dtype = jax.dtypes.canonicalize_dtype(float)
    exact = math.inf if target is None else sign * checks.real("target", target)
    with np.errstate(over="ignore"):
        near = np.array(exact, dtype)
    return np.asarray(np.nextafter(near, dtype.type(np.inf))) if float(near) < exact else near
