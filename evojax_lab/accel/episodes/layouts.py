"""Chooses how a CPU lays out a grid of episodes, by the size of the step.

The episodes are played in tiles, each small enough for its weights to stay in the cache. A tile
consists of groups, and the episodes of a group share one copy of their member's weights.
"""

import enum
import math
from typing import NamedTuple

from jax.extend import core

from evojax_lab.accel.episodes import lanes, units
from evojax_lab.accel.episodes.grid import Episodes
from evojax_lab.accel.replay import equations
from evojax_lab.core.devices import size_in_bytes

_LANES = 48  # Wider tiles spread a step's overhead; narrower ones waste less on survivors.
# Lanes are the faster layout up to so many weights in one layer, and in all layers together.
_TINY_LAYER = 900
_TINY_NETWORK = 2500
_SHARED_BYTES = 2**10  # A smaller constant is not worth keeping its episodes together for.
_MAX_COPIED_BYTES = 2**15  # of a member's constants, for each of its episodes in lanes
_GROUP_SIZE = 16  # episodes; a group is stepped until the last of them ends


class _Limits(NamedTuple):
    """The most that a tile holds."""

    episodes: int
    bytes: int
    is_narrow: bool = False  # whether it has no more episodes than one register holds


# One kernel has no overhead to spread, so its tile only needs to stay in the second-level cache.
_IN_ONE_KERNEL = _Limits(episodes=16, bytes=2**19, is_narrow=True)
# Each separate operation takes time to dispatch, which a larger tile spreads. A grid world or a
# physics engine has hundreds of them, and so gains even from a tile that outgrows that cache.
_WITH_FEW_CALLS = _Limits(episodes=256, bytes=2**20)
_WITH_MANY_CALLS = _Limits(episodes=128, bytes=2**22)
# The patches of a convolution take some tens of KiB for each episode.
_WITH_IMAGES_IN_LANES = _Limits(episodes=units.VECTOR, bytes=2**22, is_narrow=True)


class Kind(enum.Enum):
    LANES = enum.auto()  # an episode in each SIMD lane
    UNITS = enum.auto()  # the network's units in the SIMD lanes
    VMAP = enum.auto()  # the episodes in front of every array


class EpisodeLayout(NamedTuple):
    """How a CPU plays a grid.

    Attributes:
        groups: how many groups a tile holds.
        group_size: how many episodes a group holds.
        member_axes: the axes of the grid on which all the episodes of a group agree.
    """

    kind: Kind
    groups: int
    group_size: int
    member_axes: tuple[int, ...]


def choose(episodes: Episodes) -> EpisodeLayout:
    every_axis = tuple(range(len(episodes.shape)))
    total = max(episodes.total, 1)
    member_axes = _axes_of_weights(episodes) if episodes.total else every_axis
    members = max(math.prod(episodes.shape[axis] for axis in member_axes), 1)
    group_size = _equal_parts(total // members, _GROUP_SIZE)
    groups = members * math.ceil(total / members / group_size)

    # Lanes give each episode its own copy of its member's constants.
    is_wasteful = group_size > 1 and _own_bytes(episodes) > _MAX_COPIED_BYTES
    fits_lanes = lanes.obstacle(episodes.step.jaxpr) is None and _has_tiny_network(episodes)
    if fits_lanes and not is_wasteful:
        return EpisodeLayout(Kind.LANES, min(_LANES, total + -total % units.VECTOR), 1, every_axis)

    kind, limits = _kind_and_limits(episodes, group_size)
    fitting = limits.bytes // group_bytes(episodes, member_axes, group_size)
    most_groups = max(min(fitting, limits.episodes // group_size), 1)
    tile = _equal_parts(groups, most_groups)
    if limits.is_narrow:
        # So few episodes fill whole registers only if they are a power of two, which is worth a
        # little padding.
        whole = 2 ** (most_groups.bit_length() - 1)
        tile = whole if -groups % whole <= groups / 6 else tile
    return EpisodeLayout(kind, tile, group_size, member_axes)


def _kind_and_limits(episodes: Episodes, group_size: int) -> tuple[Kind, _Limits]:
    jaxpr = episodes.step.jaxpr
    products = _products(episodes)
    has_foreign_operations = bool(lanes.foreign_operations(jaxpr))
    # Products that are no layers are those of a physics engine, whose many small matrices would go
    # back and forth between the layouts of `units`.
    if has_foreign_operations and not (products and all(map(units.is_layer, products))):
        return Kind.VMAP, _WITH_MANY_CALLS
    if units.has_few_filters(jaxpr):
        return Kind.UNITS, _WITH_IMAGES_IN_LANES
    if has_foreign_operations:
        return Kind.UNITS, _WITH_MANY_CALLS
    has_own_weights = _own_bytes(episodes) >= size_in_bytes([x.invars[1].aval for x in products])
    if group_size == 1 and has_own_weights and not _has_long_reduction(episodes):
        return Kind.UNITS, _IN_ONE_KERNEL
    return Kind.UNITS, _WITH_FEW_CALLS


def group_bytes(episodes: Episodes, member_axes: tuple[int, ...], group_size: int) -> int:
    """Return the size of what a tile holds for each group: its state and its own constants."""
    size = group_size * size_in_bytes(episodes.step.out_avals)
    for i in episodes.own_constants:
        copies = 1 if set(episodes.axes[i]) <= set(member_axes) else group_size
        size += copies * size_in_bytes(episodes.type_of(i))
    return size


def _axes_of_weights(episodes: Episodes) -> tuple[int, ...]:
    """Return the axes along which the largest constant varies; all, if the constants are small."""
    sizes = {i: size_in_bytes(episodes.type_of(i)) for i in episodes.own_constants}
    if sum(sizes.values()) < _SHARED_BYTES:
        return tuple(range(len(episodes.shape)))
    return episodes.axes[max(sizes, key=sizes.__getitem__)]


def _own_bytes(episodes: Episodes) -> int:
    """Return the size of one episode's constants, apart from those that all episodes share."""
    return size_in_bytes([episodes.type_of(i) for i in episodes.own_constants])


def _products(episodes: Episodes) -> list[core.JaxprEqn]:
    return [x for x in equations(episodes.step.jaxpr) if x.primitive.name == "dot_general"]


def _has_tiny_network(episodes: Episodes) -> bool:
    sizes = [x.invars[1].aval.size for x in _products(episodes)]  # type: ignore[attr-defined]
    return max(sizes, default=0) <= _TINY_LAYER and sum(sizes) <= _TINY_NETWORK


def _has_long_reduction(episodes: Episodes) -> bool:
    others = (x for x in equations(episodes.step.jaxpr) if x.primitive.name != "dot_general")
    return not all(map(lanes.can_unroll, others))


def _equal_parts(count: int, most: int) -> int:
    """Return the size of the fewest equal parts of `count`, which waste least on padding."""
    return math.ceil(count / math.ceil(count / most))
