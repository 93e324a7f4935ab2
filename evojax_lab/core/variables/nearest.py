"""The value of a variable that is nearest to one from an earlier version of that variable."""

from typing import Any, NamedTuple

import numpy as np

from evojax_lab.core.variables import nesting
from evojax_lab.core.variables.base import Variable, finite
from evojax_lab.core.variables.choice import Choice
from evojax_lab.core.variables.options import is_number
from evojax_lab.core.variables.ranges import Integer, Real


class _Likeness(NamedTuple):
    """How well an option stands for an earlier value. The first field counts most."""

    agreement: int  # the constants that are the same, such as a "kind", less those that are not
    kept: int  # the values that are kept, or moved to the nearest allowed
    nearness: float  # minus the distance by which they are moved


def nearest_genes(variable: Variable, value: object) -> np.ndarray:
    """Return the genes `[size]` of the nearest value, or those of the start if none is near."""
    found = _nearest(variable, value)
    return variable._start() if found is variable else variable._genes_of(found)


def _nearest(variable: Variable, value: object) -> Any:
    """Return the nearest value. If there is none, return the variable, which means its start."""
    if _allows(variable, value):
        return value
    if isinstance(variable, Real | Integer):
        return _nearest_number(variable, value)
    if isinstance(variable, Choice):
        fits = [fit for option in variable.options if (fit := _fitted(option, value))]
        return max(fits, key=lambda fit: fit[0])[1] if fits else variable
    return variable


def _allows(variable: Variable, value: object) -> bool:
    try:
        return variable._genes_of(value).ndim == 1
    except ValueError:
        return False


def _nearest_number(variable: Real | Integer, value: object) -> Any:
    try:
        numbers = finite("It", value)
    except ValueError:
        return variable
    if numbers.shape != variable.shape:
        return variable
    numbers = numbers.clip(*variable._ends())
    if variable.step is not None:
        return variable.decode(variable.encode(numbers))
    return numbers.round().astype(int) if isinstance(variable, Integer) else numbers


def _fitted(option: object, value: object) -> tuple[_Likeness, Any] | None:
    """Return `option` filled in from `value`, and their likeness; or None if they have none."""
    same = 0
    different = 0
    moves = []  # the distance by which each value that is kept has to move
    values = {}
    for place, piece in nesting.pieces(option).items():
        try:
            old = nesting.at(value, place)
        except LookupError:
            continue
        if isinstance(piece, Variable):
            values[place] = _nearest(piece, old)
            if values[place] is not piece:
                moves.append(_distance(values[place], old))
        elif nesting.is_same(old, piece, strictly=False):
            same += 1
        elif _is_quantity(old) and _is_quantity(piece):
            moves.append(_distance(piece, old))
        else:
            different += 1
    if not same and (different or not moves):
        return None
    likeness = _Likeness(same - different, len(moves), -sum(moves))
    return likeness, nesting.filled(option, values) if values else option


def _is_quantity(x: object) -> bool:
    return is_number(x) and not isinstance(x, bool | np.bool_)


def _distance(new: Any, old: Any) -> float:
    """Return how far a number has moved. Other values, such as text, count as unmoved."""
    is_single = is_number(new) or getattr(new, "shape", None) == ()
    return abs(float(new) - float(old)) if is_single and is_number(old) else 0.0
