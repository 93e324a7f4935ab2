"""Behaviours that are gathered while an episode runs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import checks, promotion

_COMBINE = {"mean": jnp.add, "sum": jnp.add, "min": jnp.minimum, "max": jnp.maximum}


@dataclasses.dataclass(frozen=True)
class OverSteps:
    """A behaviour accumulated over the steps of an episode, with no trajectory stored.

    Attributes:
        fn: `(state, action) -> numbers`, called with each action and the state that it led to.
        reduce: `"mean"`, `"sum"`, `"min"` or `"max"`.

    >>> reach = el.OverSteps(lambda state, action: abs(state.x), "max")
    >>> el.GymnaxProblem("CartPole-v1", el.MLP(), behavior=reach).behavior.reduce
    'max'
    """

    fn: Callable[[Any, Array], Any]
    reduce: str = "mean"

    def __post_init__(self) -> None:
        checks.one_of("reduce", self.reduce, _COMBINE)

    def _add(self, total: Array, steps: Array, state: Any, action: Array) -> Array:
        x = as_vector(promotion.call_users(self.fn, state, action))
        return jnp.where(steps == 0, x, _COMBINE[self.reduce](total, x))

    def _finish(self, total: Array, steps: Array) -> Array:
        return total / steps if self.reduce == "mean" else total


def as_vector(numbers: Any) -> Array:
    """Return any pytree of numbers as one float vector `[b]`."""
    vector = jnp.concatenate([jnp.ravel(jnp.asarray(x)) for x in jax.tree.leaves(numbers)])
    return vector.astype(jnp.promote_types(vector.dtype, jnp.float32))
