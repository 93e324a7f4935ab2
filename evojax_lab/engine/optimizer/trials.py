"""The trials of an `Optimizer`: what was handed out, and what came back."""

import copy
import functools
import itertools
import math
import numbers
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from evojax_lab.core.bounds import check_inside
from evojax_lab.core.genome import Layout, Params
from evojax_lab.core.problem import Problem, signs, value_shape
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.core.trial import LazyTrials, Trial
from evojax_lab.core.types import PyTree
from evojax_lab.core.variables.nesting import is_same
from evojax_lab.problems.function import checked_start
from evojax_lab.problems.host.output import BadOutput, Output, OutputReader
from evojax_lab.problems.host.points import Points

# What was told of a trial: its output, or None for a failure.
Outcome = Output | None


class SearchSpace(Problem):
    """All that an `Optimizer` knows of its problem. The user does the scoring."""

    stochastic = False

    def __init__(self, x0: PyTree, direction: str | tuple[str, ...], bounds: Any) -> None:
        self.x0, self.bounds = checked_start(x0, direction, bounds)
        self.direction = direction
        # JAX sorts a dict's keys, but a row without names follows the order that the user wrote.
        has_names = isinstance(x0, dict) and all(isinstance(key, str) for key in x0)
        self.names: list[str] | None = list(x0) if has_names else None
        self.points = Points(Layout.on_host(x0), self.bounds)

    def init(self, key: Array) -> Params:
        return self.x0


class Point(NamedTuple):
    """A genome, decoded together with the others of its batch, as that is far quicker."""

    genome: np.ndarray  # so written that equal points are equal
    batch: Callable[[int], Params]  # gives a copy of the params in a row of the batch
    row: int


