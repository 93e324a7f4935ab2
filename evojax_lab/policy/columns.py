"""The names of a table's columns, so that a row means the same in whichever order it comes."""

from collections.abc import Mapping
from typing import Any

Columns = tuple[str, ...] | None


def of_table(table: Any) -> Columns:
    """Return the names of a DataFrame's columns; None for anything else."""
    return tuple(map(str, table.columns)) if hasattr(table, "columns") else None


def of_row(row: Any) -> Columns:
    """Return the names in a dict, a Series or a DataFrame."""
    is_named = isinstance(row, Mapping) or hasattr(row, "iloc")
    return tuple(map(str, row.keys())) if is_named else of_table(row)


def order(name: str, found: Columns, wanted: Columns, is_sequence: bool) -> list[int] | None:
    """Return where each wanted column lies among those found; None to read them as they come.

    A sequence may be longer or shorter than those of the search, and so have other columns.
    """
    if found is None or wanted is None or found == wanted:
        return None
    if sorted(found) == sorted(wanted) and len(set(found)) == len(found):
        return [found.index(column) for column in wanted]
    # Columns that are only numbered from 0 have no names to match.
    if is_sequence or tuple(map(str, range(len(found)))) in (found, wanted):
        return None
    raise ValueError(
        f"{name} has the columns {list(found)}, but the search had {list(wanted)}. Give those, or "
        "a plain array in their order."
    )
