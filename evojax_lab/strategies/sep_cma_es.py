"""Separable CMA-ES (Ros and Hansen 2008)."""

import jax.numpy as jnp
from jax import Array

from evojax_lab.core.algebra import dot
from evojax_lab.strategies.cma import CMA, Model, Rates, Update


class SepCMAES(CMA):
    """CMA-ES with a diagonal covariance, which is learnt `(dim + 2) / 3` times as fast.

    Attributes:
        pop_size: members in a generation; by default `4 + floor(3 ln dim)`.
        sigma: the first scale of the noise; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.
        active: whether the worst members shrink the variance along their steps.
        step_size: how sigma adapts: `"cumulative"`, or `"two_point"`, which reacts faster in many
            dimensions. `"auto"` takes that from 300 on.

    >>> strategy = el.SepCMAES(sigma=[1, 10, 100])
    >>> population, state = strategy.ask(strategy.init(jax.random.key(0), [0, 0, 0]))
    >>> population.shape
    (7, 3)
    """

    def _rates(self, dim: int, members: int) -> Rates:
        return Rates.of(dim, members, active=self.active, speedup=(dim + 2) / 3)

    def _adapt(self, model: Model, update: Update) -> tuple[Array, Model]:
        variance = update.decay + dot(update.weights, update.z**2) + update.c_1 * model.p_c**2
        stretch = jnp.sqrt(jnp.maximum(variance, jnp.finfo(variance.dtype).eps))
        return stretch, model.with_paths(lambda path: path / stretch)
