"""Reference directions, and the niches around them (Deb and Jain 2014, section IV).

Here objectives are losses, `[n, m]`: lower is better.
"""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.core.algebra import dot

_OFF_AXIS = 1e3  # what the other objectives weigh, in the search for an axis's extreme point
_THETA = 5.0  # what the distance from a line weighs, beside that along it (Yuan et al. 2016)
_FARTHEST = 1e12  # in units of the front's extent; its square must stay finite
_PAIRS = 2**22  # of a member and a direction, at a time


class Frame(NamedTuple):
    """What normalisation remembers. The ideal point lies above the worst until one is seen."""

    ideal: Array  # [m]
    worst: Array  # [m]
    extremes: Array  # [m, m], the point nearest to each axis
    extent: Array  # [m], from the ideal point to the intercepts

    @classmethod
    def blank(cls, m: int, dtype: np.dtype) -> "Frame":
        far = jnp.full(m, jnp.finfo(dtype).max / 4, dtype)
        return cls(far, -far, jnp.tile(far, (m, 1)), jnp.zeros(m, dtype))


def directions(m: int, most: int) -> np.ndarray:
    """Return the finest even layout `[h, m]` of at most `most` directions, or else the axes.

    With fewer divisions than objectives, all lie on the boundary. A second layer, half as wide,
    then takes the room that is left (figure 4).
    """

    def size(divisions: int) -> int:
        return math.comb(m + divisions - 1, divisions)  # (3)

    def finest(room: int) -> int:
        return next(p for p in itertools.count() if size(p + 1) > room or p == room)

    outer = 1 if m == 1 else max(finest(most), 1)
    inner = finest(max(most - size(outer), 0)) if outer < m else 0
    layers = [_lattice(m, outer)]
    if inner:
        layers.append(_lattice(m, inner) / 2 + 0.5 / m)
    return np.concatenate(layers)


def _lattice(m: int, divisions: int) -> np.ndarray:
    """Return all ways to share 1 among `m`, in equal parts (Das and Dennis 1998)."""
    slots = divisions + m - 1
    bars = np.array(list(itertools.combinations(range(slots), m - 1)), int)
    return (np.diff(bars, prepend=-1, append=slots) - 1) / divisions


def reframed(frame: Frame, losses: Array, counts: Array, is_in_front: Array) -> Frame:
    """Move the frame to the members that count, `[n]` (algorithm 2).

    As Blank et al. (2019) advise, it keeps its extreme points, and falls back on the front's range
    if they span no plane. No step depends on an objective's unit.
    """
    m = losses.shape[1]
    ideal = jnp.minimum(frame.ideal, losses.min(axis=0, where=counts[:, None], initial=jnp.inf))
    worst = jnp.maximum(frame.worst, losses.max(axis=0, where=counts[:, None], initial=-jnp.inf))
    of_front = losses.max(axis=0, where=is_in_front[:, None], initial=-jnp.inf) - ideal
    of_all = jnp.where(worst > ideal, worst - ideal, 1)
    of_front = jnp.where(of_front > 0, of_front, of_all)

    unit = jnp.where(frame.extent > 0, frame.extent, of_front)
    points = jnp.concatenate([frame.extremes, losses])
    is_known = jnp.concatenate([jnp.broadcast_to(frame.extent[0] > 0, m), is_in_front])
    scaled = normalized(points, ideal, unit)
    weights = np.where(np.eye(m, dtype=bool), 1, _OFF_AXIS).astype(scaled.dtype)
    achievement = (scaled * weights[:, None]).max(axis=2)  # (4)
    chosen = jnp.argmin(jnp.where(is_known, achievement, jnp.inf), axis=1)

    intercepts = unit / _plane(scaled[chosen])
    is_sound = jnp.all(jnp.isfinite(intercepts) & (intercepts > 1e-6 * of_front))
    extent = jnp.where(is_sound, jnp.minimum(intercepts, of_all), of_front)
    return Frame(ideal, worst, points[chosen], jnp.where(is_in_front.any(), extent, frame.extent))


def normalized(losses: Array, ideal: Array, extent: Array) -> Array:
    """Return the losses with the ideal point at 0 and the intercepts at 1 (equation 5)."""
    return jnp.clip((losses - ideal) / jnp.where(extent > 0, extent, 1), 0, _FARTHEST)


def _plane(points: Array) -> Array:
    """Return `w` with `points @ w = 1`, or NaN if they `[m, m]` fix no such plane.

    Each lies near its own axis, so elimination needs no pivoting, and so no call of LAPACK.
    """

    def eliminate(i: Array, table: Array) -> Array:
        row = table[i] / table[i, i]
        return (table - table[:, i, None] * row).at[i].set(row)

    table = jnp.pad(points, ((0, 0), (0, 1)), constant_values=1)
    w = lax.fori_loop(0, len(points), eliminate, table)[:, -1]
    is_twice = (points[:, None] == points).all(axis=2).sum() > len(points)
    return jnp.where((jnp.abs(dot(points, w) - 1) < 1e-3).all() & ~is_twice, w, jnp.nan)


def associate(points: Array, lines: Array) -> tuple[Array, Array]:
    """Return each point's nearest of the unit `lines`, and its distance within that niche.

    The paper's is the distance from the line alone, which gives no reason to converge further.
    """

    def nearest(x: Array) -> Array:
        # Two plain reductions are vectorised, and so several times as fast as an argmax.
        lengths = dot(lines, x)
        index = jnp.arange(len(lines), dtype=x.dtype)
        return jnp.where(lengths == lengths.max(), index, 0).max().astype(jnp.int32)

    niche = lax.map(nearest, points, batch_size=max(_PAIRS // len(lines), 1))
    along = jnp.sum(points * lines[niche], axis=1)
    off = jnp.linalg.norm(points - along[:, None] * lines[niche], axis=1)
    return niche, along + _THETA * off


def turns(niche: Array, front: Array, distance: Array) -> Array:
    """Return how many of its niche come before each member: by front, and then by distance.

    Algorithm 4 always serves a niche that has the fewest members, so it takes them by this number.
    """
    place = jnp.arange(len(niche))
    niche, _, _, order = lax.sort((niche, front, distance, place), num_keys=3)
    start = lax.cummax(jnp.where(niche != jnp.roll(niche, 1), place, 0))
    return place.at[order].set(place - start)
