"""Finds the winner. On a stochastic problem the luckiest score is not the best policy.

So the best members of each generation go on a shortlist. A validation scores them, the strategy's
recommendation and the winner so far, called the incumbent, on the same fresh keys. Where a score
never changes there is no shortlist, and a better member becomes the incumbent at once.

A feasible member beats any other, and among the others the least violation wins. Several
objectives have no best, so there the winner is whatever the strategy recommends.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.accel import sharding
from evojax_lab.core import constraints
from evojax_lab.core.node import keep_if
from evojax_lab.core.scorer import Members, Stats
from evojax_lab.core.strategy import Scores, with_failures
from evojax_lab.engine.bound_problem import BoundProblem, one_for_each

_SHORTLIST = 6
_RECENT = 4  # places of the shortlist, if it favours the latest generations
MAX_CANDIDATES = _SHORTLIST + 2  # with the incumbent and the recommendation


class Candidates(NamedTuple):
    """Genomes with the stats that they were scored under; fitness `-inf` marks an empty place."""

    genome: Array  # [n, dim]
    stats: Stats  # [n, ...]
    fitness: Array  # [n]; for the incumbent of several objectives, [1, m]
    violation: Array | None = None  # [n], if there are constraints
    constraints: Array | None = None  # [n, c], whose violation that is

    @classmethod
    def of(cls, genomes: Array, stats: Stats, fitness: Array, limits: Array | None) -> "Candidates":
        """Return candidates that share their stats. `limits` are their constraints."""
        violation = jax.tree.map(constraints.violation, limits)
        numbers = jax.tree.map(
            lambda x: x.astype(jnp.result_type(float)), (fitness, violation, limits)
        )
        return cls(genomes, one_for_each(stats, len(genomes)), *numbers)

    def under(self, stats: Stats) -> "Candidates":
        """Return the same candidates, all with these stats."""
        return self._replace(stats=one_for_each(stats, len(self.genome)))

    def join(self, *others: "Candidates") -> "Candidates":
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), self, *others)

    def take(self, rows: Array | int | slice) -> "Candidates":
        return jax.tree.map(lambda x: x[rows], self)

    def best(self, n: int) -> "Candidates":
        """Return the `n` fittest; the earlier of equals."""
        return self.take(_top(self.fitness, n, self.violation))


class Retest(NamedTuple):
    """How the previous incumbent did on the last validation's keys, which did not choose it."""

    fitness: Array
    failures: Array
    violation: Array | None
    constraints: Array | None

    @classmethod
    def of(cls, candidate: Candidates, fitness: Array, failures: Array) -> "Retest":
        """Return that of one candidate, whose constraints are those of the same keys."""
        return cls(fitness, failures, candidate.violation, candidate.constraints)


class Validation(NamedTuple):
    incumbent: Candidates  # one row
    shortlist: Candidates | None  # the best since the last validation, if scores can change
    failures: Array  # on how many of the last validation's keys the incumbent failed
    retest: Retest

    @property
    def num_candidates(self) -> int:
        """How many a validation scores."""
        return 1 if self.shortlist is None else 2 + self.shortlist.fitness.shape[-1]


def begin(problem: BoundProblem, genome: Array, stats: Stats, is_low_rank: bool) -> Validation:
    """Return a validation whose places are all empty."""

    def empty(count: int) -> Candidates:
        fitness = jnp.full((count, *problem.value_shape), -jnp.inf)
        limits = jnp.zeros((count, problem.num_constraints)) if problem.num_constraints else None
        return Candidates.of(jnp.tile(genome, (count, 1)), stats, fitness, limits)

    size = _SHORTLIST
    if is_low_rank:
        # A candidate is built and scored in full, which costs as much as hundreds of low-rank
        # members.
        size = 1
    if not _may_members_win(problem, is_low_rank):
        size = 0
    are_scores_final = not problem.stochastic and not problem.facts.stats_move
    shortlist = None if are_scores_final or problem.value_shape else empty(size)
    nobody = empty(1).take(0)
    zero = jnp.int32(0)
    return Validation(empty(1), shortlist, zero, Retest.of(nobody, nobody.fitness, zero))


