"""Pytrees: dataclasses and named tuples that are ones, and choosing between two."""

import dataclasses
import inspect
import re
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp
from jax import Array

_DISCRETE = {"int", "bool", "str", "tuple", "None", "Optional", "Union", "typing", "class"}


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as part of the compiled program, as integers, text and functions are.

    Args:
        default: the field's default, if it has one.

    >>> class Banded(el.GA):
    ...     bands: tuple[float, ...] = el.static(default=(0.1, 0.2))
    >>> len(jax.tree.leaves(Banded())) == len(jax.tree.leaves(el.GA()))
    True
    """
    return dataclasses.field(default=default, metadata={"static": True})


class Default(float):
    """A field's default that adapts to the problem, as the same number, if given, does not."""


class DefaultSize(int):
    """A default `pop_size`, which a run may fit to its budget, and an `Optimizer` to a batch."""


def _is_static(field: dataclasses.Field[Any]) -> bool:
    # An annotation may be a type or its text, so its words are what both have in common.
    words = set(re.findall(r"\w+", str(field.type)))
    is_code = bool(words & {"Callable", "Literal"})
    return field.metadata.get("static", False) or is_code or words <= _DISCRETE


@dataclass_transform(
    frozen_default=True, kw_only_default=True, field_specifiers=(static, dataclasses.field)
)
class Node:
    """Makes each subclass a dataclass whose non-static fields are pytree children."""

    def __init_subclass__(cls) -> None:
        inherited = getattr(cls, "__dataclass_fields__", {}).keys()
        if ignored := inherited & vars(cls).keys() - inspect.get_annotations(cls).keys():
            raise TypeError(
                f"{cls.__name__} must annotate {sorted(ignored)} to change the default."
            )
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, kw_only=True)(cls))  # type: ignore[arg-type]
        # Node's own guard takes over, so that a `@dataclass(frozen=True)` on top does no harm.
        del cls.__setattr__, cls.__delattr__
        fixed = [f.name for f in fields if _is_static(f)]
        traced = [f.name for f in fields if f.name not in fixed]
        # The flags are traced too, so that a number in place of a default compiles nothing.
        adaptive = [f.name for f in fields if isinstance(f.default, Default)]
        flags = [f"_{name}_is_default" for name in adaptive]

        def flatten(node: Node) -> tuple[list[Any], tuple[Any, ...]]:
            values = [getattr(node, name) for name in traced]
            values = [float(x) if isinstance(x, Default) else x for x in values]
            keys = map(jax.tree_util.GetAttrKey, traced + flags)
            children = list(zip(keys, [*values, *map(node._is_default, adaptive)], strict=True))
            constants = [getattr(node, name) for name in fixed]
            constants = [int(x) if isinstance(x, DefaultSize) else x for x in constants]
            return children, (cls, *constants)

        def unflatten(aux: tuple[Any, ...], children: Any) -> Node:
            # Skips `__post_init__`: its checks are for users' values, not for JAX's placeholders.
            node = object.__new__(cls)
            node._set(**dict(zip(fixed + traced + flags, [*aux[1:], *children], strict=True)))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"{name} is frozen. Use .replace({name}=...).")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed, and checked again."""
        node = dataclasses.replace(self, **changes)  # type: ignore[type-var]
        for name in vars(node).keys() - changes.keys():
            if (flag := f"_{name}_is_default") in vars(self):
                node._set(**{flag: vars(self)[flag]})
        return node

    def _is_default(self, name: str) -> Any:
        """Whether a field holds a `Default`. Under `jit` this is a traced boolean."""
        return vars(self).get(f"_{name}_is_default", isinstance(getattr(self, name), Default))

    def _set(self, **values: Any) -> None:
        """Store the cleaned values of fields, from `__post_init__`."""
        self.__dict__.update(values)


class WithKeywords:
    """Among a class's bases, it adds fields to a named tuple that unpacking leaves out."""

    _fields: ClassVar[tuple[str, ...]]
    _keywords: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        if "_keywords" not in vars(cls):  # JAX takes a user's subclass for a plain named tuple.
            return
        names = cls._fields + cls._keywords
        keys = tuple(map(jax.tree_util.GetAttrKey, names))
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda x: ([(key, getattr(x, key.name)) for key in keys], None),
            lambda _, children: cls(**dict(zip(names, children, strict=True))),
        )

    def _asdict(self) -> dict[str, Any]:
        given = tuple(name for name in self._keywords if getattr(self, name) is not None)
        return {name: getattr(self, name) for name in self._fields + given}

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    __replace__ = _replace

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={x!r}" for name, x in self._asdict().items())
        return f"{type(self).__name__}({fields})"


def keep_if(condition: Array, new: Any, old: Any) -> Any:
    """Return the pytree `new` where `condition` holds, else `old`."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), new, old)


def carried_over(old: Any, new: Any) -> Any:
    """Return the pytree `new`, with each leaf that `old` has in the same place and shape."""
    kept = {(path, x.shape): x for path, x in jax.tree.leaves_with_path(old)}
    return jax.tree.map_with_path(lambda path, x: kept.get((path, x.shape), x), new)


def with_fixed_dtype(leaf: Any) -> Array:
    """Return a leaf of a loop's state as an array: a weak type would change, and compile twice."""
    leaf = jnp.asarray(leaf)
    return leaf.astype(leaf.dtype) if jax.typeof(leaf).weak_type else leaf
