"""`Trial`, the record of one call of an objective, and a sequence that makes them on demand."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from evojax_lab.core.genome import Params
from evojax_lab.core.variables.nesting import is_same

_PAGE = 256  # trials that are decoded together, which is far quicker than one at a time


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """A call that a run has made, or a candidate that an `Optimizer` has handed out.

    It is as it stood when you got this record.

    Attributes:
        id: its number, from 0.
        params: in the shape of `x0` and inside the bounds, in the types that a `HostProblem`'s
            function gets. `tell` refuses a trial whose values were changed.
        state: `"pending"`, `"complete"` or `"failed"`.
        value, constraints, behavior: its result, if it is complete.
        seed: the one that a stochastic `HostProblem`'s function was called with.

    >>> (trial,) = el.Optimizer(el.CMAES(), el.Integer(4, 4), direction="minimize").ask(1)
    >>> trial.id, trial.params, trial.state, trial.value
    (0, 4, 'pending', None)
    """

    id: int
    params: Params
    state: str = "pending"
    value: Any = None
    constraints: np.ndarray | None = None
    behavior: np.ndarray | None = None
    seed: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trial) and is_same(vars(self), vars(other), strictly=False)

    def __hash__(self) -> int:
        return self.id


class LazyTrials(Sequence[Trial]):
    """Reads like a list, but makes a trial only when it is read. So a result costs no more for it.

    Args:
        count: how many there are.
        make: gives those at a slice of the positions. It must give the same whenever it is called.
    """

    def __init__(self, count: int, make: Callable[[slice], list[Trial]]) -> None:
        self._count = count
        self._make = make
        self._pages: dict[int, list[Trial]] = {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(self._count)[index]]
        if not -self._count <= index < self._count:
            raise IndexError(f"There are {self._count} trials, so none has the index {index}.")
        page, place = divmod(index % self._count, _PAGE)
        if page not in self._pages:
            self._pages[page] = self._make(slice(page * _PAGE, (page + 1) * _PAGE))
        return self._pages[page][place]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # `make` may be a closure, which cannot be pickled.

    def __repr__(self) -> str:
        if self._count <= 5:
            return repr(list(self))
        return f"[{self[0]!r}, ... {self._count - 2:,} more ..., {self[-1]!r}]"
