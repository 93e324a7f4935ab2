"""Spaces of observations and actions, and the heads that decode a network's outputs into them.

Spaces are read by their attributes, so those of gymnax and Gymnasium serve as well as these.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks

_NO_INTEGER = np.iinfo(np.int32).min  # An integer action has no NaN.
_MAX_INTEGER = 2**31 - 128  # the largest int32 that float32 holds


@dataclasses.dataclass(frozen=True)
class Discrete:
    """The integers from 0 to `n - 1`. As actions, they are chosen by the largest of `n` outputs.

    >>> el.Policy(el.MLP(), el.Box(-1, 1, (4,)), el.Discrete(3)).network.out_features
    3
    """

    n: int
    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[Any] = np.dtype(np.int32)

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", checks.count("n", self.n))


@dataclasses.dataclass(eq=False)
class Box:
    """Arrays whose numbers lie between `low` and `high`, both included.

    As actions, outputs are squashed into it by tanh, or clipped where a side is infinite.

    Args:
        low, high: each a number, or an array that broadcasts to `shape`.
        shape: by default, that of `low` and `high`.
        dtype: with an integer type, actions are int32, and each gets an equal part of tanh's range.

    >>> el.Box([0, -1], 1).shape, el.Box(-np.inf, np.inf, (4,)).shape
    ((2,), (4,))
    """

    low: Any
    high: Any
    shape: Any = None
    dtype: Any = np.float32

    def __post_init__(self) -> None:
        low, high = np.array(self.low, float), np.array(self.high, float)
        try:
            both = np.broadcast(low, high).shape
            self.shape = both if self.shape is None else _shape(self.shape)
            self.low, self.high = (np.broadcast_to(side, self.shape) for side in (low, high))
        except ValueError as error:
            raise ValueError(
                f"low has shape {low.shape} and high has {high.shape}, which do not fit a Box of "
                f"shape {self.shape}. Give each as one number, or in that shape."
            ) from error
        if not np.all(self.low <= self.high):
            raise ValueError(f"low must be at most high, got {low} and {high}.")
        self.dtype = np.dtype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Head:
    """Turns raw outputs of the given `shape` into what the user wants.

    `kind` is `"raw"` (predictions or logits), `"argmax"` (a discrete action, counted from `low` if
    there is one), or `"box"` or `"integer"` (an action between `low` and `high`, which are flat).
    """

    kind: str
    shape: tuple[int, ...]
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    def __call__(self, outputs: Array) -> Array:
        outputs = outputs.reshape(self.shape)
        if self.kind == "raw":
            return outputs
        if self.kind == "argmax":
            index = jnp.where(jnp.isnan(outputs).any(), -1, jnp.argmax(outputs)).astype(jnp.int32)
            return index + int(self.low[0]) if self.low else index
        low, high = (np.reshape(side, self.shape) for side in (self.low, self.high))
        if self.kind == "box":
            # Environments write the largest float, or thereabouts, for "no limit".
            squashed = _squashed(outputs, low, high, is_closed=high - low < 1e30)
            return jnp.clip(squashed, low, high).astype(jnp.float32)
        # The halves give the two ends as wide a share as the integers between them.
        squashed = _squashed(outputs, low - 0.5, high + 0.5, np.maximum(-low, high) < _MAX_INTEGER)
        whole = jnp.floor(jnp.clip(squashed, low, high) + 0.5).astype(jnp.int32)
        whole = jnp.clip(whole, low.astype(np.int32), high.astype(np.int32))
        return jnp.where(jnp.isnan(outputs), _NO_INTEGER, whole)

    def failed(self, y: Array) -> Array:
        if self.kind == "argmax":
            return y < int(self.low[0] if self.low else 0)
        return jnp.any(y == _NO_INTEGER if self.kind == "integer" else jnp.isnan(y))


def _squashed(outputs: Array, low: np.ndarray, high: np.ndarray, is_closed: np.ndarray) -> Array:
    start, stop = np.where(is_closed, low, 0), np.where(is_closed, high, 0)
    squashed = (start + stop) / 2 + (stop - start) / 2 * jnp.tanh(outputs)
    return jnp.where(is_closed, squashed, outputs)


def action_head(space: Any) -> tuple[Head, str]:
    """Return the decoder of a space's actions, and the space in words."""
    if hasattr(space, "n") and not getattr(space, "shape", ()):
        start = int(getattr(space, "start", 0))
        head = Head("argmax", (int(space.n),), (start,) if start else ())
        return head, f"the action space Discrete({space.n})"
    if not hasattr(space, "low"):
        raise ValueError(
            f"Actions must be Discrete or a Box, got {type(space).__name__}. Let the environment "
            "take one array, such as one from Box(0, 3, (2,), int), and split it in its step."
        )
    shape = _shape(space.shape)
    sides = [np.broadcast_to(np.asarray(side, float), shape) for side in (space.low, space.high)]
    if np.dtype(getattr(space, "dtype", float)).kind in "iub":
        kind, whole = "integer", [np.ceil(sides[0]), np.floor(sides[1])]
        limits = np.clip(whole, -_MAX_INTEGER, _MAX_INTEGER)
    else:
        with np.errstate(over="ignore"):
            kind, limits = "box", np.nan_to_num(np.array(sides, np.float32))
    low, high = map(tuple, limits.reshape(2, -1).tolist())
    return Head(kind, shape, low, high), f"the action space Box{shape}"


def example_of(space: Any) -> Any:
    """Return the shapes and dtypes of an observation, from a space or a pytree of them."""

    def describe(space: Any) -> jax.ShapeDtypeStruct:
        if getattr(space, "shape", None) is None:
            raise ValueError(
                "observation_space must have a shape and a dtype, as Box(-1, 1, (4,)) has; got "
                f"{type(space).__name__}."
            )
        dtype = jax.dtypes.canonicalize_dtype(getattr(space, "dtype", np.float32))
        return jax.ShapeDtypeStruct(_shape(space.shape), dtype)

    return jax.tree.map(describe, space)


def _shape(sizes: Any) -> tuple[int, ...]:
    return tuple(np.ravel(sizes).astype(int).tolist())
