"""Scoring the incumbents again, where the objective may have changed under a run."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.core.constraints import violation
from evojax_lab.core.errors import warn
from evojax_lab.core.random import Stream, stream_keys
from evojax_lab.core.scorer import Evaluation
from evojax_lab.core.strategy import with_failures
from evojax_lab.engine.runs.blocks import Blocks
from evojax_lab.engine.scoring import Scoring
from evojax_lab.engine.validation import Validation
from evojax_lab.io.result import as_text

_ROUNDINGS = 16  # by which two programs may differ in one value


def rescored(
    validation: Validation,
    blocks: Blocks,
    scoring: Scoring,
    validated: Sequence[tuple[int, int]],
    since: str,
) -> Validation:
    """Repeat each run's last validation, `(seed, generation)`, and keep what has moved."""
    task, moved = scoring.task, None
    fetched = blocks.fetch(validation._replace(shortlist=None))
    best = fetched.incumbent
    numbers = jax.tree.map(np.copy, (best.fitness, best.violation, fetched.failures))
    fitness, excess, failures = numbers
    for i, (seed, generation) in enumerate(validated):
        if not np.isfinite(fitness[i]).all():
            continue
        setup = blocks.setup.replace(keys=stream_keys(seed))
        keys = setup.validation_keys(Stream.VALIDATION, generation)
        stats = jax.tree.map(lambda x, i=i: x[i, 0], best.stats)
        fresh = jax.tree.map(lambda x: x[:, 0], scoring.repeat(keys, best.genome[i], stats))
        if fresh.constraints is not None and excess is None:
            raise ValueError(f"The problem had no constraints {since}. Start another run.")
        before = fitness[i, 0].copy(), 0.0 if excess is None else excess[i, 0]
        if now := _if_moved(*before, fresh._replace(value=task.flip(fresh.value))):
            moved = [_as_text(task.flip(x[0]), x[1]) for x in (before, now)]
            fitness[i, 0], failures[i] = now[0], now[2]
            if excess is not None:
                excess[i, 0] = now[1]
    if moved is None:
        return validation
    warn(
        f"The winner had the value {moved[0]} {since}, and now gets {moved[1]}. The run goes on "
        "with that, and scores any elites again at its end. If the objective is noisy, pass "
        "stochastic=True; if it has changed, a new run may find more."
    )
    fitness, excess, failures = blocks.put(numbers)
    incumbent = validation.incumbent._replace(fitness=fitness, violation=excess)
    return validation._replace(incumbent=incumbent, failures=failures)


def _if_moved(fitness: np.ndarray, excess: float, fresh: Evaluation) -> tuple[Any, ...] | None:
    """Return the fitness, violation and failures by `fresh` `[keys, ...]`, if they are others."""
    values = with_failures(fresh.value, fresh.constraints)
    is_usable = np.isfinite(values).reshape(len(values), -1)[:, 0]
    if not is_usable.any():
        return np.full_like(fitness, -np.inf), excess, len(values)
    usable, rounding = values[is_usable], _ROUNDINGS * np.finfo(values.dtype).eps
    mean, now = usable.mean(axis=0, dtype=float), 0.0
    is_same = np.all(np.abs(mean - fitness) <= rounding * np.abs(usable).max(axis=0))
    if fresh.constraints is not None:
        limits = fresh.constraints[is_usable]
        now = violation(limits.mean(axis=0, dtype=float))
        is_same &= abs(now - excess) <= rounding * np.abs(limits).max(axis=0).sum()
    return None if is_same else (mean, now, len(values) - len(usable))


def _as_text(value: Any, excess: float) -> str:
    return as_text(value, 9) + (f" with a violation of {excess:.3g}" if excess else "")
