"""What all kinds of variable share."""

import abc
import contextlib
import dataclasses
import math
import reprlib
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.types import Numbers


class Variable(abc.ABC):
    """A leaf of `x0` with a type and a range, which the genome holds as `size` genes in [-1, 1].

    Its methods take any leading axes. They answer JAX arrays in JAX, and NumPy's in float64.
    A wrong variable is refused by the problem that gets it, which can name its path.
    """

    shape: tuple[int, ...]  # of one value
    _fault = ""

    def __post_init__(self) -> None:
        try:
            vars(self).update(self._cleaned())
        except ValueError as error:
            vars(self)["_fault"] = str(error)

    @property
    @abc.abstractmethod
    def size(self) -> int:
        """The number of its genes."""

    @property
    @abc.abstractmethod
    def count(self) -> float:
        """The number of its values: an int, or infinity."""

    @abc.abstractmethod
    def decode(self, genes: Numbers) -> Any:
        """Return the values `[..., *shape]` of `genes` `[..., size]`; for a choice, its index."""

    @abc.abstractmethod
    def encode(self, values: Any) -> Any:
        """Return genes `[..., size]` that decode to `values`, well away from any other value."""

    @abc.abstractmethod
    def _cleaned(self) -> dict[str, Any]:
        """Return the fields in a hashable form, or raise a `ValueError` that names the fix."""

    @abc.abstractmethod
    def _read(self, given: object) -> np.ndarray:
        """Return a user's value, or a stack of them, as `encode` takes it; or say what is wrong."""

    @abc.abstractmethod
    def _start(self) -> np.ndarray:
        """Return the genes `[size]` at which a search starts."""

    def _genes_of(self, given: object) -> np.ndarray:
        """Return the genes `[..., size]` of a user's value, or of a stack of them."""
        return self.encode(self._read(given))

    def _has_type_of(self, value: object) -> bool:
        """Whether a value that it can read has the type that it would give itself."""
        return True

    def _given(self, genes: Numbers) -> Any:
        """Return what an objective gets for `genes`."""
        return self.decode(genes)

    def _require_precision(self, dtype: np.dtype, is_traced: bool) -> None:  # noqa: B027
        """Raise a `ValueError` if genes of `dtype` cannot tell its values apart."""

    def _searched(self) -> "Variable":
        """Return what a strategy sees in its place: for a range with steps, an `Integer`.

        Only such a variable needs `_stride`, and the three methods on digits.
        """
        return self

    @property
    def _stride(self) -> Any:
        """The scale of noise, a number or `[size]`, that often changes its value wherever it is."""
        return 0.0

    def _bases(self) -> list[int]:
        """Return the `k` bases of the digits that number its values, if they can be counted."""
        raise NotImplementedError

    def _digits(self, genes: Numbers) -> Any:
        """Return the digits `[..., k]` of a value."""
        raise NotImplementedError

    def _from_digits(self, digits: Numbers) -> Any:
        """Return the genes `[..., size]` of the value with these digits."""
        raise NotImplementedError

    def _require_sound(self, where: str) -> None:
        """Refuse a wrong variable by its path."""
        if self._fault:
            raise ValueError(f"{where} is {self!r}. {self._fault}")

    @contextlib.contextmanager
    def _named(self, where: str, verb: str = "is") -> Iterator[None]:
        """Refuse a wrong variable, and put its path before any other complaint about it."""
        try:
            if self._fault:
                raise ValueError(self._fault)
            yield
        except ValueError as error:
            raise ValueError(f"{where} {verb} {self!r}. {error}") from None

    def __repr__(self) -> str:
        words = []
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if type(value) is type(field.default) and value == field.default:
                continue
            text = reprlib.repr(value)
            words.append(f"{field.name}={text}" if field.kw_only else text)
        return f"{type(self).__name__}({', '.join(words)})"


def arrays_for(x: object) -> tuple[Any, Any]:
    """Return the library that computes on `x`, and `x` as that takes it."""
    if isinstance(x, jnp.ndarray):
        return jnp, x
    x = np.asarray(x)
    return np, x.astype(float) if x.dtype.kind == "f" else x


def integers_like(genes: Numbers) -> Any:
    """Return the type of decoded integers. It follows the genes, whatever JAX is set to now."""
    return np.int64 if genes.dtype == np.float64 else np.int32


def finite(name: str, x: object, *, whole: bool = False) -> np.ndarray:
    """Return `x` as finite float64, or raise a `ValueError`."""
    try:
        array = np.asarray(x)
        array = np.array(array.tolist()) if array.dtype == object else array
        is_number = array.dtype.kind in "iu" or jnp.issubdtype(array.dtype, jnp.floating)
    except (TypeError, ValueError):
        is_number = False
    if not is_number or np.ma.is_masked(x) or not np.isfinite(array := array.astype(float)).all():
        raise ValueError(f"{name} must be a finite number, or an array of them; got {x!r}.")
    if whole and (array % 1).any():
        raise ValueError(f"{name} must be whole, got {x!r}.")
    return array


def total(combine: Callable[[list[float]], float], counts: list[float]) -> float:
    """Return the sum or product of counts. An int can be too large to combine with infinity."""
    return math.inf if math.inf in counts else combine(counts)


def as_shape(shape: Any) -> tuple[int, ...]:
    """Return a user's shape, which may be one size, as a tuple."""
    sizes = shape if isinstance(shape, tuple | list) else [shape]
    return tuple(checks.count("Each size in shape", size) for size in sizes)


def as_tuples(x: object) -> Any:
    """Return an array as a Python number or as nested tuples, which can be hashed."""
    x = x.tolist() if isinstance(x, np.ndarray) else x
    return tuple(map(as_tuples, x)) if isinstance(x, list) else x
