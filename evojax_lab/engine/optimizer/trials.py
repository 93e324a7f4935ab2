"""The trials of an `Optimizer`: what was handed out, and what came back."""

import copy
import dataclasses
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.core.bounds import box_of, check_inside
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
        params: in the shape of `x0` and inside the bounds, in the types that a `HostProblem`'s
            function gets. `tell` refuses a trial whose values were changed.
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
        self._box = box_of(problem.bounds, self._layout)
        self.reader = Outputs(value_shape(problem.direction), behavior_size, "tell needs")
        self.trials: list[Trial] = []
        self.points: list[np.ndarray] = []
        self.outputs: dict[int, np.ndarray] = {}
        self.num_told = 0
        self._handed_out: dict[int, Trial] = {}  # the user's own copies of the pending trials
        self._decoded: dict[int, Params] = {}  # their params, stacked, from which copies are made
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
        """Add a trial. The params that are returned are a copy."""
        point, number = self._host.points(genome), len(self.trials)
        stacked = self._layout.unflatten(point[None])
        kept, given = (Trial(number, self._layout.member(stacked, 0)) for _ in range(2))
        self.trials.append(kept)
        self._handed_out[number] = given
        self._decoded[number] = stacked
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

    def genome_of(self, params: Params) -> np.ndarray:
        """Return the genome of one point that a user gives, if that lies in the space."""
        layout = self._layout
        genomes = layout.read(params, "params")
        if len(genomes) != 1:
            raise ValueError(f"params must be one point, got {len(genomes)}. Add each on its own.")
        if self._box is not None:
            check_inside("params", genomes, *self._box, layout)
        return genomes[0]

    def require_unchanged(self, number: int, trial: Any) -> None:
        """Refuse a result that may belong to other params than those of the trial of that id."""
        if isinstance(trial, Trial):
            held = [trial]
        elif number in self._handed_out:
            held = [self._handed_out[number], self.trials[number]]
        else:
            return
        true_params = self._params_of(number)
        for copy_ in held:
            if change := _first_change(true_params, copy_.params):
                raise ValueError(
                    f"Trial {number} was handed out with params{change}. Either they were edited, "
                    "or the trial is newer than the file that this optimizer was loaded from. If "
                    "the result is for these params, call add(trial.params, value). If your code "
                    "only used them as scratch space, give it a copy; and tell this result as "
                    f"tell(optimizer.trials[{number}], value)."
                )

    def _params_of(self, number: int) -> Params:
        stacked = self._decoded.get(number)
        if stacked is None:
            stacked = self._layout.unflatten(self.points[number][None])
        return self._layout.member(stacked, 0)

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
        self.trials[number] = Trial(number, self._params_of(number), **fields)
        del self._handed_out[number], self._decoded[number]
        self._told_points.add(self.points[number].tobytes())
        self.num_told += 1


def _first_change(old: Any, new: Any, path: str = "") -> str:
    """Say where `new` has another value than `old`, if it has.

    Entries that were popped from a dict or added to it are no change, and neither is a trip through
    JSON or pickle.
    """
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


class ToldProblem(HostProblem):
    """A problem with no function: its values are those in its `ledger`."""

    def __init__(self, x0: Any, direction: Any, bounds: Any, behavior_size: int | None) -> None:
        super().__init__(len, x0, direction=direction, bounds=bounds)
        self.ledger = Ledger(self, behavior_size)

    def scorer(self) -> Scorer:
        return self.ledger
