"""Tells whether a problem is still the one that a run began with, once a callback has had it."""

import contextlib
import functools
import time
import types
from typing import Any

import jax
import numpy as np

from evojax_lab.accel import analysis, plain
from evojax_lab.engine.bound_problem import BoundProblem

_RUN_PER_CHECK = 20  # So tracing again takes at most 5% of the time.
_DEPTH = 4  # references that `reachable` follows
_WIDTH = 64  # entries, beyond which it does not look into a container


class CompiledEdits:
    """Compares a problem with what was compiled of it: its settings, and any trace of its code."""

    def __init__(self, bound: BoundProblem) -> None:
        self._problem = bound.python.problem
        self._scorer = bound.python.scorer
        self._static = bound.traced.static
        self._first = self._summary(bound.traced)
        self._attributes = self._present_attributes()
        self._trace_at = time.monotonic() + 1

    def found(self, may_postpone: bool) -> bool:
        """Whether the problem was edited.

        A changed attribute is seen at once. Only a new trace shows a changed global, and tracing
        takes time, so a check that the caller `may_postpone` does that only now and then.
        """
        began = time.monotonic()
        attributes = self._present_attributes()
        are_same = list(map(id, attributes)) == list(map(id, self._attributes))
        if may_postpone and are_same and began < self._trace_at:
            return False
        now = self._summary()
        self._attributes = attributes
        self._trace_at = began + _RUN_PER_CHECK * (time.monotonic() - began)
        if now == self._first:
            return False
        # What differs in each trace, such as NumPy's draws or a new closure, was not edited.
        parts = zip(self._first, now, self._summary(), strict=True)
        return any(first != second and second == third for first, second, third in parts)

    def _present_attributes(self) -> list[Any]:
        return jax.tree.leaves(vars(self._problem)) if self._scorer.is_compiled else []

    def _summary(self, traced: analysis.TracedProblem | None = None) -> list[Any]:
        problem = self._problem
        bounds = [np.asarray(x).tolist() for x in jax.tree.leaves(problem.bounds)]
        settings = problem.direction, bool(problem.stochastic), bounds
        if not self._scorer.is_compiled:
            return [settings]
        with plain.forced(self._static.is_plain):  # Only traces of the same path can be compared.
            traced = traced or analysis.trace(problem, self._scorer, self._static.pop_size)
            digest = traced.digest()
        return [settings, digest.code, digest.data, digest]


def reachable(x: object, depth: int = _DEPTH) -> Any:
    """Return what plain Python can read near `x`: attributes, methods, closures and globals."""
    if isinstance(x, float | np.generic):
        return repr(x)
    if isinstance(x, int | str | None):
        return x
    if isinstance(x, np.ndarray):
        return x.flat[:: x.size // 2**16 + 1].tobytes()
    parts: Any = getattr(x, "__dict__", {}).values()
    if isinstance(x, types.FunctionType):
        cells = []
        for cell in x.__closure__ or ():
            with contextlib.suppress(ValueError):  # Its variable has no value yet.
                cells.append(cell.cell_contents)
        parts = [*cells, *(x.__globals__.get(name) for name in x.__code__.co_names)]
    elif isinstance(x, types.MethodType):
        parts = x.__func__, x.__self__
    elif isinstance(x, functools.partial):
        parts = x.func, x.args, x.keywords
    elif isinstance(x, dict | list | tuple):
        parts = x.values() if isinstance(x, dict) else x
    if not depth or isinstance(x, types.ModuleType) or len(parts) > _WIDTH:
        parts = ()
    return id(x), [reachable(part, depth - 1) for part in list(parts)]
