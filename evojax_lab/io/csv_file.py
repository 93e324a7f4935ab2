"""A history as CSV, with a row for each generation."""

import csv
import io

import numpy as np

from evojax_lab.io.storage import Path, write_atomically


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
