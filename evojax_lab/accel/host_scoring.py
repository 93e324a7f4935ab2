"""Calls a scorer that is not compiled, with this process's share of the members."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import Array

from evojax_lab.accel.distributed import Processes
from evojax_lab.accel.mapping import Mapper
from evojax_lab.core.problem import Problem, value_shape
from evojax_lab.core.scorer import (
    Evaluation,
    Members,
    Scorer,
    Stats,
    as_repeats,
    blank,
    checked,
    joined,
)


class DividedScorer:
    """Divides the calls among a run's processes, counts them, and checks what they return.

    Attributes:
        mapper: what runs `Members.map` on the devices, if the scorer `maps_members`.
        num_constraints: 0 until the scorer has given some.
    """

    def __init__(
        self, scorer: Scorer, problem: Problem, processes: Processes, mapper: Mapper | None
    ) -> None:
        self.mapper = mapper
        self.num_constraints = 0
        self._inner = scorer
        self._name = type(problem).__name__
        self._value_shape = value_shape(problem.direction)
        self._processes = processes
        self._calls_before = scorer.objective_calls or 0
        self._scored = 0  # members times keys, in this process
        self._others_calls = 0

    @property
    def calls(self) -> int:
        """Those of all processes, with the ones that an unfinished generation has made."""
        return self._own_calls() + self._others_calls

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        if stats is not None:
            stats = jax.device_get(stats)
        if self.mapper:
            members = members.replace(_map=self.mapper)
        elif not isinstance(members.rows, np.ndarray):
            members = jax.tree.map(np.asarray, members)

        def score(rows: np.ndarray) -> Evaluation:
            own = members if len(rows) == len(members) else members[rows]
            return self._checked(self._inner(key, own, stats), len(rows))

        must_meet = self._inner.needs_population and members.generation is not None
        return self._divided(score, (len(members),), on_first_process=must_meet)

    def repeat(self, keys: Array, members: Members, stats: Stats) -> Evaluation:
        if self.mapper:
            members = members.replace(_map=self.mapper)

        def score(rows: np.ndarray) -> Evaluation:
            own_keys = keys if len(rows) == len(keys) else keys[rows]
            found = as_repeats(self._inner.repeat(own_keys, members, stats), np)
            on_first_key = self._checked(jax.tree.map(lambda x: x[0], found), len(members))
            constraints = None
            if on_first_key.constraints is not None:
                shape = len(rows), *on_first_key.constraints.shape
                constraints = found.constraints.reshape(shape).astype(float)
            return Evaluation(found.value.astype(float), constraints=constraints)

        return self._divided(score, (len(keys), len(members)))

    def validate(
        self, keys: Array, members: Members, stats: Stats, is_wanted: np.ndarray
    ) -> Evaluation:
        """As `repeat`, with NaN for the members that are not wanted, as calls can be expensive."""
        genomes = np.asarray(members.rows)
        wanted = np.flatnonzero(is_wanted)
        if not len(wanted):
            return self.blank(len(keys), len(genomes))
        stats = jax.tree.map(lambda x: np.asarray(x)[wanted], stats)
        # A slice copies nothing, which matters for the genomes of a language model.
        is_slice = self.mapper and wanted[-1] - wanted[0] < len(wanted)
        chosen = genomes[wanted[0] : wanted[-1] + 1] if is_slice else genomes[wanted]
        found = self.repeat(keys, members.replace(rows=chosen), stats)
        if len(wanted) == len(genomes):
            return found
        whole = self.blank(len(keys), len(genomes))
        for column, part in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=True):
            column[:, wanted] = part
        return whole

    def blank(self, *shape: int) -> Evaluation:
        """Return values and constraints of NaN, with these leading axes."""
        return blank(shape, self._value_shape, self.num_constraints, np)

    def _own_calls(self) -> int:
        counted = self._inner.objective_calls
        return self._scored if counted is None else counted - self._calls_before

    def _checked(self, evaluation: Evaluation, count: int) -> Evaluation:
        return checked(evaluation, (count, *self._value_shape), self._name, np)

    def _divided(
        self,
        score: Callable[[np.ndarray], Evaluation],
        shape: tuple[int, ...],
        on_first_process: bool = False,
    ) -> Evaluation:
        """Return `score(rows)` for all rows of the first axis of `shape`, a call for each entry."""
        processes = self._processes
        rows = np.arange(shape[0])
        if processes.count == 1:
            self._scored += math.prod(shape)
            return self._with_constraints(score(rows), shape)

        if on_first_process:
            own_rows = rows if processes.index == 0 else rows[:0]
        else:
            own_rows = np.array_split(rows, processes.count)[processes.index]

        def own_part() -> tuple[Evaluation | None, int]:
            self._scored += len(own_rows) * math.prod(shape[1:])
            return score(own_rows) if len(own_rows) else None, self._own_calls()

        parts = processes.gather(own_part)
        self._others_calls = sum(calls for _, calls in parts) - self._own_calls()
        return self._with_constraints(joined([x for x, _ in parts if x is not None]), shape)

    def _with_constraints(self, found: Evaluation, shape: tuple[int, ...]) -> Evaluation:
        """Hold the scorer to one number of constraints, which calls that fail need not give."""
        count = 0 if found.constraints is None else found.constraints.shape[-1]
        if self.num_constraints in (0, count):
            self.num_constraints = count
            return found
        if count or np.isfinite(found.value).any():
            raise ValueError(
                f"{self._name} gave {self.num_constraints} constraint(s) before, and now gives "
                f"{count}. Give the same number for every member, with 0 for one that does not "
                "apply."
            )
        return found._replace(constraints=self.blank(*shape).constraints)
