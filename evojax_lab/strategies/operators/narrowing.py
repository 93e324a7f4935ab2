"""Where a default sigma is too wide: in many dimensions, and along a parameter that starts small.

Each function returns a factor of at most 1.
"""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from evojax_lab.core.node import Node
from evojax_lab.core.space import MANY_PARAMETERS, Space
from evojax_lab.core.variables import Real


def in_dimension(space: Space) -> float:
    """Return the factor that keeps noise as long as it is with `MANY_PARAMETERS`.

    The length of the noise grows with the root of the dimension. Once it is too long, every member
    is worse than the mean, and a strategy that selects members makes no progress.
    """
    if space.dim <= MANY_PARAMETERS:
        return 1.0
    if not space.starts_from_guess:
        return 1.0  # Policies with thousands of weights learn more slowly under narrower noise.
    if space.variables is not None and not space.variables.mask(Real).all():
        return 1.0  # Narrower noise would seldom change an integer or a choice.
    return math.sqrt(MANY_PARAMETERS / space.dim)


def for_many_parameters(strategy: Node, space: Space, share: ArrayLike = 1.0) -> Array:
    """Return the factor of `strategy.sigma`, if only a `share` of the parameters get noise."""
    factor = jnp.minimum(in_dimension(space) / jnp.sqrt(share), 1)
    return _if_default(strategy, factor.astype(space.x0.dtype))


def for_small_start(strategy: Node, space: Space) -> Array:
    """Return the factor of `strategy.sigma`, a scalar or `[dim]`.

    A start may be small by accident. So this is only for a strategy that learns a sigma for each
    parameter, and can widen that one again. It can do so only if it sees the effect of small steps,
    which noise in the scores would hide.
    """
    if not space.starts_small or space.stochastic:
        return jnp.ones((), space.x0.dtype)
    return _if_default(strategy, space.smallness)


def _if_default(strategy: Node, factor: Array) -> Array:
    return jnp.where(strategy.is_default("sigma"), factor, 1)
