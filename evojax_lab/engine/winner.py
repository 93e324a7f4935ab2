"""Finding the winner. On a stochastic problem the luckiest score is not the best policy.

Several objectives have no best, so there the winner is whatever the strategy recommends.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core.node import keep_if
from evojax_lab.core.problem import Stats
from evojax_lab.core.strategy import with_failures
from evojax_lab.engine.task import Task

_SHORTLIST = 6


class Candidates(NamedTuple):
    """Genomes with the stats that they were scored under; fitness `-inf` marks an empty place."""

    genome: Array  # [n, dim]
    stats: Stats  # [n, ...]
    fitness: Array  # [n]; for the incumbent of several objectives, [1, m]

    @classmethod
    def of(cls, genomes: Array, stats: Stats, fitness: Array) -> "Candidates":
        rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (len(genomes), *jnp.shape(x))), stats)
        return cls(genomes, rows, fitness.astype(jnp.result_type(float)))

    def join(self, *others: "Candidates") -> "Candidates":
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), self, *others)

    def take(self, rows: Any) -> "Candidates":
        return jax.tree.map(lambda x: x[rows], self)

    def best(self, n: int) -> "Candidates":
        """Return the `n` fittest; the earlier of equals."""
        return self.take(top(self.fitness, n))


class Contest(NamedTuple):
    incumbent: Candidates  # one row
    shortlist: Candidates | None  # the best since the last validation, if scores are noisy
    failures: Array  # on how many of the last validation's keys the incumbent failed
    retest: tuple[Array, Array]  # the previous incumbent's fitness and failures on those keys


def top(fitness: Array, n: int) -> Array:
    """Return the indices of the `n` highest."""
    return jnp.argmax(fitness)[None] if n == 1 else jax.lax.top_k(fitness, n)[1]


def num_entrants(contest: Contest) -> int:
    """Return how many members of a generation `enter` can use."""
    return 1 if contest.shortlist is None else len(contest.shortlist.fitness)


def begin(task: Task, genome: Array, stats: Stats, is_low_rank: bool) -> Contest:
    def empty(n: int) -> Candidates:
        fitness = jnp.full((n, *task.value_shape), -jnp.inf)
        return Candidates.of(jnp.tile(genome, (n, 1)), stats, fitness)

    # A candidate is built and scored in full, which costs as much as hundreds of low-rank members.
    size = 1 if is_low_rank else _SHORTLIST
    shortlist = empty(size) if task.stochastic and not task.value_shape else None
    none = jnp.int32(0)
    return Contest(empty(1), shortlist, failures=none, retest=(empty(1).fitness[0], none))


def enter(contest: Contest, entrants: Candidates) -> Contest:
    """Take in the best members of a generation."""
    if contest.shortlist is None:
        return contest._replace(incumbent=contest.incumbent.join(entrants).best(1))
    # Among equal scores the newer members have been selected for longer.
    return contest._replace(shortlist=entrants.join(contest.shortlist).best(num_entrants(contest)))


def challengers(contest: Contest, genome: Array, stats: Stats) -> Candidates:
    """Return who is scored in a validation, among them the recommended `genome`."""
    recommended = Candidates.of(genome[None], stats, jnp.zeros(1))
    if contest.shortlist is None:
        return recommended
    return contest.incumbent.join(recommended, contest.shortlist)


def judge(contest: Contest, field: Candidates, fresh: Array) -> Contest:
    """Pick the incumbent, by the fitness `[keys, n]` that the field had on the same fresh keys."""
    fresh = fresh.astype(field.fitness.dtype)
    if fresh.ndim == 3:
        return _appoint(field, with_failures(fresh[:, 0]))
    mean, successes = jax.vmap(finite_mean, in_axes=1)(fresh)
    fitness = jnp.where(successes > 0, mean, -jnp.inf)
    if contest.shortlist is None:
        return enter(contest, field._replace(fitness=fitness))

    # A candidate that fails on more keys loses, however well it does on the rest.
    successes = jnp.where(jnp.isfinite(field.fitness), successes, 0)
    is_eligible = (successes == successes.max()) & (successes > 0)
    incumbent = field._replace(fitness=jnp.where(is_eligible, fitness, -jnp.inf)).best(1)
    incumbent = keep_if(is_eligible.any(), incumbent, contest.incumbent)
    emptied = contest.shortlist._replace(fitness=jnp.full_like(contest.shortlist.fitness, -jnp.inf))
    failures = len(fresh) - successes
    return Contest(incumbent, emptied, failures.min(), retest=(fitness[0], failures[0]))


def _appoint(recommended: Candidates, fresh: Array) -> Contest:
    """Make the recommendation the incumbent, with its mean over `fresh` `[keys, m]`."""
    mean, successes = jax.vmap(finite_mean, in_axes=1)(fresh)
    fitness, failures = jnp.where(successes > 0, mean, -jnp.inf), len(fresh) - successes[0]
    return Contest(recommended._replace(fitness=fitness[None]), None, failures, (fitness, failures))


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
