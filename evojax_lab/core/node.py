"""Pytrees: frozen dataclasses that are ones, and choosing between two."""

import dataclasses
from typing import Any, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

_STATIC_TYPES = {int, bool, str, "int", "bool", "str"}


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as part of the compiled program, as `int`, `bool` and `str` fields are."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(static, dataclasses.field)
)
class Node:
    """Makes each subclass a dataclass whose non-static fields are pytree children."""

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        fixed = [f.name for f in fields if f.metadata.get("static") or f.type in _STATIC_TYPES]
        traced = [f.name for f in fields if f.name not in fixed]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(node, name)) for name in traced]
            return children, (cls, *(getattr(node, name) for name in fixed))

        def unflatten(aux: tuple[Any, ...], children: Any) -> Node:
            # Skips `__post_init__`: its checks are for users' values, not for JAX's placeholders.
            node = object.__new__(cls)
            node._set(**dict(zip(fixed + traced, [*aux[1:], *children], strict=True)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed, and checked again."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _set(self, **values: Any) -> None:
        """Store the cleaned values of fields, from `__post_init__`."""
        self.__dict__.update(values)


def keep_if(condition: Array, new: Any, old: Any) -> Any:
    """Return the pytree `new` where `condition` holds, else `old`."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def with_fixed_dtype(leaf: Any) -> Array:
    """Return a leaf of a loop's state as an array: a weak type would change, and compile twice."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf
