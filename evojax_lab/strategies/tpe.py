"""The tree-structured Parzen estimator (Bergstra et al. 2011)."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks, random
from evojax_lab.core.bounds import Bounds
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, Strategy, Traits, no_score
from evojax_lab.core.variables import Choice, Variables
from evojax_lab.strategies import parzen
from evojax_lab.strategies.operators.neighbors import are_equal

MAX_DIM = 200
_CAPACITY = 256  # the best points, which the densities are fitted to
_RANDOM_POINTS = 10  # before the densities have a say
_RECENT = 25  # points, which count in full; the weights of older ones fall towards zero
_GOOD_SHARE = 0.1
_MAX_GOOD = math.ceil(_GOOD_SHARE * _CAPACITY)


class TPEState(NamedTuple):
    key: Array
    genomes: Array  # [capacity, dim], the best first
    fitness: Array  # [capacity]; the lowest float for a failure
    numbers: Array  # [capacity], in the order of scoring, from 1
    size: Array
    first: Array  # [n, dim], the starting points
    box: Bounds
    variables: Variables | None


class TPE(Strategy):
    """Draws near the best tenth of all points so far, and away from the others.

    It is for up to some hundred expensive calls, above all with choices that hold variables of
    their own. It keeps trying every option, and only ranks count. Every parameter needs a range.

    Attributes:
        pop_size: the most members that are proposed together.
        min_batch: how many of them are scored. With an executor, give its number of workers.

    >>> x0 = {"n": el.Integer(1, 20), "kind": el.Choice(["a", "b"])}
    >>> loss = lambda x: abs(x["n"] - 17) + (x["kind"] == "a")
    >>> el.minimize(loss, x0, strategy=el.TPE(), max_calls=35).value
    0.0
    """

    pop_size: int = 8
    min_batch: int = 1

    def __post_init__(self) -> None:
        pop_size = checks.count("pop_size", self.pop_size)
        min_batch = checks.count("min_batch", self.min_batch)
        self.set_fields(pop_size=max(pop_size, min_batch), min_batch=min_batch)

    def traits(self) -> Traits:
        return Traits(chooses_rows=True, learns_from_failures=True)

    def init(self, key: Array, space: Space) -> TPEState:
        if space.bounds is None or space.dim > MAX_DIM:
            raise ValueError(
                f"TPE needs bounds, and takes at most {MAX_DIM} genes. Give each parameter a "
                "range, or use SurrogateCMAES."
            )
        # Where a side is open, the search looks as far as two units from the start.
        lower, upper = space.bounds
        lower = jnp.where(space.has_range, lower, jnp.maximum(lower, space.x0 - 2 * space.scale))
        upper = jnp.where(space.has_range, upper, jnp.minimum(upper, space.x0 + 2 * space.scale))
        return TPEState(
            key=key,
            genomes=jnp.tile(space.x0, (_CAPACITY, 1)),
            fitness=jnp.full(_CAPACITY, no_score()),
            numbers=jnp.zeros(_CAPACITY, jnp.int32),
            size=jnp.int32(0),
            first=space.x0[None] if space.members is None else space.members[:_RANDOM_POINTS],
            box=(lower, upper),
            variables=space.variables,
        )

    def ask(self, state: TPEState) -> tuple[Array, TPEState]:
        key, model_key, early_key = jax.random.split(state.key, 3)
        is_early = state.size < _RANDOM_POINTS
        early = self._early(early_key, state)
        population = jnp.where(is_early, early, self._promising(model_key, state))
        # With few distinct values, the most promising point may have been scored already.
        is_known = ~_is_new(state, _snapped(state, population))
        population = population[jnp.argsort(is_known)]
        return population, state._replace(key=key)

    def to_score(self, state: TPEState, population: Array, scores: Scores) -> Array:
        is_scored = jnp.asarray(scores.is_scored)
        return ~is_scored & (jnp.cumsum(~is_scored) <= self.min_batch - is_scored.sum())

    def tell(self, state: TPEState, population: Array, scores: Scores) -> TPEState:
        genomes = _snapped(state, population)
        counts = _is_new(state, genomes)
        if scores.is_scored is not None:
            counts &= scores.is_scored
        is_filled = jnp.concatenate([_is_filled(state), counts])
        told = jnp.maximum(scores.fitness.astype(state.fitness.dtype), no_score())
        fitness = jnp.concatenate([state.fitness, told])
        newest = state.numbers.max() + jnp.cumsum(counts, dtype=jnp.int32) * counts
        best = jnp.lexsort([-fitness, ~is_filled])[:_CAPACITY]
        return state._replace(
            genomes=jnp.concatenate([state.genomes, genomes])[best],
            fitness=fitness[best],
            numbers=jnp.concatenate([state.numbers, newest])[best],
            size=jnp.minimum(is_filled.sum(dtype=jnp.int32), _CAPACITY),
        )

    def recommend(self, state: TPEState) -> Array:
        return state.genomes[0]

    def _early(self, key: Array, state: TPEState) -> Array:
        """Return the starting points that have not been scored, and then random ones."""
        number = state.size + jnp.arange(self.pop_size)
        given = state.first[jnp.minimum(number, len(state.first) - 1)]
        is_given = (number < len(state.first)) & _is_new(state, _snapped(state, given))
        anywhere = _genomes(state, random.uniform(key, given.shape))
        return jnp.where(is_given[:, None], given, anywhere)

    def _promising(self, key: Array, state: TPEState) -> Array:
        """Choose each variable on its own, from the points in which it counted."""
        lower, upper = state.box
        shares = (state.genomes - lower) / jnp.where(upper > lower, upper - lower, 1)
        counts = jnp.broadcast_to(_is_filled(state)[:, None], shares.shape)
        if state.variables is not None:
            counts &= state.variables.is_active(state.genomes)
        # The points are sorted, so the good ones are the first of those that count.
        is_good = counts & (jnp.cumsum(counts, axis=0) <= jnp.ceil(_GOOD_SHARE * counts.sum(0)))
        good = is_good.astype(jnp.float32)
        bad = (counts & ~is_good) * _recency(state)[:, None]

        keys = jax.random.split(key, (self.pop_size, len(lower)))
        choices = [] if state.variables is None else state.variables.groups(Choice)
        is_number = np.ones(len(lower), bool)
        for group in choices:
            is_number[group.places] = False

        chosen_shares = jnp.zeros(keys.shape, jnp.float32)
        if is_number.any():
            best = partial(parzen.best_numbers, count=state.size, max_good=_MAX_GOOD)
            columns = [x[:, is_number] for x in (keys, shares.astype(jnp.float32), good, bad)]
            numbers = jax.vmap(best, in_axes=1, out_axes=1)(*columns)
            chosen_shares = chosen_shares.at[:, is_number].set(numbers)
        genomes = _genomes(state, chosen_shares)

        luck = parzen.luck_for_options(keys)  # Each draw compiles slowly, so there is one for all.
        for group in choices:
            variable = group.variable
            chosen = variable.decode(group.genes(state.genomes))
            is_chosen = chosen[:, :, None] == jnp.arange(variable.size)
            first = group.places[:, 0]
            each_choice = jax.vmap(parzen.best_options, in_axes=1, out_axes=1)
            options = each_choice(luck[:, first], is_chosen, good[:, first], bad[:, first])
            genes = variable.encode(options).astype(genomes.dtype)
            genomes = genomes.at[:, group.places].set(genes)
        return _snapped(state, genomes)


def _recency(state: TPEState) -> Array:
    """Return each point's weight. A value that did badly beside poor others gets another chance."""
    older = jnp.maximum(state.numbers.max() - _RECENT, 1)
    return jnp.minimum(state.numbers / older, 1).astype(jnp.float32)


def _genomes(state: TPEState, shares: Array) -> Array:
    lower, upper = state.box
    genomes = lower + shares.astype(lower.dtype) * (upper - lower)
    return jnp.clip(genomes, lower, upper)


def _snapped(state: TPEState, genomes: Array) -> Array:
    return genomes if state.variables is None else state.variables.snap(genomes)


def _is_filled(state: TPEState) -> Array:
    return jnp.arange(_CAPACITY) < state.size


def _is_new(state: TPEState, genomes: Array) -> Array:
    is_same = are_equal(genomes, state.genomes)
    return ~(is_same & _is_filled(state)).any(axis=1)
