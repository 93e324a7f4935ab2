"""Calls any JAX function on params whose matrices are `W + U V^T`, without adding that up.

A product `x (W + U V^T)` becomes `x W + (x U) V^T`, so that under `vmap` all members share the
large product (Sarkar et al. 2025). This works on the function's trace, and so on any module of any
library. An operation that has no rule here gets the matrix built, and `watch` tells of it.
"""

import contextlib
import contextvars
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel import few_rows, internals, plain
from evojax_lab.accel.episodes.rollout import roll_again
from evojax_lab.accel.internals import bind
from evojax_lab.accel.replay import equations, replay, rescan, scan_inputs
from evojax_lab.core.factors import Factors, outer_sum
from evojax_lab.core.genome import Layout, Params

Built = dict[int, tuple[str, int]]  # by a leaf's index: the operation, and the numbers that it got
Genome = Array | list[Array]  # whole, or split into its leaves already
_watched = contextvars.ContextVar[Built | None]("built", default=None)


@dataclasses.dataclass(frozen=True)
class _Sum:
    """The array `center + (left * right).sum(-1)`. Each axis has size 1 on one of the sides."""

    center: Array
    left: Array
    right: Array
    leaf: int

    @classmethod
    def of(cls, center: Array, offset: Factors, leaf: int) -> "_Sum":
        left, right = offset
        axes = range(left.ndim - 1, center.ndim), range(left.ndim - 1)
        return cls(center, jnp.expand_dims(left, axes[0]), jnp.expand_dims(right, axes[1]), leaf)

    def map(self, center: Array, on_side: Callable[[Array], Array]) -> "_Sum":
        return _Sum(center, on_side(self.left), on_side(self.right), self.leaf)

    def sides(self, axes: Sequence[int]) -> tuple[Array, Array] | None:
        """Return the side that has all of these axes, and then the other."""
        both = (self.left, self.right), (self.right, self.left)
        return next((x for x in both if all(x[1].shape[i] == 1 for i in axes)), None)


def call_factored(
    fn: Callable[[Params], Any], mean: Genome, layout: Layout, offsets: Sequence[Array | Factors]
) -> Any:
    """Return `fn(params)` for one member: the genome `mean`, plus an offset for each leaf."""
    # Leaves get their own dtypes only once the offset is in, as those of a whole genome do.
    wide = dataclasses.replace(layout, dtypes=(layout.dtype,) * len(layout.dtypes))
    centers = jax.tree.leaves(params_of(mean, wide))

    def on_leaves(*leaves: Array) -> Any:
        return fn(jax.tree.unflatten(layout.treedef, map(jnp.astype, leaves, layout.dtypes)))

    sums = [
        _Sum.of(center, offset, i) if isinstance(offset, Factors) else center + offset
        for i, (center, offset) in enumerate(zip(centers, offsets, strict=True))
    ]
    if plain.is_on():
        return on_leaves(*map(_built, sums))
    closed, shapes = jax.make_jaxpr(on_leaves, return_shape=True)(*centers)
    return jax.tree.unflatten(jax.tree.structure(shapes), _run(closed, sums))


def params_of(genome: Genome, layout: Layout) -> Params:
    return layout.from_leaves(genome if isinstance(genome, list) else layout.split(genome))


@contextlib.contextmanager
def watch() -> Iterator[Built]:
    """Collect the leaves that the traces taken inside have to build for each member."""
    token = _watched.set(built := Built())
    try:
        yield built
    finally:
        _watched.reset(token)


def _run(closed: core.ClosedJaxpr, args: Sequence[Any]) -> list[Array]:
    return [_built(x, "returning it") for x in replay(closed, args, _Sum, _apply)]


def _built(x: Any, cause: str = "") -> Array:
    if not isinstance(x, _Sum):
        return x
    rank = x.left.shape[-1]
    built = _watched.get()
    is_matrix = min(x.left.size, x.right.size) > rank
    if built is not None and cause and is_matrix and x.center.size > built.get(x.leaf, ("", 0))[1]:
        built[x.leaf] = cause, x.center.size
    if rank > 4:
        offset = jnp.einsum("...k,...k->...", x.left, x.right, precision="highest")
    else:  # Written out, the sum fuses.
        first, *others = (x.left[..., k] * x.right[..., k] for k in range(rank))
        offset = sum(others, first)
    return (x.center + offset).astype(x.center.dtype)


