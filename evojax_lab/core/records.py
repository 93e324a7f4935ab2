"""Named tuples with keyword-only fields, which unpacking leaves out."""

from typing import Any, ClassVar, Self

import jax


class WithKeywords:
    """Comes before a named tuple among a class's bases, and makes that class a pytree."""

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
