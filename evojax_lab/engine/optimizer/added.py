"""Reads the results that a user gives to `Optimizer.add`: one point, or a table of them.

A table may be one of pandas', which is known here only by its attributes.
"""

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evojax_lab.core.genome import Params
from evojax_lab.core.problem import value_shape
from evojax_lab.core.scorer import Evaluation
from evojax_lab.core.variables.base import Variable
from evojax_lab.core.variables.options import Options
from evojax_lab.engine.optimizer.trials import Ledger, Outcome, SearchSpace
from evojax_lab.problems.host.output import OutputReader

_NUMBERS = {int, float, np.int32, np.int64, np.float32, np.float64, list, np.ndarray}


class Added(NamedTuple):
    """Results that have passed every check."""

    genomes: np.ndarray
    outcomes: list[Outcome]
    reader: OutputReader  # has learnt their form


def is_table(space: SearchSpace, params: Params, value: Any) -> bool:
    """Whether these are the results of several points. The params alone may not tell."""
    if isinstance(value, Evaluation):
        value = value.value
    if _is_frame(value) or isinstance(value, Mapping):
        return True
    if _is_frame(params) and len(params) != 1:
        return True
    if not _is_sequence(value):
        return False
    if not value_shape(space.direction):
        return True
    is_one_result = len(value) > 0 and all(np.isscalar(x) or _is_0d(x) for x in value)
    return not is_one_result


def read_point(
    ledger: Ledger, params: Params, value: Any, constraints: Any, behavior: Any
) -> Added:
    genome = ledger.genome_of(params)
    outcome, reader = ledger.read(value, constraints, behavior)
    return Added(genome[None], [outcome], reader)


def read_table(
    ledger: Ledger, params: Params, value: Any, constraints: Any, behavior: Any
) -> Added:
    """Return all the rows, or raise a `ValueError` that names the first wrong one."""
    metrics: Mapping[str, Any] = {}
    if isinstance(value, Evaluation):
        metrics = metrics if value.metrics is None else value.metrics
        constraints = value.constraints if constraints is None else constraints
        behavior = value.behavior if behavior is None else behavior
        value = value.value
    if isinstance(constraints, Mapping):  # `tell` takes a dict's constraints in this order too.
        constraints = {name: constraints[name] for name in sorted(constraints)}

    points = _rows("params", params)
    labels = _labels(params) or list(range(len(points)))
    values = _results("value", value, labels)
    limits = [None] * len(labels)
    if constraints is not None:
        limits = _results("constraints", constraints, labels)
    behaviors = [None] * len(labels)
    if behavior is not None:
        behaviors = _results("behavior", behavior, labels)
    if len(metrics):
        measured = {name: _results(f"metrics[{name!r}]", metrics[name], labels) for name in metrics}
        values = [
            Evaluation(x, metrics={name: column[i] for name, column in measured.items()})
            for i, x in enumerate(values)
        ]

    genomes = _genomes_by_column(ledger, points)
    is_read = bool(genomes)
    outcomes = []
    reader = ledger.reader
    rows = zip(labels, points, values, limits, behaviors, strict=True)
    for label, point, own_value, own_limits, own_behavior in rows:
        try:
            if not is_read:
                genomes.append(_genome(ledger, point))
            outcome, reader = ledger.read(own_value, own_limits, own_behavior, reader)
        except ValueError as error:
            raise ValueError(f"Nothing was added, because of row {label!r}: {error}") from None
        outcomes.append(outcome)
    return Added(np.array(genomes), outcomes, reader)


# Cutting a table into rows


