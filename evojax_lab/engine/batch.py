"""Runs of one shape that advance together, seen from the host as one run."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.accel import placement, programs
from evojax_lab.core import devices
from evojax_lab.core.problem import Problem
from evojax_lab.core.random import Stream, stream_keys
from evojax_lab.engine import block, identity, preparation, stacked
from evojax_lab.engine.identity import Identity
from evojax_lab.engine.options import Options
from evojax_lab.engine.result import Result, verdict
from evojax_lab.engine.run import Entry
from evojax_lab.io import snapshot
from evojax_lab.io.history import History
from evojax_lab.io.snapshot import Arrays, Snapshot


class Batch:
    """It has the methods of a `Run`. It is at its target once none of its runs is left."""

    is_dear = False
    is_failing = False  # A run that fails ends alone.

    def __init__(self, entries: Sequence[Entry], problem: Problem, options: Options) -> None:
        self._entries, self._problem, self._options = entries, problem, options
        self.strategy, count = entries[0].strategy, len(entries)
        self.task, self._given = preparation.task_and_start(self.strategy, problem, options, True)
        setup = preparation.setup(self.strategy, self.task, entries[0].seed, options)
        keys = np.stack([stream_keys(entry.seed) for entry in entries])
        self._stack = stacked.Stack.of(setup, [entry.strategy for entry in entries], keys)
        start = programs.compiled(stacked.start, self.task.mesh)
        self._carry = start(self._stack, *placement.replicate(self._given, self.task.mesh))
        self.pop_size = block.pop_size(self.strategy, stacked.types_of_one(self._carry.state))
        self._history = History()  # Its columns are `[generations, runs]`.
        self._is_dismissed, self.members = np.zeros(count, bool), 0
        self._look()

    @property
    def title(self) -> str:
        where = devices.as_text(self.task.mesh.devices)
        return f"{len(self._entries)} runs of {type(self.strategy).__name__} on {where}"

    @property
    def generation(self) -> int:
        left = self._generations[self._is_live]
        return int(left.min() if left.size else self._generations.max())

    @property
    def evaluations(self) -> int:
        return self.generation * self.pop_size

    @property
    def is_at_target(self) -> bool:
        return not self._is_live.any()

    @property
    def _is_live(self) -> np.ndarray:
        is_over = self._has_won | self._has_failed | self._is_dismissed
        return ~is_over | (self._generations == 0)

    def latest(self) -> tuple[Any, Any]:
        """Return the medians of the runs' last best and mean values."""
        history, last = self._rows(), (self._generations - 1, np.arange(len(self._entries)))
        lasts = (np.ma.masked_invalid(history[name][last]) for name in ("best", "mean"))
        best, mean = (np.ma.filled(np.ma.median(x, axis=0), np.nan) for x in lasts)
        return best, mean

    def advance(self, stop: int) -> dict[str, np.ndarray]:
        if self.generation == 0:
            self._carry = self._validated(Stream.VALIDATION, True)
        first, self.members = self._generations, self.pop_size * int(self._is_live.sum())
        stops = np.where(self._is_live, np.minimum(stop, first + stacked.BLOCK), first)
        self._carry, log = self._advanced(stops, Stream.VALIDATION, False)
        self._look()
        count = (self._generations - first).max()
        rows = {name: x.swapaxes(0, 1)[:count] for name, x in jax.device_get(log).items()}
        spent = first + np.arange(1, count + 1, dtype=np.int64)[:, None]
        self._history.write(first, rows | {"evaluations": spent * self.pop_size})
        return rows

    def report(self, asks_to_stop: Callable[[Result], bool]) -> bool:
        for i, result in enumerate(self.so_far()):
            if self._is_live[i] and result.generations == self.generation:
                self._is_dismissed[i] = asks_to_stop(result)
        return self.is_at_target

    def finish(self, stop_reason: str) -> list[Result]:
        had_won, is_due = self._has_won, self._generations % self._options.validate_every != 0
        if is_due.any():
            self._carry = self._validated(Stream.VALIDATION, is_due)
            self._look()
        has_won = had_won | (self._has_won & (stop_reason != "interrupted") & ~self._has_failed)
        reasons = np.select(
            [self._is_dismissed, has_won, self._has_failed],
            ["callback", "target", "failed"],
            stop_reason,
        )
        retests = None
        if self.task.stochastic:
            retests = self._validated(Stream.FINAL, True).contest.retest
        return self._results(reasons.tolist(), retests)

    def so_far(self, stop_reason: str | None = None) -> list[Result]:
        return self._results([stop_reason] * len(self._entries), None)

    def identity(self) -> Identity:
        seeds = ", ".join(str(seed) for seed in dict.fromkeys(x.seed for x in self._entries))
        strategies = list({id(x.strategy): x.strategy for x in self._entries}.values())
        own = {"seeds": seeds, "strategies": strategies}
        return identity.describe(self._problem, self.task, self._options, self._given[0], **own)

    def snapshot(self) -> Snapshot:
        history = self._rows()
        # The flags are not copied: what a callback says of this generation belongs to it.
        trees = {"carry": self._carry, "dismissed": self._is_dismissed, "history": history}
        return Snapshot(int(self._generations.sum()), trees, {"columns": list(history)})

    def restore(self, arrays: Arrays, info: dict[str, Any]) -> None:
        carry = snapshot.from_arrays(arrays, "carry", self._carry)
        self._carry = placement.replicate(carry, self.task.mesh)
        self._is_dismissed = arrays["dismissed"].copy()
        self._look()
        self._history.restore(arrays, info["columns"])

    def _results(self, reasons: Sequence[str | None], retests: Any) -> list[Result]:
        carry, count, history = self._carry, len(self._entries), self._rows()
        judged = jax.device_get((carry.contest._replace(shortlist=None), retests))
        states = snapshot.unstack((carry.state, carry.stats), count)
        results = []
        for i, (entry, (state, stats)) in enumerate(zip(self._entries, states, strict=True)):
            contest, retest = jax.tree.map(lambda x, i=i: x[i], judged)
            archive, generations = entry.strategy.elites(state), int(self._generations[i])
            results.append(
                Result(
                    **verdict(self.task, contest, retest, self._options.repeats),
                    **entry._asdict(),
                    history={name: x[:generations, i] for name, x in history.items()},
                    elites=None if archive is None else self.task.elites(*archive, stats),
                    generations=generations,
                    evaluations=generations * self.pop_size,
                    stop_reason=reasons[i],
                    state=state,
                    stats=stats,
                )
            )
        return results

    def _rows(self) -> dict[str, np.ndarray]:
        return self._history.first(self._generations.max())

    def _look(self) -> None:
        """Fetch what the host decides by."""
        carry = self._carry
        self._generations, failed, fitness, failures, target = jax.device_get(
            (
                carry.generation,
                carry.failed_in_a_row,
                carry.contest.incumbent.fitness,
                carry.contest.failures,
                self._stack.setup.target,
            )
        )
        self._has_failed = failed >= block.MAX_FAILED
        self._has_won = np.array(
            [block.is_at_target(*x, target) for x in zip(fitness, failures, strict=True)]
        )

    def _validated(self, stream: Stream, is_wanted: Any) -> block.Carry:
        return self._advanced(self._generations, stream, is_wanted)[0]

    def _advanced(self, stops: np.ndarray, stream: Stream, is_forced: Any) -> Any:
        orders = np.stack(np.broadcast_arrays(stops, stream, is_forced), axis=1).astype(np.int32)
        mesh = self.task.mesh
        advance = programs.compiled(
            stacked.advance, mesh, self.task.facts.is_light(self.pop_size, mesh)
        )
        return advance(self._stack, self._carry, placement.replicate(orders, mesh))
