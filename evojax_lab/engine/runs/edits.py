"""Tells whether a problem is still the one that a run began with, once a callback has had it."""

import contextlib
import functools
import time
import types
from typing import Any

import jax
import numpy as np

from evojax_lab.accel import analysis, plain
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Scorer

_RUN_PER_CHECK = 20  # So tracing again takes at most 5% of the time.
_DEPTH, _WIDTH = 4, 64  # of what is looked at around a function on the host


class Edits:
    """Compares a problem with what was compiled of it."""

    def __init__(self, problem: Problem, scorer: Scorer, traced: analysis.TracedProblem) -> None:
        self._problem, self._scorer, self._pop_size = problem, scorer, traced.static.pop_size
        self._is_plain = traced.static.is_plain
        self._first = self._summary(traced)
        self._attributes, self._due_at = self._leaves(), time.monotonic() + 1

    def found(self, is_due: bool) -> bool:
        """Only a trace shows a changed global. That takes time, so it waits unless it `is_due`."""
        old, new, began = self._attributes, self._leaves(), time.monotonic()
        if not is_due and began < self._due_at and list(map(id, old)) == list(map(id, new)):
            return False
        now = self._summary()
        self._attributes, self._due_at = new, began + _RUN_PER_CHECK * (time.monotonic() - began)
        if now == self._first:
            return False
        # What differs in each trace, such as NumPy's draws or a new closure, was not edited.
        parts = zip(self._first, now, self._summary(), strict=True)
        return any(first != now and now == again for first, now, again in parts)

    def _leaves(self) -> list[Any]:
        return jax.tree.leaves(vars(self._problem)) if self._scorer.is_compiled else []

    def _summary(self, traced: analysis.TracedProblem | None = None) -> list[Any]:
        problem = self._problem
        bounds = [np.asarray(x).tolist() for x in jax.tree.leaves(problem.bounds)]
        settings = problem.direction, bool(problem.stochastic), bounds
        if not self._scorer.is_compiled:
            return [settings]
        with plain.forced(self._is_plain):  # Only traces of the same path can be compared.
            digest = (traced or analysis.trace(problem, self._scorer, self._pop_size)).digest()
        return [settings, digest.code, digest.data, digest]


def reachable(x: Any, depth: int = _DEPTH) -> Any:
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
