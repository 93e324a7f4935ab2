"""An order of items, held as one key for each (Bean 1994)."""

import dataclasses
import math
import reprlib
from typing import Any

import numpy as np

from evojax_lab.core import checks, promotion
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import Variable, arrays_for, as_tuples, finite, integers_like


@promotion.relaxed
@dataclasses.dataclass(frozen=True, repr=False)
class Permutation(Variable):
    """An order of the integers from 0 to `n - 1`. Each has a gene, and they sort by those.

    Args:
        n: the number of items.
        start: the order that a search starts from; by default none is favoured.

    >>> problem = el.HostProblem(lambda x: x @ [1, 2, 3], el.Permutation(3), direction="minimize")
    >>> el.evolve(el.GA(pop_size=32), problem, generations=1).solution.params.tolist()
    [2, 1, 0]
    """

    n: int
    _: dataclasses.KW_ONLY
    start: Any = None

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.n,)

    @property
    def size(self) -> int:
        return self.n

    @property
    def count(self) -> float:
        return math.factorial(self.n)

    def decode(self, genes: Numbers) -> Any:
        xp, genes = arrays_for(genes)
        return xp.argsort(genes, axis=-1, stable=True).astype(integers_like(genes))

    def encode(self, values: Any) -> Any:
        xp, values = arrays_for(values)
        return (2 * xp.argsort(values, axis=-1) + 1) / self.n - 1

    def _cleaned(self) -> dict[str, Any]:
        vars(self)["n"] = checks.count("n", self.n, maximum=2**20)
        start = None if self.start is None else self._read(self.start, "start")
        if start is not None and start.ndim > 1:
            raise ValueError(f"start must be one order, got shape {start.shape}.")
        return {"start": as_tuples(start)}

    def _read(self, given: object, name: str = "It") -> np.ndarray:
        order = finite(name, given)
        if order.shape[-1:] != self.shape or (np.sort(order) != np.arange(self.n)).any():
            raise ValueError(
                f"{name} must hold each of 0 to {self.n - 1} once, got {reprlib.repr(given)}."
            )
        return order.astype(int)

    def _start(self) -> np.ndarray:
        return np.zeros(self.n) if self.start is None else self.encode(self.start)

    @property
    def _stride(self) -> Any:
        return 1 / self.n

    def _bases(self) -> list[int]:
        return list(range(self.n, 0, -1))

    def _digits(self, genes: Numbers) -> Any:
        """Lehmer's code: for each item, how many of the later ones sort before it."""
        xp, genes = arrays_for(genes)
        return xp.triu(genes[..., :, None] > genes[..., None, :]).sum(axis=-1)

    def _from_digits(self, digits: Numbers) -> Any:
        ranks = digits
        items = np.arange(self.n)
        for item in items[::-1]:
            ranks = ranks + ((items > item) & (ranks >= ranks[..., item, None]))
        return (2 * ranks + 1) / self.n - 1
