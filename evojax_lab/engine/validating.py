"""One validation, as pure functions of the carry. Both drivers are built from these.

A validation is `nominate`, then scoring, then `judge`, and `due` says when to validate. The rules
by which a candidate wins are in `observers/validation.py`.
"""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from evojax_lab.core.node import keep_if
from evojax_lab.core.random import Stream
from evojax_lab.core.scorer import Evaluation, Members, blank
from evojax_lab.engine import race
from evojax_lab.engine.generation import Carry, Setup
from evojax_lab.engine.observers import validation
from evojax_lab.engine.observers.validation import Candidates


class Due(enum.IntEnum):
    """What follows a generation."""

    NOTHING = 0
    VALIDATION = 1
    CHECK = 2  # A validation that only tells whether the target is met.


class Nomination(NamedTuple):
    """What a validation is to score."""

    candidates: Candidates
    members: Members  # the same, as a scorer takes them
    keys: Any
    is_wanted: Array  # false for an empty place, which a scorer may skip


class Scored(NamedTuple):
    """What the scoring of a validation gave."""

    fresh: Evaluation  # `[keys, n]`
    has_finished: Any  # [n]; false for a candidate that a race has dropped
    calls: Any


def due(setup: Setup, carry: Carry) -> Array:
    """Return what is `Due` after the generation that has just been absorbed."""
    kind: Any = Due.VALIDATION
    if (pace := carry.pace) is not None:
        kind = jnp.where(pace.wants_check(setup.target), Due.CHECK, Due.NOTHING)
        kind = jnp.where(pace.is_due, Due.VALIDATION, kind)
    may_validate = carry.generation % setup.validate_every == 0
    return jnp.where(may_validate, kind, Due.NOTHING).astype(jnp.int32)


def recommend(setup: Setup, carry: Carry) -> Array:
    """Return the strategy's own candidate for the winner."""
    problem = setup.problem
    return problem.inside(setup.strategy.recommend(carry.state).astype(problem.layout.dtype))


def nominate(
    setup: Setup, carry: Carry, stream: Array, recommended: Array | None = None
) -> Nomination:
    """Return the candidates for the winner, and fresh keys from that stream to score them on.

    `recommended` stands in for the genome that `recommend` gives.
    """
    problem = setup.problem
    if recommended is None:
        recommended = recommend(setup, carry)
    candidates = validation.challengers(carry.validation, recommended, carry.stats)
    if problem.facts.stats_move:  # An early candidate must not win for having had an easier task.
        candidates = candidates.under(carry.stats)
    is_wanted = jnp.isfinite(candidates.fitness)
    # The final stream measures only the winner, who is the first candidate.
    is_wanted &= (stream != Stream.FINAL) | (jnp.arange(len(is_wanted)) == 0)
    members = problem.members_inside(candidates.genome)
    keys = setup.validation_keys(stream, carry.generation)
    return Nomination(candidates, members, keys, is_wanted)


def judge(
    setup: Setup, carry: Carry, candidates: Candidates, scored: Scored, is_check: Any = None
) -> Carry:
    """Make the best candidate the incumbent. A check only notes how good that one is."""
    finishers = candidates._replace(
        fitness=jnp.where(scored.has_finished, candidates.fitness, -jnp.inf)
    )
    fitness = setup.problem.flip(scored.fresh.value)
    judged = validation.judge(carry.validation, finishers, fitness, scored.fresh.constraints)
    if carry.pace is None:
        return carry._replace(validation=judged)

    cost = setup.validation_cost(judged).all_candidates
    pace = carry.pace.after_validation(carry.generation, judged.incumbent.fitness, cost)
    if is_check is not None and not setup.problem.value_shape:
        means, _ = jax.vmap(validation.finite_mean, in_axes=1)(fitness)
        is_sound = scored.has_finished.any() & validation.is_at_target(judged, -jnp.inf)
        winners_fitness = jnp.where(is_sound, judged.incumbent.fitness[0], -jnp.inf)
        checked = carry.pace.after_check(scored.calls, jnp.nanmax(means), winners_fitness)
        judged, pace = keep_if(is_check, (carry.validation, checked), (judged, pace))
    return carry._replace(validation=judged, pace=pace)


def validate(
    setup: Setup, carry: Carry, stream: Array, kind: Array | None = None
) -> tuple[Carry, Array]:
    """Run a whole validation, of a problem that is compiled. Also return its calls.

    `kind` is what is `Due`. Under `vmap` a run comes here even if that is nothing, as both sides of
    a branch are then computed. Its race has no entrants, and so takes no time.
    """
    nomination = nominate(setup, carry, stream)
    is_check = None
    if kind is not None:
        is_check = kind == Due.CHECK
        nomination = nomination._replace(is_wanted=nomination.is_wanted & (kind != Due.NOTHING))
    if setup.is_race(len(nomination.members)):
        scored = _raced(setup, nomination, is_check)
    else:
        scored = _scored_in_full(setup, carry, nomination)
    return judge(setup, carry, nomination.candidates, scored, is_check), scored.calls


def validate_if(
    is_due: Array, setup: Setup, carry: Carry, stream: ArrayLike, kind: Array | None = None
) -> tuple[Carry, Array]:
    """As `validate`, in a branch. Only what a validation changes passes through that branch."""

    def validated() -> tuple[Any, ...]:
        after, calls = validate(setup, carry, jnp.int32(stream), kind)
        return after.validation, after.pace, calls

    unchanged = carry.validation, carry.pace, jnp.int32(0)
    judged, pace, calls = lax.cond(is_due, validated, lambda: unchanged)
    return carry._replace(validation=judged, pace=pace), calls


def _scored_in_full(setup: Setup, carry: Carry, nomination: Nomination) -> Scored:
    candidates, members, keys, is_wanted = nomination
    # A low-rank candidate is built in full, which costs enough to skip the empty places.
    is_low_rank = setup.strategy.low_rank_center(carry.state) is not None
    scorer = setup.problem.scorer(in_turn=is_low_rank)
    fresh = scorer.validate(keys, members, candidates.stats, is_wanted)
    count = is_wanted.sum(dtype=jnp.int32) if is_low_rank else jnp.int32(len(members))
    return Scored(fresh, jnp.ones_like(is_wanted), count * len(keys))


def _raced(setup: Setup, nomination: Nomination, is_check: Array | None) -> Scored:
    candidates, members, keys, is_wanted = nomination
    problem = setup.problem

    def score_pairs(key_indices: Array, rows: Array) -> Evaluation:
        return problem.scorer().pairs(keys[key_indices], rows, members, candidates.stats)

    unscored = blank((len(keys), len(members)), (), problem.num_constraints, jnp)
    least_fitness = -jnp.inf if is_check is None else jnp.where(is_check, setup.target, -jnp.inf)
    end = race.on_device(score_pairs, unscored, is_wanted, race.Rules(problem.flip, least_fitness))
    return Scored(end.fresh, end.is_in, end.heats_done * race.heat_size(len(keys)))
