"""NSGA-III (Deb and Jain 2014): a genetic algorithm for many objectives."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import random
from evojax_lab.core.genome import as_array
from evojax_lab.core.space import Space
from evojax_lab.strategies.operators import niches
from evojax_lab.strategies.pareto_ga import ParetoGA, ParetoState

_MAX_DIRECTIONS = 2**14  # of those that are laid out by default


class Niches(NamedTuple):
    lines: Array  # [h, m], the reference directions, of length 1
    frame: niches.Frame


class NSGA3(ParetoGA):
    """As `NSGA2`, but it spreads a front over reference directions, which suits many objectives.

    Attributes:
        pop_size: members in a generation, and the most that the front can hold.
        reference_directions: `[h, m]`, at most `pop_size`. Each gives the proportions in which a
            member may fall short of the best value in each objective, scaled to the front's
            extent. By default as many as fit, evenly spread; in two layers for many objectives.
        crossover_eta, mutation_eta, mutation_probability, sigma: as in `NSGA2`.
        crossover, mutation, initializer, permutation_crossover, permutation_mutation: as in `GA`.

    >>> def distances(x): return jnp.sum((x - jnp.eye(4)) ** 2, axis=1)
    >>> problem = el.FunctionProblem(distances, [0] * 4, direction=("minimize",) * 4, bounds=(0, 1))
    >>> el.evolve(el.NSGA3(pop_size=56), problem, generations=50).elites.value.shape
    (56, 4)
    """

    crossover_eta: float = 30.0
    reference_directions: Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        given = self.reference_directions
        if given is not None and not isinstance(given, jax.core.Tracer):
            self.set_fields(reference_directions=_checked(given, self.pop_size))

    def init(self, key: Array, space: Space) -> ParetoState:
        state = super().init(key, space)
        m = space.num_objectives
        lines: Any = self.reference_directions
        if lines is None:
            lines = niches.directions(m, min(self.pop_size, _MAX_DIRECTIONS))
        if lines.shape[1] != m:
            raise ValueError(
                f"reference_directions has {lines.shape[1]} columns, but the problem has {m} "
                "objective(s). Give a column for each, or leave them out."
            )
        lines = jnp.asarray(lines, state.fitness.dtype)
        lines /= jnp.linalg.norm(lines, axis=1, keepdims=True)
        return state._replace(niches=Niches(lines, niches.Frame.blank(m, lines.dtype)))

    def _ranking(
        self, state: ParetoState, fitness: Array, front: Array, counts: Array
    ) -> tuple[Array, ParetoState]:
        """Algorithm 1, steps 14 to 17, for all fronts at once."""
        lines, frame = state.niches
        key, tie_key = jax.random.split(state.key)
        losses = fitness / -4  # Quarters keep the span of any two floats in range.
        frame = niches.reframed(frame, losses, counts, counts & (front == 0))
        points = niches.normalized(losses, frame.ideal, frame.extent)
        niche, distance = niches.associate(points, lines)
        turn = niches.turns(niche, front, distance)
        order = jnp.lexsort((random.uniform(tie_key, front.shape), turn, front))
        return order, state._replace(key=key, niches=Niches(lines, frame))


def _checked(given: object, pop_size: int) -> np.ndarray:
    """Return the directions, each with a largest entry of 1."""
    lines = as_array(given, "reference_directions")
    is_table = lines.ndim == 2 and lines.size and lines.dtype.kind in "iuf"
    if not (is_table and np.all(np.isfinite(lines) & (lines >= 0)) and lines.any(axis=1).all()):
        raise ValueError(
            "reference_directions must have a row for each direction and a column for each "
            f"objective, with no negative number and no row of zeros; got {given!r}."
        )
    if len(lines) > pop_size:
        raise ValueError(
            f"{len(lines)} reference_directions need a member each, but pop_size={pop_size}. "
            f"Pass pop_size={len(lines)}, or give fewer."
        )
    return lines / lines.max(axis=1, keepdims=True).astype(float)
