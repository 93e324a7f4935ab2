"""Scoring as the engine does it: a problem's scorer, spread over devices or over processes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from evojax_lab.accel import analysis, lapack, low_rank, placement, plain
from evojax_lab.accel.analysis import TracedProblem
from evojax_lab.accel.distributed import Processes
from evojax_lab.core import devices
from evojax_lab.core.problem import CompiledScorer, Problem, score_alone, scorer_of, value_shape
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats, checked


class LowRankScorer(CompiledScorer):
    """Replays a problem's trace on members that are factors around a center, building none."""

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        center: Any = members.center
        score = functools.partial(score_alone, self.problem, key, stats=stats)
        factored = functools.partial(low_rank.call_factored, score, center.mean, members._layout)
        return jax.vmap(factored)(center.factoring.offsets(members.rows))


def why_built(scorer: Scorer, members: Members) -> str:
    """Return why members that come as factors are built all the same, if they are."""
    if plain.is_on():
        return f"{plain.VARIABLE} is set"
    if type(scorer) is not CompiledScorer:
        return "the problem has a scorer of its own"
    return "" if members._box is None else "a member that is mirrored at the bounds is not low rank"


class ShardedScorer(Scorer):
    """Gives a compiled scorer each device's share of the members, in chunks that fit its memory."""

    is_compiled = True

    def __init__(self, problem: TracedProblem, mesh: Mesh, in_turn: bool = False) -> None:
        self._problem, self._mesh, self._in_turn = problem, mesh, in_turn

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        return placement.map_rows(*self._work(key, members, stats))

    def plan(self, key: Array, members: Members, stats: Stats) -> placement.Plan:
        """Return the members in a chunk, and the memory that scoring takes on a device."""
        return placement.plan(*self._work(key, members, stats))

    def _work(self, key: Array, members: Members, stats: Stats) -> tuple[Any, ...]:
        shared = self._problem, key, members.replace(rows=None), stats
        size = self._bytes_per_member(key, members, stats)
        return score_rows, members.rows, shared, self._mesh, size

    def _bytes_per_member(self, key: Array, members: Members, stats: Stats) -> int:
        size = self._problem.static.facts.bytes_per_member
        if members.center is None or not placement.is_cpu(self._mesh):
            return size
        if why_built(scorer_of(self._problem.get()), members):
            return size + 3 * devices.size_in_bytes(members.center)
        row = jax.ShapeDtypeStruct(members.rows.shape[1:], members.rows.dtype)
        shared = self._problem, key, members, stats
        return analysis.bytes_per_member(lambda rows: score_rows(rows, shared), row)

    def repeat(self, keys: Array, members: Members, stats: Stats) -> Array:
        size = len(members) * self._problem.static.facts.bytes_per_member
        if len(members) > 1 and size > placement.room():
            return self._each(keys, members, stats, jnp.ones(len(members), bool))
        return placement.map_rows(_repeat, keys, (self._problem, members, stats), self._mesh, size)

    def validate(self, keys: Array, members: Members, stats: Stats, is_wanted: Array) -> Array:
        """As `repeat`. Taken in turn, as large members are, those that are not wanted get NaN."""
        if self._in_turn:
            return self._each(keys, members, stats, is_wanted)
        return self.repeat(keys, members, stats)

    def _each(self, keys: Array, members: Members, stats: Stats, is_wanted: Array) -> Array:
        problem = self._problem.get()
        blank = jnp.full((len(keys), *value_shape(problem.direction)), jnp.nan)

        def scored(row: Array) -> Array:
            own = jax.tree.map(lambda x: x[row], stats)
            return self.repeat(keys, members[row], own)[:, 0].astype(blank.dtype)

        def one(row: Array) -> Array:
            return lax.cond(is_wanted[row], scored, lambda _: blank, row[None])

        return lax.map(one, jnp.arange(len(members))).swapaxes(0, 1)


class DividedScorer(Scorer):
    """Gives a scorer on the host this process's share of the calls, and checks what it returns."""

    def __init__(self, scorer: Scorer, problem: Problem, processes: Processes) -> None:
        self._inner, self._problem, self._processes = scorer, problem, processes

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        members, stats = jax.tree.map(np.asarray, members), jax.device_get(stats)

        def score(rows: np.ndarray) -> Evaluation:
            own = members if len(rows) == len(members) else members[rows]
            return _checked(self._problem, self._inner(key, own, stats), len(rows), np)

        return self._divided(score, len(members))

    def repeat(self, keys: Array, members: Members, stats: Stats) -> np.ndarray:
        def score(rows: np.ndarray) -> np.ndarray:
            own = keys if len(rows) == len(keys) else keys[rows]
            values = np.asarray(self._inner.repeat(own, members, stats))
            _checked(self._problem, Evaluation(values[0]), len(members), np)
            return values.astype(float)

        return self._divided(score, len(keys))

    def validate(self, keys: Array, members: Members, stats: Stats, is_wanted: Any) -> np.ndarray:
        """As `repeat`, with NaN for the members that are not wanted, as calls can be expensive."""
        rows, stats, is_wanted = jax.device_get((members.rows, stats, is_wanted))
        stats = jax.tree.map(lambda x: x[is_wanted], stats)
        values = np.full((len(keys), len(rows), *value_shape(self._problem.direction)), np.nan)
        if is_wanted.any():
            values[:, is_wanted] = self.repeat(keys, members.replace(rows=rows[is_wanted]), stats)
        return values

    def _divided(self, fn: Any, count: int) -> Any:
        processes = self._processes
        if processes.count == 1:
            return fn(np.arange(count))
        own = np.array_split(np.arange(count), processes.count)[processes.index]
        parts = processes.gather(lambda: fn(own) if own.size else None)
        return jax.tree.map(lambda *xs: np.concatenate(xs), *(x for x in parts if x is not None))


def score_rows(rows: Array, shared: Any) -> Evaluation:
    traced, key, members, stats = shared
    problem, members = traced.get(), members.replace(rows=rows)
    scorer = scorer_of(problem)
    if members.center is not None and not why_built(scorer, members):
        scorer = LowRankScorer(problem)
    evaluation = lapack.one_matrix_at_a_time(lambda: scorer(key, members, stats))()
    return _checked(problem, evaluation, len(rows))


def _repeat(keys: Array, shared: Any) -> Array:
    traced, members, stats = shared
    problem = traced.get()
    scorer = scorer_of(problem)

    def repeat() -> Array:
        if not traced.static.facts.has_rollout:
            return scorer.repeat(keys, members, stats)
        # One rollout for all keys fills the tiles that a few members alone would not.
        return jax.vmap(lambda key: scorer.repeat(key[None], members, stats)[0])(keys)

    def check(value: Array) -> Array:
        return _checked(problem, Evaluation(value), len(members)).value

    return jax.vmap(check)(lapack.one_matrix_at_a_time(repeat)())


def _checked(problem: Problem, evaluation: Evaluation, count: int, xp: Any = jnp) -> Evaluation:
    shape = count, *value_shape(problem.direction)
    return checked(evaluation, shape, type(problem).__name__, xp)
