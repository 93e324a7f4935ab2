"""Numbers between two ends: one gene for each, which runs from one end at -1 to the other at 1."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from evojax_lab.core import promotion
from evojax_lab.core.types import Numbers
from evojax_lab.core.variables.base import (
    Variable,
    arrays_for,
    as_shape,
    as_tuples,
    finite,
    integers_like,
)
from evojax_lab.core.variables.grid import Grid

# The narrowest cell of an integer, in a gene's roundings. Traced arithmetic adds more of them.
_HOST_ROUNDINGS = 1
_TRACED_ROUNDINGS = 16
_USE_X64 = 'or call jax.config.update("jax_enable_x64", True) first'


@dataclasses.dataclass(frozen=True, repr=False)
class _Range(Variable):
    lower: Any
    upper: Any
    _: dataclasses.KW_ONLY
    step: Any = None
    log: bool = False
    shape: Any = ()
    start: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _cleaned(self) -> dict[str, Any]:
        is_whole = isinstance(self, Integer)
        names = ["lower", "upper", "start"][: 2 if self.start is None else 3]
        given = {name: finite(name, getattr(self, name), whole=is_whole) for name in names}
        shape = as_shape(self.shape)
        try:
            shape = shape or np.broadcast_shapes(*(x.shape for x in given.values()))
            lower, upper, *start = (np.broadcast_to(x, shape) for x in given.values())
        except ValueError:
            shapes = ", ".join(f"{name} {x.shape}" for name, x in given.items())
            raise ValueError(f"These shapes do not fit shape={shape}: {shapes}.") from None
        if not lower.size or (lower > upper).any():
            raise ValueError("Its range is empty. Give lower first, and then upper.")
        if not isinstance(self.log, bool | np.bool_):
            raise ValueError(f"log must be True or False, got {self.log!r}.")
        if self.log and (lower <= 0).any():
            raise ValueError("A log scale needs lower > 0. Raise lower, or leave out log=True.")
        if any(((x < lower) | (x > upper)).any() for x in start):
            raise ValueError("Its start lies outside its range. Start inside it, or widen it.")
        if is_whole and max(-lower.min(), upper.max()) >= 2**53:
            raise ValueError("Its ends are too large. Search for an offset, or use a Real.")
        cleaned = {name: as_tuples(x.astype(int) if is_whole else x) for name, x in given.items()}
        return cleaned | {"step": self._cleaned_step(), "shape": shape, "log": bool(self.log)}

    def _cleaned_step(self) -> float | None:
        if self.step is None:
            return None
        is_whole = isinstance(self, Integer)
        step = finite("step", self.step, whole=is_whole)
        if step.ndim or step <= 0:
            raise ValueError(f"step must be one number above 0, got {self.step!r}.")
        if is_whole and step == 1:
            return None
        if self.log:
            raise ValueError(
                "Equal steps do not suit a log scale. Leave out one of the two; or search an "
                "Integer for the exponent, and raise to that power in your function."
            )
        lower, upper = self._ends()
        grid = Grid(lower, upper, float(step), is_whole)
        if (grid.last >= 2**53).any():
            raise ValueError("Its step is too small for its range. Raise it, or leave it out.")
        if not grid.holds(upper) or ((grid.last == 0) & (lower < upper)).any():
            below = lower + np.floor((upper - lower) / step) * step
            fits = [_as_text(below), _as_text(below + step)]
            raise ValueError(
                f"upper is not a whole number of steps above lower. Make it {' or '.join(fits)}."
            )
        if self.start is not None and not grid.holds(np.asarray(self.start, float)):
            raise ValueError("Its start is not a whole number of steps above lower. Move it.")
        return int(step) if is_whole else float(step)

    @functools.cached_property
    def _grid(self) -> Grid:
        """Its values, if it has a step."""
        return Grid(*self._ends(), float(self.step), is_whole=isinstance(self, Integer))

    @functools.cached_property
    def _steps(self) -> "Integer":
        """The number of steps above `lower`, which is what the genes hold if it has a step."""
        start = None if self.start is None else self._grid.steps(np.asarray(self.start, float))
        return Integer(0, self._grid.last, shape=self.shape, start=start)

    def _searched(self) -> Variable:
        return self if self.step is None else self._steps

    def _decode_steps(self, genes: Numbers) -> Any:
        genes = arrays_for(genes)[1]
        return self._grid.values(self._steps.decode(genes), like=genes)

    def _encode_steps(self, values: Any) -> Any:
        return self._steps.encode(self._grid.steps(values))

    def _has_type_of(self, value: object) -> bool:
        return (np.asarray(value).dtype.kind in "iu") == isinstance(self, Integer)

    def _read(self, given: object) -> np.ndarray:
        values = finite("It", given, whole=isinstance(self, Integer))
        if values.shape[max(values.ndim - len(self.shape), 0) :] != self.shape:
            raise ValueError(f"It must have shape {self.shape}, got {values.shape}.")
        lower, upper = self._ends()
        slack = 0 if isinstance(self, Integer) else np.finfo(np.float32).eps * np.abs(values)
        if ((values + slack < lower) | (values - slack > upper)).any():
            raise ValueError(f"{given!r} lies outside the range. Stay inside it, or widen it.")
        if self.step is not None and not self._grid.holds(values, np.finfo(np.float32).eps.item()):
            raise ValueError(
                f"{given!r} is not a whole number of steps above lower. Round it, or change step."
            )
        return values.clip(lower, upper)

    def _start(self) -> np.ndarray:
        if self.step is not None:
            return self._steps._start()
        if self.start is not None:
            return self.encode(np.broadcast_to(self.start, self.shape))
        return np.zeros(self.size)

    def _ends(self) -> tuple[np.ndarray, np.ndarray]:
        return np.asarray(self.lower, float), np.asarray(self.upper, float)

    def _shaped(self, genes: Numbers) -> Any:
        return genes.reshape(genes.shape[:-1] + self.shape)

    def _flat(self, x: Numbers) -> Any:
        return x.reshape(*x.shape[: x.ndim - len(self.shape)], self.size)

    def _axis(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the value at gene 0, and half of the range, or of its logarithm."""
        if self.log:
            return np.sqrt(lower) * np.sqrt(upper), (np.log(upper) - np.log(lower)) / 2
        return lower / 2 + upper / 2, upper / 2 - lower / 2


