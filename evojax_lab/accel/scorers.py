"""Scoring as the engine does it: a problem's scorer, spread over devices or over processes."""

import functools
import math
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
    small_matrices,
)
from evojax_lab.accel.analysis import TracedProblem
from evojax_lab.accel.distributed import Processes
from evojax_lab.accel.episodes import rollout
from evojax_lab.core import devices
from evojax_lab.core.problem import CompiledScorer, Problem, score_alone, scorer_of, value_shape
from evojax_lab.core.random import key_type
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats, checked, joined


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
    types = (jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype) for x in leaves)
    return full_rank.report(members, _built_leaves(treedef, *types), why)


@functools.lru_cache(maxsize=4)
def _built_leaves(treedef: Any, *types: Any) -> low_rank.Built:
    """Tracing takes as long as a short run. The `treedef` holds the problem's fingerprint."""
    shared = jax.tree.unflatten(treedef, types)
    with low_rank.watch() as built:
        jax.eval_shape(lambda shared: score_rows(shared[2].rows, shared), shared)
    return built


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

    def plan(self, key: Array, members: Members, stats: Stats) -> placement.Plan:
        """Return the members in a chunk, and the memory that scoring takes on a device."""
        if self._is_whole(members):
            traced = jax.make_jaxpr(self)(key, members, stats).jaxpr
            size = analysis.peak_bytes(traced, placement.is_cpu(self._mesh))
            return placement.Plan(len(members), size)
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
        return placement.map_rows(_repeat, keys, (self._problem, members, stats), self._mesh, size)

    def validate(self, keys: Array, members: Members, stats: Stats, is_wanted: Array) -> Evaluation:
        """As `repeat`. Taken in turn, as large members are, those that are not wanted get NaN."""
        if self._in_turn:
            return self._each(keys, members, stats, is_wanted)
        return self.repeat(keys, members, stats)

    def _each(self, keys: Array, members: Members, stats: Stats, is_wanted: Array) -> Evaluation:
        width = self._problem.static.facts.num_constraints
        blank = _blank(self._problem.get(), (len(keys),), width, jnp)

        def scored(row: Array) -> Evaluation:
            found = self.repeat(keys, members[row], jax.tree.map(lambda x: x[row], stats))
            return jax.tree.map(lambda x, like: x[:, 0].astype(like.dtype), found, blank)

        def one(row: Array) -> Evaluation:
            return lax.cond(is_wanted[row], scored, lambda _: blank, row[None])

        return jax.tree.map(lambda x: x.swapaxes(0, 1), lax.map(one, jnp.arange(len(members))))


