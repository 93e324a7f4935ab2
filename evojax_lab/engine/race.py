"""Shortens a validation: its candidates race, and those that have lost are scored no further.

A race has at most four heats of equal size. In each, the candidates that are left share the calls
equally, on the next of the validation's keys. So the fewer are left, the sooner they have been
scored on all keys. The incumbent always finishes, as its mean goes into the history, and one that
was cut short for being low would be biased.

The functions take `xp`, which is `numpy` for a scorer on the host, and otherwise `jax.numpy`.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.core import constraints
from evojax_lab.core.scorer import Evaluation
from evojax_lab.engine.observers.validation import MAX_CANDIDATES

# With fewer keys, the first heat would have one for each candidate, and so show no spread.
LEAST_KEYS = 2 * MAX_CANDIDATES
# The most candidates in each heat, as in successive halving (Karnin et al. 2013). Without such a
# limit, candidates that differ by less than the noise would all be scored on all keys.
_PLACES = MAX_CANDIDATES, MAX_CANDIDATES, MAX_CANDIDATES // 2, 2
MAX_HEATS = len(_PLACES)
_CLEAR = 2.5  # standard errors


class Race(NamedTuple):
    """A race between two heats."""

    fresh: Evaluation  # values `[keys, n]` and constraints `[keys, n, c]`; NaN where not scored
    is_in: Any  # [n], which candidates are still in the race
    keys_done: Any  # on how many keys those have been scored
    heats_done: Any

    @property
    def goes_on(self) -> Any:
        return self.is_in.any() & (self.keys_done < len(self.fresh.value))

    def keys_in_next_heat(self) -> Any:
        """Return how many keys each candidate gets. The last heat may not need them all."""
        return heat_size(len(self.fresh.value)) // self.is_in.sum()


class Rules(NamedTuple):
    """What decides who has lost.

    Attributes:
        flip: turns values into fitness.
        least_fitness: the race is given up once all are clearly below this.
    """

    flip: Callable[[Any], Any]
    least_fitness: Any


def heat_size(num_keys: int) -> int:
    """Return the calls of one heat: enough for one candidate to be scored on all keys."""
    return MAX_CANDIDATES * math.ceil(num_keys / MAX_CANDIDATES)


def on_device(
    score_pairs: Callable[[Array, Array], Evaluation],
    unscored: Evaluation,
    is_wanted: Array,
    rules: Rules,
) -> Race:
    """Run a race in a compiled loop, all of whose heats have one shape.

    Args:
        score_pairs: takes the index of a key and that of a candidate for each call of a heat.
        unscored: NaN, in the shapes of `Race.fresh`.
        is_wanted, rules: who takes part, and how.
    """
    num_keys = len(unscored.value)
    places = jnp.arange(heat_size(num_keys))

    def one_heat(race: Race) -> Race:
        count = race.is_in.sum()
        rows = jnp.argsort(~race.is_in)[places % count]
        keys = race.keys_done + places // count
        found = score_pairs(jnp.minimum(keys, num_keys - 1), rows)
        # A call that is left over lands on a key that is scored again, or past the last one.
        fresh = jax.tree.map(
            lambda x, new: x.at[keys, rows].set(new.astype(x.dtype), mode="drop"), race.fresh, found
        )
        return _after_heat(race._replace(fresh=fresh), rules, jnp)

    first = Race(unscored, is_wanted, jnp.int32(0), jnp.int32(0))
    return lax.while_loop(lambda race: race.goes_on, one_heat, first)


def on_host(
    score: Callable[[slice, np.ndarray], Evaluation],
    unscored: Evaluation,
    is_wanted: np.ndarray,
    rules: Rules,
) -> tuple[Race, int]:
    """Run a race from Python, and return its calls too.

    Args:
        score: takes a slice of the keys and a mask of the candidates, and gives `[keys, n]`.
        unscored, is_wanted, rules: as in `on_device`.
    """
    race = Race(unscored, is_wanted, np.int32(0), np.int32(0))
    calls = 0
    while race.goes_on:
        keys = slice(int(race.keys_done), int(race.keys_done + race.keys_in_next_heat()))
        found = score(keys, race.is_in)
        calls += len(found.value) * int(race.is_in.sum())
        fresh = race.fresh
        fresh.value[keys] = found.value
        if found.constraints is not None:
            if fresh.constraints is None:  # Python code tells their number only by succeeding.
                shape = len(fresh.value), *found.constraints.shape[1:]
                fresh = fresh._replace(constraints=np.full(shape, np.nan))
            fresh.constraints[keys] = found.constraints
        with np.errstate(all="ignore"):
            race = _after_heat(race._replace(fresh=fresh), rules, np)
    return race, calls


def _after_heat(race: Race, rules: Rules, xp: ModuleType) -> Race:
    """Count the heat whose scores are in `race.fresh`, and drop those that have lost."""
    num_keys = len(race.fresh.value)
    keys_done = xp.minimum(race.keys_done + race.keys_in_next_heat(), num_keys).astype(xp.int32)
    heats_done = race.heats_done + 1

    fitness = rules.flip(race.fresh.value)
    limits = race.fresh.constraints
    has_succeeded = xp.isfinite(fitness) & (xp.arange(num_keys) < keys_done)[:, None]
    violation = xp.zeros(len(race.is_in))
    if limits is not None:
        has_succeeded &= (limits < xp.inf).all(axis=2)
        # A candidate that has been feasible only by luck must not take the place of a safe one.
        mean_limits, error = _mean_and_error(limits, has_succeeded[..., None], xp)
        violation = constraints.violation(mean_limits + xp.nan_to_num(error))
    mean, error = _mean_and_error(fitness, has_succeeded, xp)

    # As `validation.judge` ranks them: by failures, then by violation, then by fitness.
    successes = has_succeeded.sum(axis=0)
    order = xp.lexsort((-mean, violation, -successes, ~race.is_in))
    leader = order[0]
    gaps = fitness[:, leader, None] - fitness
    gap, gap_error = _mean_and_error(gaps, has_succeeded & has_succeeded[:, leader, None], xp)
    has_lost = (gap > _CLEAR * gap_error) & (violation[leader] == 0)

    is_incumbent = xp.arange(len(order)) == 0
    challenges = race.is_in & ~has_lost & ~is_incumbent
    rank = xp.cumsum(challenges[order])[xp.argsort(order)]
    places = xp.asarray(_PLACES)[xp.minimum(heats_done, MAX_HEATS - 1)]
    is_in = (race.is_in & is_incumbent) | (challenges & (rank < places))

    is_hopeless = (mean + _CLEAR * error < rules.least_fitness) | ~is_in
    is_in &= ~is_hopeless.all()
    return Race(
        race.fresh, xp.where(keys_done < num_keys, is_in, race.is_in), keys_done, heats_done
    )


def _mean_and_error(x: Any, counts: Any, xp: ModuleType) -> tuple[Any, Any]:
    """Return the mean over the keys that count, and its standard error; NaN for too few keys."""
    count = counts.sum(axis=0).astype(x.dtype)
    mean = xp.where(counts, x / count, 0).sum(axis=0)
    squares = xp.where(counts, (x - mean) ** 2, 0).sum(axis=0)
    return mean, xp.sqrt(squares / (count * (count - 1)))
