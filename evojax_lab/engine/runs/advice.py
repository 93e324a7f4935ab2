"""Tells that a search is far slower than it should be, or learns nothing, and what to change."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from evojax_lab.accel import full_rank, scorers
from evojax_lab.engine.runs.run import Run
from evojax_lab.io.result import Result

FIRST_SECONDS = 60.0  # A long run is looked at then, and whenever its time has doubled.

_LEAST_FLAT, _LEAST_STUCK = 10, 20  # generations
_EARLY = 5
_NO_GAIN = 0.1  # of the gap between the first generations' best and mean
_FIX = (
    "Explore more: give the problem normalize_obs=True, and the strategy a larger sigma, such as "
    "1.0, or a larger pop_size. Or guide the search with reward_shaping, a curriculum or "
    "NoveltySearch."
)


def on_full_rank(run: Run) -> str:
    """Return a warning of the leaves that are built for each low-rank member, or nothing."""
    strategy, task = run.strategy, run.task
    if not full_rank.matters(task.layout):  # Most runs are spared the traces below.
        return ""

    def typed(x: Any) -> jax.ShapeDtypeStruct:
        dtype = jax.dtypes.canonicalize_dtype(x.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(x.shape[run.is_stacked :], dtype)

    def asked(state: Any) -> Any:
        population, state = strategy.ask(state)
        return task.asked(strategy, state, population).replace(generation=np.int32(0))

    state, stats = jax.tree.map(typed, (run.carry.state, run.carry.stats))
    if jax.eval_shape(lambda state: strategy.low_rank_center(state), state) is None:
        return ""
    return scorers.what_is_built(
        task.traced, run.scoring.scorer, jax.eval_shape(asked, state), stats
    )


def on_progress(results: Sequence[Result], init: Any, is_one_task: bool) -> str:
    """Return a warning, or nothing. A run from `init` may have had nothing left to learn.

    Generations compare only if the search `is_one_task`, which with a curriculum it is not.
    """
    found = [x for result in results if init is None and (x := _diagnosis(result, is_one_task))]
    runs = f"In {len(found)} of {len(results)} runs, t" if len(results) > 1 else "T"
    return f"{runs}he scores are {found[0]} {_FIX}" if found else ""


def _diagnosis(result: Result, is_one_task: bool) -> str:
    history, count = result.history, result.generations
    if "steps" not in history or history["best"].ndim > 1 or result.stop_reason == "target":
        return ""
    best, mean = history["best"], history["mean"]
    if count < _LEAST_FLAT or result.strategy.traits().needs_behavior:
        return ""
    if np.mean(best == mean) >= 0.9 and np.median(best[-_EARLY:]) == np.median(best[:_EARLY]):
        return (
            f"flat: in nearly all of {count} generations every member had the same return, such as "
            f"{np.median(best):.4g}, so the search has nothing to follow."
        )
    if not is_one_task:
        return ""
    # Where episodes have grown longer or shorter, the population has learnt, whatever its best did.
    length = np.diff(history["steps"], prepend=0) / np.diff(history["evaluations"], prepend=0)
    late = slice(-max(count // 4, _EARLY), None)
    if count < _LEAST_STUCK or not np.isclose(
        np.median(length[:_EARLY]), np.median(length[late]), rtol=0.02
    ):
        return ""
    first, (low, last, high) = np.median(best[:_EARLY]), np.percentile(best[late], [25, 50, 75])
    # The quartiles' span keeps a gain that noise hides from passing for none.
    gap = np.median((best - mean)[:_EARLY])
    if np.sign(gap) * (last - first) + (high - low) < _NO_GAIN * abs(gap):
        return (
            f"stuck: after {count} generations the best members return about {last:.3g}, and those "
            f"of the first returned {first:.3g}. Unless that is all that the task offers, the "
            "search has settled on a local optimum, such as doing nothing to avoid a penalty."
        )
    return ""
