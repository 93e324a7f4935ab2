"""What a strategy may know of a problem."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from evojax_lab.core import random
from evojax_lab.core.bounds import Box, check_order, mirror
from evojax_lab.core.genome import as_params
from evojax_lab.core.variables import Variables


@jax.tree_util.register_pytree_node_class
class Space:
    """The genomes that a strategy searches.

    Args:
        x0: `[dim]`, where the search starts.
        lower, upper: a number or `[dim]`. The engine maps genomes inside, so a strategy may
            propose any point.
        shapes: the shapes of the params' leaves, in the genome's order.
        sample: `key -> [dim]`, an independent starting genome.
        members: `[n, dim]`, genomes that a population starts from.
        behavior_size: the length of a behaviour, or None if the problem gives none or it is
            not known.
        num_objectives: the number of values that a member gets.
        num_constraints: the number of its constraints.
        variables: the `Variables` that the genes stand for, if `x0` had any.
        stochastic: whether a member's scores differ from one generation to the next.

    >>> el.Space([0, 0], lower=[-5, 0], upper=[5, np.inf]).scale.tolist()
    [5.0, 1.0]
    """

    def __init__(
        self,
        x0: Any,
        *,
        lower: Any = None,
        upper: Any = None,
        shapes: Sequence[Sequence[int]] | None = None,
        sample: Callable[[Array], Array] | None = None,
        members: Any = None,
        behavior_size: int | None = None,
        num_objectives: int = 1,
        num_constraints: int = 0,
        variables: Variables | None = None,
        stochastic: bool = False,
    ) -> None:
        x0 = as_params(x0, "x0")
        if not isinstance(x0, jax.Array) or x0.ndim > 1:
            raise ValueError(
                f"x0 must be one flat genome, [dim]; got shapes {jax.tree.map(jnp.shape, x0)}. "
                "For other params, use Evaluator(problem).space."
            )
        self.x0 = jnp.atleast_1d(x0).astype(jnp.promote_types(x0.dtype, jnp.float32))
        self.lower = self.upper = None
        if lower is not None or upper is not None:
            self.lower = self._vector(-math.inf if lower is None else lower)
            self.upper = self._vector(math.inf if upper is None else upper)
            check_order(self.lower, self.upper)
        self.members = None
        if members is not None:
            self.members = jnp.asarray(as_params(members, "members"), self.x0.dtype)
            if self.members.shape[1:] != self.x0.shape:
                raise ValueError(
                    f"members must have shape (n, {self.dim}), got {self.members.shape}."
                )
        self._sample = None if sample is None else Partial(sample)
        self.shapes = tuple(map(tuple, shapes or [self.x0.shape]))
        self.behavior_size = behavior_size
        self.num_objectives, self.num_constraints = num_objectives, num_constraints
        if variables is not None and (variables.dim != self.dim or self.lower is None):
            raise ValueError(
                f"These variables need {variables.dim} genes, and bounds of -1 and 1. "
                "Take the whole space from Evaluator(problem).space."
            )
        self.variables, self.stochastic = variables, bool(stochastic)

    @property
    def dim(self) -> int:
        """The length of a genome."""
        return self.x0.shape[-1]

    @property
    def bounds(self) -> Box | None:
        """`(lower, upper)`, or None if there are no bounds."""
        return None if self.lower is None or self.upper is None else (self.lower, self.upper)

    @property
    def scale(self) -> Array:
        """Half of each axis's range `[dim]`, and 1 where there is none.

        Bounds of 1e30 around a start of 0, or 1e14 times any other start, stand for "no limit".
        """
        lower, upper, has_range = self._ranges()
        return jnp.where(has_range, upper / 2 - lower / 2, 1)

    def sample(self, key: Array, sigma: Any = 1.0) -> Array:
        """Draw a starting genome `[dim]`.

        It comes from the `sample` argument if there was one. Otherwise it is uniform on the axes
        that have a range, and `x0` plus noise of scale `sigma` on the others.
        """
        if self._sample is not None:
            return self._sample(key)
        noise = random.normal(key, self.x0.shape, self.x0.dtype)
        if self.lower is None:
            return self.x0 + sigma * noise
        lower, upper, has_range = self._ranges()
        inside = lower + (upper - lower) * jax.scipy.special.ndtr(noise)
        return mirror(jnp.where(has_range, inside, self.x0 + sigma * noise), lower, upper)

    def finite_bounds(self, sigma: Any = 1.0) -> Box:
        """Return the bounds `[dim]`, with a wall far beyond `x0` and `sigma` on each open side.

        On flat ground, a search that steps by its members' differences spreads without end.
        """
        lower, upper, has_range = self._ranges()
        size, largest = jnp.abs(self.x0), float(jnp.finfo(self.x0.dtype).max)
        far = jnp.clip(2.0**20 * jnp.maximum(size, sigma), largest**0.5 / 1024, largest / 16)
        far = jnp.where(has_range, jnp.inf, jnp.maximum(far, size)).astype(size.dtype)
        return jnp.maximum(lower, -far), jnp.minimum(upper, far)

    def _ranges(self) -> tuple[Array, Array, Array]:
        """Return the bounds, and on which axes they tell how large the parameter is."""
        lower, upper = self.bounds or (self._vector(-math.inf), self._vector(math.inf))
        no_limit = jnp.where(self.x0 == 0, 0.999e30, 1e14 * jnp.maximum(jnp.abs(self.x0), 1))
        is_near = jnp.maximum(-lower, upper) < no_limit
        return lower, upper, is_near & (lower < upper) & jnp.isfinite(upper - lower)

    def _vector(self, x: Any) -> Array:
        return jnp.broadcast_to(jnp.asarray(x, self.x0.dtype), self.x0.shape)

    _TRACED = ("x0", "lower", "upper", "members", "_sample")
    _STATIC = (
        "shapes",
        "behavior_size",
        "num_objectives",
        "num_constraints",
        "variables",
        "stochastic",
    )

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        fields = vars(self)
        return [fields[x] for x in self._TRACED], tuple(fields[x] for x in self._STATIC)

    @classmethod
    def tree_unflatten(cls, aux: tuple[Any, ...], children: Sequence[Any]) -> "Space":
        space = object.__new__(cls)
        vars(space).update(zip(cls._TRACED + cls._STATIC, [*children, *aux], strict=True))
        return space
