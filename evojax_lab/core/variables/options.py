"""Variables whose values are a user's own objects: what they share, and the one without genes."""

import abc
import dataclasses
import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from evojax_lab.core import promotion
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables import nesting
from evojax_lab.core.variables.base import Variable, arrays_for, integers_like


class Options(Variable):
    """A variable that gives one of its `options`. It decodes to that option's index."""

    options: Any
    shape = ()
    _IS_NO_OPTION = "is none of its options"

    def __eq__(self, other: object) -> bool:
        """Compiled programs are found by this, and hand back the options that they were made with.

        So an option that could change, such as a list, equals only itself.
        """
        if type(other) is not type(self) or self._fault or other._fault or other is self:
            return other is self
        own, others = ((*x.options, getattr(x, "start", None)) for x in (self, other))
        return _is_interchangeable(own, others)

    def __hash__(self) -> int:
        return 0 if self._fault else self.size

    @abc.abstractmethod
    def _with_options(self, options: Sequence[Any]) -> "Options":
        """Return the same variable with other objects, one in the place of each option."""

    def _find(self, given: object) -> int | None:
        """Return the index of the option that `given` is, or failing that equals."""
        for strictly in (True, False):
            for index, option in enumerate(self.options):
                if nesting.is_same(given, option, strictly):
                    return index
        return self._find(None) if nesting.is_nan(given) else None  # So pandas stores None.

    def _read(self, given: Any) -> np.ndarray:
        if not is_column(given) and (index := self._find(given)) is not None:
            return np.array(index)
        indices = [self._find(x) for x in given] if may_be_stack(given) else []
        if not indices or None in indices:
            raise ValueError(f"{reprlib.repr(given)} {self._IS_NO_OPTION}.")
        return np.array(indices)

    def _column(self, index: Any) -> np.ndarray:
        """Return the options at `index`, in an array from which `item` gives each as it is."""
        kinds = set(map(type, self.options))
        is_plain = kinds in ({bool}, {float}) or (
            kinds == {int} and max(map(abs, self.options)) < 2**63
        )
        column = np.array(self.options) if is_plain else np.fromiter(self.options, object)
        return column[np.ravel(index)].reshape(np.shape(index))


@promotion.relaxed
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fixed(Options):
    """A part of `x0` that is not searched. It has no genes, and the function gets it as it is.

    Args:
        value: any object.

    >>> x0 = {"data": el.Fixed("digits"), "depth": el.Integer(1, 3)}
    >>> problem = el.HostProblem(lambda x: x["depth"], x0, direction="minimize")
    >>> el.evolve(el.GA(pop_size=32), problem, generations=1).solution.params
    {'data': 'digits', 'depth': 1}
    """

    value: Any
    _IS_NO_OPTION = "is not its value"

    @property
    def options(self) -> tuple[Any]:
        return (self.value,)

    @property
    def size(self) -> int:
        return 0

    @property
    def count(self) -> float:
        return 1

    def decode(self, genes: Numbers) -> Any:
        xp, genes = arrays_for(genes)
        return xp.zeros(genes.shape[:-1], integers_like(genes))

    def encode(self, values: Any) -> Any:
        xp, values = arrays_for(values)
        return xp.zeros((*values.shape, 0))

    def _cleaned(self) -> dict[str, Any]:
        if nesting.variables_in(self.value):
            raise ValueError("It holds a variable. Take that out, or put a value in its place.")
        return {}

    def _with_options(self, options: Sequence[Any]) -> "Fixed":
        return Fixed(options[0])

    def _start(self) -> np.ndarray:
        return np.zeros(0)

    def _given(self, genes: Any) -> Any:
        index = self.decode(genes)
        if isinstance(genes, np.ndarray):
            return self._column(index)
        # Traced params are arrays. A `FunctionProblem` puts the object itself in this place.
        is_small = is_number(self.value) and not abs(self.value) >= 2**31
        return jnp.full(index.shape, self.value) if is_small else index


def is_number(x: object) -> bool:
    return isinstance(x, numbers.Real | np.bool_)


def is_column(given: object) -> bool:
    """Whether `given` is a stack of options, as `unflatten` makes it."""
    return isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1


def may_be_stack(given: object) -> bool:
    return isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0


def _is_interchangeable(a: object, b: object) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_interchangeable, a, b))
    is_value = type(a) in (int, float, str) or isinstance(a, Variable)
    return a is b or (type(a) is type(b) and is_value and a == b)
