"""A run's record: a row for each generation."""

import csv
import io

import numpy as np

from evojax_lab.io.storage import Path, write_atomically


class History:
    """Columns `[generations, runs]`."""

    def __init__(self, runs: int) -> None:
        names = "best", "mean", "failed", "evaluations"
        self._columns = {name: np.zeros((0, runs)) for name in names}

    def write(self, starts: np.ndarray, rows: dict[str, np.ndarray]) -> None:
        """Store a block's columns, each run's from a row of its own."""
        low, high = int(starts.min()), int(starts.max())
        if high and rows.keys() != self._columns.keys():  # A resumed strategy has other metrics.
            for name in rows.keys() - self._columns.keys():
                self._columns[name] = np.full((high, *rows[name].shape[1:]), np.nan)
            for name in self._columns.keys() - rows.keys():
                column = self._columns[name] = self._columns[name].astype(float, copy=False)
                rows = rows | {name: np.full((len(rows["best"]), *column.shape[1:]), np.nan)}
        for name, new in rows.items():
            column = self._columns[name] if high else new[:0]
            if len(column) < (stop := high + len(new)):
                column = np.resize(column, (2 * stop, *column.shape[1:]))  # Copying stays linear.
            if low == high:
                column[low:stop] = new
            else:
                column[starts + np.arange(len(new))[:, None], np.arange(len(starts))] = new
            self._columns[name] = column

    def column(self, name: str) -> np.ndarray | None:
        """Return a column to read or write in place. It may have spare rows."""
        return self._columns.get(name)

    def first(self, count: int) -> dict[str, np.ndarray]:
        return {name: column[:count] for name, column in self._columns.items()}


def flat_columns(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Split each column that has several numbers in a row into `name_0`, `name_1` and so on."""
    flat: dict[str, np.ndarray] = {}
    for name, x in columns.items():
        parts = x.reshape(len(x), x.size // max(len(x), 1)).T
        flat |= {name: x} if x.ndim == 1 else {f"{name}_{i}": y for i, y in enumerate(parts)}
    return flat


def write_csv(history: dict[str, np.ndarray], path: Path) -> None:
    columns = {"generation": np.arange(len(history["best"])) + 1} | flat_columns(history)
    # A spreadsheet runs a cell that begins like a formula, unless an apostrophe marks it as text.
    starts = "=", "+", "-", "@"
    names = [
        f"'{x}" if x.startswith(("\t", "\r", "\n")) or x.lstrip().startswith(starts) else x
        for x in map(str, columns)
    ]
    text = io.StringIO()
    csv.writer(text).writerows([names, *zip(*columns.values(), strict=True)])
    write_atomically(path, lambda file: file.write(text.getvalue().encode()))
