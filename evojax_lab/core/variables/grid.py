"""The values of a range with a `step`, and their numbers of steps from its lower end."""

import dataclasses
import decimal
import functools
from typing import Any

import numpy as np

from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import arrays_for, integers_like

_SLACK = 1e-6  # steps by which a number may miss the grid, as 0.1 + 0.2 misses 0.3
_MAX_DECIMALS = 15  # With more, a float cannot count in units of the last digit.
_MAX_TABLE = 2**12


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """The numbers `lower + k * step`, up to `upper`. The ends may be arrays."""

    lower: np.ndarray
    upper: np.ndarray
    step: float
    is_whole: bool

    @functools.cached_property
    def last(self) -> np.ndarray:
        """The number of steps from `lower` to `upper`."""
        return np.round((self.upper - self.lower) / self.step)

    def steps(self, values: Any) -> Any:
        """Return the number of steps to the nearest value on the grid."""
        xp, values = arrays_for(values)
        if self.is_whole and values.dtype.kind in "iu":  # A traced float may have too few digits.
            steps = (values - self.lower.astype(int) + int(self.step) // 2) // int(self.step)
        else:
            steps = xp.round((values - self.lower) / self.step)
        return xp.clip(steps, 0, self.last).astype(int)

    def holds(self, values: np.ndarray, rounding: float = 0.0) -> bool:
        """Whether all `values` lie on the grid, but for a relative error of `rounding`."""
        error = np.abs(self.lower + self.steps(values) * self.step - values)
        slack = 0 if self.is_whole else _SLACK * self.step + rounding * np.abs(values)
        return bool((error <= slack).all())

    def values(self, steps: Numbers, like: Numbers) -> Any:
        """Return the values at these numbers of steps, as wide as the genes `like`."""
        xp = arrays_for(steps)[0]
        if self.is_whole:
            return self.lower.astype(integers_like(like)) + steps * int(self.step)
        if xp is np:
            return self._floats(steps)
        if self.last.ndim == 0 and self.last < _MAX_TABLE:  # XLA's arithmetic may miss by a digit.
            return xp.asarray(self._floats(np.arange(self.last + 1)), like.dtype)[steps]
        values = self.lower.astype(like.dtype) + steps.astype(like.dtype) * self.step
        return xp.minimum(values, self.upper.astype(like.dtype))

    def _floats(self, steps: Any) -> np.ndarray:
        """Return the floats that a person would write: 0.3, where `3 * 0.1` is a little more."""
        values = self.lower + steps * self.step
        largest = max(np.abs(self.lower).max(), np.abs(self.upper).max())
        if self._decimals <= 20 and largest * 10.0**self._decimals < 10**_MAX_DECIMALS:
            values = np.round(values, self._decimals) + 0.0  # The sum turns -0.0 into 0.0.
        return np.where(steps >= self.last, self.upper, values)

    @functools.cached_property
    def _decimals(self) -> int:
        """The most digits after the point that `lower` or `step` is written with."""
        written = [decimal.Decimal(repr(x)) for x in {self.step, *self.lower.ravel().tolist()}]
        return max(0, *(-int(x.as_tuple().exponent) for x in written))
