"""Tells when a search has nothing more to gain, so that it should restart.

The tests follow Hansen (2009), but their tolerances are multiples of the scores' rounding error:
the usual 1e-12 would never be met in float32, or be met at once by small values. They run on the
device, so that where a stage ends does not depend on the lengths of blocks.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from evojax_lab.strategies.operators.ranks import tolerance

_PATIENCE = 400  # generations; on a rugged function, a search wanders for long before it settles


class Stagnation(NamedTuple):
    age: Array  # of the stage, in generations
    record: Array  # [2], the highest that a generation's best and its mean fitness have been
    since_record: Array
    level: Array  # the best fitness when the scores last differed
    since_change: Array
    is_stalled: Array

    @classmethod
    def begin(cls) -> "Stagnation":
        zero = jnp.int32(0)
        lowest = jnp.full(2, jnp.finfo(jnp.result_type(float)).min)
        return cls(zero, lowest, zero, lowest[0], zero, jnp.array(False))

    def without_scores(self) -> "Stagnation":
        """Return a copy to which the next scores are a record, whatever they are."""
        record = jnp.full_like(self.record, jnp.finfo(self.record.dtype).min)
        return self._replace(record=record, is_stalled=jnp.zeros_like(self.is_stalled))

    def observe(
        self, best: Array, mean: Array, converged: Array, is_rounded: Array, wait: float
    ) -> "Stagnation":
        """Take in a generation.

        Args:
            best, mean: of its fitness.
            converged: what the strategy says of itself.
            is_rounded: what `is_at_rounding` says of its members.
            wait: `dim / pop`, to which the generations that progress can take are proportional.
        """
        now = jnp.stack([best, mean])
        rounding = tolerance(now)
        is_record = now - rounding > self.record
        is_flat = jnp.all(jnp.abs(now - self.level) <= rounding) & jnp.isfinite(best)
        since_record = jnp.where(is_record.any(), 0, self.since_record + 1)
        since_change = jnp.where(is_flat, self.since_change + 1, 0)
        # Rounded genomes make noise, which keeps the scores from ever being flat.
        is_settled = jnp.where(is_rounded, since_record, since_change) >= 10 + 30 * wait
        is_stagnant = since_record >= _PATIENCE + 30 * wait + self.age / 5
        return Stagnation(
            age=self.age + 1,
            record=jnp.where(is_record, now, self.record),
            since_record=since_record,
            level=jnp.where(is_flat, self.level, best),
            since_change=since_change,
            is_stalled=converged | is_settled | is_stagnant,
        )


def is_at_rounding(population: Array) -> Array:
    """Whether the members differ by only a few rounding errors in some parameter."""
    low = population.min(axis=0)
    high = population.max(axis=0)
    return jnp.any((low < high) & (high - low <= tolerance(high)))
