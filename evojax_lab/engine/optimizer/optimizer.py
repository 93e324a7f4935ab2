"""Ask and tell in the user's own terms."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from evojax_lab.core import checks, promotion
from evojax_lab.core.errors import warn
from evojax_lab.core.genome import Params
from evojax_lab.core.process import uninterrupted
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.evolve import default_options
from evojax_lab.engine.optimizer import files
from evojax_lab.engine.optimizer.search import Row, Search
from evojax_lab.engine.optimizer.trials import ToldProblem, Trial
from evojax_lab.engine.options import Options
from evojax_lab.engine.restarts import IPOP, check_restarts
from evojax_lab.engine.runs.run import Entry
from evojax_lab.io import migration
from evojax_lab.io.result import Result
from evojax_lab.io.storage import Path
from evojax_lab.problems.host.output import Outputs

_MAX_TRIALS = 2**20  # in one call of `ask`
_PATIENCE = 20  # generations of known points alone, after which they are handed out again


@promotion.relaxed
class Optimizer:
    """Hands out trials and takes their results: in any order, late, twice or never.

    Its methods may be called from any thread.

    Args:
        strategy: the search algorithm, such as `CMAES()`.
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
        strategy: Strategy,
        x0: Any,
        *,
        direction: str | tuple[str, ...],
        bounds: Any = None,
        seed: int = 0,
        init: Any = None,
        restarts: IPOP | None = None,
    ) -> None:
        self._begin(strategy, x0, direction, bounds, seed, init, restarts, migration.DEFAULTS)

    def _begin(
        self,
        strategy: Strategy,
        x0: Any,
        direction: str | tuple[str, ...],
        bounds: Any,
        seed: int,
        init: Any,
        restarts: IPOP | None,
        defaults: int,
    ) -> None:
        """`defaults` is the version under which the search began, which shapes its state."""
        checks.instance("strategy", strategy, Strategy, "CMAES()")
        check_restarts(restarts, strategy)
        entry = Entry(strategy, checks.count("seed", seed, minimum=0), {})
        traits = strategy.traits()
        # The budget is never read. Among several processes, each has an optimizer of its own.
        settings = default_options()
        settings.update(
            generations=1, init=init, restarts=restarts, devices=jax.local_devices()[:1]
        )
        options = Options(**settings, inherited={"defaults": defaults})
        problem = ToldProblem(x0, direction, bounds, traits.behavior_size)
        # Until the first result tells the length of a behaviour, any will do.
        size = (traits.behavior_size or 1) if traits.needs_behavior else None
        self._search = Search(entry, problem, options, size)
        self._ledger = problem.ledger
        self._pending: dict[int, Row] = {}
        self._idle = 0  # rows in a row that were known
        self._unsaid, self._lock = dict(traits.warnings), threading.RLock()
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
                row = search.next_row() if count is None else self._new_row()
                trials.append(trial := self._ledger.open(row.genome))
                self._pending[trial.id] = row._replace(trial=trial.id)
            search.progress.burst += len(trials)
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
        with self._changing():
            ledger = self._ledger
            number = ledger.id_of(trial)
            ledger.require_unchanged(number, trial)
            output, reader = ledger.read(value, constraints, behavior)
            if not ledger.is_repeated(number, output):
                self._prepare_for(output, reader)
                ledger.close(number, output)
                self._search.follow_pace(number)
                self._learn(self._pending.pop(number))

    def add(
        self, params: Params, value: Any, *, constraints: Any = None, behavior: Any = None
    ) -> Trial:
        """Give the result of a point that was not asked for, and return it as a new trial.

        It informs the search, and competes for the winner.

        Args:
            params: any point in the space, in the shape of `x0`.
            value, constraints, behavior: as in `tell`.
        """
        with self._changing():
            ledger = self._ledger
            genome = ledger.genome_of(params)
            output, reader = ledger.read(value, constraints, behavior)
            self._search.require_genome_rows()
            self._prepare_for(output, reader)
            number = ledger.open(genome).id
            ledger.close(number, output)
            self._learn(self._search.foreign_row(genome, number))
            return ledger.trials[number]

    @property
    def result(self) -> Result:
        """The run so far. Its winner is the best trial told; until one is, its value is NaN."""
        with self._lock:
            self._result = self._result or self._search.result()
            return self._result

    @property
    def trials(self) -> list[Trial]:
        """Every trial as it stands, by id. `pandas.DataFrame` takes the list."""
        with self._lock:
            return list(self._ledger.trials)

    def save(self, path: Path) -> None:
        """Write one file, with the pending trials. It appears whole or not at all.

        Raises:
            FileExistsError: if the file holds trials or results that this optimizer lacks.
        """
        with self._lock:
            files.write(path, self._search, list(self._pending.values()), self._idle)

    @classmethod
    def load(cls, path: Path, *, strategy: Strategy | None = None, like: Any = None) -> Self:
        """Return the optimizer that was saved. It goes on as that would have.

        Args:
            path: the file that `save` wrote.
            strategy: the one that it was made with, if that has a class or a function of your own.
            like: its `x0`, if that has options or containers that a file cannot hold.
        """
        saved = files.Saved(path)
        optimizer = cls.__new__(cls)
        optimizer._begin(**saved.arguments(strategy, like))
        pending, optimizer._idle = saved.restore(optimizer._search)
        optimizer._pending = {row.trial: row for row in pending}
        return optimizer

    def __repr__(self) -> str:
        name, count = type(self._search.run.strategy).__name__, len(self._ledger.trials)
        return f"Optimizer({name}, trials={count}, pending={len(self._pending)})"

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Keep other threads and Ctrl-C out, so that nobody sees a change that is half made."""
        with self._lock, uninterrupted():
            self._result = None
            yield

    def _prepare_for(self, output: np.ndarray | None, reader: Outputs) -> None:
        """Let the first success shape the search, as it tells of behaviours and constraints."""
        search = self._search
        if output is not None and not self._ledger.outputs:
            if search.run.strategy.traits().needs_behavior and not reader.behavior_size:
                name = type(search.run.strategy).__name__
                raise ValueError(f"{name} needs behaviours. Pass behavior= to tell.")
            search.shape(reader.behavior_size, reader.num_constraints or 0)
        self._ledger.reader = reader

    def _learn(self, row: Row) -> None:
        search = self._search
        search.add(row)
        history = search.run.history()
        for name in [x for x in self._unsaid if np.any(history.get(x, [0])[-1:])]:
            warn(self._unsaid.pop(name))

    def _new_row(self) -> Row:
        """Return a row whose point is new. Those on the way get the results that are known."""
        search, ledger = self._search, self._ledger
        while (known := ledger.find((row := search.next_row()).genome)) is not None:
            if ledger.has_all_points() or self._idle >= _PATIENCE * search.run.pop_size:
                return row
            self._idle += 1
            if known not in self._pending:
                search.add(row._replace(trial=known))
        self._idle = 0
        return row
