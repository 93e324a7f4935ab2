"""Members as thin factors around one centre, so that a population never has to be built."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.core import checks, pieces, promotion
from evojax_lab.core.algebra import dot, in_units
from evojax_lab.core.bounds import Bounds, mirror
from evojax_lab.core.space import Space

_MAX_AXES = 5  # of a leaf that has factors


class Factors(NamedTuple):
    """The array `sum over k of left[..., k] (outer) right[..., k]`."""

    left: Array  # [*its first axes, rank]
    right: Array  # [*its other axes, rank]

    def product(self) -> Array:
        rank = self.left.shape[-1]
        matrix = outer_sum(self.left.reshape(-1, rank), self.right.reshape(-1, rank))
        return matrix.reshape(self.left.shape[:-1] + self.right.shape[:-1])


def outer_sum(a: Array, b: Array) -> Array:
    """Contract the last axes of `a` and `b`. A short sum is written out, so that it fuses."""
    if a.shape[-1] > 4:
        return jnp.tensordot(a, b, (-1, -1), precision="highest")
    a = jnp.expand_dims(a, range(a.ndim - 1, a.ndim + b.ndim - 2))
    first, *others = (a[..., k] * b[..., k] for k in range(b.shape[-1]))
    return sum(others, first)


def _is_filter(shape: tuple[int, ...]) -> bool:
    """Whether a leaf looks like a convolution's: it begins or ends with a small window."""
    windows = (shape[:2], shape[-2:]) if len(shape) > 3 else ()
    return any(max(x) <= 7 and (x[0] == x[1] or 1 in x) for x in windows)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Factoring:
    """Where each leaf's offset from the centre lies in a row: as `Factors`, or in full."""

    shapes: tuple[tuple[int, ...], ...]
    rank: int

    def sides(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        """Return the shapes of a leaf's two factors, or its own shape if it is kept in full."""
        # Attention's kernels are matrices with one side split in heads, and layers may be stacked.
        if 2 <= len(shape) <= _MAX_AXES and not _is_filter(shape):
            options = [(shape[:i], shape[i:]) for i in range(1, len(shape))]
            sides = min(options, key=lambda sides: sum(map(math.prod, sides)))
            if self.rank * sum(map(math.prod, sides)) < math.prod(shape):
                return tuple((*side, self.rank) for side in sides)
        return (shape,)

    @property
    def width(self) -> int:
        return sum(math.prod(side) for shape in self.shapes for side in self.sides(shape))

    def offsets(self, rows: Array) -> list[Array | Factors]:
        """Return the offset of each leaf in `rows` `[..., width]`, with the leading axes kept."""
        offsets = []
        start = 0
        for shape in self.shapes:
            parts = []
            for side in self.sides(shape):
                stop = start + math.prod(side)
                parts.append(rows[..., start:stop].reshape(rows.shape[:-1] + side))
                start = stop
            offsets.append(Factors(*parts) if len(parts) == 2 else parts[0])
        return offsets


@promotion.relaxed
class Center(NamedTuple):
    """What the rows of a low-rank strategy are offsets from; see `Strategy.low_rank_center`.

    A row holds two thin factors for each matrix, whose product is the matrix's offset, and the
    whole offset of any other leaf. Make one with `Center.of`, keep it in the state, and move it
    with `center._replace(mean=...)`.

    Attributes:
        mean: `[dim]`, the member of a row of zeros.
        factoring: where each leaf lies in a row.
        bounds: None, or the `(lower, upper)` that members are mirrored into.
        scale: the unit of the offsets, a number or `[dim]`. It counts only with bounds.

    >>> center = el.Center.of(el.Space(np.zeros(20), shapes=[(4, 5)]), rank=1)
    >>> center.width, center.genome(jnp.ones(center.width)).shape
    (9, (20,))
    """

    mean: Array
    factoring: Factoring
    bounds: Bounds | None = None
    scale: Array | None = None

    @classmethod
    def of(cls, space: Space, *, rank: int = 1) -> "Center":
        """Return the center at `space.x0`, for factors of `rank` columns."""
        return cls(space.x0, Factoring(space.shapes, checks.count("rank", rank)), space.bounds)

    @property
    def width(self) -> int:
        """The length of a row."""
        return self.factoring.width

    def noise_scale(self, sigma: Any) -> Array:
        """Return `[width]`: times standard normals, it gives each weight noise of scale `sigma`.

        That is a number, or one for each leaf. With `-sigma`, the same normals give the opposite
        member.
        """
        parts = []
        for i, sides in enumerate(map(self.factoring.sides, self.factoring.shapes)):
            own = sigma[i] if jnp.ndim(sigma) else sigma
            # The sign and the scale go to one factor only, so that the product gets them once.
            numbers = [own] if len(sides) == 1 else [own / self.factoring.rank**0.5, 1]
            for side, number in zip(sides, numbers, strict=True):
                parts.append(jnp.full(math.prod(side), number, self.mean.dtype))
        return jnp.concatenate(parts)

    def combine(self, weights: Array, rows: Array) -> Array:
        """Return the sum `[dim]` of the offsets of `rows` `[n, width]`, times `weights` `[n]`."""
        return jnp.concatenate([_total(weights, x) for x in self.factoring.offsets(rows)])

    def _updated(
        self, weights: Array, rows: Array, update: Callable[[int, Array, Array], Array]
    ) -> Array:
        """Return the mean, with `update(leaf, x, total)` for each piece `x` of each leaf, by index.

        `total` is the same piece of `combine(weights, rows)`. The whole of that would be as large
        as the mean, and is never held.
        """
        mean = self.mean
        start = 0
        offsets = self.factoring.offsets(rows)
        for leaf, (offset, shape) in enumerate(zip(offsets, self.factoring.shapes, strict=True)):
            mean = _with_leaf(mean, start, weights, offset, functools.partial(update, leaf))
            start += math.prod(shape)
        return mean

    def require_fit(self, rows: Array, shapes: tuple[tuple[int, ...], ...]) -> None:
        """Refuse rows and leaves other than those that this centre was made for."""
        width = self.factoring.width
        if self.factoring.shapes != shapes or rows.shape[1:] != (width,) or not rows.size:
            raise ValueError(
                f"The state has leaves {self.factoring.shapes} and rows of {width}, but got leaves "
                f"{shapes} and rows {rows.shape}. Give evaluator.space to the strategy's init, and "
                "pass on what ask returns."
            )

    def genome(self, row: Array) -> Array:
        """Build the member `[dim]` of a row `[width]`."""
        offsets = self.factoring.offsets(row)
        leaves = [x.product() if isinstance(x, Factors) else x for x in offsets]
        offset = jnp.concatenate([leaf.ravel() for leaf in leaves])
        if self.bounds is None:
            return self.mean + offset
        unit = 1 if self.scale is None else self.scale
        return mirror((in_units(self.mean, unit) + offset) * unit, *self.bounds)


def _total(weights: Array, offset: Array | Factors) -> Array:
    """Return the weighted sum of the members' offsets of one leaf, flat."""
    if not isinstance(offset, Factors):
        return dot(weights, offset.reshape(len(weights), -1))
    left, right = (x.reshape(len(weights), -1, x.shape[-1]) for x in offset)
    left = left * weights[:, None, None]
    return jnp.tensordot(left, right, ((0, 2), (0, 2)), precision="highest").ravel()


def _with_leaf(
    mean: Array,
    start: int,
    weights: Array,
    offset: Array | Factors,
    update: Callable[[Array, Array], Array],
) -> Array:
    """Return `mean` with the leaf at `start` updated; a large matrix in pieces of whole rows."""

    def with_piece(mean: Array, place: Any, piece: Array | Factors) -> Array:
        total = _total(weights, piece)
        places = [pieces.index(start) + place]
        moved = update(lax.dynamic_slice(mean, places, total.shape), total)
        return lax.dynamic_update_slice(mean, moved.astype(mean.dtype), places)

    if not isinstance(offset, Factors):
        return with_piece(mean, pieces.index(0), offset)
    left, right = (x.reshape(len(weights), -1, x.shape[-1]) for x in offset)
    width = right.shape[1]

    def with_rows(mean: Array, first_row: Any, count: int) -> Array:
        own = lax.dynamic_slice_in_dim(left, first_row, count, axis=1)
        return with_piece(mean, first_row * pieces.index(width), Factors(own, right))

    return pieces.fold(with_rows, mean, left.shape[1], size=max(pieces.SIZE // width, 1))
