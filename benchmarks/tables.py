"""Figures as rows of plain data, which JSON can hold, and as the cells of a Markdown table.

A row is a dict from a column's heading to a cell. A cell is a text, a number, None for a blank, or
what `spread`, `mean_and_range`, `interval` or `count` returns.
"""

import math
import statistics


def interval(value, low, high):
    return {"value": float(value), "low": float(low), "high": float(high)}


def spread(values):
    """Return the median of some values, with the lowest and the highest."""
    values = [float(value) for value in values]
    return interval(statistics.median(values), min(values), max(values))


def mean_and_range(values):
    """Return the mean of some values, with the lowest and the highest."""
    values = [float(value) for value in values]
    return interval(statistics.fmean(values), min(values), max(values))


def count(outcomes):
    """Return how many of some outcomes are true, and how many there are."""
    outcomes = [bool(outcome) for outcome in outcomes]
    return {"count": sum(outcomes), "of": len(outcomes)}


def number(value, digits=3):
    """Write a number with so many significant digits, but with all those before the point."""
    if isinstance(value, int) or value == 0 or not math.isfinite(value):
        return f"{value:,.0f}"
    if abs(value) < 1e-4:
        return f"{value:.{min(digits, 2) - 1}e}".replace("e-0", "e-")
    rounded = float(f"{value:.{digits}g}")
    decimals = digits - 1 - math.floor(math.log10(abs(rounded)))
    return f"{value:,.{max(decimals, 0)}f}"


def duration(seconds):
    """Write an interval of seconds in the unit that suits its value."""
    units = {"s": 1, "ms": 1e-3}
    unit = next((name for name, size in units.items() if seconds["value"] >= size), "µs")
    scaled = {key: value / units.get(unit, 1e-6) for key, value in seconds.items()}
    value, _, ends = text(scaled, digits=2).partition(" ")
    return f"{value} {unit} {ends}".strip()


def text(cell, digits=3):
    match cell:
        case None:
            return ""
        case str():
            return cell
        case {"count": successes, "of": attempts}:
            return f"{successes} of {attempts}"
        case {"value": value, "low": low, "high": high}:
            if low % 1 == high % 1 == 0:  # Counts, such as generations, need no decimals.
                value, low, high = (x if x % 1 else int(x) for x in (value, low, high))
            value, low, high = (number(x, digits) for x in (value, low, high))
            return value if low == high else f"{value} ({low} to {high})"
        case _:
            return number(cell, digits)


def markdown(rows, digits=3):
    """Return a table with every column that any of the rows has."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings)]
    lines += [[text(row.get(heading), digits) for heading in headings] for row in rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
