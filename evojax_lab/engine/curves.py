"""The columns of a learning curve: the winner's `"value"` so far, and the search's `"steps"`.

A validation scores the previous winner too, on keys that did not choose it. That number belongs to
the generations in which that one was the winner, so it is written back into them.
"""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.engine.task import Task
from evojax_lab.engine.validation import Validation
from evojax_lab.io.history import History

Columns = dict[str, np.ndarray]

_LATEST, _STEPS = "curves/latest", "curves/steps"


def latest(validation: Validation) -> Array:
    """Return the newest fitness of a winner that no luck has entered."""
    return validation.incumbent.fitness if validation.shortlist is None else validation.retest[0]


def logged(before: Validation, steps: Array | None) -> dict[str, Array]:
    """Return what a generation logs for the curves."""
    if steps is None:
        return {_LATEST: latest(before)}
    # The sum wraps around, and a float's says how often, where there is no int64.
    turns = (steps.astype(jnp.float32).sum() - (wrapped := steps.sum(dtype=jnp.uint32))) / 2.0**32
    return {
        _LATEST: latest(before),
        _STEPS: jnp.stack([jnp.round(turns).astype(jnp.uint32), wrapped]),
    }


class Curves:
    """Writes the history of runs that advance together. Arguments have a number for each run.

    Attributes:
        names: the columns that it may write. A strategy's metric of the same name takes one away.
    """

    def __init__(self, task: Task, validation: Validation, every: int) -> None:
        self._flip, self._shape, self._every = task.flip, task.value_shape, every
        self._is_written_back, self.names = validation.shortlist is not None, ["value", "steps"]

    def leave_alone(self, names: Iterable[str]) -> None:
        self.names = [x for x in self.names if x not in names]

    def write(
        self,
        history: History,
        log: Columns,
        since: np.ndarray,
        first: np.ndarray,
        last: np.ndarray,
        now: np.ndarray,
    ) -> Columns:
        """Store a block from generation `first` to `last`, and return its rows.

        `since` is the last validation before it, and `now` the `latest` after it.
        """
        rows = {name: x for name, x in log.items() if name not in (_LATEST, _STEPS)}
        self.leave_alone(rows)
        runs = np.arange(len(first))
        after = np.concatenate([log[_LATEST][1:], now[None]])  # as it is after each generation
        after[last - first - 1, runs] = now
        after = self._values(after.reshape(len(after), len(runs), *self._shape))
        if "value" in self.names:
            rows["value"] = np.full_like(after, np.nan) if self._is_written_back else after
        if "steps" in self.names and _STEPS in log:
            # An earlier release's checkpoint has not counted its steps.
            before: Any = np.nan if first.any() else 0
            if first.any() and (column := history.column("steps")) is not None:
                before = column[first - 1, runs]
            rows["steps"] = before + np.cumsum(log[_STEPS].astype(np.int64) @ [2**32, 1], axis=0)
        history.write(first, rows)
        validated = last // self._every * self._every
        if (
            found := self._pending(history, since, np.where(validated > first, validated, 0))
        ) is not None:
            column, generations, runs = found
            following = (generations // self._every + 1) * self._every
            column[generations - 1, runs] = after[following - first[runs] - 1, runs]
        return rows

    def close(self, history: History, since: np.ndarray, last: np.ndarray, now: np.ndarray) -> None:
        """Take in a validation at the generation `last`, which is off the schedule."""
        if (found := self._pending(history, since, last)) is not None:
            column, generations, runs = found
            column[generations - 1, runs] = self._values(now)[runs]

    def ended(self, columns: Columns, value: np.ndarray, is_final: bool) -> Columns:
        """Return one run's columns, with its result's `value` as the last.

        While the run goes on, that stands in for the number that the next validation will measure,
        so that a callback which logs the last row has one to log.
        """
        if "value" not in self.names or not (is_final or self._is_written_back):
            return columns
        unknown = np.full((len(columns["best"]), *self._shape), np.nan)
        column = columns.get("value", unknown).copy()
        column[-1:] = value
        return columns | {"value": column}

    def _pending(self, history: History, since: np.ndarray, until: np.ndarray) -> Any:
        """Return the column, and the generations and runs to write back to, if there are any."""
        column, since = history.column("value"), np.maximum(since, 1)
        length = (until - since).max()
        if length <= 0 or column is None or not self._is_written_back or "value" not in self.names:
            return None
        offsets, runs = np.nonzero(np.arange(length)[:, None] < until - since)
        return column, since[runs] + offsets, runs

    def _values(self, fitness: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(fitness), self._flip(fitness), np.nan)
