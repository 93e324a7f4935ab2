"""Finding the winner. On a stochastic problem the luckiest score is not the best policy.

Several objectives have no best, so there the winner is whatever the strategy recommends.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core.node import keep_if
from evojax_lab.core.scorer import Stats
from evojax_lab.core.strategy import with_failures
from evojax_lab.engine.task import Task, one_for_each

_SHORTLIST = 6
_ROUNDINGS = 16  # by which two programs may differ in one value


class Candidates(NamedTuple):
    """Genomes with the stats that they were scored under; fitness `-inf` marks an empty place."""

    genome: Array  # [n, dim]
    stats: Stats  # [n, ...]
    fitness: Array  # [n]; for the incumbent of several objectives, [1, m]

    @classmethod
    def of(cls, genomes: Array, stats: Stats, fitness: Array) -> "Candidates":
        return cls(
            genomes, one_for_each(stats, len(genomes)), fitness.astype(jnp.result_type(float))
        )

    def join(self, *others: "Candidates") -> "Candidates":
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), self, *others)

    def take(self, rows: Any) -> "Candidates":
        return jax.tree.map(lambda x: x[rows], self)

    def best(self, n: int) -> "Candidates":
        """Return the `n` fittest; the earlier of equals."""
        return self.take(top(self.fitness, n))


class Validation(NamedTuple):
    incumbent: Candidates  # one row
    shortlist: Candidates | None  # the best since the last validation, if scores can change
    failures: Array  # on how many of the last validation's keys the incumbent failed
    retest: tuple[Array, Array]  # the previous incumbent's fitness and failures on those keys


def is_at_target(fitness: Any, failures: Any, target: Any) -> Array:
    """Whether the incumbent is good enough, and never fails. It works on the host too."""
    return (fitness[0] >= target).all() & (failures == 0)


def if_moved(fitness: np.ndarray, fresh: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Return the mean of `fresh` `[keys, ...]` and its failures, unless that is the `fitness`."""
    usable = fresh[np.isfinite(fresh).reshape(len(fresh), -1).all(axis=1)]
    if not len(usable):
        return np.full_like(fitness, -np.inf), len(fresh)
    mean, rounding = usable.mean(axis=0, dtype=float), _ROUNDINGS * np.finfo(fresh.dtype).eps
    is_same = np.all(np.abs(mean - fitness) <= rounding * np.abs(usable).max(axis=0))
    return None if is_same else (mean, len(fresh) - len(usable))


def top(fitness: Array, n: int) -> Array:
    """Return the indices of the `n` highest."""
    return jnp.argmax(fitness)[None] if n == 1 else jax.lax.top_k(fitness, n)[1]


def num_entrants(validation: Validation) -> int:
    """Return how many members of a generation `enter` can use."""
    return 1 if validation.shortlist is None else len(validation.shortlist.fitness)


def begin(task: Task, genome: Array, stats: Stats, is_low_rank: bool) -> Validation:
    def empty(n: int) -> Candidates:
        fitness = jnp.full((n, *task.value_shape), -jnp.inf)
        return Candidates.of(jnp.tile(genome, (n, 1)), stats, fitness)

    # A candidate is built and scored in full, which costs as much as hundreds of low-rank members.
    size = 1 if is_low_rank else _SHORTLIST
    are_scores_final = not task.stochastic and not task.facts.stats_move
    shortlist = None if are_scores_final or task.value_shape else empty(size)
    none = jnp.int32(0)
    return Validation(empty(1), shortlist, failures=none, retest=(empty(1).fitness[0], none))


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
    recommended = Candidates.of(genome[None], stats, jnp.zeros(1))
    if validation.shortlist is None:
        return recommended
    return validation.incumbent.join(recommended, validation.shortlist)


def judge(validation: Validation, candidates: Candidates, fresh: Array) -> Validation:
    """Pick the incumbent, by the candidates' fitness `[keys, n]` on the same fresh keys."""
    fresh = fresh.astype(candidates.fitness.dtype)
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
    return Validation(incumbent, emptied, failures.min(), retest=(fitness[0], failures[0]))


def _appoint(recommended: Candidates, fresh: Array) -> Validation:
    """Make the recommendation the incumbent, with its mean over `fresh` `[keys, m]`."""
    mean, successes = jax.vmap(finite_mean, in_axes=1)(fresh)
    fitness, failures = jnp.where(successes > 0, mean, -jnp.inf), len(fresh) - successes[0]
    return Validation(
        recommended._replace(fitness=fitness[None]), None, failures, (fitness, failures)
    )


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
