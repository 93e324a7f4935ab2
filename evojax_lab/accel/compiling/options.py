"""The compiler's options for a program on a CPU."""

import enum
import math
from typing import Any

import jax
from jax.extend import core

from evojax_lab.accel.episodes.rollout import is_rollout
from evojax_lab.accel.replay import equations

_WIDE = {"xla_cpu_prefer_vector_width": 512}  # Without it, XLA uses half the width of AVX-512.
# XLA hands large reductions to a library, which is slow when they are a stack of tiny ones.
_LIGHT = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# The older emitters compile in two thirds of the time. From jax 0.11 a program cannot choose them.
_OLD_EMITTERS = {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}

_TURNS = 4  # that a loop of unknown length is taken to make
_CIPHER = 100  # operations for a random number


class Use(enum.Enum):
    """How a program is called. Up to so many operations, a lower level of optimisation pays."""

    HOT = 0, 0
    ONCE = 3e7, 1  # That is some tens of milliseconds, and optimising would take seconds.
    BETWEEN_HOST_CALLS = 1e5, 0  # That is less than it costs to call a program from Python.


def for_cpu(jaxpr: core.Jaxpr, use: Use, is_light: bool) -> dict[str, Any]:
    """Choose by the trace alone, and never by a clock, so that a run rounds alike each time."""
    options: dict[str, Any] = _WIDE | (_LIGHT if is_light else {})
    limit, level = use.value
    if limit and operations(jaxpr) < limit:
        quick = {"xla_backend_optimization_level": level, "xla_cpu_parallel_codegen_split_count": 1}
        return options | _OLD_EMITTERS | quick
    return options | (_OLD_EMITTERS if any(map(is_rollout, equations(jaxpr))) else {})


def operations(jaxpr: core.Jaxpr) -> float:
    """Estimate how many numbers a trace computes."""
    return sum(map(_operations, jaxpr.eqns))


def _operations(eqn: core.JaxprEqn) -> float:
    name = eqn.primitive.name
    if is_rollout(eqn) or name == "conv_general_dilated":
        return math.inf
    if inner := list(core.jaxprs_in_params(eqn.params)):
        turns = eqn.params["length"] if name == "scan" else _TURNS if name == "while" else 1
        if not name.startswith(("scatter", "reduce")):  # Theirs is for one number.
            return max(turns, 1) * sum(map(operations, inner))
    sizes = [math.prod(getattr(x.aval, "shape", ())) for x in (*eqn.invars, *eqn.outvars)]
    if name == "dot_general":
        return math.sqrt(math.prod(sizes))
    return max(sizes, default=0) * (_CIPHER if name.startswith("random_") else 1)