class Ledger:
    """All trials, by their ids.

    Attributes:
        reader: turns what is told into an outcome, once it has learnt their form.
        points: each trial's.
        outcomes: those of the trials that have been told. One assignment adds a result, so
            Ctrl-C cannot leave one half told.
    """

    def __init__(self, space: SearchSpace, behavior_size: int | None) -> None:
        self.space = space
        self.reader = OutputReader(value_shape(space.direction), behavior_size, "tell needs")
        self.points: list[Point] = []
        self.outcomes: dict[int, Outcome] = {}
        self._layout = space.points.layout
        # A user may write to the params of any `Trial`, so `tell` compares them with the point.
        self._handed_out: dict[int, Trial] = {}  # what `open` gave, until it is settled
        self._shown: dict[int, Trial] = {}  # what `trial` gave last
        # These two know only the results that have been settled.
        self._by_point: dict[bytes, int] = {}
        self._told_points: set[bytes] = set()

    @property
    def has_success(self) -> bool:
        return self.reader.num_constraints is not None

    def evaluation(self, ids: Sequence[int | None]) -> Evaluation:
        """Return the results of trials, with NaN for any that has none."""
        blank = (np.nan,) * (self.reader.width + (self.reader.num_constraints or 0))
        outcomes = [None if i is None else self.outcomes.get(i) for i in ids]
        rows = np.array([blank if x is None else x for x in outcomes])
        return self.reader.split(rows, self.reader.metrics_of(outcomes))

    # Points

    def decode(self, genomes: np.ndarray) -> list[Point]:
        canonical = self.space.points.canonical(genomes)
        batch = self._layout.members_of(self._layout.unflatten(canonical))
        return [Point(genome, batch, row) for row, genome in enumerate(canonical)]

    def genome_of(self, params: Params) -> np.ndarray:
        """Return the genome of one point that a user gives, if that lies in the space."""
        genomes = self.genomes_of(params)
        if len(genomes) != 1:
            raise ValueError(
                f"params has {len(genomes)} points, but there is one result. Give a value for each."
            )
        return genomes[0]

    def genomes_of(self, params: Params) -> np.ndarray:
        """As `genome_of`, for a stack of points."""
        genomes = self._layout.read(params, "params")
        if self.space.points.box is not None:
            check_inside("params", genomes, *self.space.points.box, self._layout)
        return genomes

    def find(self, point: Point) -> int | None:
        """Return the id of a trial of that point: one that is complete, if any is."""
        return self._by_point.get(point.genome.tobytes())

    def has_all_points(self, *, told: bool = False) -> bool:
        """Whether each point of a finite space has been handed out, or even `told`."""
        variables = self._layout.variables
        seen = self._told_points if told else self._by_point
        return variables is not None and len(seen) >= variables.count

    # Trials

    def enter(self, point: Point) -> int:
        """Add a trial whose outcome is known already, and return its id."""
        number = len(self.points)
        self.points.append(point)
        self._by_point.setdefault(point.genome.tobytes(), number)
        return number

    def open(self, point: Point) -> Trial:
        """Add a trial, and return the user's copy of it."""
        number = self.enter(point)
        trial = self._handed_out[number] = Trial(number, self._params_of(number))
        return trial

    def settle(self, number: int) -> None:
        """Enter a trial's outcome under its point too."""
        point = self.points[number].genome.tobytes()
        self._told_points.add(point)
        if self.outcomes[number] is not None:
            self._by_point[point] = number
        self._handed_out.pop(number, None)

    def trial(self, number: int) -> Trial:
        """Return a trial as it stands."""
        shown = self._shown.get(number)
        if shown is None or (shown.state == "pending" and number in self.outcomes):
            shown = self._shown[number] = self._new_trial(number)
        return shown

    def told_trials(self) -> LazyTrials:
        """Return the trials that have a result now, by id."""
        count = len(self.outcomes)

        @functools.cache
        def ids() -> list[int]:
            return sorted(itertools.islice(self.outcomes, count))  # Later results come after.

        return LazyTrials(count, lambda rows: list(map(self._new_trial, ids()[rows])))

    def id_of(self, trial: Any) -> int:
        """Return the id that a user means by a trial or a number."""
        number = trial.id if isinstance(trial, Trial) else trial
        is_whole = type(number) is int or (
            isinstance(number, numbers.Real) and not isinstance(number, bool) and number % 1 == 0
        )
        if not is_whole or not 0 <= number < len(self.points):
            known = f"those from 0 to {len(self.points) - 1}" if self.points else "none"
            raise ValueError(
                f"Unknown trial id {number!r}: this optimizer has handed out {known}. Tell a trial "
                "from ask, or its id. If it was loaded, the trial may be newer than its file."
            )
        return int(number)

    def require_unchanged(self, number: int, trial: object) -> None:
        """Refuse a result that may belong to other params than those of the trial of that id."""
        if isinstance(trial, Trial):
            copies = [trial]
        elif number in self.outcomes:
            return
        else:
            copies = [self._handed_out[number], *filter(None, [self._shown.get(number)])]
        true_params = self._params_of(number)
        for held in copies:
            if change := _first_change(true_params, held.params):
                raise ValueError(
                    f"Trial {number} was handed out with params{change}. Either they were edited, "
                    "or the trial is newer than the file that this optimizer was loaded from. If "
                    "the result is for these params, call add(trial.params, value). If your code "
                    "only used them as scratch space, give it a copy; and tell this result as "
                    f"tell(optimizer.trials[{number}], value)."
                )

    def read(
        self, value: object, constraints: Any, behavior: Any, reader: OutputReader | None = None
    ) -> tuple[Outcome, OutputReader]:
        """Return a result's outcome, and the reader that has learnt its form. Nothing changes.

        For a row of a table, `reader` is what this gave for the row before.
        """
        before = reader or self.reader
        has_success = before.num_constraints is not None
        output = value
        if isinstance(value, Evaluation):
            behavior = value.behavior if behavior is None else behavior
            output = value._replace(behavior=behavior)
            value = value.value
        elif behavior is not None or before.behavior_size:
            output = Evaluation(value, behavior)
        if value is None:
            return None, before

        reader = before if has_success else copy.copy(before)
        if behavior is not None and not reader.behavior_size:
            if has_success:
                raise BadOutput("Earlier trials had no behavior. Tell one for all, or for none.")
            reader.behavior_size = np.size(behavior)
        outcome = reader.read(output, constraints)
        return (outcome, reader) if reader.is_success(outcome) else (None, before)

    def worst_first(self, outcomes: Sequence[Outcome], reader: OutputReader) -> list[int]:
        """Return their indices: the failures, the infeasible, and then the others by value.

        Several objectives have no order, so there the feasible stay as they came.
        """
        sign = signs(self.space.direction)[0] if reader.num_values == 1 else 0

        def rank(i: int) -> tuple[float, float]:
            outcome = outcomes[i]
            if outcome is None:
                return -math.inf, 0
            violation = sum(max(x, 0) for x in outcome[reader.width :])
            return -violation, sign * outcome[0]

        return sorted(range(len(outcomes)), key=rank)

    def is_repeated(self, number: int, outcome: Outcome) -> bool:
        """Whether the trial has this outcome already. If it has another, that is an error."""
        if number not in self.outcomes:
            return False
        old = self.outcomes[number]
        if old is None or outcome is None:
            is_same_outcome = old is outcome
        else:
            is_same_outcome = np.array_equal(old, outcome, equal_nan=True)
        if is_same_outcome:
            return True
        was = "a failure" if old is None else f"the value {self.trial(number).value}"
        raise ValueError(
            f"Trial {number} was told {was} before, and this result differs. The first one stands. "
            "To retry a job that fails, tell nothing until it has succeeded or you give up."
        )

    def _params_of(self, number: int) -> Params:
        point = self.points[number]
        return point.batch(point.row)

    def _new_trial(self, number: int) -> Trial:
        params = self._params_of(number)
        if number not in self.outcomes:
            return Trial(number, params)
        return self.reader.as_trial(number, params, self.outcomes[number])


