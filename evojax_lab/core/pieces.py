"""Works through a large array in pieces, so that no temporary array is as large as it is."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax

T = TypeVar("T")

SIZE = 2**19  # numbers in a piece, which then fits a CPU's cache


def fold(fn: Callable[[T, Any, int], T], carry: T, length: int, size: int = SIZE) -> T:
    """Return the carry after `fn(carry, start, count)` for each piece of `range(length)`."""
    whole_pieces, rest = divmod(length, size)

    def step(i: Any, carry: T) -> T:
        return fn(carry, i * index(size), size)

    if whole_pieces:
        carry = lax.fori_loop(index(0), index(whole_pieces), step, carry)
    if rest:
        carry = fn(carry, index(whole_pieces * size), rest)
    return carry


def index(place: int) -> Any:
    """Return a place in a genome in the widest type there is, as a model may outgrow an int32."""
    return jax.dtypes.canonicalize_dtype(np.uint64).type(place)
