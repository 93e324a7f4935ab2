"""Tells, on the device, when a stage of `restarts` has nothing more to gain.

The tests follow Hansen (2009), but their tolerances are multiples of the scores' rounding error:
the usual 1e-12 would never be met in float32, or be met at once by small values.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_ROUNDINGS = 16
_PATIENCE = 400  # generations; on a rugged function, a search wanders for long before it settles


class Watch(NamedTuple):
    age: Array  # of the stage, in generations
    record: Array  # [2], the highest that a generation's best and its mean fitness have been
    since_record: Array
    level: Array  # the best fitness when the scores last differed
    since_change: Array
    is_stalled: Array


def begin() -> Watch:
    zero, lowest = jnp.int32(0), jnp.full(2, jnp.finfo(jnp.result_type(float)).min)
    return Watch(zero, lowest, zero, lowest[0], zero, jnp.array(False))


def is_at_rounding(population: Array) -> Array:
    """Whether the members differ by only a few rounding errors in some parameter."""
    low, high = population.min(axis=0), population.max(axis=0)
    return jnp.any((low < high) & (high - low <= _tolerance(high)))


def _tolerance(x: Array) -> Array:
    return _ROUNDINGS * jnp.finfo(x.dtype).eps * jnp.abs(x)


def observe(
    watch: Watch, best: Array, mean: Array, converged: Array, is_rounded: Array, wait: float
) -> Watch:
    """Take in a generation's fitness. `wait` is the time, `dim / pop`, that progress can take."""
    now = jnp.stack([best, mean])
    tolerance = _tolerance(now)
    is_record = now - tolerance > watch.record
    is_flat = jnp.all(jnp.abs(now - watch.level) <= tolerance) & jnp.isfinite(best)
    since_record = jnp.where(is_record.any(), 0, watch.since_record + 1)
    since_change = jnp.where(is_flat, watch.since_change + 1, 0)
    # Rounded genomes make noise, which keeps the scores from ever being flat.
    is_settled = jnp.where(is_rounded, since_record, since_change) >= 10 + 30 * wait
    return Watch(
        age=watch.age + 1,
        record=jnp.where(is_record, now, watch.record),
        since_record=since_record,
        level=jnp.where(is_flat, watch.level, best),
        since_change=since_change,
        is_stalled=converged | is_settled | (since_record >= _PATIENCE + 30 * wait + watch.age / 5),
    )
