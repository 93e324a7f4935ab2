"""Reading what a plain Python objective gave, in any of the forms that users give it."""

import math
from reprlib import repr as short
from typing import Any

import numpy as np

from evojax_lab.core.errors import EvolutionError
from evojax_lab.core.scorer import Evaluation


class BadOutput(EvolutionError, ValueError):
    """The function returned something other than numbers of the right shape."""


class Outputs:
    """Turns each into a row: the values, the behaviour, and for a success the constraints.

    Attributes:
        num_constraints: None until a call has succeeded.
    """

    def __init__(
        self,
        value_shape: tuple[int, ...],
        behavior_size: int | None,
        demand: str = "fn must return",
    ) -> None:
        self._value_shape, self.behavior_size, self._demand = value_shape, behavior_size, demand
        self.num_values = sum(value_shape) or 1
        self.num_constraints: int | None = None

    @property
    def width(self) -> int:
        """That of a row without its constraints."""
        return self.num_values + (self.behavior_size or 0)

    def is_success(self, row: np.ndarray) -> bool:
        return bool(np.isfinite(row[: self.num_values]).all())

    def read(self, output: Any, constraints: Any) -> np.ndarray:
        value, behavior, own = self._parts(output)
        if _is_failure(value) and behavior is None:
            return np.where(np.arange(self.width) < self.num_values, float(value), np.nan)
        row = np.ravel(self._numbers("value", value, self._value_shape))
        if size := self.behavior_size:
            row = np.append(row, self._numbers("behavior", np.ravel(behavior), (size,)))
        if not self.is_success(row):
            return row
        limits = [*_constraints(() if own is None else own), *_constraints(constraints)]
        if not all(x < math.inf for x in limits):
            row[: self.num_values] = np.nan
            return row
        if self.num_constraints not in (None, len(limits)):
            raise BadOutput(
                f"A call gave {len(limits)} constraint(s), but earlier ones gave "
                f"{self.num_constraints}. Return the same number each time, with 0 for one that "
                "does not apply, or NaN for a member that fails."
            )
        self.num_constraints = len(limits)
        return np.append(row, limits) if limits else row

    def split(self, rows: np.ndarray) -> Evaluation:
        """Return the parts of `rows` `[..., columns]`."""
        values, *others = np.split(rows, [self.num_values, self.width], axis=-1)
        behavior, constraints = (x if x.shape[-1] else None for x in others)
        values = values.reshape((*rows.shape[:-1], *self._value_shape))
        return Evaluation(values, behavior, constraints=constraints)

    def _parts(self, output: Any) -> tuple[Any, Any, Any]:
        """Return the value, the behaviour and the constraints in what `fn` returned."""
        if isinstance(output, Evaluation):
            return output.value, output.behavior, output.constraints
        if not self.behavior_size or _is_failure(output):
            return output, None, None
        if not isinstance(output, tuple | list) or len(output) < 2:
            raise BadOutput(
                f"With behavior_size, fn must return (value, behavior); got {short(output)}."
            )
        return output[0], output[1], None

    def _numbers(self, name: str, x: Any, shape: tuple[int, ...]) -> Any:
        if isinstance(x, float) and not shape:
            return x
        if np.ma.isMaskedArray(x):
            x = np.ma.filled(x.astype(float), np.nan)
        # A ragged sequence has no shape, and NumPy would read None as NaN and text as a number.
        array = np.array(x, object) if isinstance(x, tuple | list) else np.asarray(x)
        if array.shape != shape or not all(_is_real(item) for item in array.flat):
            raise BadOutput(
                f"{self._demand} a {name} of real numbers, of shape {shape}; got {short(x)}, of "
                f"shape {array.shape}. Sum or squeeze what is left over, or give NaN for a member "
                "that fails."
            )
        return array.astype(float)


def _constraints(x: Any) -> list[float]:
    """Return a number, or numbers and arrays in any nesting, as one flat list."""
    if isinstance(x, tuple | list):
        return [number for part in x for number in _constraints(part)]
    if isinstance(x, dict):  # in the order that JAX gives them
        return _constraints([x[name] for name in sorted(x)])
    array = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else np.asarray(x)
    if array.dtype == bool or not all(map(_is_real, array.flat)):
        raise BadOutput(
            "Constraints must be real numbers, at most 0 where they are satisfied; got "
            f"{short(x)}. For a <= b, return a - b."
        )
    return array.astype(float).ravel().tolist()


def _is_failure(x: Any) -> bool:
    """One NaN fails a member, however many numbers a success has."""
    return isinstance(x, float | np.floating) and not math.isfinite(x)


def _is_real(x: Any) -> bool:
    return hasattr(x, "__float__") and not isinstance(x, str | bytes | complex | np.complexfloating)
