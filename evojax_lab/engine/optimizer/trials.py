"""The trials of an `Optimizer`: what was handed out, and what came back."""

import copy
import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array

from evojax_lab.core.genome import Params
from evojax_lab.core.problem import value_shape
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.core.variables.keys import is_same
from evojax_lab.problems.host.output import BadOutput, Outputs
from evojax_lab.problems.host.problem import HostProblem, HostScorer


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """A candidate that an `Optimizer` has handed out, as it stood when you got this record.

    Attributes:
        id: its number, from 0.
        params: in the shape of `x0` and inside the bounds, as a `HostProblem`'s function gets them.
        state: `"pending"`, `"complete"` or `"failed"`.
        value, constraints, behavior: what was told, if it is complete.

    >>> el.Optimizer(el.CMAES(), el.Integer(4, 4), direction="minimize").ask(1)
    [Trial(id=0, params=4, state='pending', value=None, constraints=None, behavior=None)]
    """

    id: int
    params: Params
    state: str = "pending"
    value: Any = None
    constraints: np.ndarray | None = None
    behavior: np.ndarray | None = None

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Trial) and is_same(vars(self), vars(other), strictly=False)

    def __hash__(self) -> int:
        return self.id


class Ledger(Scorer):
    """All trials, by their ids. As a scorer, it gives what was told of a point, or else NaN.

    Attributes:
        points: each trial's genome, so written that equal points are equal.
        outputs: the row that `reader` made of each complete trial's result.
    """

    def __init__(self, problem: HostProblem, behavior_size: int | None) -> None:
        self._host, self._layout = HostScorer(problem), problem._layout
        self.reader = Outputs(value_shape(problem.direction), behavior_size, "tell needs")
        self.trials: list[Trial] = []
        self.points: list[np.ndarray] = []
        self.outputs: dict[int, np.ndarray] = {}
        self.num_told = 0
        self._by_point: dict[bytes, int] = {}
        self._told_points: set[bytes] = set()

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        return self.evaluation([self.find(genome) for genome in members.genomes()])

    def params(self, members: Members) -> Params:
        return self._host.params(members)

    def has_all_points(self, *, told: bool = False) -> bool:
        """Whether each point of a finite space has been handed out, or even `told`."""
        variables, seen = self._layout.variables, self._told_points if told else self._by_point
        return variables is not None and len(seen) >= variables.count

    def find(self, genome: np.ndarray) -> int | None:
        """Return the id of a trial of that point: one that is complete, if any is."""
        return self._by_point.get(self._host.points(genome).tobytes())

    def evaluation(self, ids: Sequence[int | None]) -> Evaluation:
        """Return the results of trials, with NaN for any that has none."""
        rows = np.full((len(ids), self.reader.width + (self.reader.num_constraints or 0)), np.nan)
        for row, number in zip(rows, ids, strict=True):
            row[:] = np.nan if number is None else self.outputs.get(number, np.nan)
        return self.reader.split(rows)

    def open(self, genome: np.ndarray) -> Trial:
        """Add a trial. The params that are returned are a copy, which the user may change."""
        point, number = self._host.points(genome), len(self.trials)
        stacked = self._layout.unflatten(point[None])
        kept, given = (Trial(number, self._layout.member(stacked, 0)) for _ in range(2))
        self.trials.append(kept)
        self.points.append(point)
        self._by_point.setdefault(point.tobytes(), number)
        return given

    def id_of(self, trial: Any) -> int:
        number = trial.id if isinstance(trial, Trial) else trial
        is_number = isinstance(number, numbers.Real) and not isinstance(number, bool)
        if not is_number or not 0 <= number < len(self.trials) or number % 1:
            known = f"those from 0 to {len(self.trials) - 1}" if self.trials else "none"
            raise ValueError(
                f"Unknown trial id {number!r}: this optimizer has handed out {known}. Tell a trial "
                "from ask, or its id. If it was loaded, the trial may be newer than its file."
            )
        return int(number)

    def read(
        self, value: Any, constraints: Any, behavior: Any
    ) -> tuple[np.ndarray | None, Outputs]:
        """Return a result's row, or None for a failure, and the reader that has learnt its form."""
        reader, given = copy.copy(self.reader), Evaluation(value, behavior)
        if isinstance(value, Evaluation):
            given = value if behavior is None else value._replace(behavior=behavior)
        if given.value is None:
            return None, self.reader
        if given.behavior is not None and not reader.behavior_size:
            if self.outputs:
                raise BadOutput("Earlier trials had no behavior. Tell one for all, or for none.")
            reader.behavior_size = np.size(given.behavior)
        row = reader.read(given, () if constraints is None else constraints)
        return (row, reader) if reader.is_success(row) else (None, self.reader)

    def is_repeated(self, number: int, row: np.ndarray | None) -> bool:
        """Whether the trial has this result already. If it has another, that is an error."""
        trial, old = self.trials[number], self.outputs.get(number)
        if trial.state == "pending":
            return False
        if old is row if old is None or row is None else np.array_equal(old, row, equal_nan=True):
            return True
        was = "a failure" if old is None else f"the value {trial.value}"
        raise ValueError(
            f"Trial {number} was told {was} before, and this result differs. The first one stands. "
            "To retry a job that fails, tell nothing until it has succeeded or you give up."
        )

    def close(self, number: int, row: np.ndarray | None) -> None:
        fields: dict[str, Any] = {"state": "failed"}
        if row is not None:
            self.outputs[number], self._by_point[self.points[number].tobytes()] = row, number
            told = self.reader.split(row.copy())
            fields = {"state": "complete", "behavior": told.behavior}
            fields["value"] = told.value if told.value.ndim else float(told.value)
            fields["constraints"] = told.constraints
        self.trials[number] = dataclasses.replace(self.trials[number], **fields)
        self._told_points.add(self.points[number].tobytes())
        self.num_told += 1


class ToldProblem(HostProblem):
    """A problem with no function: its values are those in its `ledger`."""

    def __init__(self, x0: Any, direction: Any, bounds: Any, behavior_size: int | None) -> None:
        super().__init__(len, x0, direction=direction, bounds=bounds)
        self.ledger = Ledger(self, behavior_size)

    def scorer(self) -> Scorer:
        return self.ledger
