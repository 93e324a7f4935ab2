"""What `env_params` mean for every kind of environment: a change takes effect, or is refused."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.core import checks

Changes = dict[str, Any]


class _Derivation(NamedTuple):
    compute: Callable[[Any, Any], Any]
    sources: tuple[str, str]


# The cart-pole of Barto et al. (1983), as Gymnasium, gymnax and many copies of them have it, keeps
# these beside the fields that they were computed from, and its step reads only the results.
_DERIVED = {
    "total_mass": _Derivation(operator.add, ("masspole", "masscart")),
    "polemass_length": _Derivation(operator.mul, ("masspole", "length")),
}


def merged(layers: list[Any]) -> Changes:
    """Return the changes that dicts of `env_params` make, one after another."""
    for layer in layers:
        checks.instance("env_params", layer, Mapping, "{'gravity': 5.0}")
    return {name: x for layer in layers for name, x in layer.items()}


def with_derived(changes: Mapping[str, Any], owner: object) -> Changes:
    """Return `changes` to the fields of `owner`, with new values for those that follow from them.

    A field is left alone if `changes` has it, or if it did not follow from its sources before.
    """
    complete = dict(changes)
    for name, (compute, sources) in _DERIVED.items():
        if name in changes or changes.keys().isdisjoint(sources):
            continue
        if not all(hasattr(owner, field) for field in (name, *sources)):
            continue
        old_sources = [getattr(owner, field) for field in sources]
        is_drawn = any(isinstance(x, jax.core.Tracer) for x in old_sources)
        if is_drawn or is_same(getattr(owner, name), compute(*old_sources)):
            complete[name] = compute(*map(changes.get, sources, old_sources))
    return complete


def acting_directly(names: list[str]) -> list[str]:
    """Return the names of changed fields, without those that act through another of them."""
    sources = {source for name in names if name in _DERIVED for source in _DERIVED[name].sources}
    return [name for name in names if name not in sources]


def is_same(value: object, old: object) -> bool:
    """Whether setting `value` in place of `old` is known to be no change, in float32."""
    if value is old:
        return True
    try:
        return bool(np.all(np.asarray(value, np.float32) == np.asarray(old, np.float32)))
    except (TypeError, ValueError):  # It is traced, is not made of numbers, or has another shape.
        return isinstance(value, str) and value == old


def without_effect(name: str, cause: str, fix: str) -> ValueError:
    """Return the error for a change that would leave every episode as it is."""
    return ValueError(f"Changing {name!r} in env_params would have no effect, as {cause}. {fix}")
