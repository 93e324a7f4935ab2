"""`vmap` for a step with a network of ordinary size: its units, not its episodes, fill the lanes.

With an episode in each SIMD lane, every episode needs its own copy of the weights, and a layer
must be unrolled into one multiply-add for each input. That is fastest for a tiny network only.
Here an array's shape decides its layout:

- A small array, such as the state of a pendulum, has the episodes as its last axis, as in `lanes`.
- A large array, such as a layer's activations, has the episodes in front. Its own numbers then lie
  side by side, and a layer is a matrix product.
- The images in a convolutional network are in lanes too, if their channels fill no register.
- Weights are stored once for each group, which is some episodes of one member.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from evojax_lab.accel import internals
from evojax_lab.accel.episodes import lanes
from evojax_lab.accel.episodes.grid import Step, flattened
from evojax_lab.accel.episodes.lanes import Lanes
from evojax_lab.accel.episodes.trig import tanh
from evojax_lab.accel.replay import equations, replay

VECTOR = 16  # numbers that fill the widest SIMD register
_FEW_INPUTS = 8  # of a layer, up to which multiply-adds beat a matrix product
_MAX_PATCH = 160  # inputs of a filter; more would take too long to compile as multiply-adds
_MAX_IN_LANES = 2**13  # numbers; a larger constant is neither a bias nor a bank of filters
_TERMS = 32  # multiply-adds in one loop; with more, the loop runs out of registers


class Rows(NamedTuple):
    """A value for each episode, `[groups, episodes, ...]`."""

    array: Array


class Shared(NamedTuple):
    """A value for each group, `[groups, ...]`.

    It also comes in the forms in which a step may read it, so that those are made once for a tile
    and not in every step. A form that the step does not read is never computed.

    Attributes:
        in_lanes: `[..., episodes]`.
        padded: a matrix, with columns of zeros up to a multiple of `VECTOR`. XLA computes the
            columns that do not fill a register one number at a time.
        transposed: in place of that, for a matrix with fewer columns than one register holds.
    """

    array: Array
    in_lanes: Array | None = None
    padded: Array | None = None
    transposed: Array | None = None


Value = Lanes | Rows | Shared


class Tile(NamedTuple):
    """The shape of a tile. It converts values between the layouts, and steps them."""

    groups: int
    group_size: int

    def laid_out(self, value: Rows | Shared) -> Value:
        """Return a value in the layout that suits its shape."""
        if isinstance(value, Shared):
            return self._in_every_form(value.array)
        return value if _is_large(self._type_of(value)) else self.as_lanes(value)

    def as_lanes(self, value: Any) -> Any:
        if isinstance(value, Shared) and value.in_lanes is not None:
            return Lanes(value.in_lanes)
        if isinstance(value, Rows | Shared):
            return Lanes(jnp.moveaxis(flattened(self.as_rows(value).array, 2), 0, -1))
        return value

    def as_rows(self, value: Any) -> Rows:
        if isinstance(value, Rows):
            return value
        if isinstance(value, Lanes):
            return Rows(jnp.moveaxis(value.array, -1, 0).reshape(*self, *value.array.shape[:-1]))
        if isinstance(value, Shared):
            return Rows(jnp.repeat(value.array[:, None], self.group_size, axis=1))
        return Rows(lax.broadcast(value, self))

    def step(self, step: Step, constants: list[Value], state: list[Value]) -> list[Value]:
        """Apply `step` to every episode. Each leaf of the state keeps its layout."""
        types = [[self._type_of(x) for x in part] for part in (constants, state)]
        traced = jax.make_jaxpr(step)(*types)
        rule = partial(self._apply, has_few_filters=has_few_filters(traced.jaxpr))
        outputs = replay(traced, [*constants, *state], Value, rule)
        return [
            self.as_rows(new) if isinstance(old, Rows) else Lanes(self._in_every_lane(new))
            for new, old in zip(outputs, state, strict=True)
        ]

    def _in_every_form(self, array: Array) -> Shared:
        shared = Shared(array)
        if math.prod(array.shape[1:]) <= _MAX_IN_LANES:
            shared = shared._replace(in_lanes=self.as_lanes(shared).array)
        if array.ndim != 3 or self.group_size > 1:  # For a group, XLA's library lays weights out.
            return shared
        columns = array.shape[2]
        if columns >= VECTOR:
            return shared._replace(padded=jnp.pad(array, [(0, 0), (0, 0), (0, -columns % VECTOR)]))
        transposed = array.swapaxes(1, 2)
        if columns == 1:
            # XLA would turn a product with one row into a reduction, for which it calls a library.
            transposed = jnp.concatenate([transposed, transposed], axis=1)
        return shared._replace(transposed=transposed)

    def _in_every_lane(self, value: Any) -> Array:
        return lanes.in_every_lane(self.as_lanes(value), math.prod(self))

    def _type_of(self, value: Value) -> jax.ShapeDtypeStruct:
        shape = value.array.shape
        if isinstance(value, Lanes):
            return jax.ShapeDtypeStruct(shape[:-1], value.array.dtype)
        return jax.ShapeDtypeStruct(shape[1 + isinstance(value, Rows) :], value.array.dtype)

    def _apply(self, eqn: core.JaxprEqn, inputs: list[Any], has_few_filters: bool) -> list[Any]:
        if eqn.primitive.name == "dot_general" and _has_large_array(eqn):
            return self._product(eqn, *inputs)
        if not _has_large_array(eqn) or (has_few_filters and _is_in_convolution(eqn, inputs)):
            in_lanes = [self.as_lanes(x) for x in inputs]
            compute = partial(lanes.apply, eqn, in_lanes, math.prod(self))
            # On a CPU, JAX's cipher is a loop of some eighty operations, too small to dispatch.
            return internals.in_one_kernel(compute) if _is_cipher(eqn) else compute()
        if eqn.primitive.name == "tanh" and inputs[0].array.dtype == jnp.float32:
            return [type(inputs[0])(tanh(inputs[0].array))]
        return self._in_rows(eqn, inputs)

    def _product(self, eqn: core.JaxprEqn, x: Any, weights: Any) -> list[Any]:
        if is_layer(eqn) and isinstance(weights, Shared):
            if eqn.outvars[0].aval.ndim == 1:  # type: ignore[attr-defined]
                return [self._dense(eqn, self.as_rows(x).array, weights)]
            if isinstance(x, Lanes) and weights.array.shape[1] <= _MAX_PATCH:
                return [Lanes(_filtered(x.array, self._in_every_lane(weights)))]
        return self._in_rows(eqn, [x, weights])

    def _dense(self, eqn: core.JaxprEqn, rows: Array, weights: Shared) -> Rows:
        _, num_inputs, num_outputs = weights.array.shape
        if num_inputs <= _FEW_INPUTS:
            return Rows(internals.unfused(_multiply_adds, rows, weights.array))
        product = partial(jnp.einsum, precision=eqn.params["precision"])
        if weights.transposed is not None:
            outputs = product("gei,goi->geo", rows, weights.transposed)
        elif weights.padded is not None:
            outputs = product("gei,gio->geo", rows, weights.padded)
        else:
            outputs = product("gei,gio->geo", rows, weights.array)
        return Rows(outputs[..., :num_outputs])

    def _in_rows(self, eqn: core.JaxprEqn, inputs: list[Any]) -> list[Any]:
        """Compute an equation under `vmap`, with the groups and their episodes in front."""
        inputs = [self.as_rows(x) if isinstance(x, Lanes) else x for x in inputs]
        fn: Callable[..., list[Array]] = partial(internals.bind, eqn)
        kind: type[Rows | Shared] = Shared
        if any(isinstance(x, Rows) for x in inputs):
            kind = Rows
            fn = jax.vmap(fn, [0 if isinstance(x, Rows) else None for x in inputs])
        fn = jax.vmap(fn, [0 if isinstance(x, Value) else None for x in inputs])
        outputs = fn(*(x.array if isinstance(x, Value) else x for x in inputs))
        return [kind(x) for x in outputs]


def is_layer(eqn: core.JaxprEqn) -> bool:
    """Whether a product is a matrix applied to the last axis of an array, in float32 or float64."""
    types: list[Any] = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    inputs, weights, _ = types
    is_on_last_axis = eqn.params["dimension_numbers"] == (((inputs.ndim - 1,), (0,)), ((), ()))
    is_float = {x.dtype.name for x in types} in ({"float32"}, {"float64"})
    return is_on_last_axis and is_float and weights.ndim == 2


def has_few_filters(jaxpr: core.Jaxpr) -> bool:
    """Whether a step has a convolution, as a matrix product, whose channels fill no register."""
    products = (eqn for eqn in equations(jaxpr) if eqn.primitive.name == "dot_general")
    outputs: list[Any] = [eqn.outvars[0].aval for eqn in products if is_layer(eqn)]
    return any(_is_image(x) and x.shape[-1] < VECTOR for x in outputs)


def _is_cipher(eqn: core.JaxprEqn) -> bool:
    is_draw = eqn.primitive.name in ("random_bits", "random_fold_in", "random_split")
    return is_draw and str(eqn.invars[0].aval.dtype) == "key<fry>"  # type: ignore[attr-defined]


def _is_in_convolution(eqn: core.JaxprEqn, inputs: list[Any]) -> bool:
    if not lanes.has_rule(eqn) and eqn.primitive.name not in ("pad", "slice"):
        return False
    # An image enters the lanes where it is padded for a convolution, and stays there until it is
    # flattened. Before that it is in rows, which suit the scatters that draw a grid world.
    return any(
        _is_image(atom.aval) and (isinstance(x, Lanes) or eqn.primitive.name == "pad")
        for atom, x in zip(eqn.invars, inputs, strict=True)
    )


def _has_large_array(eqn: core.JaxprEqn) -> bool:
    return any(_is_large(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


def _is_large(aval: Any) -> bool:
    return math.prod(aval.shape) >= VECTOR


def _is_image(aval: Any) -> bool:
    return _is_large(aval) and aval.ndim >= 3


def _multiply_adds(rows: Array, weights: Array) -> Array:
    """Return `rows` `[groups, episodes, inputs]` times `weights` `[groups, inputs, outputs]`."""
    terms = (rows[:, :, i, None] * weights[:, None, i] for i in range(weights.shape[1]))
    return reduce(jnp.add, terms)


def _filtered(patches: Array, filters: Array) -> Array:
    """Return `patches` `[..., inputs, lanes]` times `filters` `[inputs, outputs, lanes]`."""

    def add_terms(start: int, total: Array, patches: Array, filters: Array) -> Array:
        for i in range(start, min(start + _TERMS, len(filters))):
            row = jnp.expand_dims(filters[i], range(patches.ndim - 2))
            total += lax.index_in_dim(patches, i, patches.ndim - 2) * row
        return total

    total = jnp.zeros((*patches.shape[:-2], *filters.shape[1:]), patches.dtype)
    for start in range(0, len(filters), _TERMS):
        total = internals.unfused(partial(add_terms, start), total, patches, filters)
    return total