def observe(
    problem: BoundProblem,
    validation: Validation,
    members: Members,
    scores: Scores,
    stats: Stats,
    favours_recent: bool,
) -> tuple[Validation, Array]:
    """Take in a generation's best members. Also return the fitness of its very best.

    Over a long gap, the highest scores are all from the generation with the easiest key, however
    old that is. So a shortlist that `favours_recent` takes only each generation's champion.
    """
    fitness = scores.fitness
    if problem.value_shape:
        return validation, _best_of_each_objective(scores)
    places = 1 if validation.shortlist is None else len(validation.shortlist.fitness)
    if not _may_members_win(problem, is_low_rank=members.center is not None):
        places = 0
    takes_champion = favours_recent and places > _RECENT
    count = 1 if takes_champion else min(max(places, 1), len(fitness))
    top = _top(fitness, count, jax.tree.map(constraints.violation, scores.constraints))
    if not places:
        return validation, fitness[top[0]]
    with sharding.spread_over(problem.mesh):
        fittest = members.replace(rows=sharding.take(members.rows, top))
    genomes = fittest.genomes().astype(problem.layout.dtype)
    limits = None if scores.constraints is None else scores.constraints[top]
    entrants = Candidates.of(genomes, stats, fitness[top], limits)
    enter = _enter_champion if takes_champion else _enter
    return enter(validation, entrants), fitness[top[0]]


def challengers(validation: Validation, genome: Array, stats: Stats) -> Candidates:
    """Return who is scored in a validation, among them the recommended `genome`."""
    limits = jax.tree.map(jnp.zeros_like, validation.incumbent.constraints)
    recommended = Candidates.of(genome[None], stats, jnp.zeros(1), limits)
    if validation.shortlist is None:
        return recommended
    return validation.incumbent.join(recommended, validation.shortlist)


def judge(
    validation: Validation, candidates: Candidates, fresh: Array, limits: Array | None
) -> Validation:
    """Pick the incumbent, by the candidates' fitness `[keys, n]` on the same fresh keys.

    Their constraints, `limits` `[keys, n, c]`, are to hold in the mean.
    """
    fresh = fresh.astype(candidates.fitness.dtype)
    if limits is not None:
        fresh = jax.vmap(with_failures)(fresh, limits)
        means = _mean_constraints(fresh, limits)
        violation = constraints.violation(means).astype(fresh.dtype)
        candidates = candidates._replace(violation=violation, constraints=means.astype(fresh.dtype))
    if fresh.ndim == 3:
        return _appoint(candidates, with_failures(fresh[:, 0]))
    mean, successes = jax.vmap(finite_mean, in_axes=1)(fresh)
    fitness = jnp.where(successes > 0, mean, -jnp.inf)
    if validation.shortlist is None:
        return _enter(validation, candidates._replace(fitness=fitness))

    # A candidate that fails on more keys loses, however well it does on the rest.
    successes = jnp.where(jnp.isfinite(candidates.fitness), successes, 0)
    is_eligible = (successes == successes.max()) & (successes > 0)
    winner = candidates._replace(fitness=jnp.where(is_eligible, fitness, -jnp.inf)).best(1)
    incumbent = keep_if(is_eligible.any(), winner, validation.incumbent)
    no_fitness = jnp.full_like(validation.shortlist.fitness, -jnp.inf)
    emptied = validation.shortlist._replace(fitness=no_fitness)
    failures = len(fresh) - successes
    retest = Retest.of(candidates.take(0), fitness[0], failures[0])
    return Validation(incumbent, emptied, failures.min(), retest)


def is_at_target(validation: Validation, target: Any) -> Array:
    """Whether the incumbent is good enough, is feasible, and failed on no key."""
    incumbent = validation.incumbent
    is_good = jnp.all(incumbent.fitness >= target) & (validation.failures == 0)
    if incumbent.violation is None:
        return is_good
    return is_good & (incumbent.violation[0] == 0)


