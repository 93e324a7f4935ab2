"""The distribution that an evolution strategy draws from, and the noise behind told rows.

A state keeps only the key of its last draw, so `tell` draws the noise again. Where `ask` and `tell`
are compiled together, that happens only once.

The mean may lie outside the bounds. Rows are mirrored inside, so the strategy searches the
landscape that mirroring makes of the box, which has no walls.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.core import bounds
from evojax_lab.core.algebra import dot, in_units
from evojax_lab.core.bounds import Bounds
from evojax_lab.strategies.operators import mirroring, told
from evojax_lab.strategies.operators.told import Samples

T = TypeVar("T")


def with_new_noise(state: Any) -> Any:
    """Return a state with a new `noise_key`, for the next generation."""
    key, noise_key = jax.random.split(state.key)
    return state._replace(key=key, noise_key=noise_key)


class Noise(NamedTuple):
    """A generation's standard normal noise `z`, and the fitness `[pop]` that it led to."""

    z: Array
    fitness: Array
    # If so, a mirrored pair shares one row of `z`, which halves the passes over memory.
    is_paired: bool

    def weighted_sum(self, weights: Array) -> Array:
        """Return `sum_i weights_i z_i` over the members."""
        if not self.is_paired:
            return dot(weights, self.z)
        plus, minus = mirroring.pairs(weights)
        return dot(mirroring.aligned(plus - minus, self.z), self.z)

    def weighted_spread(self, weights: Array) -> Array:
        """Return `sum_i weights_i (z_i^2 - 1)` over the members."""
        if not self.is_paired:
            # The last of an odd population is the mean, and no sample of the noise.
            return dot(weights * jnp.any(self.z != 0, axis=1), self.z**2 - 1)
        plus, minus = mirroring.pairs(weights)
        return dot(mirroring.aligned(plus + minus, self.z), self.z**2 - 1)


def _unchanged(z: Array) -> Array:
    return z


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The rows `mean + sigma * shape(z)` of one generation.

    Attributes:
        noise: gives `z` `[pop, dim]`. It is called where it is needed, so `z` need not be stored.
        is_mirrored: whether `z` comes in pairs, as `mirroring.normal` draws it.
        shape, unshape: from `z` to steps that have the strategy's correlations, and back.
    """

    mean: Array
    sigma: Array
    box: Bounds | None
    noise: Callable[[], Array]
    is_mirrored: bool = False
    shape: Callable[[Array], Array] = _unchanged
    unshape: Callable[[Array], Array] = _unchanged

    def population(self) -> Array:
        """Return the rows for `ask`."""
        return bounds.inside(self.drawn(self.noise()), self.box)

    def drawn(self, z: Array) -> Array:
        """Return the rows for the noise `z`, before they are mirrored into the box."""
        return self.mean + self.sigma * self.shape(z)

    def samples(
        self, population: Array, fitness: Array, late_noise: Array | None, as_asked: bool
    ) -> Samples:
        """Return told rows with their exact noise, which rounding can lose from a row itself.

        Args:
            population, fitness: what `tell` got.
            late_noise: `Scores.noise`, if rows come from earlier generations.
            as_asked: whether the rows are known to be those of `ask`, in their order. If not, they
                are compared with those, and any that are foreign are drawn in.
        """
        if as_asked:
            z = self.noise()
            return Samples(population if self.box is None else self.drawn(z), z, fitness)
        around = self.mean, self.sigma, self.box, self.unshape
        if late_noise is not None:
            z = late_noise.astype(self.mean.dtype)
            again = Samples(self.drawn(jnp.nan_to_num(z)), z, fitness)
            return told.late(again, population, *around)
        z = self.noise()
        own = Samples(self.drawn(z), z, fitness, is_own=jnp.ones(len(z), bool))
        is_unchanged = jnp.all(population == bounds.inside(own.x, self.box))
        return lax.cond(is_unchanged, lambda: own, lambda: told.samples(own, population, *around))

    def estimate(
        self, estimator: Callable[[Noise], T], population: Array, fitness: Array, as_asked: bool
    ) -> T:
        """Return `estimator(noise)` for told rows, in as few passes over them as can be.

        It is for a Gaussian without a `shape`. The arguments are those of `samples`.
        """

        def from_own_rows() -> T:
            x = population if self.box is None else self.drawn(self.noise())
            if self.is_mirrored:
                return estimator(Noise(mirroring.noise(x, self.mean, self.sigma), fitness, True))
            return estimator(Noise(in_units(x - self.mean, self.sigma), fitness, False))

        def from_any_rows() -> T:
            x = self.drawn(self.noise())
            own = Samples(x, (x - self.mean) / self.sigma, fitness)
            found = told.samples(own, population, self.mean, self.sigma, self.box)
            return estimator(Noise(found.z, found.fitness, False))

        if as_asked:
            return from_own_rows()
        return lax.cond(jnp.all(population == self.population()), from_own_rows, from_any_rows)
