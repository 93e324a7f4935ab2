"""The compiler's options for a program on a CPU.

They follow from the trace alone, and never from a clock, so that a run rounds alike each time.
"""

import math
from typing import Any

import jax
from jax.extend import core

from evojax_lab.accel.episodes import layouts
from evojax_lab.accel.episodes.grid import Episodes, is_rollout
from evojax_lab.accel.replay import equations

_WIDE = {"xla_cpu_prefer_vector_width": 512}  # Without it, XLA uses half the width of AVX-512.
# XLA hands large reductions to a library, which is slow when they are a stack of tiny ones.
_LIGHT = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
# XLA's older emitters compile in two thirds of the time, but do not vectorise an update in place.
# From jax 0.11 a program cannot choose them.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
_SMALL_ARRAY = 2**16  # numbers


def for_cpu(jaxpr: core.Jaxpr, is_light: bool) -> dict[str, Any]:
    options: dict[str, Any] = dict(_WIDE)
    if is_light:
        options |= _LIGHT
    if jax.__version_info__ < (0, 11) and _runs_as_fast_with_older_emitters(jaxpr):
        options |= _OLDER_EMITTERS
    return options


def _runs_as_fast_with_older_emitters(jaxpr: core.Jaxpr) -> bool:
    """Whether a program's time goes to something that the choice of emitters does not touch.

    With small arrays, that is the call itself if there is no loop, and else a kernel of lanes.
    """
    eqns = list(equations(jaxpr))
    shapes = (getattr(x.aval, "shape", ()) for eqn in eqns for x in eqn.outvars)
    if max(map(math.prod, shapes), default=0) > _SMALL_ARRAY:
        return False
    kinds = {layouts.choose(Episodes(**eqn.params)).kind for eqn in eqns if is_rollout(eqn)}
    if kinds:
        return kinds == {layouts.Kind.LANES}
    return not any(eqn.primitive.name in ("scan", "while") for eqn in eqns)
