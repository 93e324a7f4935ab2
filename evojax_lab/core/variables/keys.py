"""Variables without an order of size, held as one key for each option or item (Bean 1994)."""

import dataclasses
import enum
import math
import numbers
import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

import jax
import numpy as np

from evojax_lab.core import checks, promotion
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import Variable, arrays_for, as_tuples, finite, integers_like

_LEAD = 0.25  # A chosen option's key; the others get its negative, from where noise can lift them.


class _Unset(enum.Enum):
    """None may be an option, so it cannot stand for "no start"."""

    START = enum.auto()


@promotion.relaxed
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Choice(Variable):
    """One of some options, in no order. Each has a gene, and the highest gene wins.

    A traced function gets the option if all are numbers, and otherwise its index.

    Args:
        options: a list of any distinct objects. `1`, `1.0` and `True` are three.
        start: the option that a search starts from; by default none is favoured.

    >>> x0 = el.Choice(["relu", "tanh", None])
    >>> problem = el.HostProblem(lambda kind: float(kind == "tanh"), x0, direction="maximize")
    >>> el.evolve(el.GA(pop_size=32), problem, generations=1).solution.params
    'tanh'
    """

    options: Any
    _: dataclasses.KW_ONLY
    start: Any = _Unset.START
    shape = ()

    @property
    def size(self) -> int:
        return len(self.options)

    @property
    def count(self) -> float:
        return self.size

    def decode(self, genes: Numbers) -> Any:
        xp, genes = arrays_for(genes)
        return xp.argmax(genes, axis=-1).astype(integers_like(genes))

    def encode(self, values: Any) -> Any:
        xp, values = arrays_for(values)
        return xp.where(values[..., None] == np.arange(self.size), _LEAD, -_LEAD)

    def __eq__(self, other: object) -> bool:
        """Compiled programs are found by this, and hand back the options that they were made with.

        So an option that could change, such as a list, equals only itself.
        """
        if type(other) is not type(self) or self._fault or other._fault or other is self:
            return other is self
        own, others = ((*x.options, x.start) for x in (self, other))
        return len(own) == len(others) and all(map(_is_interchangeable, own, others))

    def __hash__(self) -> int:
        return 0 if self._fault else self.size

    def _cleaned(self) -> dict[str, Any]:
        given: Any = self.options
        if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
            raise ValueError(
                f"options must be a list, in an order that lasts; got {type(given).__name__}."
            )
        is_array = isinstance(given, np.ndarray | jax.Array) and given.ndim == 1
        vars(self)["options"] = options = tuple(np.asarray(given).tolist() if is_array else given)
        if not options:
            raise ValueError("It has no options. Give at least one.")
        alike: dict[Any, list[Any]] = {}
        for option in options:
            if isinstance(option, Variable):
                raise ValueError("An option cannot be a variable. Put that beside the choice.")
            if _is_number(option) and option != option:
                raise ValueError("NaN equals nothing, so it cannot be an option. Use None.")
            earlier = alike.setdefault(option if isinstance(option, numbers.Real | str) else 0, [])
            if any(is_same(option, x, strictly=True) for x in earlier):
                raise ValueError(f"The option {option!r} is repeated. Give each once.")
            earlier.append(option)
        if self.start is not _Unset.START and self._find(self.start) is None:
            raise ValueError("Its start is none of its options.")
        return {}

    def _find(self, given: object) -> int | None:
        """Return the index of the option that `given` is, or failing that equals."""
        for strictly in (True, False):
            for index, option in enumerate(self.options):
                if is_same(given, option, strictly):
                    return index
        is_missing = isinstance(given, float) and math.isnan(given)  # So pandas stores None.
        return self._find(None) if is_missing else None

    def _read(self, given: Any) -> np.ndarray:
        is_stack = isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1
        if not is_stack and (index := self._find(given)) is not None:
            return np.array(index)
        is_stack = isinstance(given, list | tuple) or getattr(given, "ndim", 0) > 0
        indices = [self._find(x) for x in given] if is_stack else []
        if not indices or None in indices:
            raise ValueError(f"{reprlib.repr(given)} is none of its options.")
        return np.array(indices)

    def _start(self) -> np.ndarray:
        is_free = self.start is _Unset.START
        return np.zeros(self.size) if is_free else self.encode(self._find(self.start))

    @property
    def _stride(self) -> Any:
        return math.sqrt(2) * _LEAD  # The lead of one key over another is then one deviation.

    def _bases(self) -> list[int]:
        return [self.size]

    def _digits(self, genes: Numbers) -> Any:
        return self.decode(genes)[..., None]

    def _from_digits(self, digits: Numbers) -> Any:
        return self.encode(digits[..., 0])

    def _given(self, genes: Any) -> Any:
        index = self.decode(genes)
        if isinstance(genes, np.ndarray):
            return self._column(index)
        if not all(map(_is_number, self.options)):
            return index
        return jax.numpy.asarray(self._numbers(genes.dtype))[index]

    def _column(self, index: Any) -> np.ndarray:
        """Return the options at `index`, in an array from which `item` gives each as it is."""
        kinds = set(map(type, self.options))
        is_plain = kinds in ({bool}, {float}) or (
            kinds == {int} and max(map(abs, self.options)) < 2**63
        )
        column = np.array(self.options) if is_plain else np.fromiter(self.options, object)
        return column[np.ravel(index)].reshape(np.shape(index))

    def _numbers(self, dtype: np.dtype) -> np.ndarray:
        kind = np.array(self.options).dtype.kind
        with np.errstate(over="ignore"):
            kinds = {"b": bool, "i": f"i{dtype.itemsize}", "u": f"i{dtype.itemsize}"}
            return np.array(self.options).astype(kinds.get(kind, dtype))  # type: ignore[call-overload]

    def _require_precision(self, dtype: np.dtype, is_traced: bool) -> None:
        if is_traced and all(map(_is_number, self.options)):
            got = self._numbers(dtype)
            exact = np.array(self.options, float)
            if len(set(got.tolist())) < self.size or not np.allclose(got, exact, 1e-6, 0):
                raise ValueError(
                    f"A traced function would get these options as {got.tolist()}, in {got.dtype}. "
                    "Choose among indices, and look the numbers up in the function."
                )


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


def _is_number(x: object) -> bool:
    return isinstance(x, numbers.Real | np.bool_)


def is_same(a: object, b: object, strictly: bool) -> bool:
    """Whether two objects are the same option. Taken `strictly`, 1 is neither 1.0 nor True."""
    if a is b:
        return True
    a, b = (x.item() if isinstance(x, np.generic) else x for x in (a, b))
    if strictly and type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | jax.Array) or isinstance(b, np.ndarray | jax.Array):
        a, b = (x.tolist() if isinstance(x, np.ndarray | jax.Array) else x for x in (a, b))
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(is_same(*x, strictly) for x in zip(a, b, strict=True))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(is_same(a[key], b[key], strictly) for key in a)
    try:
        return bool(a == b)
    except (TypeError, ValueError):  # It compares element by element, as a DataFrame does.
        return False


def _is_interchangeable(a: object, b: object) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(_is_interchangeable, a, b))
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
