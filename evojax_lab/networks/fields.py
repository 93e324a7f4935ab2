"""The fields that networks share, cleaned so that equal networks are equal and can be saved."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import numpy as np
from jax import Array

from evojax_lab.core import checks

Activation = str | Callable[[Array], Array]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "sigmoid": nn.sigmoid,
    "tanh": nn.tanh,
}


def sizes(name: str, value: Any, *, may_be_empty: bool = True) -> tuple[int, ...]:
    """Return one size, or any sequence of them, as a tuple."""
    cleaned = tuple(checks.count(f"each of {name}", size) for size in np.ravel(value).tolist())
    if not cleaned and not may_be_empty:
        raise ValueError(f"{name} needs at least one layer, such as (16,); got {value!r}.")
    return cleaned


def optional_count(name: str, value: Any, minimum: int = 1) -> int | None:
    return None if value is None else checks.count(name, value, minimum=minimum)


def activation(value: Activation) -> Callable[[Array], Array]:
    return checks.lookup("activation", value, _ACTIVATIONS)


def named(value: Activation) -> Activation:
    """Return an activation's name if it has one, so that a saved network rebuilds itself."""
    function = activation(value)
    return next((name for name, x in _ACTIVATIONS.items() if x is function), function)


def filled(network: nn.Module, name: str = "out_features") -> int:
    """Return a size that a problem fills in, if it was left open."""
    if (size := getattr(network, name)) is None:
        kind = type(network).__name__
        raise ValueError(f"Outside a problem, {kind} needs its size: {kind}({name}=...).")
    return size