@promotion.relaxed
class Real(_Range):
    """A float between two ends, both included.

    Args:
        lower, upper: the ends; numbers, or arrays for different ends in each place.
        step: the distance between its values, if not all floats will do. With 0.1 the function gets
            exactly 0.3, and a strategy searches the number of steps as an `Integer`.
        log: whether to search on a log scale, as for a rate that spans powers of ten.
        shape: that of an array of such floats. By default it is that of the ends.
        start: where a search starts; by default in the middle of the scale.

    >>> x0 = {"rate": el.Real(1e-6, 1, log=True), "weights": el.Real(-1, 1, shape=(3,))}
    >>> problem = el.HostProblem(lambda x: x["rate"], x0, direction="minimize")
    >>> el.evaluate(problem, x0, repeats=1).tolist()
    [0.001]
    """

    @property
    def count(self) -> float:
        if self.step is not None:
            return self._steps.count
        return 1 if np.all(np.equal(*self._ends())) else math.inf

    def decode(self, genes: Numbers) -> Any:
        if self.step is not None:
            return self._decode_steps(genes)
        xp, x = arrays_for(genes)
        x = self._shaped(x)
        middle, half = (y.astype(x.dtype) for y in self._axis(*self._ends()))
        values = middle * xp.exp(half * x) if self.log else middle + half * x
        lower, upper = self._ends_in(x.dtype)
        return xp.where(x <= -1, lower, xp.where(x >= 1, upper, xp.clip(values, lower, upper)))

    def encode(self, values: Any) -> Any:
        if self.step is not None:
            return self._encode_steps(values)
        xp, values = arrays_for(values)
        middle, half = self._axis(*self._ends())
        offset = xp.log(values / middle) if self.log else values - middle
        return self._flat(xp.clip(offset / np.where(half > 0, half, np.inf), -1, 1))

    def _given(self, genes: Any) -> Any:
        """On the host, a gene that stands for a short decimal, such as 0.1, gives exactly that."""
        values = self.decode(genes)
        if self.step is not None or not isinstance(genes, np.ndarray):
            return values
        lower, upper = self._ends()
        shaped = self._shaped(genes)
        with np.errstate(all="ignore"):
            step = self._axis(lower, upper)[1] * np.spacing(np.abs(shaped))
            step = np.maximum(step * values if self.log else step, 1e-15 * np.abs(values))
            places = np.floor(-np.log10(step))
            up = 10 ** np.maximum(places, 0)
            down = 10 ** np.maximum(-places, 0)
            short = (np.round(values * up / down) * down / up).clip(lower, upper)
            is_same = self._shaped(self.encode(short)).astype(genes.dtype) == shaped
        return np.where(is_same & (np.abs(shaped) < 1), short, values)

    def _bases(self) -> list[int]:
        return [1] * self.size

    def _digits(self, genes: Numbers) -> Any:
        return arrays_for(genes)[0].zeros(genes.shape, np.int32)

    def _from_digits(self, digits: Numbers) -> Any:
        return 0.0 * digits

    def _ends_in(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Return the outermost numbers of `dtype` in the range, or the nearest if there is none."""
        lower, upper = self._ends()
        far = np.array(np.inf, dtype)
        low = lower.astype(dtype)
        high = upper.astype(dtype)
        first = np.where(low < lower, np.nextafter(low, far), low)
        last = np.where(high > upper, np.nextafter(high, -far), high)
        return np.where(first > last, low, first), np.where(first > last, low, last)

    def _require_precision(self, dtype: np.dtype, is_traced: bool) -> None:
        lower, upper = self._ends()
        info = np.finfo(dtype)
        size = np.maximum(np.abs(lower), np.abs(upper))
        is_narrow = (lower < upper) & (upper / 2 - lower / 2 < 8 * float(info.eps) * size)
        is_beyond = (size > float(info.max)) | (self.log & (lower < float(info.tiny)))
        if self.step is not None:
            self._steps._require_precision(dtype, is_traced)
            is_narrow |= self.step < 2 * float(info.eps) * size
        if is_traced and (is_narrow | is_beyond).any():
            raise ValueError(
                f"A traced function gets {dtype}, which cannot resolve this range. Shift or scale "
                f"it, {_USE_X64}."
            )


@promotion.relaxed
class Integer(_Range):
    """A whole number between two ends, both included. Each value has a cell of its gene's range.

    Args:
        lower, upper: the ends; numbers, or arrays for different ends in each place.
        step: the distance between its values, from `lower` on; by default 1.
        log: whether to search on a log scale, which gives small values wider cells.
        shape: that of an array of such numbers. By default it is that of the ends.
        start: where a search starts; by default in the middle of the scale.

    >>> problem = el.HostProblem(lambda n: abs(n - 3), el.Integer(1, 8), direction="minimize")
    >>> el.evolve(el.GA(pop_size=32), problem, generations=1).solution.params
    3
    """

    @property
    def counts(self) -> np.ndarray:
        """The number of values of each gene, `[size]`."""
        if self.step is not None:
            return self._steps.counts
        lower, upper = self._ends()
        return np.broadcast_to(upper - lower + 1, self.shape).astype(int).ravel()

    @property
    def count(self) -> float:
        return math.prod(self.counts.tolist())

    def decode(self, genes: Numbers) -> Any:
        if self.step is not None:
            return self._decode_steps(genes)
        xp, x = arrays_for(genes)
        whole = integers_like(x)
        x = self._shaped(x)
        lower, upper = self._ends()
        if self.log:
            middle, half = (y.astype(x.dtype) for y in self._axis(lower - 0.5, upper + 0.5))
            steps = xp.round(middle * xp.exp(half * x)) - lower.astype(x.dtype)
        else:  # A sum and then a product cannot be fused, so every program rounds them alike.
            steps = xp.floor((x + 1) * ((upper - lower + 1) / 2).astype(x.dtype))
        steps = xp.clip(xp.nan_to_num(steps), 0, (upper - lower).astype(x.dtype))
        return lower.astype(whole) + steps.astype(whole)

    def encode(self, values: Any) -> Any:
        if self.step is not None:
            return self._encode_steps(values)
        below, above = self._edges(values)
        return (below + above) / 2

    def cell(self, genes: Numbers) -> tuple[Any, Any]:
        """Return the edges `[..., size]` between which each gene keeps its value; -1, 1 at ends."""
        if self.step is not None:
            return self._steps.cell(genes)
        genes = arrays_for(genes)[1]
        below, above = self._edges(self.decode(genes))
        return below.astype(genes.dtype), above.astype(genes.dtype)

    def _edges(self, values: Numbers) -> tuple[Any, Any]:
        xp, values = arrays_for(values)
        lower, upper = self._ends()
        steps = values - lower.astype(int)
        if self.log:
            middle, half = self._axis(lower - 0.5, upper + 0.5)
            below, above = (xp.log((values + x) / middle) / half for x in (-0.5, 0.5))
        else:
            below, above = (2 * (steps + x) / (upper - lower + 1) - 1 for x in (0, 1))
        below = xp.where(steps <= 0, -1, below)
        above = xp.where(steps >= upper - lower, 1, above)
        return self._flat(below), self._flat(above)

    def _start(self) -> np.ndarray:
        return self.encode(self.decode(super()._start()))  # The middle may be an edge.

    @property
    def _stride(self) -> Any:
        below, above = self._edges(np.broadcast_to(self.lower, self.shape))  # the widest cell
        return np.minimum((above - below) / 2, 0.5)

    def _bases(self) -> list[int]:
        return list(self.counts.tolist())

    def _digits(self, genes: Any) -> Any:
        return self._flat(self.decode(genes) - np.asarray(self.lower))

    def _from_digits(self, digits: Any) -> Any:
        return self.encode(self._shaped(digits) + np.asarray(self.lower))

    def _require_precision(self, dtype: np.dtype, is_traced: bool) -> None:
        lower, upper = self._ends()
        cells = self if self.step is None else self._steps
        below, above = cells._edges(np.broadcast_to(cells.upper, self.shape))
        least = np.finfo(dtype).eps * (_TRACED_ROUNDINGS if is_traced else _HOST_ROUNDINGS)
        # On a log scale the value itself is computed as a float, and not its step from lower.
        most = 2 / least if self.log else np.iinfo(f"i{dtype.itemsize}").max
        if (above - below).min() < least or max(-lower.min(), upper.max()) > most:
            raise ValueError(
                f"Genes of {dtype} cannot tell so many or such large integers apart. Search in "
                f"coarser steps, round a Real, {_USE_X64}."
            )


def _as_text(x: np.ndarray) -> str:
    texts = [f"{number:.12g}" for number in np.ravel(x)]
    return f"[{', '.join(texts)}]" if np.ndim(x) else texts[0]
