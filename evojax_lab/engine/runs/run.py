"""Runs in progress, seen from the host. A single run is a sweep of one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.accel import placement
from evojax_lab.core import devices
from evojax_lab.core.problem import Problem
from evojax_lab.core.random import Stream, key_type, stream_key, stream_keys
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import curves, options, restarts, sizes, validation
from evojax_lab.engine.options import Options
from evojax_lab.engine.restarts import IPOP, Stage
from evojax_lab.engine.runs import blocks, elites, host_blocks
from evojax_lab.engine.runs.calls import Cost, Schedule
from evojax_lab.engine.runs.rescoring import rescored
from evojax_lab.engine.stepper import MAX_KEPT, Carry, Setup
from evojax_lab.engine.task import Task
from evojax_lab.io import migration, snapshot
from evojax_lab.io.history import History
from evojax_lab.io.result import Result, next_genomes
from evojax_lab.io.snapshot import Arrays, Snapshot

_POPULATION_COPIES = 16  # that a restart leaves memory for
_EDGE = 1e-4  # A population this near the winner, for its size, has converged on it.


class Entry(NamedTuple):
    """What tells a run from the others of a sweep."""

    strategy: Strategy
    seed: int
    settings: dict[str, Any]


class Doubts(NamedTuple):
    """What a run still holds from before its objective may have changed."""

    has_old_elites: bool = False
    has_old_calls: bool = False


class Closing(NamedTuple):
    """Where a run began to end. The scorer remembers the calls made since, should it end again."""

    max_calls: int | None
    calls: int


class Run:
    """Runs of one shape that advance together. It launches their blocks and keeps their history.

    Arrays here have a number for each run. Only a run that is not stacked can restart.
    """

    def __init__(
        self,
        entries: Sequence[Entry],
        problem: Problem,
        shared: Options,
        is_stacked: bool = False,
        schedule: Schedule | None = None,
        host_kind: type[host_blocks.HostBlocks] | None = None,
    ) -> None:
        self.entries_as_given, self.options, self.is_stacked = entries, shared, is_stacked
        strategy = entries[0].strategy
        self.scoring = options.scoring_for(strategy, problem, shared.devices, is_stacked)
        self.chooses_rows = strategy.traits().chooses_rows
        self.given: tuple[Any, Any] = None, None  # the genomes and the stats of `init`
        if shared.init is not None:
            self.given = self.scoring.given_members(shared.init, "init")
        self.schedule = schedule or self._new_schedule()
        if size := self.schedule.pop_size:
            entries = [x._replace(strategy=sizes.resized(x.strategy, size)) for x in entries]
        self.entries = entries
        self.strategy = entries[0].strategy
        self.restarts = shared.restarts
        if self.restarts is None and self.schedule.restarts_itself:
            self.restarts = IPOP(factor=1)
        if self._has_old_defaults:
            self.scoring.task = self.task.replace(starts_large=False)
        elif self.given[0] is not None:
            self.scoring.note_start(self.given[0][0])
        # Calls on the host may take long, so none is made that is not needed.
        self.is_expensive = not self.task.facts.is_compiled
        kind: type[blocks.Blocks] = blocks.StackedBlocks if is_stacked else blocks.Blocks
        if self.is_expensive:
            kind = host_kind or host_blocks.HostBlocks
        self.blocks = kind(self.scoring, self.strategy)
        with self.blocks.precision():
            carry, pop_size = self.blocks.start(self._setups(), self.given)
        self._stages = [Stage(pop_size, is_drawn=False)]
        self._target = jax.device_get(self.blocks.setup.target)
        self._history, self._is_dismissed = History(len(entries)), np.zeros(len(entries), bool)
        self._curves = curves.Curves(self.task, carry.validation, self.schedule.every)
        self._is_started = False
        self._earlier: Any = None  # the last population before a restart
        candidates = validation.num_candidates(carry.validation)
        self.cost = Cost.of(self.task, candidates, self.schedule.repeats)
        self._calls = np.zeros(len(entries), np.int64)  # but for those that the host counts
        self._unscored = 0  # members of a last generation that the budget has cut short
        self._doubts = Doubts()
        self._closing: Closing | None = None
        self.adopt(carry)
        self._doubt_memory()

    @property
    def task(self) -> Task:
        return self.scoring.task

    @property
    def title(self) -> str:
        name, where = type(self.strategy).__name__, devices.as_text(self.task.mesh.devices)
        return f"{len(self.entries)} runs of " * self.is_stacked + f"{name} on {where}"

    @property
    def is_live(self) -> np.ndarray:
        is_over = self._has_won | self._has_failed | self._is_dismissed | self._is_exhausted
        return ~is_over | (self._generations == 0)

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
    def unresized_pop_size(self) -> int:
        return next(x.pop_size for x in reversed(self._stages) if not x.is_resized)

    @property
    def evaluations(self) -> int:
        return self._evaluations(self.generation)

    @property
    def calls(self) -> int:
        return int(self._calls.max()) + self.scoring.on_host.calls

    @property
    def reserved_calls(self) -> int:
        """The most that validation takes, if the next generation is the last."""
        alone = self.task.stochastic + (not self._is_started)
        return self.cost.full + self.cost.alone * alone + self._retest_calls()

    @property
    def may_cut_generation(self) -> bool:
        """Whether it scores a part of a last generation, to spend all of `max_calls`."""
        if self.chooses_rows:
            return True
        facts = self.task.facts
        takes_any_number = not (facts.is_compiled or facts.needs_population or facts.maps_members)
        has_stats = bool(jax.tree.leaves(self.carry.stats))
        is_default = sizes.is_default(self.entries_as_given[0].strategy)
        return is_default and takes_any_number and not has_stats

    def tally(self) -> dict[str, Any]:
        """Return what a checkpoint notes as it is written, as calls count when they are made."""
        calls = self._calls + self.scoring.on_host.calls if self.is_expensive else self._noted_calls
        tally = {"calls": calls.tolist(), "constraints": self.scoring.on_host.num_constraints}
        return tally | {"closing": self._closing if self.is_expensive else None}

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
            self.adopt(self.blocks.validate(self.carry, Stream.VALIDATION))
            self._count(self.cost.alone)
            self._is_started = True

    def advance(self, stop: int, room: float = math.inf) -> dict[str, np.ndarray]:
        """Run a block, to generation `stop` at most, and return its rows of the history.

        If that fails, the runs stay as they were.
        """
        self.validate_start()
        first, stage, was_live = self._generations, self._stages[-1], self.is_live
        end = self._stage_start + stage.max_evaluations / stage.pop_size
        stops = np.where(was_live, math.ceil(min(stop, end)), first)
        carry, log = self.blocks.advance(self.carry, stops, room)
        generations, log = self.blocks.fetch((carry.generation, log))
        count = (generations - first).max()
        rows = {name: x.swapaxes(0, 1)[:count] for name, x in log.items()}
        steps = np.arange(1, count + 1, dtype=np.int64)[:, None]
        if self.blocks.is_cut and not self.chooses_rows:
            self._unscored = stage.pop_size - int(rows["evaluations"].sum())
        spent = (
            np.int64(self.evaluations) + rows["evaluations"]
            if self.chooses_rows
            else self._evaluations(first + steps)
        )
        rows["evaluations"] = spent
        validations = generations // self.schedule.every - first // self.schedule.every
        self._count((generations - first) * stage.pop_size + validations * self.cost.full)
        if self.restarts is not None:
            searches = sum(not stage.is_resized for stage in self._stages)
            rows["restarts"] = np.full(spent.shape, searches - 1)
            rows["pop_size"] = np.full(spent.shape, stage.pop_size)
        since = self._last_validated
        self.adopt(carry)
        rows = self._curves.write(
            self._history, rows, since, first, self._generations, self._latest
        )
        if not self.blocks.is_cut:
            self._closing = None
        if self._doubts.has_old_calls:  # Those of the unfinished generation are used up now.
            self.scoring.scorer.forget()
            self._doubts = self._doubts._replace(has_old_calls=False)
        if (self._has_failed & was_live).any():
            self._forgive_edges()
        return rows

    def next_stage(self) -> Stage | None:
        """Return the stage to restart with, if the present one is over."""
        schedule, layout = self.restarts, self.task.layout
        if schedule is None:
            return None
        stages = self._spent_stages()
        if self._scores_nothing[0]:  # A start that was drawn may just be unlucky.
            return stages[-1]._replace(is_drawn=False, evaluations=0, is_resized=False)
        if stages[-1].evaluations < stages[-1].max_evaluations and not self._is_stalled:
            return None
        memory = min(self.scoring.processes.gather(devices.device_memory))
        room = memory // (_POPULATION_COPIES * layout.dim * layout.dtype.itemsize)
        entropy = [*stream_key(self.entries[0].seed, Stream.STRATEGY), len(stages)]
        return schedule._next(stages, room, np.random.default_rng(entropy))

    def restart(self, stage: Stage) -> None:
        """Begin a new search. The winner, the statistics and the history go on."""
        self._validate()
        self._earlier = self.so_far()[0].population
        self._begin([*self._spent_stages(), stage])

    def resize(self, pop_size: int) -> None:
        """Go on with another population size.

        A state whose shapes depend on the size begins anew, so the caller resizes such a strategy
        only before its first generation.
        """
        old = self.carry
        *earlier, stage = self._spent_stages()
        resized = stage._replace(pop_size=pop_size, evaluations=0, generations=0, is_resized=True)
        self._begin([*earlier, stage, resized])
        if _shapes(old.state) == _shapes(self.carry.state):
            self.adopt(self.carry._replace(state=old.state, stagnation=old.stagnation))

    def state_depends_on_size(self) -> bool:
        """Whether the state has a row for each member, as that of a GA does."""
        space = jax.eval_shape(lambda task, key: task.space(task.draw(key)), self.task, key_type())
        strategies = [sizes.resized(self.strategy, n * self.pop_size) for n in (1, 2)]
        small, large = (jax.eval_shape(x.init, key_type(), space) for x in strategies)
        return _shapes(small) != _shapes(large)

    def report(self, asks_to_stop: Callable[[Result], bool]) -> None:
        """Show each run that has come this far to a callback, which may dismiss it."""
        is_due = self.is_live & (self._generations == self.generation)
        for i, result in enumerate(self.so_far()):
            if is_due[i]:
                self._is_dismissed[i] = asks_to_stop(result)

    def finish(self, stop_reason: str) -> list[Result]:
        """Pick each winner, and score it once more on keys that played no part in that."""
        is_interrupted = stop_reason == "interrupted"
        has_won = self._has_won & self.is_live.any()
        if is_interrupted and self.is_expensive:  # The user is waiting, and workers may have died.
            return self.so_far(stop_reason)
        self._closing = Closing(self.options.max_calls, self._calls_before_closing())
        calls_left = (self.options.max_calls or math.inf) - self._closing.calls
        final_calls = self.cost.alone if self.task.stochastic else 0
        # The budget reserves these calls, so they lack only after resuming with a smaller one.
        if self.cost.full + final_calls <= calls_left:
            self._validate()
            calls_left -= self.cost.full
        has_won |= self._has_won & ~self._has_failed & (not is_interrupted)
        reasons = np.select(
            [self._is_dismissed, has_won, self._has_failed, self._is_exhausted],
            ["callback", "target", "failed", "exhausted"],
            stop_reason,
        )
        retests = None
        if self.task.stochastic and final_calls <= calls_left:
            retests = self.blocks.validate(self.carry, Stream.FINAL).validation.retest
            self._count(final_calls)
            calls_left -= final_calls
        results = self._results(reasons.tolist(), retests)
        if not self._retests_elites():
            return results
        repeats = 0 if is_interrupted else self.schedule.repeats
        is_old = self._doubts.has_old_elites
        return [elites.retested(x, self.scoring, repeats, calls_left, is_old) for x in results]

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
        info = {"stages": stages, "columns": list(trees["history"]), "curves": self._curves.names}
        info["doubts"] = list(self._doubts)
        self._noted_calls = self._calls
        return Snapshot(int(self._generations.sum()), trees | {"carry": self.carry}, info)

    def restore(self, arrays: Arrays, info: dict[str, Any], first: Carry, may_lack: bool) -> None:
        """Go to where a checkpoint is. What it `may_lack` is taken from the `first` carry."""
        self.carry, stages = first, [Stage(**stage) for stage in info.get("stages", ())]
        stages = [
            x._replace(generations=x.generations or x.evaluations // x.pop_size) for x in stages
        ]
        if isinstance(self.blocks, host_blocks.HostBlocks) and info.get("constraints"):
            self.carry = self.blocks.constrain(first, info["constraints"])
        if len(stages) > 1:
            self._begin(stages)
        carry = snapshot.from_arrays(arrays, "carry", self.carry._replace(latest=None), may_lack)
        # Only the result reads it, and checkpoints before version 4 have none.
        latest = snapshot.from_arrays(arrays, "carry.latest", self.carry.latest, may_lack=True)
        carry = carry._replace(latest=latest)
        columns = {name: arrays[f"history[{name!r}]"] for name in info["columns"]}
        rows = {name: x if self.is_stacked else x[:, None] for name, x in columns.items()}
        self._history = History(len(self.entries))
        self._curves.leave_alone(columns.keys() - info.get("curves", ()))
        self._history.write(np.zeros(len(self.entries), int), rows)
        self._is_dismissed = arrays.get("dismissed", self._is_dismissed).copy()
        self.adopt(self.blocks.place(carry))
        self._is_started = bool(self._generations.any())
        calls = info.get("calls", self._evaluations(self._generations))
        self._calls = np.array(calls, np.int64, ndmin=1)
        self._doubts = Doubts(*info.get("doubts", ()))
        self._closing = Closing(*info["closing"]) if info.get("closing") else None

    def doubt_old_values(self, is_edited: bool) -> None:
        """See to it that no value from before a change of the objective is reported.

        If the code `is_edited`, all remembered calls are dropped. A setting that has changed may be
        one that the values do not depend on, so they are dropped only where they would be reported:
        among elites, or as proof that a finite space is exhausted.
        """
        has_elites = self._num_elites() is not None
        self._doubts = self._doubts._replace(has_old_elites=has_elites)
        carry = self.carry._replace(latest=self._emptied(self.carry.latest))
        if self.is_expensive and (is_edited or has_elites or self._is_exhausted.any()):
            self.scoring.scorer.forget()
            self._doubts = self._doubts._replace(has_old_calls=True)
            carry = carry._replace(coverage=self._emptied(carry.coverage))
        self.adopt(carry)

    def calls_missing_for_retest(self) -> int:
        """Return by how much `max_calls` is too small to score old elites again."""
        if not self._doubts.has_old_elites or self.options.max_calls is None:
            return 0
        left = self.options.max_calls - self._calls_before_closing()
        return max(self.cost.full + self._retest_calls() - left, 0)

    def rescore(self, since: str) -> None:
        """Score the incumbents again, as they were last scored, and keep values that have moved."""
        self._doubt_memory()
        last = self._last_validated.tolist()
        validated = [(x.seed, at) for x, at in zip(self.entries, last, strict=True)]
        now = rescored(self.carry.validation, self.blocks, self.scoring, validated, since)
        if now is not self.carry.validation:
            unseen = self._emptied(self.carry.coverage)
            self.adopt(self.carry._replace(validation=now, coverage=unseen))
            self.doubt_old_values(is_edited=False)

    @property
    def _has_old_defaults(self) -> bool:
        return self.options.inherited.get("defaults", migration.DEFAULTS) < 5

    def _new_schedule(self) -> Schedule:
        given = 0 if self.given[0] is None else len(self.given[0])
        schedule = Schedule.of(self.options, self.entries_as_given[0].strategy, self.task, given)
        return Schedule(schedule.every, schedule.repeats) if self._has_old_defaults else schedule

    def _emptied(self, tree: Any) -> Any:
        return self.blocks.place(jax.tree.map(np.zeros_like, tree))

    def _num_elites(self) -> int | None:
        """Return the most elites that a run has, or None if the strategy keeps none."""
        with self.blocks.precision():
            states = self.blocks.split(self.carry.state)
            archives = [self.strategy.elite_candidates(state) for state in states]
        return max((len(x[0]) for x in archives if x is not None), default=None)

    def _retests_elites(self) -> bool:
        """Whether the elites' scores may not hold: by luck, or for other stats or other code."""
        if self.task.stochastic:
            return self.strategy.traits().validates_elites
        return self._doubts.has_old_elites or bool(jax.tree.leaves(self.carry.stats))

    def _retest_calls(self) -> int:
        if self.options.max_calls is None or not self._retests_elites():
            return 0
        count = self._num_elites() or 0
        return elites.reserved_calls(count, self.task.stochastic, self.options.max_calls)

    def _calls_before_closing(self) -> int:
        """Return the calls made, less those that ending the run once more would not make again."""
        is_repeated = self._closing and self._closing.max_calls == self.options.max_calls
        return self._closing.calls if self._closing and is_repeated else self.calls

    def _count(self, calls: Any) -> None:
        """Add the calls of a compiled program."""
        if not self.is_expensive:
            self._calls = self._calls + calls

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
                validate_every=np.int32(self.schedule.every),
                repeats=self.schedule.repeats,
                has_restarts=self.restarts is not None,
                max_kept=MAX_KEPT // len(self.entries),
            )
            for entry in self.entries
        ]

    def adopt(self, carry: Carry, is_validated: bool = False) -> None:
        """Take a new carry, and fetch what the host decides by."""
        stagnation = carry.stagnation
        numbers = carry.generation, carry.failed_in_a_row, carry.validation.numbers()
        others = (
            stagnation and stagnation.is_stalled,
            carry.coverage,
            curves.latest(carry.validation),
        )
        generations, failed, best, self._is_stalled, covered, self._latest = self.blocks.fetch(
            (*numbers, *others)
        )
        self._is_exhausted = covered.is_complete if covered else np.zeros(len(failed), bool)
        self.carry, self._generations = carry, generations.astype(np.int64)
        self._scores_nothing = failed >= blocks.MAX_FAILED
        self._has_failed = self._scores_nothing & (not self._stages[-1].is_drawn)
        is_current = is_validated or validation.is_up_to_date(
            self.task, generations, self.schedule.every
        )
        self._has_won = np.asarray(validation.is_at_target(best, self._target) & is_current)

    def _forgive_edges(self) -> None:
        """Go on with a search that converged on the edge of where values are finite.

        Rounding can leave all its members just beyond, though its winner is sound.
        """
        is_at_edge = np.zeros(len(self.entries), bool)
        for i, result in enumerate(self.so_far()):
            if self._has_failed[i] and np.isfinite(result.value).all():
                winner = self.task.genomes(result.solution.params, "The winner")
                members = self.task.layout.snap(self.task.inside(next_genomes(result, 16)))
                gap = np.abs(members - winner).max()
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
        self.adopt(carry)

    @property
    def _stage_start(self) -> int:
        return sum(stage.generations for stage in self._stages[:-1])

    @property
    def _last_validated(self) -> np.ndarray:
        every = self.schedule.every
        return np.maximum(self._generations // every * every, self._stage_start)

    def _evaluations(self, generations: Any) -> Any:
        if self.chooses_rows:
            return int(self.history()["evaluations"][-1:].sum())
        earlier = sum(stage.evaluations for stage in self._stages[:-1])
        return earlier + (generations - self._stage_start) * self.pop_size - self._unscored

    def _spent_stages(self) -> list[Stage]:
        *earlier, stage = self._stages
        spent = self.evaluations - sum(x.evaluations for x in earlier)
        age = self.generation - self._stage_start
        return [*earlier, stage._replace(evaluations=spent, generations=age)]

    def _begin(self, stages: list[Stage]) -> None:
        first, stage = self.entries[0].strategy, stages[-1]
        strategy = restarts.for_stage(first, stage)
        start = self.given[0], restarts.first_sigma(first), np.bool(stage.is_drawn)
        carry = self.blocks.restart(self.carry, strategy, np.int32(len(stages) - 1), *start)
        self.strategy, self._stages = strategy, stages
        self.adopt(carry)

    def _validate(self) -> None:
        if (is_due := self._generations % self.schedule.every != 0).any():
            self.adopt(self.blocks.validate(self.carry, Stream.VALIDATION, is_due), True)
            self._count(is_due * self.cost.full)
            self._curves.close(self._history, self._last_validated, self._generations, self._latest)

    def _results(self, reasons: Sequence[str | None], retests: Any) -> list[Result]:
        carry, history, scoring, results = self.carry, self.history(), self.scoring, []
        judged = self.blocks.fetch(
            (carry.validation._replace(shortlist=None), retests, carry.latest)
        )
        for i, (state, stats) in enumerate(self.blocks.split((carry.state, carry.stats))):
            best, retest, latest = jax.tree.map(lambda x, i=i: x[i], judged)
            incumbent = jax.tree.map(lambda x: x[0], best.incumbent)
            fitness, failures, excess = retest or (
                incumbent.fitness,
                best.failures,
                incumbent.violation,
            )
            has_winner = np.isfinite(fitness) & np.isfinite(incumbent.fitness)
            value = np.where(has_winner, self.task.flip(np.asarray(fitness, float)), np.nan)
            entry, generations = self.entries[i], int(self._generations[i])
            entry = entry if self.is_stacked else entry._replace(strategy=self.strategy)
            with self.blocks.precision():
                archive = entry.strategy.elites(state)
                cell = None if archive is None else entry.strategy.elite_cells(state, archive[1])
            columns = {name: x[:generations, i] for name, x in history.items()}
            state, stats = (state, stats) if self.is_stacked else self._for_caller((state, stats))
            results.append(
                Result(
                    **entry._asdict(),
                    solution=scoring.solution(incumbent.genome, incumbent.stats),
                    value=value if value.ndim else float(value),
                    failure_rate=int(failures)
                    / (self.schedule.repeats if self.task.stochastic else 1),
                    history=self._curves.ended(columns, value, is_final=bool(reasons[i])),
                    elites=None if archive is None else scoring.elites(*archive, cell, stats),
                    population=scoring.population(latest, stats) or self._earlier,
                    generations=generations,
                    evaluations=self._evaluations(generations),
                    calls=int(self._calls[i]) + scoring.on_host.calls,
                    violation=float(np.where(has_winner.all(), excess, np.nan))
                    if excess is not None
                    else 0.0,
                    _last_failure=scoring.scorer.last_failure,
                    _restarted=self.options.restarts
                    and (self.entries[i].strategy, self.options.restarts),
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


def _shapes(tree: Any) -> Any:
    return jax.tree.structure(tree), [leaf.shape for leaf in jax.tree.leaves(tree)]
