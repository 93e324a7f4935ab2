"""Ask and tell in the user's own terms."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from evojax_lab.core import checks, promotion
from evojax_lab.core.errors import warn
from evojax_lab.core.genome import Params
from evojax_lab.core.plan import Plan, require_searcher
from evojax_lab.core.process import uninterrupted
from evojax_lab.core.strategy import Strategy, Traits
from evojax_lab.core.trial import Trial
from evojax_lab.core.types import PyTree
from evojax_lab.engine import binding
from evojax_lab.engine.drivers.base import Entry, RunSettings
from evojax_lab.engine.drivers.step import StepDriver
from evojax_lab.engine.optimizer import added, files
from evojax_lab.engine.optimizer.search import Row, Search
from evojax_lab.engine.optimizer.trials import Ledger, LookUpScorer, Point, SearchSpace
from evojax_lab.engine.planner import Planner, task_of
from evojax_lab.engine.restarts import IPOP, Restarts, check_restarts
from evojax_lab.engine.runs.preparing import with_start
from evojax_lab.engine.schedule import NEVER, Means, Schedule
from evojax_lab.io.result import Result
from evojax_lab.io.storage import Path
from evojax_lab.problems.host.output import OutputReader

_MAX_TRIALS = 2**20  # in one call of `ask`
_VALIDATE_EVERY = 10
_PATIENCE = 20  # generations of known points alone, after which they are handed out again


@promotion.relaxed
class Optimizer:
    """Hands out trials and takes their results: in any order, late, twice or never.

    Its methods may be called from any thread.

    Args:
        strategy: the search algorithm, such as `CMAES()`; or a `Plan`, such as `Auto()`.
        x0, direction, bounds: as in `HostProblem`.
        seed, init, restarts: as in `evolve`.

    >>> optimizer = el.Optimizer(el.CMAES(), {"n": el.Integer(1, 9)}, direction="minimize")
    >>> for trial in optimizer.ask(9):
    ...     optimizer.tell(trial.id, abs(trial.params["n"] - 3))
    >>> optimizer.result.solution.params
    {'n': 3}
    """

    def __init__(
        self,
        strategy: Strategy | Plan,
        x0: PyTree,
        *,
        direction: str | tuple[str, ...],
        bounds: Any = None,
        seed: int = 0,
        init: Any = None,
        restarts: IPOP | None = None,
    ) -> None:
        require_searcher(strategy)
        check_restarts(restarts, strategy)
        entry = Entry(strategy, checks.count("seed", seed, minimum=0), {})
        traits = _traits(strategy)
        self._ledger = Ledger(SearchSpace(x0, direction, bounds), traits.behavior_size)
        self._search = Search(_new_driver(entry, self._ledger, init, restarts), self._ledger)
        self._pending: dict[int, Row] = {}  # by their trials' ids, until they are learnt from
        self._num_learnt = 0  # of the ledger's outcomes, which are in the order that they came
        self._idle = 0  # how many rows in a row were known points
        self._unsaid = dict(traits.warnings)
        self._lock = threading.RLock()
        self._result: Result | None = None

    def ask(self, n: int | None = None) -> list[Trial]:
        """Return `n` new trials, however many are pending.

        Args:
            n: how many. They are points that were not handed out before, as long as the search
                finds any. With None, it is one generation as the strategy proposes it. A default
                `pop_size` follows an `n` that is twice as large, or more.
        """
        count = None if n is None else checks.count("n", n, minimum=0, maximum=_MAX_TRIALS)
        with self._changing():
            search = self._search
            search.follow_batch(count or 0)
            trials = []
            for _ in range(search.num_wanted() if count is None else count):
                row, point = search.next_row() if count is None else self._new_row()
                trial = self._ledger.open(point)
                self._pending[trial.id] = row.of_trial(trial.id)
                trials.append(trial)
            search.position.burst += len(trials)
            return trials

    def tell(
        self, trial: Trial | int, value: Any, *, constraints: Any = None, behavior: Any = None
    ) -> None:
        """Give a trial's result. The same result again is ignored; an error changes nothing.

        Args:
            trial: one from `ask`, or its id.
            value: a number for each direction, or an `Evaluation`; None or NaN for a failure.
            constraints: a number or several, satisfied where all are at most 0.
            behavior: numbers for what it did, for novelty search and archives.

        Raises:
            ValueError: for an unknown id, for params that are not those that were handed out under
                that id, or for a result that differs from the trial's first.
        """
        with self._lock:
            ledger = self._ledger
            number = ledger.id_of(trial)
            ledger.require_unchanged(number, trial)
            outcome, reader = ledger.read(value, constraints, behavior)
            if ledger.is_repeated(number, outcome):
                return
            if reader is ledger.reader:
                ledger.outcomes[number] = outcome
            else:  # This is the first success.
                with self._changing():
                    self._adopt(reader)
                    ledger.outcomes[number] = outcome
            # Keeping Ctrl-C out takes longer than the rest of this method. So the search gets the
            # results together, once they can complete a generation or something else is asked.
            if self._search.may_learn_from(len(ledger.outcomes) - self._num_learnt):
                self._catch_up()

    def add(
        self, params: Params, value: Any, *, constraints: Any = None, behavior: Any = None
    ) -> Trial | list[Trial]:
        """Give the result of a point that was not asked for, or a table of such results.

        They inform the search, and compete for the winner. With one objective and no `init`, a
        table that comes before any trial also makes the search start at its best row.

        Args:
            params: any point in the space, in the shape of `x0`. Or a table of points: a
                DataFrame, a list of points, a dict of columns or an array of rows.
            value, constraints, behavior: as in `tell`. For a table, each has a row for each point.

        Returns:
            The new trial, or for a table a list of them.

        Raises:
            ValueError: for a point outside the space, or a result of the wrong form. It names the
                row and the column, and nothing is added.
        """
        is_table = added.is_table(self._ledger.space, params, value)
        read = added.read_table if is_table else added.read_point
        with self._changing():
            ledger = self._ledger
            genomes, outcomes, reader = read(ledger, params, value, constraints, behavior)
            self._search.require_genome_rows()
            if not outcomes:
                return []
            order = ledger.worst_first(outcomes, reader)
            if reader is not ledger.reader:
                self._require_behaviors(reader)
                if is_table:
                    self._start_at(genomes[order[-1]])
                self._adopt(reader)

            ids = [ledger.open(point).id for point in ledger.decode(genomes)]
            order = self._search.in_whole_generations(order)
            for i in order:
                row = self._search.foreign_row(genomes[i])
                ledger.outcomes[ids[i]] = outcomes[i]
                self._learn(row.of_trial(ids[i]), more_follow=i != order[-1])
            trials = list(map(ledger.trial, ids))
            return trials if is_table else trials[0]

    @property
    def result(self) -> Result:
        """The run so far. Its winner is the best trial told; until one is, its value is NaN."""
        with self._lock:
            self._catch_up()
            self._result = self._result or self._search.result()
            return self._result

    @property
    def trials(self) -> list[Trial]:
        """Every trial as it stands, by id. `pandas.DataFrame` takes the list."""
        with self._lock:
            return list(map(self._ledger.trial, range(len(self._ledger.points))))

    def save(self, path: Path) -> None:
        """Write one file, with the pending trials. It appears whole or not at all.

        Raises:
            FileExistsError: if the file holds trials or results that this optimizer lacks.
        """
        with self._lock:
            self._catch_up()
            files.write(path, self._search, self._ledger, list(self._pending.values()), self._idle)

    @classmethod
    def load(
        cls, path: Path, *, strategy: Strategy | Plan | None = None, like: PyTree = None
    ) -> Self:
        """Return the optimizer that was saved. It goes on as that would have.

        Args:
            path: the file that `save` wrote.
            strategy: the one that it was made with, if that has a class or a function of your own.
            like: its `x0`, if that has options or containers that a file cannot hold.
        """
        file = files.OptimizerFile(path)
        optimizer = cls.__new__(cls)
        Optimizer.__init__(optimizer, **file.arguments(strategy, like))
        pending, optimizer._idle = file.restore(optimizer._search, optimizer._ledger)
        optimizer._pending = {row.trial: row for row in pending}
        optimizer._num_learnt = len(optimizer._ledger.outcomes)
        return optimizer

    def __repr__(self) -> str:
        name = type(self._search.driver.settings.entries[0].strategy).__name__
        count = len(self._ledger.points)
        return f"Optimizer({name}, trials={count}, pending={count - len(self._ledger.outcomes)})"

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Keep other threads and Ctrl-C out, so that nobody sees a change that is half made."""
        with self._lock, uninterrupted():
            self._result = None
            self._learn_outcomes()
            yield

    def _catch_up(self) -> None:
        if len(self._ledger.outcomes) > self._num_learnt:
            with uninterrupted():
                self._result = None
                self._learn_outcomes()

    def _learn_outcomes(self) -> None:
        """Give the search the results that it has not got yet, in the order that they came."""
        outcomes = self._ledger.outcomes
        newest_first = list(itertools.islice(reversed(outcomes), len(outcomes) - self._num_learnt))
        for number in reversed(newest_first):
            self._search.follow_pace(number)
            self._learn(self._pending.pop(number))

    def _start_at(self, genome: np.ndarray) -> None:
        """Begin at a table's best row, if nothing else has decided where the search begins.

        A strategy moves only a step in each generation, and not at all for less than a generation.
        """
        ledger = self._ledger
        driver = self._search.driver
        settings = driver.settings
        if ledger.points or settings.given is not None or driver.problem.value_shape:
            return
        init = ledger.space.points.params(genome[None])
        driver = _new_driver(settings.entries[0], ledger, init, settings.restarts)
        self._search = Search(driver, ledger)

    def _require_behaviors(self, reader: OutputReader) -> None:
        strategy = self._search.driver.strategies[0]
        if strategy.traits().needs_behavior and not reader.behavior_size:
            raise ValueError(f"{type(strategy).__name__} needs behaviours. Pass behavior= to tell.")

    def _adopt(self, reader: OutputReader) -> None:
        """Take the form of the first success as that of all results."""
        self._require_behaviors(reader)
        self._search.make_slots(reader.num_constraints or 0, reader.behavior_size)
        self._ledger.reader = reader

    def _learn(self, row: Row, more_follow: bool = False) -> None:
        self._num_learnt += 1
        self._ledger.settle(row.trial)
        self._search.add(row, more_follow)
        for name in list(self._unsaid):
            state = self._search.state
            if state.history.has_any(name, state.generation - 1, state.generation):
                warn(self._unsaid.pop(name))

    def _new_row(self) -> tuple[Row, Point]:
        """Return a row whose point is new. Those on the way get the results that are known."""
        search = self._search
        while True:
            row, point = search.next_row()
            known = self._ledger.find(point)
            if known is None:
                self._idle = 0
                return row, point
            if self._ledger.has_all_points() or self._idle >= _PATIENCE * search.pop_size:
                return row, point
            self._idle += 1
            if known not in self._pending:
                search.add(row.of_trial(known))


