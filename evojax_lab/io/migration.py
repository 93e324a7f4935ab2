"""How an older checkpoint resumes: under the names, defaults and checksums that it had."""

import copy
from typing import Any, TypeVar

import jax
import numpy as np

from evojax_lab.core.node import Default, Node
from evojax_lab.core.problem import Problem
from evojax_lab.io.elites import Elites
from evojax_lab.io.result import Result
from evojax_lab.io.solution import Solution
from evojax_lab.policy.policy import policy_of

T = TypeVar("T")

# In version 1, a default sigma or weight was the same as that number given.
# Up to version 2, CMA-ES adapted its step size cumulatively in any dimension.
# Up to version 3, archives scored no elite again, a discrete observation was an integer, an
# optimiser got one vector, and no leaf of four axes had factors.
# Up to version 4, sigma ignored the size of the start, and nothing followed from `max_calls` but
# the validations.
DEFAULTS = 5

_RENAMED = {"carry.contest.": "carry.validation.", "carry.watch.": "carry.stagnation."}


def upgraded(arrays: dict[str, np.ndarray], info: dict[str, Any]) -> dict[str, Any]:
    """Return the `arrays` and `info` of a checkpoint of any version as today's has them."""
    if "defaults" not in info:
        for old, new in _RENAMED.items():
            arrays = {new + x[len(old) :] if x.startswith(old) else x: y for x, y in arrays.items()}
    return {"arrays": arrays, "info": {"defaults": 1} | info}


def with_defaults(strategy: T, version: int) -> T:
    """Return a strategy, with those inside it, under the defaults of that version."""
    if version >= DEFAULTS:
        return strategy
    from evojax_lab.strategies.cma import CMA
    from evojax_lab.strategies.gradient import GradientES
    from evojax_lab.strategies.quality_diversity import QualityDiversity

    def convert(x: Any) -> Any:
        if isinstance(x, Default) and version < 2:
            return float(x)
        if not isinstance(x, Node):
            return x
        fields = {name: getattr(x, name) for name in x.__dataclass_fields__}  # type: ignore[attr-defined]
        changed: dict[str, Any] = {}
        if isinstance(x, CMA) and x.step_size == "auto" and version < 3:
            changed["step_size"] = "cumulative"
        if isinstance(x, QualityDiversity) and version < 4:
            changed["rescore_fraction"] = 0.0
        if isinstance(x, GradientES) and version < 4:
            changed |= {"_is_flat": True, "optimizer": x._rule}
        for name, old in fields.items():
            parts, treedef = jax.tree.flatten(old, is_leaf=lambda x: isinstance(x, Node))
            new = list(map(convert, parts))
            if any(a is not b for a, b in zip(new, parts, strict=True)):
                changed[name] = jax.tree.unflatten(treedef, new)
        return x.replace(**changed) if changed else x

    return convert(strategy)


def with_integer_input(problem: Problem) -> Problem:
    """Return a problem whose network gets a lone discrete observation as it is, not one-hot."""
    policy = policy_of(problem)
    if policy is None or policy._encoder is None or (part := policy._encoder.parts[0]).path:
        return problem
    plain = policy._replace(_encoder=None, input_shape=part.shape, input_dtype=part.dtype)
    problem = copy.copy(problem)
    holders = [name for name, x in vars(problem).items() if isinstance(x, type(policy))]
    vars(problem).update({x: plain for x in holders if x in ("policy", "_policy")})
    return problem


def fitted(problem: Problem, given: Any) -> Problem:
    """Return the problem for candidates, whose network may have been evolved on such integers."""
    given = given[0] if isinstance(given, list | tuple) and given else given
    given = given.solution if isinstance(given, Result) else given
    given = given._stacked if isinstance(given, Elites) else given
    is_plain = isinstance(given, Solution) and given._policy and not given._policy._encoder
    return with_integer_input(problem) if is_plain else problem


def checksum(x: np.ndarray) -> str:
    """Describe an array as version 1 did: rounded, and by a sample of a large one."""
    if not np.can_cast(x.dtype, float):
        return f"{x.dtype.name} of shape {x.shape}"
    if x.size <= 5:
        text = ", ".join(f"{float(number):.6g}" for number in x.flat)
        return f"[{text}]" if x.ndim else text
    sample = x.flat[:: x.size // 2**16 + 1].astype(float)
    weights = np.cos(np.arange(len(sample), dtype=float) ** 2)
    total = weights @ np.where(np.isfinite(sample), sample, 0)
    return f"of shape {x.shape} and checksum {total:.4g}"
