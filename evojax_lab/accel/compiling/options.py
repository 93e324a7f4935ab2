"""The compiler's options for a program on a CPU."""

import enum
import math
from typing import Any

import jax
from jax.extend import core

from evojax_lab.accel.episodes import lanes
from evojax_lab.accel.episodes.rollout import is_rollout
from evojax_lab.accel.replay import equations

_WIDE = {"xla_cpu_prefer_vector_width": 512}  # Without it, XLA uses half the width of AVX-512.
# XLA hands large reductions to a library, which is slow when they are a stack of tiny ones.
_LIGHT = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# The older emitters compile in two thirds of the time, but do not vectorise an update in place.
# From jax 0.11 a program cannot choose them.
_OLD_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
_UNOPTIMISED = {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}

_BESIDE_LANES = 4e8  # operations in a block of generations, as they are counted below
_TURNS = 4  # that a loop of unknown length is taken to make
_CIPHER = 100  # operations for a random number


class Use(enum.Enum):
    """How a program is called, and up to how many operations its speed hardly matters."""

    HOT = 0
    ONCE = 3e7  # some tens of milliseconds
    BETWEEN_HOST_CALLS = 1e5  # less than it costs to call a program from Python


def for_cpu(jaxpr: core.Jaxpr, use: Use, is_light: bool) -> dict[str, Any]:
    """Choose by the trace alone, and never by a clock, so that a run rounds alike each time."""
    options: dict[str, Any] = _WIDE | (_LIGHT if is_light else {})
    if use is not Use.HOT and operations(jaxpr) < use.value:
        return options | _OLD_EMITTERS | (_UNOPTIMISED if use is Use.BETWEEN_HOST_CALLS else {})
    # A kernel of lanes is the same with either emitters.
    has_episodes = any(map(is_rollout, equations(jaxpr)))
    is_lanes_alone = has_episodes and operations(jaxpr, in_lanes=0) < _BESIDE_LANES
    return options | (_OLD_EMITTERS if is_lanes_alone else {})


def operations(jaxpr: core.Jaxpr, in_lanes: float = math.inf) -> float:
    """Estimate how many numbers a trace computes, with so many for each rollout `in_lanes`."""
    return sum(_operations(eqn, in_lanes) for eqn in jaxpr.eqns)


def _operations(eqn: core.JaxprEqn, in_lanes: float) -> float:
    name = eqn.primitive.name
    if is_rollout(eqn):
        return math.inf if lanes.obstacle(eqn.params["step"].jaxpr) else in_lanes
    if name == "conv_general_dilated":
        return math.inf
    if inner := list(core.jaxprs_in_params(eqn.params)):
        turns = eqn.params["length"] if name == "scan" else _TURNS if name == "while" else 1
        if not name.startswith(("scatter", "reduce")):  # Theirs is for one number.
            return max(turns, 1) * sum(operations(x, in_lanes) for x in inner)
    sizes = [math.prod(getattr(x.aval, "shape", ())) for x in (*eqn.invars, *eqn.outvars)]
    if name == "dot_general":
        return math.sqrt(math.prod(sizes))
    return max(sizes, default=0) * (_CIPHER if name.startswith("random_") else 1)
