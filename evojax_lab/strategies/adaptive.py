"""Evolution strategies that learn the scale of their noise, and perhaps its shape."""

import abc
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.accel import rows
from evojax_lab.core import bounds, checks, random
from evojax_lab.core.bounds import Box
from evojax_lab.core.node import Default
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies.es import ES
from evojax_lab.strategies.operators import told
from evojax_lab.strategies.operators.sigma import Limits
from evojax_lab.strategies.operators.told import Samples


class AdaptiveState(NamedTuple):
    key: Array
    noise_key: Array  # of the last `ask`
    mean: Array  # [dim]
    sigma: Array  # [dim]
    limits: Limits
    model: Any  # what else the strategy learns
    box: Box | None


class AdaptiveES(ES):
    """Draws `mean + sigma * y`, where `y` is standard normal noise `z` in the model's shape."""

    pop_size: int | None = None
    sigma: float | Array = Default(0.5)

    def __post_init__(self) -> None:
        if self.pop_size is not None:
            self._set(pop_size=checks.count("pop_size", self.pop_size, minimum=2))
        self._set(sigma=checks.scales("sigma", self.sigma))

    def init(self, key: Array, space: Space) -> AdaptiveState:
        key, model_key = jax.random.split(key)
        sigma, limits = Limits.of(self, space)
        model = self._model(model_key, space)
        return AdaptiveState(key, key, space.x0, sigma, limits, model, space.bounds)

    def ask(self, state: AdaptiveState) -> tuple[Array, AdaptiveState]:
        state = self._refreshed(state)
        key, noise_key = jax.random.split(state.key)
        state = state._replace(key=key, noise_key=noise_key)
        return bounds.inside(self._drawn(state, self._noise(state)), state.box), state

    def tell(self, state: AdaptiveState, population: Array, scores: Scores) -> AdaptiveState:
        state, fitness = self._weighed(state, scores)
        unshape = partial(self._unshaped, state.model)
        if scores.noise is not None:
            z = scores.noise.astype(state.mean.dtype)
            again = Samples(self._drawn(state, jnp.nan_to_num(z)), z, fitness)
            found = told.late(again, population, state.mean, state.sigma, state.box, unshape)
            return self._update(state, found)
        z = self._noise(state)
        drawn = Samples(self._drawn(state, z), z, fitness, jnp.ones(len(z), bool))
        samples = lax.cond(
            jnp.all(population == bounds.inside(drawn.x, state.box)),
            lambda: drawn,
            lambda: told.samples(drawn, population, state.mean, state.sigma, state.box, unshape),
        )
        return self._update(state, samples)

    def tell_as_asked(self, state: Any, population: Array, scores: Scores) -> AdaptiveState:
        state, fitness = self._weighed(state, scores)
        z = self._noise(state)
        x = population if state.box is None else self._drawn(state, z)
        return self._update(state, Samples(x, z, fitness))

    def asked_noise(self, state: AdaptiveState) -> Array:
        return self._noise(state)

    def converged(self, state: AdaptiveState) -> Array:
        return state.limits.has_collapsed(state.sigma, state.mean)

    @abc.abstractmethod
    def _update(self, state: AdaptiveState, samples: Samples) -> AdaptiveState:
        """Return the state that has learnt from a generation."""

    def _weighed(self, state: AdaptiveState, scores: Scores) -> tuple[AdaptiveState, Array]:
        """Return the state that has learnt from the constraints, and the fitness to rank by."""
        return state, scores.fitness

    def _members(self, dim: int) -> int:
        return self.pop_size or 4 + int(3 * math.log(dim))

    def _model(self, key: Array, space: Space) -> Any:
        return None

    def _noise(self, state: AdaptiveState) -> Array:
        """Return the `z` `[pop, dim]` of the last `ask`.

        Near the optimum, rounding has lost it from the population. Where `ask` and `tell` are
        compiled together, it is drawn only once.
        """
        dim = len(state.mean)
        shape = self._members(dim), dim
        return self._placed(random.normal(state.noise_key, shape, state.mean.dtype))

    def _placed(self, z: Array) -> Array:
        return rows.spread(z)

    def _refreshed(self, state: AdaptiveState) -> AdaptiveState:
        return state

    def _drawn(self, state: AdaptiveState, z: Array) -> Array:
        """Return the rows for the noise `z`, before they are mirrored into the box."""
        return state.mean + state.sigma * self._shaped(state.model, z)

    def _shaped(self, model: Any, z: Array) -> Array:
        return z

    def _unshaped(self, model: Any, y: Array) -> Array:
        return y


def moved(state: AdaptiveState, mean: Array, sigma: Array, model: Any = None) -> AdaptiveState:
    """Return the state with a new distribution, its sigma held within the limits."""
    return state._replace(mean=mean, sigma=state.limits.apply(sigma, mean), model=model)


def expected_norm(dim: Any) -> Any:
    """Return the mean length of a standard normal vector."""
    return dim**0.5 * (1 - 1 / (4 * dim) + 1 / (21 * dim**2))


def path_rates(dim: int, mu_eff: float) -> tuple[float, float, float]:
    """Return `c_sigma`, `c_c` and `c_1` (Hansen 2016, equations 55 to 57)."""
    return (
        (mu_eff + 2) / (dim + mu_eff + 5),
        (4 + mu_eff / dim) / (dim + 4 + 2 * mu_eff / dim),
        2 / ((dim + 1.3) ** 2 + mu_eff),
    )


def accumulate(path: Array, rate: float, step: Array) -> Array:
    """Fade an evolution path and add a step. If steps are standard normal, so is the path."""
    return (1 - rate) * path + math.sqrt(rate * (2 - rate)) * step
