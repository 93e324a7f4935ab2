"""`Members.map` for a scorer on the host: compiled, spread over devices, and low rank."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from evojax_lab.accel import analysis, full_rank, low_rank, placement, plain, small_matrices
from evojax_lab.accel.programs import Programs, has_large_genomes
from evojax_lab.core import devices
from evojax_lab.core.code import is_library_code
from evojax_lab.core.errors import warn
from evojax_lab.core.node import Node, static
from evojax_lab.core.scorer import Members

MIRRORED = "a member that is mirrored at the bounds is not low rank"
# Each chunk reads all the weights, so large chunks are faster. At this share of the weights' size,
# a chunk still takes less memory than the step after it does, which holds a second mean.
_CHUNK_PER_WEIGHT = 0.5
# Each CPU device would copy weights of this size, and one has threads for large products anyway.
_ONE_DEVICE_BYTES = 2**26


class MappedCall(Node):
    fn: Callable[..., Any] = static()
    mesh: Mesh = static()
    members: Members
    args: Any
    leaves: list[Array] | None = None  # of the members' center, or of a lone member's genome


class Mapper:
    """It traces a function at its first call with given shapes, and keeps that program."""

    def __init__(self, mesh: Mesh, fallback: plain.Fallback, is_chosen: bool) -> None:
        self._may_shrink = not is_chosen and placement.is_cpu(mesh)
        self.mesh = Mesh(mesh.local_devices, mesh.axis_names)
        self._programs = functools.cache(functools.partial(Programs, fallback=fallback))

    def __call__(self, fn: Callable[..., Any], members: Members, args: Any) -> Any:
        size = 4 * members._layout.dim + sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(args))
        count = 1 if self._may_shrink and size >= _ONE_DEVICE_BYTES else len(members)
        mesh = Mesh(self.mesh.devices[:count], self.mesh.axis_names)
        # A CPU reads the rows where they are, as nothing can change them before this returns.
        rows = jax.device_put(members.rows, mesh.devices[0])
        members = members.replace(rows=rows, generation=None, _map=None)
        leaves = _leaves_in_place(members, mesh)
        call = MappedCall(fn=fn, mesh=mesh, members=members, args=args, leaves=leaves)
        programs = self._programs(mesh, is_private=not is_library_code(fn))
        return jax.device_get(programs(mapped, placement.replicate(call, mesh)))


def _leaves_in_place(members: Members, mesh: Mesh) -> list[Array] | None:
    """On a CPU, return views of the leaves of a large genome that a program reads throughout.

    A program that split the genome itself would copy every leaf, and so hold the weights twice.
    """
    layout = members._layout
    is_large = has_large_genomes(layout)
    if not is_large or not placement.is_cpu(mesh) or members._box is not None or plain.is_on():
        return None
    if members.center is not None:
        genome = np.asarray(members.center.mean)
    elif len(members) == 1:
        genome = np.asarray(members.rows)[0]
    else:
        return None
    return jax.device_put(layout.split(genome), mesh.devices[0])


def mapped(call: MappedCall) -> Any:
    rows = call.members.rows
    shared = call.replace(members=call.members.replace(rows=None))
    row = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
    with low_rank.watch() as built:
        size = analysis.bytes_per_member(lambda rows: _on_rows(rows, shared), row)
    if text := full_rank.report(call.members, built, MIRRORED * (call.members._box is not None)):
        warn(text)
    least = int(_CHUNK_PER_WEIGHT * devices.size_in_bytes(shared.replace(leaves=None)))
    return placement.map_rows(_on_rows, rows, shared, call.mesh, size, least)


def each_factored(
    fn: Callable[[Any], Any], members: Members, leaves: list[Array] | None = None
) -> Any:
    """Return `vmap(fn)(members.params())`, and build no member. `leaves` are the center's."""
    center: Any = members.center
    mean = leaves or center.mean
    factored = functools.partial(low_rank.call_factored, fn, mean, members._layout)
    return jax.vmap(factored)(center.factoring.offsets(members.rows))


def _on_rows(rows: Array, call: MappedCall) -> Any:
    members = call.members.replace(rows=rows)

    def run() -> Any:
        if members.center is None and len(members) == 1:  # Products without a batch are faster.
            params = low_rank.params_of(call.leaves or members.genomes()[0], members._layout)
            return jax.tree.map(lambda x: jnp.asarray(x)[None], call.fn(params, *call.args))
        if members.center is None or members._box is not None or plain.is_on():
            return members.map(call.fn, *call.args)
        return each_factored(lambda params: call.fn(params, *call.args), members, call.leaves)

    return small_matrices.streamlined(run)
