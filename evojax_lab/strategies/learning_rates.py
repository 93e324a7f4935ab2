"""Learning-rate adaptation for CMA-ES (Nomura, Akimoto and Ono 2023).

Under noise, or among many local minima, one generation's update is mostly chance. The mean and the
covariance each take only a share of their update, which is the learning rate. That share falls
while successive updates disagree, and rises while they agree. So a small population averages over
generations as a large one does over its members.

The paper compares updates in coordinates where the covariance is the identity. Here those are the
coordinates of the noise `z`, in which `cma.py` gives the updates anyway.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from evojax_lab.strategies.adaptive import AdaptiveState

# The paper's constants
_ALPHA = 1.4  # A rate settles where the signal-to-noise ratio is this many times the rate.
_BETA_MEAN = 0.1  # the weight of the latest update in the moving averages
_BETA_COVARIANCE = 0.03
_GAMMA = 0.1  # A rate changes more slowly as it gets smaller, by this factor.


class Rate(NamedTuple):
    """A learning rate, and the moving averages of the updates that it applies to."""

    eta: Array
    average: Array  # of the updates, flat
    average_square: Array  # of their lengths

    @classmethod
    def begin(cls, like: Array) -> "Rate":
        return cls(jnp.ones((), like.dtype), jnp.zeros_like(like), jnp.zeros((), like.dtype))

    def updated(self, update: Array, beta: float) -> "Rate":
        average = (1 - beta) * self.average + beta * update
        average_square = (1 - beta) * self.average_square + beta * jnp.sum(update**2)

        # Updates of pure chance leave some length in their average too, which is no signal.
        square_of_average = jnp.sum(average**2)
        signal = square_of_average - beta / (2 - beta) * average_square
        noise = jnp.maximum(average_square - square_of_average, jnp.finfo(update.dtype).tiny)

        excess = jnp.clip(signal / noise / (_ALPHA * self.eta) - 1, -1, 1)
        eta = self.eta * jnp.exp(jnp.minimum(_GAMMA * self.eta, beta) * excess)
        return Rate(jnp.minimum(eta, 1), average, average_square)


class LearningRates(NamedTuple):
    mean: Rate
    covariance: Rate

    @classmethod
    def begin(cls, mean: Array, covariance: Array) -> "LearningRates":
        """Start both at 1. `covariance` is flat: a whole matrix, or its diagonal."""
        return cls(Rate.begin(mean), Rate.begin(covariance))


def metrics(state: AdaptiveState) -> dict[str, Array]:
    """Return the two rates for the history, if they are adapted."""
    rates = state.model.learning_rates
    if rates is None:
        return {}
    return {"learning_rate": rates.mean.eta, "covariance_learning_rate": rates.covariance.eta}


def slowed(
    old: AdaptiveState,
    new: AdaptiveState,
    covariances: tuple[Array, Array],
    shift: Array,
    growth: Array,
) -> tuple[AdaptiveState, Array]:
    """Return the state and the covariance after only a share of a generation's update.

    Args:
        old, new: the state before the whole update, and after it.
        covariances: the covariance of `z` before and after it, flat, and without sigma's change.
        shift: the mean's step `[dim]`, in the coordinates of `z`.
        growth: the factor by which sigma has changed.
    """
    old_rates = old.model.learning_rates
    old_covariance, new_covariance = covariances
    change = growth**2 * new_covariance - old_covariance
    rates = LearningRates(
        old_rates.mean.updated(shift, _BETA_MEAN),
        old_rates.covariance.updated(change, _BETA_COVARIANCE),
    )
    mean = old.mean + rates.mean.eta * (new.mean - old.mean)
    covariance = old_covariance + rates.covariance.eta * change

    # Sigma takes its own part of the change back, so that the covariance stays near the identity.
    variance_growth = 1 + rates.covariance.eta * (growth**2 - 1)
    sigma = old.sigma * jnp.sqrt(variance_growth)
    covariance = covariance / variance_growth

    # The best sigma is inversely proportional to the mean's learning rate.
    sigma = sigma * (old_rates.mean.eta / rates.mean.eta)

    model = new.model._replace(learning_rates=rates)
    return new._replace(mean=mean, sigma=sigma, model=model), covariance
