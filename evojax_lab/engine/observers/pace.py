"""Spaces a run's validations by their cost, unless the user has given `validate_every`.

Only the calls made so far count, and neither the budget nor a clock. So a run that is extended
validates exactly where an unbroken one does.

A run with a `target` also makes checks in between, while the search's own scores suggest that the
target is met. A check is a validation that may be given up early, and that changes no winner. If it
meets the target, the run ends, and its last validation repeats it. So nothing that a checkpoint
holds of the winner depends on the target.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

# Gaps are the search's calls between two validations, in units of the most that one can cost.
# The first validation comes early, to give the user a winner. The third must wait, so that with the
# start, the end and the final value, these validations make under 15% of the calls of a run with
# 100 generations and 3,000 evaluations. Checks of a target come on top of that, and so does the
# validation that ends each stage of a plan. In so short a run, either can raise the share to nearly
# a quarter.
_FIRST_GAPS = 4, 8, 14
# Where a search wanders in noise, each validation is one more chance to find a good winner. So the
# later gaps begin short, and grow once there have been many. At the longest, validation makes under
# 5% of the calls.
_SHORTEST_GAP = 7
_LONGEST_GAP = 20
_VALIDATIONS_PER_UNIT = 2
_SEARCH_CALLS_PER_CHECK_CALL = 7
_MAX_CALLS = 2**30  # Counts stop here, so that an int32 holds them.


class Pace(NamedTuple):
    validated_at: Array  # the generation of the last validation
    validations: Array  # so far, without that of the start
    calls_to_go: Array  # of the search, until a validation is due
    check_credit: Array  # the search's calls that have not yet paid for a check
    recent_best: Array  # the best fitness since a validation could last have been due
    lead: Array  # by how much the winner was better than that, when it was last measured
    checked_fitness: Array  # that of the winner of a check in this generation, or else -inf

    @classmethod
    def begin(cls, cost: int) -> "Pace":
        zero = jnp.int32(0)
        no_fitness = jnp.full((), -jnp.inf, jnp.result_type(float))
        calls_to_go = jnp.int32(_FIRST_GAPS[0] * cost)
        unknown_lead = -no_fitness
        return cls(zero, zero, calls_to_go, zero, no_fitness, unknown_lead, no_fitness)

    @property
    def is_due(self) -> Array:
        return self.calls_to_go <= 0

    def wants_check(self, target: Any) -> Array:
        """Whether the winner may have met the target, and the search has paid for finding out.

        A strategy's recommendation can be far better than all its members, hence the `lead`.
        """
        may_be_met = jnp.isfinite(target) & (self.recent_best + self.lead >= target)
        return may_be_met & (self.check_credit >= 0)

    def observe(self, calls: Any, best: Array, begins_span: Array) -> "Pace":
        """Take in a generation, which with `begins_span` is the first of the recent ones."""
        earlier_best = jnp.where(begins_span, -jnp.inf, self.recent_best)
        return self._replace(
            calls_to_go=self.calls_to_go - calls,
            check_credit=jnp.minimum(self.check_credit + calls, _MAX_CALLS),
            recent_best=jnp.maximum(earlier_best, best.max().astype(earlier_best.dtype)),
            checked_fitness=jnp.full_like(self.checked_fitness, -jnp.inf),
        )

    def after_validation(self, generation: Array, fitness: Array, cost: int) -> "Pace":
        """Begin the next gap. `fitness` is the new winner's."""
        is_start = generation == 0  # The gap that `begin` has set follows the start's validation.
        count = jnp.where(is_start, 0, self.validations + 1)
        length = _gap_after(count) * cost
        # A validation that came late shortens the next gap, and one that came early lengthens it.
        calls_to_go = jnp.clip(self.calls_to_go + length, 0, _MAX_CALLS)
        return self._replace(
            validated_at=generation,
            validations=count,
            calls_to_go=jnp.where(is_start, length, calls_to_go),
            lead=self._lead_of(fitness),
        )

    def after_check(self, calls: Array, best_mean: Array, winners_fitness: Array) -> "Pace":
        """Take in a check. `best_mean` may be from few keys, if the check was given up."""
        price = _SEARCH_CALLS_PER_CHECK_CALL * calls.astype(jnp.int32)
        return self._replace(
            check_credit=self.check_credit - price,
            lead=self._lead_of(best_mean),
            checked_fitness=winners_fitness.astype(self.checked_fitness.dtype),
        )

    def _lead_of(self, fitness: Array) -> Array:
        lead = (fitness.max() - self.recent_best).astype(self.lead.dtype)
        return jnp.where(jnp.isfinite(lead), jnp.maximum(lead, 0), self.lead)


def _gap_after(count: Array) -> Array:
    first = jnp.array(_FIRST_GAPS, jnp.int32).at[count].get(mode="clip")
    later = jnp.clip(count // _VALIDATIONS_PER_UNIT, _SHORTEST_GAP, _LONGEST_GAP)
    return jnp.where(count < len(_FIRST_GAPS), first, later)
