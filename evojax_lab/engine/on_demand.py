"""A compiled problem behind a scorer on the host, so that any of its members can be left out."""

from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.accel import plain
from evojax_lab.core.genome import Params
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats, joined
from evojax_lab.engine.scoring import Scoring
from evojax_lab.engine.task import Task


class OnDemandScorer(Scorer):
    """Scores one member at a time, so that one program serves any number of them."""

    def __init__(self, problem: Problem, device: Any) -> None:
        self._problem, self._device = problem, device
        self._fallback = plain.Fallback()
        self.restore({})
        self.behavior_size = self._scoring.task.facts.behavior_size

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        def alone(row: np.ndarray) -> Evaluation:
            return jax.device_get(self._scoring.call(_score, key, row[None], members.generation))

        return joined([alone(row) for row in members.genomes()])

    def params(self, members: Members) -> Params:
        return self._scoring.solution(members.genomes(), None).params

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """The objective may have changed, so it is traced again."""
        self._scoring = Scoring(self._problem, [self._device], fallback=self._fallback)


def _score(task: Task, key: Array, rows: Array, generation: Any) -> Evaluation:
    members = task.members(rows).replace(generation=generation)
    return task.scorer()(key, members, task.stats())._replace(observed=None)