class DividedScorer(Scorer):
    """Gives a scorer on the host this process's share of the calls, and checks what it returns.

    Attributes:
        num_constraints: 0 until the scorer has given some.
    """

    def __init__(
        self, scorer: Scorer, problem: Problem, processes: Processes, mapper: mapping.Mapper | None
    ) -> None:
        self._inner, self._problem, self._processes = scorer, problem, processes
        self.mapper = mapper
        self.num_constraints = 0
        self._calls_before = scorer.objective_calls or 0
        self._scored = 0  # members times keys, in this process
        self._others_calls = 0

    @property
    def calls(self) -> int:
        """Those of all processes, with the ones that an unfinished generation has made."""
        return self._own_calls + self._others_calls

    @property
    def _own_calls(self) -> int:
        counted = self._inner.objective_calls
        return self._scored if counted is None else counted - self._calls_before

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        stats = jax.device_get(stats)
        members = (
            members.replace(_map=self.mapper) if self.mapper else jax.tree.map(np.asarray, members)
        )

        def score(rows: np.ndarray) -> Evaluation:
            own = members if len(rows) == len(members) else members[rows]
            return _checked(self._problem, self._inner(key, own, stats), len(rows), np)

        is_whole = self._inner.needs_population and members.generation is not None
        return self._divided(score, (len(members),), is_whole)

    def repeat(self, keys: Array, members: Members, stats: Stats) -> Evaluation:
        members = members.replace(_map=self.mapper)

        def score(rows: np.ndarray) -> Evaluation:
            own = keys if len(rows) == len(keys) else keys[rows]
            found = _repeated(self._inner.repeat(own, members, stats), np)
            first = _checked(self._problem, jax.tree.map(lambda x: x[0], found), len(members), np)
            if (limits := first.constraints) is not None:
                limits = found.constraints.reshape(len(rows), *limits.shape).astype(float)
            return Evaluation(found.value.astype(float), constraints=limits)

        return self._divided(score, (len(keys), len(members)))

    def validate(self, keys: Array, members: Members, stats: Stats, is_wanted: Any) -> Evaluation:
        """As `repeat`, with NaN for the members that are not wanted, as calls can be expensive."""
        rows, stats, is_wanted = jax.device_get((members.rows, stats, is_wanted))
        stats, wanted = jax.tree.map(lambda x: x[is_wanted], stats), np.flatnonzero(is_wanted)
        is_run = self.mapper and len(wanted) and np.ptp(wanted) < len(wanted)  # It needs no copy.
        members = members.replace(rows=rows[wanted[0] : wanted[-1] + 1] if is_run else rows[wanted])
        found = self.repeat(keys, members, stats) if len(members) else None
        whole = self.blank(len(keys), len(rows))
        for column, part in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=False):
            column[:, is_wanted] = part
        return whole

    def blank(self, *shape: int) -> Evaluation:
        """Return values and constraints of NaN, with these leading axes."""
        return _blank(self._problem, shape, self.num_constraints, np)

    def _divided(self, fn: Any, shape: tuple[int, ...], is_whole: bool = False) -> Evaluation:
        """Return `fn(rows)` for the rows of the first axis of `shape`, a call for each entry."""
        processes = self._processes

        def counted(rows: np.ndarray) -> Any:
            self._scored += len(rows) * math.prod(shape[1:])
            return fn(rows) if rows.size else None

        if processes.count == 1:
            return self._with_constraints(counted(np.arange(shape[0])), shape)
        cuts = [shape[0]] * (processes.count - 1) if is_whole else processes.count
        own = np.array_split(np.arange(shape[0]), cuts)[processes.index]
        parts = processes.gather(lambda: (counted(own), self._own_calls))
        self._others_calls = sum(calls for _, calls in parts) - self._own_calls
        return self._with_constraints(joined([x for x, _ in parts if x is not None]), shape)

    def _with_constraints(self, found: Evaluation, shape: tuple[int, ...]) -> Evaluation:
        """Hold the scorer to one number of constraints, which calls that fail need not give."""
        count = 0 if found.constraints is None else found.constraints.shape[-1]
        if self.num_constraints in (0, count):
            self.num_constraints = count
            return found
        if count or np.isfinite(found.value).any():
            raise ValueError(
                f"{type(self._problem).__name__} gave {self.num_constraints} constraint(s) before, "
                f"and now gives {count}. Give the same number for every member, with 0 for one "
                "that does not apply."
            )
        return found._replace(constraints=self.blank(*shape).constraints)


def score_rows(rows: Array, shared: Any) -> Evaluation:
    traced, key, members, stats = shared
    problem, members = traced.get(), members.replace(rows=rows)
    scorer = scorer_of(problem)
    if members.center is not None and not why_built(scorer, members):
        scorer = LowRankScorer(problem)
    with rollout.may_fuse(traced.may_fuse):
        evaluation = small_matrices.streamlined(lambda: scorer(key, members, stats))
    return _checked(problem, evaluation, len(rows))


def _repeat(keys: Array, shared: Any) -> Evaluation:
    traced, members, stats = shared
    problem = traced.get()
    scorer = scorer_of(problem)

    def on_keys(keys: Array) -> Evaluation:
        return _repeated(scorer.repeat(keys, members, stats), jnp)

    def repeat() -> Evaluation:
        if not traced.static.facts.has_rollout:
            return on_keys(keys)
        # One rollout for all keys fills the tiles that a few members alone would not.
        return jax.vmap(lambda key: jax.tree.map(lambda x: x[0], on_keys(key[None])))(keys)

    with rollout.may_fuse(traced.may_fuse):
        found = small_matrices.streamlined(repeat)
    if traced.static.facts.num_constraints and found.constraints is None:
        raise ValueError(
            f"{type(scorer).__name__}.repeat must give the constraints too: return "
            "Evaluation(values, constraints=...)."
        )
    return jax.vmap(lambda x: _checked(problem, x, len(members)))(found)


def _repeated(output: Any, xp: Any) -> Evaluation:
    """Return what a scorer's `repeat` gave, bare values or not, as arrays."""
    output = output if isinstance(output, Evaluation) else Evaluation(output)
    limits = None if output.constraints is None else xp.asarray(output.constraints)
    return Evaluation(xp.asarray(output.value), constraints=limits)


def _blank(problem: Problem, shape: tuple[int, ...], num_constraints: int, xp: Any) -> Evaluation:
    limits = xp.full((*shape, num_constraints), np.nan) if num_constraints else None
    return Evaluation(xp.full(shape + value_shape(problem.direction), np.nan), constraints=limits)


def _checked(problem: Problem, evaluation: Evaluation, count: int, xp: Any = jnp) -> Evaluation:
    shape = count, *value_shape(problem.direction)
    return checked(evaluation, shape, type(problem).__name__, xp)
