"""The history of runs that advance together: columns with a row for each generation.

Most columns are stored as a generation logs them. Two need more work, and are called the curves:

- `"steps"` counts the environment steps so far.
- `"value"` is that of the winner so far, on keys that did not choose it. Under noise, only the next
  validation measures that, when it scores the previous winner again. So the number is written back
  into the generations in which that one was the winner.
"""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Columns = dict[str, np.ndarray]

# Under these names a generation logs what the curves are made of.
VALUE = "curves/value"
STEPS = "curves/steps"
VALIDATED = "curves/validated"  # A driver adds this: whether a validation followed the generation.
# The names that a driver, the history or a CSV file may add to those of a generation's log
_COLUMNS = "value", "steps", "evaluations", "restarts", "pop_size", "generation"
ADDED_LATER = VALUE, STEPS, VALIDATED, *_COLUMNS

_WORD = 2**32


def total_steps(steps: Array) -> Array:
    """Return the sum of the members' steps as two `uint32`, since a device may have no `int64`."""
    low = steps.sum(dtype=jnp.uint32)  # This wraps around, and a float's sum says how often.
    high = jnp.round((steps.astype(jnp.float32).sum() - low) / float(_WORD))
    return jnp.stack([high.astype(jnp.uint32), low])


def next_true(mask: Any, xp: ModuleType) -> Any:
    """Return for each row of a mask the first row from there on that is true, or else the last."""
    rows = xp.arange(len(mask)).reshape(-1, *[1] * (mask.ndim - 1))
    true_rows = xp.where(mask, rows, len(mask) - 1)
    cumulative_min = np.minimum.accumulate if xp is np else lax.cummin
    return cumulative_min(true_rows[::-1])[::-1]


class History:
    """Columns `[generations, runs]`. Arguments have an entry for each run.

    It is written in place, and a generation only adds its own row. So all the records of a run
    can share one history, of which each reads as many rows as it has generations.

    Attributes:
        curves: those of `"value"` and `"steps"` that the engine writes. A strategy's metric of
            the same name takes the column for itself.
    """

    def __init__(
        self, runs: int, columns: Columns | None = None, curves: Iterable[str] = ("value", "steps")
    ) -> None:
        empty = {name: np.zeros((0, runs)) for name in ("best", "mean", "failed", "evaluations")}
        self._columns = empty | {name: np.array(x) for name, x in (columns or {}).items()}
        self.curves = list(curves)

    def first(self, generations: int) -> Columns:
        return {name: column[:generations] for name, column in self._columns.items()}

    def has_any(self, name: str, start: int, stop: int) -> bool:
        """Whether a column has anything but zeros in these rows."""
        return name in self._columns and bool(np.count_nonzero(self._columns[name][start:stop]))

    def add(self, starts: Sequence[int], log: Columns) -> None:
        """Store the log of a block, for runs that had these numbers of generations before it."""
        rows = dict(log)
        value = rows.pop(VALUE)
        steps = rows.pop(STEPS, None)
        del rows[VALIDATED]
        self.curves = [name for name in self.curves if name not in rows]
        if "value" in self.curves:
            rows["value"] = value
        if "steps" in self.curves and steps is not None:
            in_each = steps.astype(np.int64) @ [_WORD, 1]
            rows["steps"] = self._steps_before(starts) + np.cumsum(in_each, axis=0)
        self._write(starts, rows)

    def write_back(self, generations: np.ndarray, runs: np.ndarray, values: np.ndarray) -> None:
        """Set the winner's value in these generations, counted from 1, of these runs."""
        if "value" in self.curves and "value" in self._columns:
            self._columns["value"][generations - 1, runs] = values

    def _steps_before(self, starts: Sequence[int]) -> np.ndarray | float:
        if not any(starts):
            return 0
        if "steps" not in self._columns:  # The generations so far have not counted theirs.
            return np.nan
        return self._columns["steps"][np.subtract(starts, 1), np.arange(len(starts))]

    def _write(self, starts: Sequence[int], rows: Columns) -> None:
        earliest = min(starts)
        latest = max(starts)
        if latest and rows.keys() != self._columns.keys():
            rows = self._reconciled(rows, latest)
        stop = latest + len(rows["best"])
        for name, new in rows.items():
            column = self._columns[name] if latest else new[:0]
            if len(column) < stop:
                # Doubling the room keeps the time for copying linear in the generations.
                column = self._columns[name] = np.resize(column, (2 * stop, *column.shape[1:]))
            if earliest == latest:
                column[latest:stop] = new
            else:
                generations = np.add.outer(np.arange(len(new)), starts)
                column[generations, np.arange(len(starts))] = new

    def _reconciled(self, rows: Columns, length: int) -> Columns:
        """Fill in NaN where the strategy or the problem has other metrics than it had before."""
        for name in rows.keys() - self._columns.keys():
            self._columns[name] = np.full((length, *rows[name].shape[1:]), np.nan)
        rows = dict(rows)
        for name in self._columns.keys() - rows.keys():
            column = self._columns[name] = self._columns[name].astype(float, copy=False)
            rows[name] = np.full((len(rows["best"]), *column.shape[1:]), np.nan)
        return rows