def _rows(name: str, table: Any) -> list[Any]:
    """Return a table's rows. If its columns have names, each row is a dict."""
    if _is_frame(table):
        cells = table.to_numpy(dtype=object).tolist()
        return [dict(zip(table.columns, row, strict=True)) for row in cells]
    if isinstance(table, np.ndarray) and table.dtype.names:
        table = {column: table[column] for column in table.dtype.names}
    if isinstance(table, Mapping):
        columns = {key: _rows(f"{name}[{key!r}]", column) for key, column in table.items()}
        lengths = {key: len(column) for key, column in columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of {name} must be of one length, but have {lengths}.")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if isinstance(table, list | tuple | range | Iterator):
        return list(table)
    if _is_sequence(table):
        return table.tolist()
    raise ValueError(
        f"{name} must have an entry for each row of the table, but is {reprlib.repr(table)}. "
        "Give one point with one result, or a table of points with a column of results."
    )


def _labels(table: Any) -> list[Any] | None:
    """Return the index of a DataFrame or a Series, or that of a dict's first column."""
    if isinstance(table, Mapping):
        table = next(iter(table.values()), None)
    return table.index.tolist() if hasattr(table, "iloc") else None


def _results(name: str, table: Any, labels: list[Any]) -> list[Any]:
    """Return the values, the constraints or the behaviour of each row, as `tell` takes them."""
    if isinstance(table, list | tuple) and table and all(hasattr(x, "iloc") for x in table):
        table = dict(enumerate(table))  # Each Series is a column.
    rows = _rows(name, table)
    if len(rows) != len(labels):
        raise ValueError(
            f"params has {len(labels)} row(s), but {name} has {len(rows)}. Give one for each point."
        )
    own_labels = _labels(table) or labels
    if own_labels != labels and set(own_labels) == set(labels):
        raise ValueError(
            f"{name} has the same index as params in another order, but rows are matched by "
            f"position. Pass {name}.loc[params.index]."
        )
    if _is_frame(table) or isinstance(table, Mapping):
        rows = [list(row.values()) for row in rows]
    return list(map(_numbers, rows))


def _numbers(row: Any) -> Any:
    """Return a row of results with NaN for what is missing, and a lone number bare."""
    if row is None:
        return None
    if not isinstance(row, list | tuple):
        return math.nan if _is_missing(row) else row
    cells = [math.nan if _is_missing(x) else x for x in row]
    return cells[0] if len(cells) == 1 else cells


# From a row to a point


def _genomes_by_column(ledger: Ledger, rows: list[Any]) -> list[np.ndarray]:
    """Return the genomes of all rows, far sooner than `_genome` would.

    Return none if any row is wrong or unusual. `_genome` then reads each, and names the fault.
    """
    space = ledger.space
    layout = space.points.layout
    if len(rows) < 2 or any(hasattr(row, "iloc") for row in rows):
        return []
    try:
        cells = [layout.treedef.flatten_up_to(_as_params(space, row)) for row in rows]
        columns = list(map(_as_column, zip(*cells, strict=True), layout.kinds))
        genomes = ledger.genomes_of(layout.treedef.unflatten(columns))
    except (TypeError, ValueError):
        return []
    return list(genomes) if len(genomes) == len(rows) else []


def _as_column(cells: Sequence[Any], kind: Variable | None) -> np.ndarray:
    if isinstance(kind, Options):
        return np.fromiter(cells, object)
    if not set(map(type, cells)) <= _NUMBERS:
        raise TypeError("Among numbers, NumPy might take such a cell for one too.")
    return np.array(cells)


def _genome(ledger: Ledger, row: Any) -> np.ndarray:
    space = ledger.space
    if hasattr(row, "iloc"):
        row = row.to_dict()
    params = _as_params(space, row)
    try:
        return ledger.genome_of(params)
    except ValueError as error:
        if fault := _fault_of_columns(space.x0, params):
            raise ValueError(fault) from None
        if isinstance(row, dict) and not isinstance(params, dict):
            raise ValueError(f"{error} The row is {row}.") from None
        raise


def _as_params(space: SearchSpace, row: Any) -> Params:
    """Return a row in the containers that `x0` has."""
    x0 = space.x0
    if isinstance(x0, dict):
        if isinstance(row, Mapping):
            return _nested(row, x0)
        if space.names and _is_sequence(row) and len(row) == len(space.names):
            return dict(zip(space.names, row, strict=True))
        return row
    is_array = np.ndim(x0) > 0 if hasattr(x0, "dtype") else bool(getattr(x0, "shape", ()))
    is_list = type(x0) in (list, tuple)
    if isinstance(row, Mapping) and (is_array or is_list):
        row = list(row.values())
    elif isinstance(row, Mapping) and len(row) == 1 and hasattr(x0, "shape"):
        (row,) = row.values()
    if is_list and _is_sequence(row):
        return type(x0)(row)
    return row


def _nested(row: Mapping[Any, Any], x0: dict[Any, Any]) -> dict[Any, Any]:
    """Undo `pandas.json_normalize`, which names the column of `x["a"]["b"]` "a.b"."""
    params: dict[Any, Any] = {}
    for column, cell in row.items():
        if column in x0 or not isinstance(column, str) or "." not in column:
            params.setdefault(column, cell)
        elif not _is_missing(cell):  # An option of a Choice leaves the others' columns empty.
            *parents, last = column.split(".")
            branch = params
            for parent in parents:
                if not isinstance(branch.get(parent), dict):
                    branch[parent] = {}
                branch = branch[parent]
            branch[last] = cell
    return params


def _fault_of_columns(x0: Params, params: Params, prefix: str = "") -> str:
    """Say which column a row lacks or has too many, if any."""
    if not isinstance(x0, dict) or not isinstance(params, dict):
        return ""
    for key, part in x0.items():
        column = f"{prefix}{key}"
        if key not in params:
            return f"it lacks the column {column!r}. Give a value for each entry of x0."
        may_be_none = any(option is None for option in getattr(part, "options", ()))
        if _is_missing(params[key]) and not may_be_none:
            return f"it has no value in the column {column!r}. Fill that in, or drop the row."
        if fault := _fault_of_columns(part, params[key], f"{column}."):
            return fault
    extra = [f"{prefix}{key}" for key in params if key not in x0]
    if extra:
        return f"it has the column {extra[0]!r}, which x0 lacks. Select only {list(x0)}."
    return ""


def _is_frame(x: object) -> bool:
    return hasattr(x, "iloc") and hasattr(x, "columns")


def _is_sequence(x: object) -> bool:
    return isinstance(x, list | tuple | range) or getattr(x, "ndim", 0) > 0


def _is_0d(x: object) -> bool:
    return getattr(x, "ndim", None) == 0


def _is_missing(cell: object) -> bool:
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ == "NAType"
