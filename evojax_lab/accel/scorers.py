"""Scoring inside the engine's programs: a compiled scorer, spread over devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from evojax_lab.accel import (
    analysis,
    full_rank,
    low_rank,
    mapping,
    placement,
    plain,
    programs,
    small_matrices,
)
from evojax_lab.accel.analysis import TracedProblem
from evojax_lab.accel.episodes import rollout
from evojax_lab.core import devices
from evojax_lab.core.problem import CompiledScorer, Problem, score_alone, scorer_of, value_shape
from evojax_lab.core.random import key_type
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats, as_repeats, blank, checked
from evojax_lab.core.types import PyTree


class LowRankScorer(CompiledScorer):
    """Replays a problem's trace on members that are factors around a center, building none."""

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        score = functools.partial(score_alone, self.meets(members), key, stats=stats)
        return mapping.each_factored(score, members)


def why_built(scorer: Scorer, members: Members) -> str:
    """Return why members that come as factors are built all the same, if they are."""
    if plain.is_on():
        return f"{plain.VARIABLE} is set" if plain.is_chosen() else "a fast path has failed"
    if type(scorer) is not CompiledScorer and (scorer.is_compiled or not scorer.maps_members):
        return "the problem has a scorer of its own"
    if scorer.needs_population and scorer.is_compiled:
        return "the members meet each other"
    return "" if members._box is None else mapping.MIRRORED


def what_is_built(problem: TracedProblem, scorer: Scorer, members: Members, stats: Stats) -> str:
    """Return a warning of the large leaves that scoring builds in full. It takes only types."""
    if members.center is None or not full_rank.matters(members._layout):
        return ""
    if problem.static.facts.maps_members:
        return ""  # `Members.map` warns of its own function.
    if why := why_built(scorer, members):
        return full_rank.report(members, {}, why)
    leaves, treedef = jax.tree.flatten((problem, key_type(), members, stats))
    types = [jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype) for x in leaves]

    def trace() -> low_rank.Built:
        shared = jax.tree.unflatten(treedef, types)
        with low_rank.watch() as built:
            jax.eval_shape(lambda shared: score_rows(shared[2].rows, shared), shared)
        return built

    # Tracing takes as long as a short run. The `treedef` holds the problem's fingerprint.
    built = programs.cached((what_is_built, treedef, *types), trace)
    return full_rank.report(members, built, why)


class ShardedScorer(Scorer):
    """Gives a compiled scorer each device's share of the members, in chunks that fit its memory.

    Args:
        in_turn: whether `validate` takes its members one after another.
        are_whole: whether the members' rows are an input of the program, so whole on every device.
    """

    is_compiled = True

    def __init__(
        self, problem: TracedProblem, mesh: Mesh, in_turn: bool = False, are_whole: bool = False
    ) -> None:
        self._problem = problem
        self._mesh = mesh
        self._in_turn = in_turn
        self._are_whole = are_whole

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        if self._is_whole(members):
            shared = self._problem, key, members, stats
            rows = placement.keep_whole(members.rows, self._mesh)
            return placement.keep_whole(score_rows(rows, shared), self._mesh)
        map_rows = functools.partial(placement.map_rows, are_whole=self._are_whole)
        return map_rows(*self._work(key, members, stats))

    def plan(self, key: Array, members: Members, stats: Stats) -> placement.Chunking:
        """Return the members in a chunk, and the memory that scoring takes on a device."""
        if self._is_whole(members):
            traced = jax.make_jaxpr(self)(key, members, stats).jaxpr
            size = analysis.peak_bytes(traced, placement.is_cpu(self._mesh))
            return placement.Chunking(len(members), size)
        return placement.plan(*self._work(key, members, stats))

    def _is_whole(self, members: Members) -> bool:
        return members.generation is not None and self._problem.static.facts.needs_population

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

    def repeat(self, keys: Array, members: Members, stats: Stats) -> Evaluation:
        size = len(members) * self._problem.static.facts.bytes_per_member
        if len(members) > 1 and size > placement.room():
            return self._each(keys, members, stats, jnp.ones(len(members), bool))
        repeat = functools.partial(_repeat, is_at_once=self._takes_keys_at_once())
        return placement.map_rows(repeat, keys, (self._problem, members, stats), self._mesh, size)

    def pairs(self, keys: Array, rows: Array, members: Members, stats: Stats) -> Evaluation:
        """Score the member `rows[i]` on `keys[i]` for each `i`, under its own row of `stats`."""
        score = functools.partial(_score_pairs, is_at_once=self._takes_keys_at_once())
        shared = self._problem, keys, rows, members, stats
        size = self._problem.static.facts.bytes_per_member
        return placement.map_rows(score, jnp.arange(len(keys)), shared, self._mesh, size)

    def _takes_keys_at_once(self) -> bool:
        facts = self._problem.static.facts
        if facts.has_rollout:  # All keys together fill the tiles that a few members would not.
            return True
        # On an accelerator, a loop over the keys would launch every kernel again for each. But a
        # callback that does not read its key must still be called once for each.
        return not placement.is_cpu(self._mesh) and not facts.has_callbacks

    def validate(self, keys: Array, members: Members, stats: Stats, is_wanted: Array) -> Evaluation:
        """As `repeat`. Taken in turn, as large members are, those that are not wanted get NaN."""
        if self._in_turn:
            return self._each(keys, members, stats, is_wanted)
        return self.repeat(keys, members, stats)

    def _each(self, keys: Array, members: Members, stats: Stats, is_wanted: Array) -> Evaluation:
        width = self._problem.static.facts.num_constraints
        unscored = blank((len(keys),), value_shape(self._problem.get().direction), width, jnp)

        def scored(row: Array) -> Evaluation:
            found = self.repeat(keys, members[row], jax.tree.map(lambda x: x[row], stats))
            return jax.tree.map(lambda x, like: x[:, 0].astype(like.dtype), found, unscored)

        def one(row: Array) -> Evaluation:
            return lax.cond(is_wanted[row], scored, lambda _: unscored, row[None])

        return jax.tree.map(lambda x: x.swapaxes(0, 1), lax.map(one, jnp.arange(len(members))))


