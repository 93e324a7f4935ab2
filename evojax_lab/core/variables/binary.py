"""Switches and bits."""

import dataclasses
import functools
import math
import reprlib
from typing import Any

import numpy as np

from evojax_lab.core import promotion
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import Variable, arrays_for, as_shape, as_tuples
from evojax_lab.core.variables.ranges import Integer


@promotion.relaxed
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Binary(Variable):
    """True or False. A strategy searches it as an `Integer` from 0 to 1.

    Args:
        shape: that of an array of such booleans. By default it is that of `start`.
        start: where a search starts; by default neither value is favoured.

    >>> problem = el.HostProblem(np.sum, el.Binary(shape=(3,)), direction="minimize")
    >>> el.evolve(el.GA(pop_size=32), problem, generations=10).solution.params.tolist()
    [False, False, False]
    """

    shape: Any = ()
    start: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def count(self) -> float:
        return 2**self.size

    def decode(self, genes: Numbers) -> Any:
        return self._bits.decode(genes) > 0

    def encode(self, values: Any) -> Any:
        return self._bits.encode(arrays_for(values)[1].astype(int))

    @functools.cached_property
    def _bits(self) -> Integer:
        return Integer(0, 1, shape=self.shape)

    def _cleaned(self) -> dict[str, Any]:
        shape = as_shape(self.shape)
        if self.start is None:
            return {"shape": shape}
        start = _as_booleans("start", self.start)
        shape = shape or as_shape(start.shape)
        try:
            np.broadcast_to(start, shape)
        except ValueError:
            raise ValueError(
                f"A start of shape {start.shape} does not fit shape={shape}."
            ) from None
        return {"shape": shape, "start": as_tuples(start)}

    def _read(self, given: object) -> np.ndarray:
        return self._bits._read(_as_booleans("It", given).astype(int)) > 0

    def _start(self) -> np.ndarray:
        if self.start is None:
            return np.zeros(self.size)
        return self.encode(np.broadcast_to(self.start, self.shape))

    def _has_type_of(self, value: object) -> bool:
        return np.asarray(value).dtype == bool

    def _searched(self) -> Variable:
        return self._bits


def _as_booleans(name: str, x: object) -> np.ndarray:
    """Return booleans, which may have been written as 0 and 1."""
    try:
        array = np.array(np.asarray(x).tolist())  # A column of objects gets its own type.
        if array.dtype.kind in "biuf" and np.isin(array, (0, 1)).all():
            return array.astype(bool)
    except ValueError:  # Its rows differ in length.
        pass
    raise ValueError(f"{name} must be True or False, or an array of them; got {reprlib.repr(x)}.")