class LookUpScorer(Scorer):
    """Gives what was told of a point, or else NaN. The engine's validation asks it."""

    uses_key = False

    def __init__(self, ledger: Ledger, behavior_size: int | None) -> None:
        self._ledger = ledger
        self.behavior_size = behavior_size

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        ledger = self._ledger
        return ledger.evaluation([ledger.find(x) for x in ledger.decode(members.genomes())])

    def params(self, members: Members) -> Params:
        return self._ledger.space.points.params(members.genomes())

    def list_calls(self) -> Sequence[Trial]:
        return self._ledger.told_trials()


def _first_change(old: object, new: object, path: str = "") -> str:
    """Say where `new` has another value than `old`, if it has.

    Entries that were popped from a dict or added to it are no change, and neither is a trip through
    JSON or pickle.
    """
    if type(old) is type(new) is np.ndarray and _are_same_bits(old, new):
        return ""
    if isinstance(old, dict) and isinstance(new, dict):
        pairs = [(f"[{key!r}]", old[key], new[key]) for key in old if key in new]
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        pairs = [(f"[{i}]", *pair) for i, pair in enumerate(zip(old, new, strict=True))]
    elif is_same(old, new, strictly=False):
        return ""
    elif type(old) is type(new) and not jax.tree_util.all_leaves([old]):
        return _first_change(jax.tree.leaves(old), jax.tree.leaves(new), path)
    elif type(old) is type(new) and type(old).__eq__ is object.__eq__ and not callable(old):
        return ""  # A copy of such an option equals nothing, so a change cannot be told.
    else:
        return f"{path} = {reprlib.repr(old)}, but now has {reprlib.repr(new)}"
    changes = (_first_change(a, b, path + step) for step, a, b in pairs)
    return next(filter(None, changes), "")


def _are_same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.tobytes() == b.tobytes()
