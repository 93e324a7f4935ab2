"""Turns an observation with parts, or a discrete one, into the one array that a network takes."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.policy import spaces

MASK = "action_mask"

_MAX_ONE_HOT = 2**20


@dataclasses.dataclass(frozen=True)
class Part:
    """An array within an observation. With `sizes`, each number is one of so many from a start."""

    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    dtype: str
    sizes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()

    @classmethod
    def of(cls, path: Any, space: Any, one_hot: bool) -> "Part":
        example = spaces.example_of(space)
        sizes, starts = spaces.choices(space) if one_hot else ((), ())
        if sum(sizes) > _MAX_ONE_HOT:
            raise ValueError(
                f"One-hot, this observation would be {sum(sizes):,} inputs; the limit is "
                f"{_MAX_ONE_HOT:,}. Pass observe=, a function that gives fewer features."
            )
        keys = tuple(
            next(getattr(x, a) for a in ("key", "idx", "name") if hasattr(x, a)) for x in path
        )
        return cls(keys, example.shape, example.dtype.name, sizes, starts)

    @property
    def name(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    @property
    def width(self) -> int:
        return sum(self.sizes) or math.prod(self.shape)

    def find(self, observation: Any) -> Any:
        try:
            for key in self.path:
                is_item = not isinstance(key, str) or isinstance(observation, Mapping)
                observation = observation[key] if is_item else getattr(observation, str(key))
        except (AttributeError, LookupError, TypeError):
            raise ValueError(f"The policy reads {self.name}, which is missing.") from None
        return observation

    def read(self, observation: Any) -> Array:
        x = jnp.asarray(self.find(observation))
        if x.size != math.prod(self.shape):
            raise ValueError(
                f"Expected one {self.name} of shape {self.shape}, got {x.shape}. "
                "For a batch, use jax.vmap(solution)(inputs)."
            )
        return x.reshape(self.shape)

    def features(self, observation: Any) -> Array:
        x = self.read(observation)
        if self.sizes:
            ranges = zip(x.ravel(), self.starts, self.sizes, strict=True)
            x = jnp.concatenate([i == np.arange(start, start + n) for i, start, n in ranges])
        return x.astype(jnp.float32)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Joins the `parts` in one vector. A single part keeps its shape, as an image must."""

    parts: tuple[Part, ...]
    mask: tuple[Part, ...] = ()

    @classmethod
    def of(cls, space: Any, one_hot: bool) -> "Encoder | None":
        """Return None for an observation that is the network's input as it stands."""
        found = [Part.of(*x, one_hot) for x in jax.tree.leaves_with_path(spaces.as_tree(space))]
        mask = tuple(x for x in found if x.path[:1] == (MASK,))
        parts = tuple(x for x in found if x not in mask)
        if not parts:
            raise ValueError("The observation holds nothing for the network to see.")
        return cls(parts, mask) if parts[0].path or parts[0].sizes else None

    @property
    def shape(self) -> tuple[int, ...]:
        is_whole = len(self.parts) == 1 and not self.parts[0].sizes
        return self.parts[0].shape if is_whole else (sum(x.width for x in self.parts),)

    @property
    def is_one_hot(self) -> np.ndarray:
        """Which inputs are. Standardised, a rare value would be a huge input."""
        widths = [x.width for x in self.parts]
        return np.repeat([bool(x.sizes) for x in self.parts], widths).reshape(self.shape)

    def example(self) -> Any:
        """Return the types of an observation, with a dict for each container."""
        root: dict[Any, Any] = {}
        for part in (*self.parts, *self.mask):
            *outer, last = None, *part.path
            holder = functools.reduce(lambda x, key: x.setdefault(key, {}), outer, root)
            holder[last] = jax.ShapeDtypeStruct(part.shape, np.dtype(part.dtype))
        return root[None]

    def features(self, observation: Any) -> Array:
        flat = [x.features(observation).ravel() for x in self.parts]
        return jnp.concatenate(flat).reshape(self.shape)

    def allowed(self, observation: Any) -> Array | None:
        """Return the mask of the actions, flat, if there is one."""
        flat = [x.read(observation).ravel() != 0 for x in self.mask]
        return jnp.concatenate(flat) if flat else None

    def strays(self, observation: Any) -> Iterator[str]:
        """Yield a complaint for each discrete part outside its space. It would be all zeros."""
        for part in (x for x in self.parts if x.sizes):
            x = np.ravel(part.find(observation))
            if len(x) == len(part.sizes):
                index = x - np.array(part.starts)
                if np.any((index < 0) | (index >= part.sizes) | (index % 1 != 0)):
                    yield (
                        f"{part.name} is {x.tolist()}, but must be whole numbers that start at "
                        f"{list(part.starts)}, with {list(part.sizes)} values."
                    )