def _apply(eqn: core.JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    name = eqn.primitive.name
    rule = _RULES.get(name)
    return (rule and rule(eqn, *inputs)) or bind(eqn, *(_built(x, name) for x in inputs))


def _dot(eqn: core.JaxprEqn, lhs: Any, rhs: Any) -> list[Array]:
    contracted, batch = eqn.params["dimension_numbers"]
    is_right = isinstance(rhs, _Sum)
    x, matrix = (_built(lhs, "a product with other weights"), rhs) if is_right else (rhs, lhs)
    axes = contracted[is_right]
    x_axes = contracted[not is_right]
    free = [i for i in range(matrix.center.ndim) if i not in axes]
    sides = matrix.sides(axes)
    is_usual = sides and not batch[0] and all(sides[0].shape[i] == 1 for i in free)
    if is_usual and _is_narrow(x, matrix.center):
        return bind(eqn, *((x, _built(matrix)) if is_right else (_built(matrix), x)))
    if is_right and few_rows.suits(eqn, x, matrix.center):
        shared = few_rows.product(eqn, x, matrix.center)
    else:
        (shared,) = bind(eqn, *((x, matrix.center) if is_right else (matrix.center, x)))
    if is_usual:
        near = lax.squeeze(sides[0], free)
        far = lax.squeeze(sides[1], axes)
        axes = [sorted(axes).index(i) for i in axes]
        # With the operands the other way round, XLA would transpose each member's own `x`.
        thin = jnp.tensordot(x, near, (x_axes, axes), precision=eqn.params["precision"])
        own = outer_sum(thin, far) if is_right else outer_sum(far, thin)
    else:
        own = _contracted(eqn, x, matrix, is_right).reshape(shared.shape)
    return [shared + own.astype(shared.dtype)]


def _contracted(eqn: core.JaxprEqn, x: Array, matrix: _Sum, is_right: bool) -> Array:
    """Return any product of `x` with the offset, such as one for each of a stack of experts."""
    contracted, batch = eqn.params["dimension_numbers"]
    rank = matrix.center.ndim  # The labels are the matrix's axes, this, and then those of `x`.
    paired = dict(
        zip(*((*contracted[i], *batch[i]) for i in (not is_right, is_right)), strict=True)
    )
    labels = [paired.get(i, rank + 1 + i) for i in range(x.ndim)]
    own = [i for i in range(rank) if i not in paired.values()]
    others = [label for label in labels if label > rank]
    output = [*batch[is_right], *(others + own if is_right else own + others)]
    sizes = dict(enumerate((*matrix.center.shape, matrix.left.shape[-1])))
    sizes |= dict(zip(labels, x.shape, strict=True))

    def axes(side: Array) -> list[int]:
        return [i for i, size in enumerate(side.shape) if size > 1 or i == rank]

    def kept(first: Array, last: Array) -> list[int]:
        return sorted({*labels, *axes(first)} & {*output, *axes(last)})

    # Left to choose, einsum may multiply the two sides with each other first.
    orders = (matrix.left, matrix.right), (matrix.right, matrix.left)
    first, last = min(orders, key=lambda order: math.prod(sizes[i] for i in kept(*order)))
    for side, wanted in (first, kept(first, last)), (last, output):
        wanted = [i for i in wanted if i in (*labels, *axes(side))]
        operands: Any = x, labels, side.reshape([sizes[i] for i in axes(side)]), axes(side), wanted
        x = jnp.einsum(*operands, precision=eqn.params["precision"])
        labels = wanted
    return x


def _is_narrow(x: Array, matrix: Array) -> bool:
    """Whether the matrix is so small beside a member's own `x` that it pays to build it.

    An output layer on a batch often is. Building it saves the second pass over `x`.
    """
    return internals.is_under_vmap(x) and 8 * matrix.size <= x.size


def _gather(eqn: core.JaxprEqn, table: Any, indices: Any) -> list[Any] | None:
    """Look up rows of an embedding, or matrices of a stack."""
    numbers = eqn.params["dimension_numbers"]
    sizes = eqn.params["slice_sizes"]
    if isinstance(indices, _Sum) or numbers.operand_batching_dims:
        return None
    cut = [i for i, size in enumerate(sizes) if size < table.center.shape[i]]
    if not (sides := table.sides([*numbers.start_index_map, *cut])):
        return None
    near, far = sides
    (shared,) = bind(eqn, table.center, indices)
    changes = {"slice_sizes": tuple(map(min, sizes, near.shape)), "fill_value": 0}
    near = jax.vmap(lambda side: bind(eqn, side, indices, **changes)[0], -1, -1)(near)
    looked_up = [i for i in range(shared.ndim) if i not in numbers.offset_dims]
    far = jnp.expand_dims(lax.squeeze(far, numbers.collapsed_slice_dims), looked_up)
    found = _Sum(shared, near, far, table.leaf)
    are_rows = all(near.shape[i] == 1 for i in numbers.offset_dims)
    return [_built(found) if are_rows else found]


def _dynamic_slice(eqn: core.JaxprEqn, x: _Sum, *starts: Any) -> list[_Sum]:
    def cut(side: Array) -> Array:  # On an axis of size 1, any start is clamped to 0.
        sizes = *map(min, eqn.params["slice_sizes"], side.shape), side.shape[-1]
        return bind(eqn, side, *starts, jnp.zeros_like(starts[0]), slice_sizes=sizes)[0]

    return [x.map(bind(eqn, x.center, *starts)[0], cut)]


def _sliced(x: _Sum, cuts: Sequence[slice]) -> _Sum:
    def cut(side: Array) -> Array:
        sizes = zip(cuts, side.shape, x.center.shape, strict=False)
        return side[tuple(cut if own == size else slice(None) for cut, own, size in sizes)]

    return x.map(x.center[tuple(cuts)], cut)


def _slice(eqn: core.JaxprEqn, x: _Sum) -> list[_Sum]:
    steps = eqn.params["strides"] or (1,) * x.center.ndim
    return [
        _sliced(x, [*map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], steps)])
    ]


