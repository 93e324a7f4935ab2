"""The end of a run on a stochastic problem: its archive is scored on keys that did not fill it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from evojax_lab.core.random import Stream, stream_key
from evojax_lab.core.strategy import Scores
from evojax_lab.engine.scoring import Scoring
from evojax_lab.io.result import Result

_SHARE = 1 / 8  # of the search's evaluations, for each pass
_LEAST_KEYS, _MOST_REPEATS = 2, 4  # the second in units of `repeats`
_MAX_PASSES = 4
_HOLDS = 0.9  # of the elites, that the last pass should leave in cells of their own
_MAX_STACK = 1024


def validated(result: Result, scoring: Scoring, repeats: int, room: float) -> Result:
    """Return the result with the elites that keep their places, in at most `room` more calls.

    One pass would report the luckier of two elites that turn out to share a cell. So those that are
    left are measured again, until few turn out so.
    """
    genomes, scores = result.strategy.elites(result.state)  # type: ignore[misc]
    budget = max(_SHARE * result.evaluations, _LEAST_KEYS * len(genomes))
    rng = np.random.default_rng([*stream_key(result.seed, Stream.FINAL), result.generations])
    calls, metrics = 0, dict[str, Any]()
    for done in range(_MAX_PASSES):
        if not 0 < (count := len(genomes)) <= (allowed := min(budget, room - calls)):
            break
        shape = min(_MOST_REPEATS * repeats, int(allowed // count)), 2
        scores = _means(scoring, rng.integers(2**32, size=shape, dtype=np.uint32), genomes, result)
        kept, metrics = result.strategy.keep_elites(result.state, scores)
        genomes, scores = jax.tree.map(lambda x, kept=kept: x[kept], (genomes, scores))
        calls += shape[0] * count
        if done and len(kept) >= _HOLDS * count:
            break
    history = dict(result.history)
    for name in metrics.keys() & history.keys():  # A wrapper may have renamed them.
        history[name] = history[name].copy()
        history[name][-1:] = metrics[name]
    cell = result.strategy.elite_cells(result.state, scores)
    elites = scoring.elites(genomes, scores, cell, result.stats)
    return dataclasses.replace(result, elites=elites, history=history, calls=result.calls + calls)


def _means(scoring: Scoring, keys: np.ndarray, genomes: Any, result: Result) -> Scores:
    size = count = len(genomes)
    if scoring.scorer.is_compiled:  # Stacks of one size, so that all passes share a program.
        size = min(result.evaluations // result.generations, _MAX_STACK)
    padded = np.resize(genomes, (-(-count // size), size, genomes.shape[1]))
    parts = [scoring.averaged(keys, jax.device_put(x), result.stats) for x in padded]
    return jax.tree.map(lambda *xs: np.concatenate(xs)[:count], *parts)
