"""Finding the winner. On a stochastic problem the luckiest score is not the best policy.

A feasible member beats any other, and among those the less violation wins. Several
objectives have no best, so there the winner is whatever the strategy recommends.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core.constraints import violation
from evojax_lab.core.node import keep_if
from evojax_lab.core.scorer import Stats
from evojax_lab.core.strategy import with_failures
from evojax_lab.engine.task import Task, one_for_each

_SHORTLIST = 6
MAX_CANDIDATES = _SHORTLIST + 2  # with the incumbent and the recommendation


class Candidates(NamedTuple):
    """Genomes with the stats that they were scored under; fitness `-inf` marks an empty place."""

    genome: Array  # [n, dim]
    stats: Stats  # [n, ...]
    fitness: Array  # [n]; for the incumbent of several objectives, [1, m]
    violation: Array | None = None  # [n], if there are constraints

    @classmethod
    def of(cls, genomes: Array, stats: Stats, fitness: Array, violation: Any) -> "Candidates":
        numbers = jax.tree.map(lambda x: x.astype(jnp.result_type(float)), (fitness, violation))
        return cls(genomes, one_for_each(stats, len(genomes)), *numbers)

    def join(self, *others: "Candidates") -> "Candidates":
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), self, *others)

    def take(self, rows: Any) -> "Candidates":
        return jax.tree.map(lambda x: x[rows], self)

    def best(self, n: int) -> "Candidates":
        """Return the `n` fittest; the earlier of equals."""
        return self.take(top(self.fitness, n, self.violation))


class Validation(NamedTuple):
    incumbent: Candidates  # one row
    shortlist: Candidates | None  # the best since the last validation, if scores can change
    failures: Array  # on how many of the last validation's keys the incumbent failed
    # The previous incumbent's fitness, failures and violation on those keys.
    retest: tuple[Array, Array, Array | None]

    def numbers(self) -> "Validation":
        """Return the part that says how good the incumbent is."""
        incumbent = Candidates(None, None, self.incumbent.fitness, self.incumbent.violation)  # type: ignore[arg-type]
        return Validation(incumbent, None, self.failures, None)  # type: ignore[arg-type]


def is_at_target(validation: Validation, target: Any) -> Array:
    """Whether the incumbent is good enough, feasible and never fails; on the host, for each run."""
    incumbent, failures = validation.incumbent, validation.failures
    is_good = (incumbent.fitness >= target).reshape(*failures.shape, -1).all(axis=-1)
    if incumbent.violation is not None:
        is_good &= incumbent.violation[..., 0] == 0
    return is_good & (failures == 0)


def is_up_to_date(task: Task, generation: Any, validate_every: Any) -> Any:
    """Whether the incumbent's value holds. Between validations, it may be for earlier stats."""
    return not task.facts.stats_move or generation % validate_every == 0


def top(fitness: Array, n: int, violation: Array | None = None) -> Array:
    """Return the indices of the `n` best."""
    if violation is not None:
        return jnp.lexsort((-fitness, jnp.where(jnp.isfinite(fitness), violation, jnp.inf)))[:n]
    return jnp.argmax(fitness)[None] if n == 1 else jax.lax.top_k(fitness, n)[1]


def num_entrants(validation: Validation) -> int:
    """Return how many members of a generation `enter` can use."""
    return 1 if validation.shortlist is None else len(validation.shortlist.fitness)


def num_candidates(validation: Validation) -> int:
    """Return how many a validation scores."""
    return 1 if validation.shortlist is None else 2 + validation.shortlist.fitness.shape[-1]


def begin(task: Task, genome: Array, stats: Stats, is_low_rank: bool) -> Validation:
    def empty(n: int) -> Candidates:
        fitness = jnp.full((n, *task.value_shape), -jnp.inf)
        excess = jnp.zeros(n) if task.num_constraints else None
        return Candidates.of(jnp.tile(genome, (n, 1)), stats, fitness, excess)

    # A candidate is built and scored in full, which costs as much as hundreds of low-rank members.
    # Around trained weights, a member is only their mean with noise that does it harm.
    size = _SHORTLIST if not is_low_rank else 0 if task.facts.starts_trained else 1
    are_scores_final = not task.stochastic and not task.facts.stats_move
    shortlist = None if are_scores_final or task.value_shape else empty(size)
    none, nobody = jnp.int32(0), empty(1).take(0)
    return Validation(empty(1), shortlist, none, retest=(nobody.fitness, none, nobody.violation))


def enter(validation: Validation, entrants: Candidates) -> Validation:
    """Take in the best members of a generation."""
    if validation.shortlist is None:
        return validation._replace(incumbent=validation.incumbent.join(entrants).best(1))
    # Among equal scores the newer members have been selected for longer.
    return validation._replace(
        shortlist=entrants.join(validation.shortlist).best(num_entrants(validation))
    )


def challengers(validation: Validation, genome: Array, stats: Stats) -> Candidates:
    """Return who is scored in a validation, among them the recommended `genome`."""
    excess = None if validation.incumbent.violation is None else jnp.zeros(1)
    recommended = Candidates.of(genome[None], stats, jnp.zeros(1), excess)
    if validation.shortlist is None:
        return recommended
    return validation.incumbent.join(recommended, validation.shortlist)


def judge(validation: Validation, candidates: Candidates, fresh: Array, limits: Any) -> Validation:
    """Pick the incumbent, by the candidates' fitness `[keys, n]` on the same fresh keys.

    Constraints, `limits` `[keys, n, c]`, are to hold in the mean.
    """
    fresh = fresh.astype(candidates.fitness.dtype)
    if limits is not None:
        fresh = jax.vmap(with_failures)(fresh, limits)
        is_usable = jnp.isfinite(fresh).reshape(*limits.shape[:2], -1)[..., :1]
        means = jnp.where(is_usable, limits, 0).sum(0) / jnp.maximum(is_usable.sum(0), 1)
        candidates = candidates._replace(violation=violation(means).astype(fresh.dtype))
    if fresh.ndim == 3:
        return _appoint(candidates, with_failures(fresh[:, 0]))
    mean, successes = jax.vmap(finite_mean, in_axes=1)(fresh)
    fitness = jnp.where(successes > 0, mean, -jnp.inf)
    if validation.shortlist is None:
        return enter(validation, candidates._replace(fitness=fitness))

    # A candidate that fails on more keys loses, however well it does on the rest.
    successes = jnp.where(jnp.isfinite(candidates.fitness), successes, 0)
    is_eligible = (successes == successes.max()) & (successes > 0)
    incumbent = candidates._replace(fitness=jnp.where(is_eligible, fitness, -jnp.inf)).best(1)
    incumbent = keep_if(is_eligible.any(), incumbent, validation.incumbent)
    emptied = validation.shortlist._replace(
        fitness=jnp.full_like(validation.shortlist.fitness, -jnp.inf)
    )
    failures = len(fresh) - successes
    retest = fitness[0], failures[0], candidates.take(0).violation
    return Validation(incumbent, emptied, failures.min(), retest)


def _appoint(recommended: Candidates, fresh: Array) -> Validation:
    """Make the recommendation the incumbent, with its mean over `fresh` `[keys, m]`."""
    mean, successes = jax.vmap(finite_mean, in_axes=1)(fresh)
    fitness, failures = jnp.where(successes > 0, mean, -jnp.inf), len(fresh) - successes[0]
    retest = fitness, failures, recommended.take(0).violation
    return Validation(recommended._replace(fitness=fitness[None]), None, failures, retest)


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
