"""A run's record: a row for each generation."""

import numpy as np


class History:
    def __init__(self) -> None:
        self._columns = {name: np.zeros(0) for name in ("best", "mean", "failed", "evaluations")}

    def write(self, start: int, rows: dict[str, np.ndarray]) -> None:
        """Store a block's columns from row `start`."""
        for name, new in rows.items():
            column, stop = self._columns[name] if start else new[:0], start + len(new)
            if len(column) < stop:  # Doubling keeps the copying linear.
                column = np.resize(column, (2 * stop, *column.shape[1:]))
            column[start:stop] = new
            self._columns[name] = column

    def first(self, count: int) -> dict[str, np.ndarray]:
        return {name: column[:count] for name, column in self._columns.items()}
