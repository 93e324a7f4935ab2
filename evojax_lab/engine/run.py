"""Runs in progress, seen from the host. A single run is a sweep of one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.accel import placement
from evojax_lab.core import devices
from evojax_lab.core.errors import warn
from evojax_lab.core.problem import Problem
from evojax_lab.core.random import Stream, stream_key, stream_keys
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import blocks, options, restarts, validation
from evojax_lab.engine.options import Options
from evojax_lab.engine.restarts import Stage
from evojax_lab.engine.stepper import Carry, Setup
from evojax_lab.io import snapshot
from evojax_lab.io.history import History
from evojax_lab.io.result import Result, as_text, next_genomes
from evojax_lab.io.snapshot import Arrays, Snapshot

_POPULATION_COPIES = 16  # that a restart leaves memory for
_EDGE = 1e-4  # A population this near the winner, for its size, has converged on it.


class Entry(NamedTuple):
    """What tells a run from the others of a sweep."""

    strategy: Strategy
    seed: int
    settings: dict[str, Any]


class Run:
    """Runs of one shape that advance together. It launches their blocks and keeps their history.

    Arrays here have a number for each run. Only a run that is not stacked can restart.
    """

    def __init__(
        self, entries: Sequence[Entry], problem: Problem, shared: Options, is_stacked: bool = False
    ) -> None:
        self.entries, self.options, self.is_stacked = entries, shared, is_stacked
        self.strategy = entries[0].strategy
        self.scoring = options.scoring_for(self.strategy, problem, shared.devices, is_stacked)
        self.task = self.scoring.task
        self.given: tuple[Any, Any] = None, None  # the genomes and the stats of `init`
        if shared.init is not None:
            self.given = self.scoring.given_members(shared.init, "init")
        # Calls on the host may take long, so none is made that is not needed.
        self.is_expensive = not self.task.facts.is_compiled
        kind = blocks.HostBlocks if self.is_expensive else blocks.Blocks
        self.blocks = (blocks.StackedBlocks if is_stacked else kind)(self.scoring)
        with self.blocks.precision():
            carry, pop_size = self.blocks.start(self._setups(), self.given)
        self._stages = [Stage(pop_size, is_drawn=False)]
        self._target = jax.device_get(self.blocks.setup.target)
        self._history, self._is_dismissed = History(len(entries)), np.zeros(len(entries), bool)
        self._is_started = False
        self._adopt(carry)
        self._doubt_memory()

    @property
    def title(self) -> str:
        name, where = type(self.strategy).__name__, devices.as_text(self.task.mesh.devices)
        return f"{len(self.entries)} runs of " * self.is_stacked + f"{name} on {where}"

    @property
    def is_live(self) -> np.ndarray:
        return ~(self._has_won | self._has_failed | self._is_dismissed) | (self._generations == 0)

    @property
    def has_failed(self) -> bool:
        return bool(self._has_failed.all())

    @property
    def generation(self) -> int:
        """That of the run which has the furthest to go."""
        left = self._generations[self.is_live]
        return int(left.min() if left.size else self._generations.max())

    @property
    def pop_size(self) -> int:
        return self._stages[-1].pop_size

    @property
    def evaluations(self) -> int:
        return self._evaluations(self.generation)

    def history(self) -> dict[str, np.ndarray]:
        """Return the columns, `[generations, runs]`."""
        return self._history.first(self._generations.max())

    def latest(self) -> tuple[Any, Any]:
        """Return the medians of the runs' last best and mean values."""
        history, last = self.history(), (self._generations - 1, np.arange(len(self.entries)))
        lasts = (np.ma.masked_invalid(history[name][last]) for name in ("best", "mean"))
        best, mean = (np.ma.filled(np.ma.median(x, axis=0), np.nan) for x in lasts)
        return best, mean

    def validate_start(self) -> None:
        """Let the start compete too, so that a run never makes it worse."""
        if not self._is_started:
            self._adopt(self.blocks.validate(self.carry, Stream.VALIDATION))
            self._is_started = True

    def advance(self, stop: int) -> dict[str, np.ndarray]:
        """Run a block, to generation `stop` at most, and return its rows of the history.

        If that fails, the runs stay as they were.
        """
        self.validate_start()
        first, stage, was_live = self._generations, self._stages[-1], self.is_live
        end = self._stage_start + stage.max_evaluations / stage.pop_size
        stops = np.where(was_live, math.ceil(min(stop, end)), first)
        carry, log = self.blocks.advance(self.carry, stops)
        generations, log = self.blocks.fetch((carry.generation, log))
        count = (generations - first).max()
        rows = {name: x.swapaxes(0, 1)[:count] for name, x in log.items()}
        spent = self._evaluations(first + np.arange(1, count + 1, dtype=np.int64)[:, None])
        rows["evaluations"] = spent
        if self.options.restarts is not None:
            rows["restarts"] = np.full(spent.shape, len(self._stages) - 1)
            rows["pop_size"] = np.full(spent.shape, stage.pop_size)
        self._history.write(first, rows)
        self._adopt(carry)
        if (self._has_failed & was_live).any():
            self._forgive_edges()
        return rows

    def next_stage(self) -> Stage | None:
        """Return the stage to restart with, if the present one is over."""
        schedule, layout = self.options.restarts, self.task.layout
        if schedule is None:
            return None
        stages = self._spent_stages()
        if self._scores_nothing[0]:  # A start that was drawn may just be unlucky.
            return stages[-1]._replace(is_drawn=False, evaluations=0)
        if stages[-1].evaluations < stages[-1].max_evaluations and not self._is_stalled:
            return None
        memory = min(self.scoring.processes.gather(devices.device_memory))
        room = memory // (_POPULATION_COPIES * layout.dim * layout.dtype.itemsize)
        entropy = [*stream_key(self.entries[0].seed, Stream.STRATEGY), len(stages)]
        return schedule._next(stages, room, np.random.default_rng(entropy))

    def restart(self, stage: Stage) -> None:
        """Begin a new search. The winner, the statistics and the history go on."""
        self._validate()
        self._begin([*self._spent_stages(), stage])

    def report(self, asks_to_stop: Callable[[Result], bool]) -> None:
        """Show each run that has come this far to a callback, which may dismiss it."""
        is_due = self.is_live & (self._generations == self.generation)
        for i, result in enumerate(self.so_far()):
            if is_due[i]:
                self._is_dismissed[i] = asks_to_stop(result)

    def finish(self, stop_reason: str) -> list[Result]:
        """Pick each winner, and score it once more on keys that played no part in that."""
        is_interrupted, has_won = stop_reason == "interrupted", self._has_won & self.is_live.any()
        if is_interrupted and self.is_expensive:  # The user is waiting, and workers may have died.
            return self.so_far(stop_reason)
        self._validate()
        has_won |= self._has_won & ~self._has_failed & (not is_interrupted)
        reasons = np.select(
            [self._is_dismissed, has_won, self._has_failed],
            ["callback", "target", "failed"],
            stop_reason,
        )
        retests = None
        if self.task.stochastic:
            retests = self.blocks.validate(self.carry, Stream.FINAL).validation.retest
        return self._results(reasons.tolist(), retests)

    def so_far(self, stop_reason: str | None = None) -> list[Result]:
        return self._results([stop_reason] * len(self.entries), None)

    def snapshot(self) -> Snapshot:
        history = self.history()
        trees: dict[str, Any]
        if self.is_stacked:
            # The flags are not copied: what a callback says of this generation belongs to it.
            trees = {"history": history, "dismissed": self._is_dismissed}
        else:
            trees = {"history": {name: x[:, 0] for name, x in history.items() if len(x)}}
        # JSON has no infinity, and that is the default.
        stages = [
            {k: x for k, x in s._asdict().items() if x != math.inf} for s in self._spent_stages()
        ]
        info = {"stages": stages, "columns": list(trees["history"])}
        return Snapshot(int(self._generations.sum()), trees | {"carry": self.carry}, info)

    def restore(self, arrays: Arrays, info: dict[str, Any], first: Carry, may_lack: bool) -> None:
        """Go to where a checkpoint is. What it `may_lack` is taken from the `first` carry."""
        self.carry, stages = first, [Stage(**stage) for stage in info.get("stages", ())]
        if len(stages) > 1:
            self._begin(stages)
        carry = snapshot.from_arrays(arrays, "carry", self.carry, may_lack)
        columns = {name: arrays[f"history[{name!r}]"] for name in info["columns"]}
        rows = {name: x if self.is_stacked else x[:, None] for name, x in columns.items()}
        self._history = History(len(self.entries))
        self._history.write(np.zeros(len(self.entries), int), rows)
        self._is_dismissed = arrays.get("dismissed", self._is_dismissed).copy()
        self._adopt(self.blocks.place(carry))
        self._is_started = bool(self._generations.any())

    def rescore(self, since: str) -> None:
        """Score the incumbents again, as they were last scored, and keep values that have moved."""
        self._doubt_memory()
        every, blocks, moved = self.options.validate_every, self.blocks, None
        fetched = blocks.fetch(self.carry.validation._replace(shortlist=None))
        incumbent, failures = fetched.incumbent, fetched.failures.copy()
        fitness = incumbent.fitness.copy()
        for i in np.flatnonzero(
            np.isfinite(fitness).reshape(len(fitness), -1).all(axis=1)
        ).tolist():
            last = max(self._generations[i] // every * every, self._stage_start)
            setup = blocks.setup.replace(keys=stream_keys(self.entries[i].seed))
            stats = jax.tree.map(lambda x, i=i: x[i, 0], incumbent.stats)
            keys = setup.validation_keys(Stream.VALIDATION, last)
            fresh = self.task.flip(
                self.scoring.repeat(keys, incumbent.genome[i], stats).value[:, 0]
            )
            if (new := validation.if_moved(fitness[i, 0], fresh)) is not None:
                moved = self.task.flip(fitness[i, 0]), self.task.flip(new[0])
                fitness[i, 0], failures[i] = new
        if moved is not None:
            fitness, failures = blocks.put((fitness, failures))
            old = self.carry.validation
            now = old._replace(incumbent=old.incumbent._replace(fitness=fitness), failures=failures)
            self._adopt(self.carry._replace(validation=now))
            warn(
                f"The winner had the value {as_text(moved[0], 9)} {since}, and now gets "
                f"{as_text(moved[1], 9)}. The run goes on with that; its history and its elites "
                "keep their old values. If the objective is noisy, pass stochastic=True; if it has "
                "changed, start another run."
            )

    def _doubt_memory(self) -> None:
        """Have a scorer that remembers values test them."""
        self.scoring.scorer.restore(self.scoring.scorer.save())

    def _setups(self) -> list[Setup]:
        shared = self.options
        return [
            Setup(
                strategy=entry.strategy,
                task=self.task,
                keys=stream_keys(entry.seed),
                target=options.as_fitness(shared.target, self.task.signs),
                validate_every=np.int32(shared.validate_every),
                repeats=shared.repeats,
                has_restarts=shared.restarts is not None,
            )
            for entry in self.entries
        ]

    def _adopt(self, carry: Carry, is_validated: bool = False) -> None:
        """Take a new carry, and fetch what the host decides by."""
        best, stagnation = carry.validation, carry.stagnation
        numbers = carry.generation, carry.failed_in_a_row, best.incumbent.fitness, best.failures
        generations, failed, fitness, failures, self._is_stalled = self.blocks.fetch(
            (*numbers, stagnation and stagnation.is_stalled)
        )
        self.carry, self._generations = carry, generations.astype(np.int64)
        self._scores_nothing = failed >= blocks.MAX_FAILED
        self._has_failed = self._scores_nothing & (not self._stages[-1].is_drawn)
        self._has_won = np.array(
            [validation.is_at_target(*x, self._target) for x in zip(fitness, failures, strict=True)]
        )
        if self.task.facts.stats_move and not is_validated:  # Its value was for earlier stats.
            self._has_won &= generations % self.options.validate_every == 0

    def _forgive_edges(self) -> None:
        """Go on with a search that converged on the edge of where values are finite.

        Rounding can leave all its members just beyond, though its winner is sound.
        """
        is_at_edge = np.zeros(len(self.entries), bool)
        for i, result in enumerate(self.so_far()):
            if self._has_failed[i] and np.isfinite(result.value).all():
                winner = self.task.genomes(result.solution.params, "The winner")
                gap = np.abs(self.task.inside(next_genomes(result, 16)) - winner).max()
                is_near = gap <= _EDGE * np.abs(winner).max()
                if is_near or result.strategy.converged(result.state):
                    self._doubt_memory()  # Not if the objective has broken down.
                    keys = self.blocks.setup.validation_keys(Stream.VALIDATION, result.generations)
                    values = self.scoring.repeat(keys[:1], winner, result.solution.stats).value
                    is_at_edge[i] = np.isfinite(values).all()
        failed = self.blocks.fetch(self.carry.failed_in_a_row) * ~is_at_edge
        carry = self.carry._replace(failed_in_a_row=self.blocks.put(failed))
        if carry.stagnation is not None:
            is_stalled = self.blocks.put(is_at_edge)
            carry = carry._replace(stagnation=carry.stagnation._replace(is_stalled=is_stalled))
        self._adopt(carry)

    @property
    def _stage_start(self) -> int:
        return sum(stage.evaluations // stage.pop_size for stage in self._stages[:-1])

    def _evaluations(self, generations: Any) -> Any:
        earlier = sum(stage.evaluations for stage in self._stages[:-1])
        return earlier + (generations - self._stage_start) * self.pop_size

    def _spent_stages(self) -> list[Stage]:
        spent = (self.generation - self._stage_start) * self.pop_size
        return [*self._stages[:-1], self._stages[-1]._replace(evaluations=spent)]

    def _begin(self, stages: list[Stage]) -> None:
        first, stage = self.entries[0].strategy, stages[-1]
        strategy = restarts.for_stage(first, stage)
        start = self.given[0], restarts.first_sigma(first), np.bool(stage.is_drawn)
        carry = self.blocks.restart(self.carry, strategy, np.int32(len(stages) - 1), *start)
        self.strategy, self._stages = strategy, stages
        self._adopt(carry)

    def _validate(self) -> None:
        if (is_due := self._generations % self.options.validate_every != 0).any():
            self._adopt(self.blocks.validate(self.carry, Stream.VALIDATION, is_due), True)

    def _results(self, reasons: Sequence[str | None], retests: Any) -> list[Result]:
        carry, history, scoring, results = self.carry, self.history(), self.scoring, []
        judged = self.blocks.fetch((carry.validation._replace(shortlist=None), retests))
        for i, (state, stats) in enumerate(self.blocks.split((carry.state, carry.stats))):
            best, retest = jax.tree.map(lambda x, i=i: x[i], judged)
            incumbent = jax.tree.map(lambda x: x[0], best.incumbent)
            fitness, failures = retest or (incumbent.fitness, best.failures)
            has_winner = np.isfinite(fitness) & np.isfinite(incumbent.fitness)
            value = np.where(has_winner, self.task.flip(np.asarray(fitness, float)), np.nan)
            entry, generations = self.entries[i], int(self._generations[i])
            entry = entry if self.is_stacked else entry._replace(strategy=self.strategy)
            with self.blocks.precision():
                archive = entry.strategy.elites(state)
            elites = None if archive is None else scoring.elites(*archive, stats)
            state, stats = (state, stats) if self.is_stacked else self._for_caller((state, stats))
            results.append(
                Result(
                    **entry._asdict(),
                    solution=scoring.solution(incumbent.genome, incumbent.stats),
                    value=value if value.ndim else float(value),
                    failure_rate=int(failures)
                    / (self.options.repeats if self.task.stochastic else 1),
                    history={name: x[:generations, i] for name, x in history.items()},
                    elites=elites,
                    generations=generations,
                    evaluations=self._evaluations(generations),
                    stop_reason=reasons[i],
                    state=state,
                    stats=stats,
                    hardware=devices.as_text(self.task.mesh.devices),
                )
            )
        return results

    def _for_caller(self, tree: Any) -> Any:
        """Return a state that fits what an `Evaluator` gives, in dtypes and in devices."""

        def narrowed(leaf: Any) -> Any:
            if leaf.dtype not in (np.float64, np.int64):
                return leaf
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
            info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
            return np.asarray(leaf).clip(info.min, info.max).astype(dtype)

        is_alone = self.scoring.processes.count == 1
        mesh = placement.make_mesh(self.options.devices) if is_alone else self.task.mesh
        return placement.replicate(jax.tree.map(narrowed, tree), mesh)
