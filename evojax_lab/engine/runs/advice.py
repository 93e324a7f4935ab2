"""Tells that a search is far slower than it should be, or learns nothing, and what to change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from evojax_lab.accel import full_rank, scorers
from evojax_lab.core.scorer import Members
from evojax_lab.core.strategy import State
from evojax_lab.engine.drivers.base import Driver
from evojax_lab.engine.record import RunState
from evojax_lab.io.result import Result

_LEAST_FLAT = 10  # generations
_LEAST_STUCK = 20
_EARLY = 5
_NO_GAIN = 0.1  # of the gap between the first generations' best and mean
_NO_GAIN_IN_NOISE = 0.2  # of what the luckiest member scored above the winner
_EXPLORE = (
    "Explore more: give the problem normalize_obs=True, and the strategy a larger sigma, such as "
    "1.0, or a larger pop_size. Or guide the search with reward_shaping, a curriculum or "
    "NoveltySearch."
)
_AVERAGE = "Average each score over more episodes, such as episodes=16."


def on_full_rank(driver: Driver, state: RunState) -> str:
    """Return a warning of the leaves that are built for each low-rank member, or nothing."""
    strategy = driver.strategies[0]
    problem = driver.problem
    if not full_rank.matters(problem.layout):  # Most runs are spared the traces below.
        return ""
    search, stats = driver.types_of_one((state.carry.state, state.carry.stats))
    if jax.eval_shape(lambda search: strategy.low_rank_center(search), search) is None:
        return ""

    def members_asked(search: State) -> Members:
        population, search = strategy.ask(search)
        members = problem.members_asked(strategy, search, population)
        return members.replace(generation=np.int32(0))

    members = jax.eval_shape(members_asked, search)
    return scorers.what_is_built(problem.traced, problem.python.scorer, members, stats)


def on_progress(results: Sequence[Result], init: Any, is_one_task: bool) -> str:
    """Return a warning, or nothing. A run from `init` may have had nothing left to learn.

    Generations compare only if the search `is_one_task`, which with a curriculum it is not.
    """
    if init is not None:
        return ""
    found = [text for result in results if (text := _diagnosis(result, is_one_task))]
    if not found:
        return ""
    if len(results) == 1:
        return f"The scores are {found[0]}"
    return f"In {len(found)} of {len(results)} runs, the scores are {found[0]}"


class _Curves(NamedTuple):
    """A run's history, with the sign that makes more better."""

    sign: float
    best: np.ndarray
    mean: np.ndarray
    validated: np.ndarray  # the winner's value on fresh episodes, from that of the start

    @classmethod
    def of(cls, result: Result) -> "_Curves":
        best = result.history["best"]
        mean = result.history["mean"]
        sign = -1.0 if np.nansum(best - mean) < 0 else 1.0
        validated = result.history.get("value", np.zeros(0))
        validated = validated[np.isfinite(validated)]
        if not len(validated):
            validated = np.array([result.value])
        return cls(sign, sign * best, sign * mean, sign * validated)

    @property
    def first_best(self) -> float:
        return float(np.median(self.best[:_EARLY]))

    @property
    def top(self) -> float:
        return float(np.nanmax(self.best, initial=-np.inf))

    @property
    def first_gap(self) -> float:
        return float(np.median((self.best - self.mean)[:_EARLY]))

    @property
    def last_value(self) -> float:
        """The winner's value at the end. One validation is noisy, so the last few count too."""
        return float(max(self.validated[-1], _late(self.validated).mean()))


def _diagnosis(result: Result, is_one_task: bool) -> str:
    history = result.history
    count = result.generations
    if "steps" not in history or history["best"].ndim > 1 or result.stop_reason == "target":
        return ""
    if count < _LEAST_FLAT or result.strategy.traits().needs_behavior:
        return ""
    curves = _Curves.of(result)
    if _has_top_reward(curves):
        return ""
    value = curves.sign * curves.validated[-1]
    if _is_flat(curves):
        text = (
            f"flat: in nearly all of {count} generations every member had the same return, such as "
            f"{np.median(history['best']):.4g}, so the search has nothing to follow. {_EXPLORE}"
        )
        return f"{text} {_AVERAGE}" if is_one_task and _is_lost_in_noise(curves) else text
    if not is_one_task or count < _LEAST_STUCK:
        return ""
    if _has_settled(curves) and _has_steady_lengths(history):
        return (
            f"stuck: after {count} generations the winner returns about {value:.3g}, and the best "
            f"of the first returned {curves.sign * curves.first_best:.3g}. Unless that is all that "
            "the task offers, the search has settled on a local optimum, such as doing nothing to "
            f"avoid a penalty. {_EXPLORE}"
        )
    if _is_lost_in_noise(curves):
        luckiest = curves.sign * curves.top
        return (
            f"stuck in noise: members have returned up to {luckiest:.3g}, but on fresh episodes "
            f"the winner of {count} generations returns about {value:.3g}, little better than the "
            f"start. So luck decides which members are chosen. {_AVERAGE}"
        )
    return ""


def _has_top_reward(curves: _Curves) -> bool:
    """Whether the winner always earns a reward that not all members do, and none has exceeded.

    That is how a solved task looks if its first members hit the top score too, if only by luck.
    """
    top = curves.top
    is_ceiling = np.allclose([curves.first_best, curves.validated[-1]], top, rtol=1e-5, atol=0)
    return bool(is_ceiling and top > 0 and np.any(curves.mean[:_EARLY] < curves.best[:_EARLY]))


def _is_flat(curves: _Curves) -> bool:
    is_tied = np.mean(curves.best == curves.mean) >= 0.9
    return bool(is_tied and np.median(curves.best[-_EARLY:]) == curves.first_best)


def _has_settled(curves: _Curves) -> bool:
    """Whether the first generations' best scores were no luck, and little has been gained since."""
    small = _NO_GAIN * curves.first_gap
    low, last_best, high = np.percentile(_late(curves.best), [25, 50, 75])
    # The quartiles' span keeps a gain that noise hides from passing for none.
    best_gain = (last_best - curves.first_best) + (high - low)
    luck = curves.first_best - curves.last_value

    # The start is left out: even a search that gets stuck soon beats a bad one.
    winners = curves.validated[curves.validated != curves.validated[0]]
    first_value = np.min(winners[:1], initial=curves.first_best)
    winner_gain = curves.last_value - first_value
    # A stray member that succeeds now and then can become the winner of a search that is stuck.
    has_learnt = winner_gain >= max(small, curves.top - curves.last_value)
    return bool(best_gain < small and luck < small and not has_learnt)


def _has_steady_lengths(history: dict[str, np.ndarray]) -> bool:
    """Where episodes have grown longer or shorter, the population has learnt something."""
    lengths = np.diff(history["steps"], prepend=0) / np.diff(history["evaluations"], prepend=0)
    return bool(np.isclose(np.median(lengths[:_EARLY]), np.median(_late(lengths)), rtol=0.02))


def _is_lost_in_noise(curves: _Curves) -> bool:
    """Whether the winner has gained little, beside what members score by luck alone."""
    value = curves.validated[-1]
    luck = curves.top - value
    gain = value - curves.validated[0]
    is_rounding = luck <= 1e-4 * abs(value)
    return bool(not is_rounding and gain < _NO_GAIN_IN_NOISE * luck)


def _late(column: np.ndarray) -> np.ndarray:
    return column[-max(len(column) // 4, _EARLY) :]
