"""Test functions to minimise. Each has the minimum 0, and takes `[dim]` or a batch `[..., dim]`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from evojax_lab.core import checks, promotion
from evojax_lab.core.algebra import dot
from evojax_lab.core.genome import as_params

__all__ = [
    "ackley",
    "ellipsoid",
    "griewank",
    "random_rotation",
    "rastrigin",
    "rosenbrock",
    "schaffer",
    "sphere",
    "transform",
]

# Where a textbook has 1 - cos(2a), these have 2 sin(a)^2, which stays exact near the optimum.


@promotion.relaxed
def sphere(x: Any) -> Array:
    """The squared length. Optimum at 0.

    Args:
        x: a point `[dim]`, or a batch `[..., dim]`.

    >>> round(float(el.functions.sphere([3, 4])), 3)
    25.0
    """
    return jnp.sum(_points(x) ** 2, axis=-1)


@promotion.relaxed
def ellipsoid(x: Any, *, condition: float = 1e6) -> Array:
    """A bowl whose last axis is `condition` times as steep as its first. Optimum at 0.

    Args:
        x: a point `[dim]`, or a batch `[..., dim]`.
        condition: the ratio of the largest curvature to the smallest.

    >>> round(float(el.functions.ellipsoid([1, 1], condition=100)), 3)
    101.0
    """
    x = _points(x)
    with jax.ensure_compile_time_eval():  # Or XLA may take the powers again for every member.
        scales = condition ** jnp.linspace(0, 1, x.shape[-1], dtype=x.dtype)
    return jnp.sum(scales * x**2, axis=-1)


@promotion.relaxed
def rosenbrock(x: Any) -> Array:
    """A narrow, bent valley. Optimum at the all-1 vector.

    Args:
        x: a point `[dim]`, or a batch `[..., dim]`.

    >>> round(float(el.functions.rosenbrock([0, 0])), 3)
    1.0
    """
    a, b = _neighbors(x, "rosenbrock")
    return jnp.sum(100 * (b - a**2) ** 2 + (1 - a) ** 2, axis=-1)


@promotion.relaxed
def rastrigin(x: Any) -> Array:
    """A bowl with a local minimum near every point of the integer grid. Optimum at 0.

    Args:
        x: a point `[dim]`, or a batch `[..., dim]`.

    >>> round(float(el.functions.rastrigin([1, 2])), 3)
    5.0
    """
    x = _points(x)
    return jnp.sum(x**2 + 20 * _sin_pi(x) ** 2, axis=-1)


@promotion.relaxed
def ackley(x: Any) -> Array:
    """A rippled plain with one funnel. Optimum at 0.

    Args:
        x: a point `[dim]`, or a batch `[..., dim]`.

    >>> round(float(el.functions.ackley([1, 1])), 3)
    3.625
    """
    x = _points(x)
    funnel = jnp.expm1(-0.2 * jnp.sqrt(jnp.mean(x**2, axis=-1)))
    return -20 * funnel - jnp.e * jnp.expm1(-2 * jnp.mean(_sin_pi(x) ** 2, axis=-1))


@promotion.relaxed
def griewank(x: Any) -> Array:
    """A very wide bowl under a product of cosines. Optimum at 0.

    Args:
        x: a point `[dim]`, or a batch `[..., dim]`.

    >>> round(float(el.functions.griewank([1, 1])), 3)
    0.59
    """
    x = _points(x)
    drops = 2 * jnp.sin(x / (2 * jnp.sqrt(jnp.arange(1, x.shape[-1] + 1, dtype=x.dtype)))) ** 2
    # 1 - prod(cos), by the rule 1 - (1 - a)(1 - b) = a + b - ab.
    ripple = jax.lax.associative_scan(lambda a, b: a + b - a * b, drops, axis=x.ndim - 1)[..., -1]
    return jnp.sum(x**2, axis=-1) / 4000 + ripple


@promotion.relaxed
def schaffer(x: Any) -> Array:
    """Schaffer's second function, summed over neighbouring coordinates. Optimum at 0.

    Args:
        x: a point `[dim]`, or a batch `[..., dim]`.

    >>> round(float(el.functions.schaffer([1, 1])), 3)
    0.002
    """
    a, b = _neighbors(x, "schaffer")
    r = 0.001 * (a**2 + b**2)
    return jnp.sum((jnp.sin(a**2 - b**2) ** 2 + r * (1 + r / 2)) / (1 + r) ** 2, axis=-1)


@promotion.relaxed
def transform(
    fn: Callable[[Array], Array], *, shift: Any = 0.0, rotation: Any = None
) -> Callable[[Any], Array]:
    """Return `x -> fn(rotation @ (x - shift))`, which has at `shift` what `fn` has at 0.

    Problems that differ only in the numbers of `shift` and `rotation` share one compiled program.

    Args:
        fn: a function of a point `[dim]`.
        shift: a number or `[dim]`.
        rotation: `[dim, dim]`, such as `random_rotation` returns.

    >>> float(el.functions.transform(el.functions.sphere, shift=[3, 4])([3, 4]))
    0.0
    """
    checks.function("fn", fn)
    shift = jnp.squeeze(as_params(shift, "shift"))
    if rotation is not None:
        rotation = as_params(rotation, "rotation")
        if rotation.ndim != 2 or len(rotation) != rotation.shape[1]:
            raise ValueError(
                f"rotation must be a square matrix, got shape {rotation.shape}. "
                "random_rotation(dim, seed) makes one."
            )
    return Partial(_transformed, fn if isinstance(fn, Partial) else Partial(fn), shift, rotation)


def random_rotation(dim: int, seed: int = 0) -> np.ndarray:
    """Return a rotation matrix `[dim, dim]`, drawn uniformly.

    Args:
        dim: its size, at most 16,384.
        seed: which one is drawn.

    >>> rotation = el.functions.random_rotation(3, seed=1)
    >>> np.allclose(rotation @ rotation.T, np.eye(3))
    True
    """
    from scipy.stats import special_ortho_group  # A slow import, which few need.

    rng = np.random.default_rng(checks.count("seed", seed, minimum=0))
    dim = checks.count("dim", dim, maximum=2**14)
    return special_ortho_group.rvs(dim, random_state=rng).reshape(dim, dim)


@promotion.relaxed
def _transformed(fn: Callable[[Array], Array], shift: Array, rotation: Any, x: Any) -> Array:
    x = _points(x)
    dim = x.shape[-1]
    for name, array, shape in ("shift", shift, (dim,)), ("rotation", rotation, (dim, dim)):
        if jnp.ndim(0 if array is None else array) and array.shape != shape:
            raise ValueError(f"{name} must have shape {shape} to fit x, got {array.shape}.")
    moved = x - shift if rotation is None else dot(x - shift, rotation.T)
    return promotion.call_users(fn, moved)


def _points(x: Any) -> Array:
    x = jnp.atleast_1d(x if isinstance(x, jax.Array) else jnp.asarray(np.asarray(x)))
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _neighbors(x: Any, name: str) -> tuple[Array, Array]:
    x = _points(x)
    if x.shape[-1] < 2:
        raise ValueError(f"{name} needs 2 or more dimensions, got x of shape {x.shape}.")
    return x[..., :-1], x[..., 1:]


def _sin_pi(x: Array) -> Array:
    """Return `sin(pi x)` up to its sign. Dropping the whole part first loses no digit."""
    return jnp.sin(jnp.pi * (x - jnp.round(x)))