def _traits(strategy: Strategy | Plan) -> Traits:
    return Traits() if isinstance(strategy, Plan) else strategy.traits()


def _new_driver(entry: Entry, ledger: Ledger, init: Any, restarts: IPOP | None) -> StepDriver:
    strategy = entry.strategy
    traits = _traits(strategy)
    # Until the first success tells a behaviour's length, any will do.
    scorer = LookUpScorer(ledger, (traits.behavior_size or 1) if traits.needs_behavior else None)
    # Among several processes, each has an optimizer of its own.
    problem = binding.bind(ledger.space, jax.local_devices()[:1], scorer=scorer)
    problem, given = with_start(problem, init)

    planner = None
    plan = strategy if restarts is None else Restarts(strategy, restarts)
    if isinstance(plan, Plan):
        planner = Planner(plan, task_of(problem, Means(), given, entry.seed, is_in_order=False))
        strategy = planner.first.strategy
    binding.require_fit(strategy, problem)

    # A validation can only look up what was told, which shows nothing new for one objective. For
    # several, it gives the history the value of the recommended member.
    validate_every = _VALIDATE_EVERY if problem.value_shape else NEVER
    schedule = Schedule(validate_every, repeats=1)
    settings = RunSettings([entry], schedule, given, restarts=restarts, planner=planner)
    return StepDriver(problem, settings, keeps_noise=True)