def _split(eqn: core.JaxprEqn, x: _Sum) -> list[_Sum]:
    ends = itertools.pairwise([0, *itertools.accumulate(map(int, eqn.params["sizes"]))])
    return [_sliced(x, [slice(None)] * eqn.params["axis"] + [slice(*cut)]) for cut in ends]


def _transpose(eqn: core.JaxprEqn, x: _Sum) -> list[_Sum]:
    order = *eqn.params["permutation"], x.center.ndim
    return [x.map(bind(eqn, x.center)[0], lambda side: lax.transpose(side, order))]


def _reshape(eqn: core.JaxprEqn, x: _Sum, *_: Any) -> list[_Sum] | None:
    """Give the same numbers another shape, as long as the two sides stay apart."""
    shape = eqn.outvars[0].aval.shape  # type: ignore[attr-defined]
    is_reordered = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    if is_reordered or math.prod(shape) != x.center.size:
        return None
    for i in range(x.center.ndim + 1):
        for first, last in (x.left, x.right), (x.right, x.left):
            if math.prod(first.shape[i:-1] + last.shape[:i]) > 1:
                continue
            size = math.prod(first.shape[:-1])
            for k in (k for k in range(len(shape) + 1) if math.prod(shape[:k]) == size):
                offset = Factors(first.reshape(*shape[:k], -1), last.reshape(*shape[k:], -1))
                return [_Sum.of(x.center.reshape(shape), offset, x.leaf)]
    return None