def score_rows(rows: Array, shared: PyTree) -> Evaluation:
    traced, key, members, stats = shared
    problem = traced.get()
    members = members.replace(rows=rows)
    scorer = scorer_of(problem)
    if members.center is not None and not why_built(scorer, members):
        scorer = LowRankScorer(problem)
    with rollout.may_fuse(traced.may_fuse):
        evaluation = small_matrices.streamlined(lambda: scorer(key, members, stats))
    return _checked(problem, evaluation, len(rows))


def _repeat(keys: Array, shared: PyTree, is_at_once: bool) -> Evaluation:
    traced, members, stats = shared

    def repeat(scorer: Scorer) -> Evaluation:
        if not is_at_once:
            return as_repeats(scorer.repeat(keys, members, stats), jnp)
        return jax.vmap(lambda key: _on_one_key(scorer, key, members, stats))(keys)

    return _checked_repeats(traced, repeat, len(members))


def _score_pairs(pairs: Array, shared: PyTree, is_at_once: bool) -> Evaluation:
    traced, keys, rows, members, stats = shared

    def repeat(scorer: Scorer) -> Evaluation:
        def one(pair: Array) -> Evaluation:
            row = rows[pair][None]
            own_stats = jax.tree.map(lambda x: x[row], stats)
            return _on_one_key(scorer, keys[pair], members[row], own_stats)

        return jax.vmap(one)(pairs) if is_at_once else lax.map(one, pairs)

    return jax.tree.map(lambda x: x[:, 0], _checked_repeats(traced, repeat, count=1))


def _on_one_key(scorer: Scorer, key: Array, members: Members, stats: Stats) -> Evaluation:
    found = as_repeats(scorer.repeat(key[None], members, stats), jnp)
    return jax.tree.map(lambda x: x[0], found)


def _checked_repeats(
    traced: TracedProblem, repeat: Callable[[Scorer], Evaluation], count: int
) -> Evaluation:
    """Return `repeat(scorer)`, which gives values `[keys, count]`, through the fast paths."""
    problem = traced.get()
    scorer = scorer_of(problem)
    with rollout.may_fuse(traced.may_fuse):
        found = small_matrices.streamlined(lambda: repeat(scorer))
    if traced.static.facts.num_constraints and found.constraints is None:
        raise ValueError(
            f"{type(scorer).__name__}.repeat must give the constraints too: return "
            "Evaluation(values, constraints=...)."
        )
    return jax.vmap(lambda x: _checked(problem, x, count))(found)


def _checked(problem: Problem, evaluation: Evaluation, count: int) -> Evaluation:
    return checked(evaluation, (count, *value_shape(problem.direction)), type(problem).__name__)
