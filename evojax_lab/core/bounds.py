"""Box bounds: reading them as users give them, and mapping any genome inside."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core.genome import Layout

Bounds = tuple[Array, Array]  # the lower and upper bounds, each [dim]


def box_of(bounds: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the genome's box, if any: `bounds` on plain floats, and [-1, 1] on variables."""
    if layout.variables is None:
        return None if bounds is None else flatten_bounds(bounds, layout)
    if bounds is not None and all(layout.kinds):
        raise ValueError(
            "bounds are for plain floats, and x0 has none. Leave them out: each variable has its "
            "own range."
        )
    lower, upper = flatten_bounds((None, None) if bounds is None else bounds, layout)
    lower[layout.variables.mask()] = -1
    upper[layout.variables.mask()] = 1
    return lower, upper


def flatten_bounds(bounds: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return `(lower, upper)`, each `[dim]`, with infinity on an open side."""
    # SciPy's form, a list of pairs, would pass for (lower, upper) in two dimensions.
    is_pairs = isinstance(bounds, list) and all(isinstance(x, tuple) for x in bounds)
    is_sequence = isinstance(bounds, tuple | list | np.ndarray | jax.Array)
    if is_pairs or not is_sequence or len(bounds) != 2:
        raise ValueError(
            f"bounds must be (lower, upper), got {bounds!r}. Each side is a number, None, or "
            "shaped like x0. For a list of pairs, pass tuple(zip(*pairs))."
        )
    lower = _side("lower", bounds[0], layout, -np.inf)
    upper = _side("upper", bounds[1], layout, np.inf)
    check_order(lower, upper)
    # A cast to the leaf's dtype must not carry a point outside.
    inner_lower = _round_up(lower, layout)
    inner_upper = -_round_up(-upper, layout)
    is_point = inner_lower > inner_upper
    upper = np.where(is_point, lower, inner_upper)
    lower = np.where(is_point, lower, inner_lower)
    return lower.astype(layout.dtype), upper.astype(layout.dtype)


def check_order(lower: Any, upper: Any) -> None:
    """Refuse a box that holds no point."""
    if isinstance(lower, jax.core.Tracer) or isinstance(upper, jax.core.Tracer):
        return
    lower = np.asarray(lower)
    upper = np.asarray(upper)
    wrong = np.flatnonzero(~(lower <= upper))
    if wrong.size:
        i = wrong[0]
        raise ValueError(
            f"bounds need lower <= upper, but parameter {i} has lower={lower[i]:g} and "
            f"upper={upper[i]:g}. Give them as (lower, upper)."
        )


def check_inside(name: str, genomes: np.ndarray, lower: Any, upper: Any, layout: Layout) -> None:
    """Refuse `genomes` `[n, dim]` that lie outside the box by more than its rounding."""
    lower = np.asarray(lower, float)
    upper = np.asarray(upper, float)
    slack = 2 * max(float(jnp.finfo(dtype).eps) for dtype in layout.dtypes) * np.abs(genomes)
    outside = np.argwhere((genomes + slack < lower) | (genomes - slack > upper))
    if outside.size:
        row, i = outside[0]
        raise ValueError(
            f"{name} lies outside the bounds: {layout.name(i)} is {genomes[row, i]:g}, not in "
            f"[{lower[i]:g}, {upper[i]:g}]. Start inside them, or widen them."
        )


def mirror(x: Array, lower: Array, upper: Array) -> Array:
    """Reflect `x` at the walls until it lies in the box; points inside are unchanged.

    Clipping would give an evolution strategy flat ground to drift on outside the walls.
    """
    is_below = x < lower
    excess = jnp.where(is_below, lower - x, x - upper)
    period = 2 * (upper - lower)
    # A CPU would compute `%` one number at a time.
    excess = jnp.where(excess < period, excess, excess - jnp.floor(excess / period) * period)
    depth = jnp.where(period > 0, jnp.minimum(excess, period - excess), 0)
    reflected = jnp.clip(jnp.where(is_below, lower + depth, upper - depth), lower, upper)
    return jnp.where(is_below | (x > upper), reflected, x)


def inside(x: Array, box: Bounds | None) -> Array:
    """Mirror `x` into the box, if there is one."""
    return x if box is None else mirror(x, *box)


def unmirror(x: Array, near: Array, lower: Array, upper: Array) -> Array:
    """Return the mirror image of `x` that lies on the same side of all walls as `near`."""
    excess = jnp.maximum(lower - near, near - upper)
    width = upper - lower
    step = x - mirror(near, lower, upper)
    return jnp.where(excess > 0, near + jnp.where(excess % (2 * width) < width, -step, step), x)


def _side(name: str, side: Any, layout: Layout, open_end: float) -> np.ndarray:
    try:
        is_scalar = side is None or np.isscalar(side) or getattr(side, "ndim", None) == 0
        parts = [None if kind else side for kind in layout.kinds]
        parts = parts if is_scalar else layout.treedef.flatten_up_to(side)
        flat = []
        for part, shape in zip(parts, layout.shapes, strict=True):
            part = np.asarray(part)
            if part.dtype == object:
                part = np.where(np.equal(part, np.array(None)), open_end, part)
            flat.append(np.broadcast_to(part.astype(float), shape).ravel())
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The {name} bound must be a number, None, or shaped like x0, {layout}; got {side!r}."
        ) from error
    for path, part, kind in zip(layout.paths(), parts, layout.kinds, strict=True):
        if kind is not None and part is not None:
            raise ValueError(
                f"The {name} bound has {part!r} for x0{path}, a variable with its own range. Put "
                "None there."
            )
    return np.concatenate(flat)


def _round_up(bound: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the least numbers at or above `bound` that the dtype of each leaf can hold."""
    parts = [bound[start:stop] for start, stop in layout.spans]
    rounded = []
    for part, dtype in zip(parts, layout.dtypes, strict=True):
        with np.errstate(over="ignore"):
            near = part.astype(dtype)
            above = np.nextafter(near, np.array(np.inf, dtype))
        rounded.append(np.where(near.astype(float) < part, above, near).astype(float))
    return np.concatenate(rounded)
