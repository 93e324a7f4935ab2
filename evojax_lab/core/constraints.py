"""Constrained domination (Deb 2000), as one number that any strategy can rank."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core.types import Numbers

_LEAST_FEASIBLE = -1e25


def violation(constraints: Any) -> Any:
    """Return the sum of the positive parts of `constraints` `[..., c]`; NumPy stays NumPy."""
    xp = np if isinstance(constraints, np.ndarray) else jnp
    return xp.maximum(constraints, 0).sum(axis=-1)


def ordered(scores: Any) -> Array:
    """Return fitness that puts the infeasible below the feasible, the least violation first.

    It depends on no other member, so it also ranks members of different generations. An infeasible
    member gets the same number in each objective, and a failed one keeps `-inf`.
    """
    fitness = scores.fitness
    if scores.constraints is None:
        return fitness
    excess = violation(scores.constraints).reshape(-1, *[1] * (fitness.ndim - 1))
    # The eighth root fits all violations between the feasible and the end of float32.
    below = -1e30 * jnp.sqrt(jnp.sqrt(jnp.sqrt(jnp.clip(excess, 1e-37, 1e38))))
    ranked = jnp.where(excess > 0, below, jnp.maximum(fitness, _LEAST_FEASIBLE))
    return jnp.where(jnp.isfinite(fitness), ranked, fitness).astype(fitness.dtype)


def require_count(strategy: Any, scores: Any, count: int) -> None:
    """Refuse scores with another number of constraints than a strategy's state was made for."""
    if (given := 0 if scores.constraints is None else scores.constraints.shape[1]) != count:
        raise ValueError(
            f"{type(strategy).__name__} was started for {count} constraint(s), and got {given}. "
            f"Give init a Space with num_constraints={given}."
        )


def is_feasible(fitness: Numbers) -> Any:
    """Whether fitness from `ordered` is that of a feasible member, for each of its numbers."""
    return fitness >= 1.1 * _LEAST_FEASIBLE  # A cast to float32 may have rounded it down.
