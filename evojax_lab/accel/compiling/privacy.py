"""Tells whether a problem's programs may hold a user's data, which must not reach the disk.

An array that an objective closes over becomes a constant of the compiled program. Nothing in a
trace says whose a constant is, so any array counts as the user's unless the problem is made only of
stock parts, such as a named environment and a built-in network.
"""

import dataclasses
import enum
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from evojax_lab.core.problem import Problem

_SIMULATORS = {"brax", "gymnax", "mujoco", "mujoco_playground"}
_LIBRARIES = {"builtins", "evojax_lab", "flax", "jax", "jaxlib", "numpy", "optax"} | _SIMULATORS
_VALUES = bool | int | float | str | np.dtype | np.generic | enum.Enum | None
_DEPTH = 12


def may_hold_data(problem: Problem, traces: Sequence[core.ClosedJaxpr]) -> bool:
    constants = (x for trace in traces for x in _constants(trace))
    if all(np.size(x) <= 1 for x in constants):
        return False
    # The JAX arrays among a problem's attributes are arguments of its programs, and no constants.
    parts = [x for x in jax.tree.leaves(vars(problem)) if not isinstance(x, jax.Array)]
    return not _is_stock([type(problem), *parts], _DEPTH)


def _constants(trace: Any) -> Iterator[Any]:
    """Yield the constants of a jaxpr, closed or not, and of those inside it."""
    yield from getattr(trace, "consts", ())
    jaxpr = getattr(trace, "jaxpr", trace)
    atoms = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
    yield from (x.val for x in atoms if isinstance(x, core.Literal))
    for eqn in jaxpr.eqns:
        for param in eqn.params.values():
            for inner in param if isinstance(param, tuple | list) else [param]:
                if isinstance(inner, core.Jaxpr | core.ClosedJaxpr):
                    yield from _constants(inner)


def _is_stock(x: object, depth: int) -> bool:
    """Whether `x` holds nothing but plain values, and the libraries' own code and simulators."""
    if isinstance(x, _VALUES | jax.tree_util.PyTreeDef):
        return True
    if isinstance(x, np.ndarray | jax.Array):
        return x.size <= 1
    package = _package(x)
    if depth == 0 or package not in _LIBRARIES | {"functools"}:
        return False
    if isinstance(x, type) or _is_action_head(x):
        return True
    if package in _SIMULATORS:
        wrapped = [getattr(x, "__dict__", {}).get(name) for name in ("env", "_env")]
        return _is_stock(wrapped, depth - 1)
    return all(_is_stock(part, depth - 1) for part in _parts(x))


def _package(x: object) -> str:
    if isinstance(x, types.FunctionType):  # `functools.wraps` may have changed its `__module__`.
        return str(x.__globals__.get("__name__")).partition(".")[0]
    kind = x if isinstance(x, type) else type(x)
    return kind.__module__.partition(".")[0]


def _is_action_head(x: object) -> bool:
    """Its arrays are the limits of an environment's spaces."""
    return type(x).__module__ == "evojax_lab.policy.spaces"


def _parts(x: object) -> list[Any]:
    if isinstance(x, dict):
        return list(x.values())
    if isinstance(x, list | tuple):
        return list(x)
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, types.FunctionType):
        return [*(cell.cell_contents for cell in x.__closure__ or ()), x.__defaults__]
    if dataclasses.is_dataclass(x):
        return [getattr(x, f.name, None) for f in dataclasses.fields(x) if f.name != "parent"]
    return list(getattr(x, "__dict__", {}).values())