def unbiased_value(problem: BoundProblem, validation: Validation) -> Array:
    """Return the newest value of a winner that no luck has entered, or NaN if there is none."""
    fitness = validation.retest.fitness
    if validation.shortlist is None:
        fitness = validation.incumbent.fitness[0]
    return jnp.where(jnp.isfinite(fitness), problem.flip(fitness), jnp.nan)


def finite_mean(x: Array) -> tuple[Array, Array]:
    """Return the mean of the finite numbers in `x`, or NaN, and how many there are."""
    is_finite = jnp.isfinite(x)
    count = is_finite.sum(dtype=jnp.int32)
    # Scaling by a power of two is exact, and keeps the sum of huge values finite.
    scale = 2.0 ** len(x).bit_length()
    origin = jnp.max(jnp.where(is_finite, x, -jnp.inf))
    gaps = jnp.where(is_finite, x / scale - origin / scale, 0)
    limit = jnp.finfo(x.dtype).max
    mean = jnp.clip((origin / scale + gaps.sum() / count) * scale, -limit, limit)
    return jnp.where(count > 0, mean, jnp.nan), count


def _may_members_win(problem: BoundProblem, is_low_rank: bool) -> bool:
    """Whether a member is worth building as a candidate, beside the strategy's recommendation.

    Around trained weights, a low-rank member is only their mean with noise that does it harm.
    """
    return not (is_low_rank and problem.facts.starts_trained)


def _top(fitness: Array, n: int, violation: Array | None) -> Array:
    """Return the indices of the `n` best."""
    if violation is not None:
        return jnp.lexsort((-fitness, jnp.where(jnp.isfinite(fitness), violation, jnp.inf)))[:n]
    if n == 1:
        return jnp.argmax(fitness)[None]
    return jax.lax.top_k(fitness, n)[1]


def _best_of_each_objective(scores: Scores) -> Array:
    """Only the feasible count; or if there are none, those with the least violation."""
    if scores.constraints is None:
        return scores.fitness.max(axis=0)
    ranked = constraints.ordered(scores)
    counts = constraints.is_feasible(ranked) | (ranked == ranked.max(axis=0))
    return scores.fitness.max(axis=0, where=counts, initial=-jnp.inf)


def _enter(validation: Validation, entrants: Candidates) -> Validation:
    shortlist = validation.shortlist
    if shortlist is None:
        return validation._replace(incumbent=validation.incumbent.join(entrants).best(1))
    # The entrants come first: among equal scores, the newer members have been selected for longer.
    return validation._replace(shortlist=entrants.join(shortlist).best(len(shortlist.fitness)))


def _enter_champion(validation: Validation, champion: Candidates) -> Validation:
    """Put it first. The oldest of the recent champions then competes for the other places."""
    assert validation.shortlist is not None
    shortlist = validation.shortlist
    recent = shortlist.take(slice(_RECENT - 1))
    older = shortlist.take(slice(_RECENT - 1, None)).best(_SHORTLIST - _RECENT)
    return validation._replace(shortlist=champion.join(recent, older))


def _mean_constraints(fresh: Array, limits: Array) -> Array:
    """Return each candidate's mean constraints, over the keys that succeeded."""
    has_succeeded = jnp.isfinite(fresh).reshape(*limits.shape[:2], -1)[..., :1]
    return jnp.where(has_succeeded, limits, 0).sum(0) / jnp.maximum(has_succeeded.sum(0), 1)


def _appoint(recommended: Candidates, fresh: Array) -> Validation:
    """Make the recommendation the incumbent, with its mean over `fresh` `[keys, m]`."""
    mean, successes = jax.vmap(finite_mean, in_axes=1)(fresh)
    fitness = jnp.where(successes > 0, mean, -jnp.inf)
    failures = len(fresh) - successes[0]
    retest = Retest.of(recommended.take(0), fitness, failures)
    return Validation(recommended._replace(fitness=fitness[None]), None, failures, retest)