def _keep_offset(eqn: core.JaxprEqn, x: _Sum) -> list[_Sum] | None:
    """The factors stay wide: in 16 bits, the center and the offset are each rounded alone."""
    (center,) = bind(eqn, x.center)
    if not jnp.issubdtype(center.dtype, jnp.floating) or center.dtype.itemsize == 1:
        return None
    return [x.map(center, lambda side: side.astype(jnp.promote_types(side.dtype, center.dtype)))]


def _scale(eqn: core.JaxprEqn, x: Any, by: Any) -> list[_Sum] | None:
    """Multiply or divide by a number, or by one for each row or column."""
    if eqn.primitive.name == "mul" and isinstance(by, _Sum):
        x, by = by, x
    if (
        isinstance(by, _Sum)
        or jnp.broadcast_shapes(x.center.shape, jnp.shape(by)) != x.center.shape
    ):
        return None
    if not (sides := x.sides([i for i, size in enumerate(jnp.shape(by)) if size > 1])):
        return None
    scaled = jnp.multiply if eqn.primitive.name == "mul" else jnp.divide
    near = scaled(sides[0], jnp.expand_dims(by, -1))
    return [_Sum(bind(eqn, x.center, by)[0], near, sides[1], x.leaf)]


def _scan(eqn: core.JaxprEqn, *inputs: Any) -> list[Array]:
    """Pass to the body the loop's constants, and each layer of weights that are stacked."""
    consts, carry, xs = scan_inputs(eqn, inputs)

    def layer(x: Any, center: Array, index: Array) -> Any:
        if not isinstance(x, _Sum):
            return center
        # To scan over the sides, `vmap` would transpose them, in each turn of any outer loop.
        return x.map(center, lambda side: side[index] if len(side) == len(x.center) else side[0])

    def step(body: core.ClosedJaxpr, args: list[Any]) -> list[Array]:
        index, *centers = args[len(carry) :]
        layers = [layer(x, center, index) for x, center in zip(xs, centers, strict=True)]
        return _run(body, [*consts, *args[: len(carry)], *layers])

    first = [_built(x, "a loop that changes it") for x in carry]
    indices = jnp.arange(eqn.params["length"], dtype=jnp.uint32)
    centers = [x.center if isinstance(x, _Sum) else x for x in xs]
    return rescan(eqn, step, first, [indices, *centers])


def _while(eqn: core.JaxprEqn, *inputs: Any) -> list[Array]:
    start = eqn.params["cond_nconsts"]
    stop = start + eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: _run(eqn.params["cond_jaxpr"], [*inputs[:start], *carry])[0],
        lambda carry: _run(eqn.params["body_jaxpr"], [*inputs[start:stop], *carry]),
        [_built(x, "a loop that changes it") for x in inputs[stop:]],
    )


def _cond(eqn: core.JaxprEqn, index: Array, *operands: Any) -> list[Array] | None:
    """Take every branch. Where members differ `vmap` would too, but copy the weights first."""
    branches = eqn.params["branches"]
    inner = (x.primitive.name for branch in branches for x in equations(branch.jaxpr))
    if eqn.effects or eqn.params.get("branches_platforms") or {"while", "rollout"} & {*inner}:
        return None  # A branch that is not taken may never end.
    results = zip(*(_run(branch, operands) for branch in branches), strict=True)
    return [lax.select_n(index, *options) for options in results]


def _rollout(eqn: core.JaxprEqn, *inputs: Any) -> list[Array]:
    """Pass on to the step those of its constants that all the episodes of a member share."""
    count = len(eqn.params["step"].out_avals)
    operands = [
        _built(x, "rollout") if i < count or eqn.params["axes"][i] else x
        for i, x in enumerate(inputs)
    ]
    return roll_again(eqn, _run, operands)


_RULES: dict[str, Callable[..., Any]] = {
    "dot_general": _dot,
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
    "split": _split,
    "transpose": _transpose,
    **dict.fromkeys(["reshape", "squeeze", "broadcast_in_dim"], _reshape),
    **dict.fromkeys(["convert_element_type", "copy", "stop_gradient"], _keep_offset),
    **dict.fromkeys(["mul", "div"], _scale),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "rollout": _rollout,
}
