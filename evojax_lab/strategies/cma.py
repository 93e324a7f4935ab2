"""Covariance matrix adaptation, whatever the matrix's form.

Equations are those of Hansen's tutorial (2016, arXiv 1604.00772). With C = A A^T, all of them are
written in the coordinates of the noise `z`, where a step `y = A z` is `z` and C is the identity.
So nothing is inverted, and no sum mixes the scales of an ill-conditioned C.
"""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks, constraints
from evojax_lab.core.algebra import dot
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, Traits
from evojax_lab.strategies import adaptive, two_point
from evojax_lab.strategies.adaptive import AdaptiveES, AdaptiveState, accumulate
from evojax_lab.strategies.lagrangian import Lagrangian
from evojax_lab.strategies.margin import Margin
from evojax_lab.strategies.operators.ranks import by_rank
from evojax_lab.strategies.operators.told import Samples
from evojax_lab.strategies.two_point import TwoPoint


class Rates(NamedTuple):
    """The constants of table 1."""

    weights: np.ndarray  # [2, pop]: the positive ones and the negative ones, by rank
    c_sigma: float
    d_sigma: float
    c_c: float
    c_1: float
    c_mu: float

    @classmethod
    def of(cls, dim: int, members: int, *, active: bool, speedup: float = 1.0) -> "Rates":
        raw = math.log((members + 1) / 2) - np.log(np.arange(1, members + 1))  # (49)
        good, bad = np.maximum(raw, 0), np.maximum(-raw, 0)
        good, bad = good / good.sum(), bad / bad.sum()
        mu_eff, mu_eff_bad = float(1 / (good @ good)), float(1 / (bad @ bad))
        c_sigma, c_c, c_1 = adaptive.path_rates(dim, mu_eff)
        d_sigma = 1 + 2 * max(0, math.sqrt((mu_eff - 1) / (dim + 1)) - 1) + c_sigma  # (55)
        c_mu = 2 * (1 / 4 + mu_eff + 1 / mu_eff - 2) / ((dim + 2) ** 2 + mu_eff)  # (58)
        c_1, c_mu = speedup * c_1, min(1 - speedup * c_1, speedup * c_mu)
        alpha = min(  # (50) to (52)
            1 + c_1 / c_mu, 1 + 2 * mu_eff_bad / (mu_eff + 2), (1 - c_1 - c_mu) / (dim * c_mu)
        )
        return cls(np.stack([good, -alpha * active * bad]), c_sigma, d_sigma, c_c, c_1, c_mu)


class Model(NamedTuple):
    generation: Array
    p_sigma: Array  # [dim]
    p_c: Array  # [dim]
    covariance: Any
    two_point: TwoPoint | None = None
    lagrangian: Lagrangian | None = None
    margin: Margin | None = None

    def with_paths(self, convert: Callable[[Array], Array]) -> "Model":
        """Return the model with its directions `[dim]` in new coordinates of the noise."""
        pair = self.two_point and self.two_point._replace(shift=convert(self.two_point.shift))
        return self._replace(p_c=convert(self.p_c), two_point=pair)


class Update(NamedTuple):
    """`C <- decay C + sum_i weights_i z_i z_i^T + c_1 p_c p_c^T`."""

    decay: Array
    weights: Array  # [pop]
    z: Array  # [pop, dim]
    c_1: float


class CMA(AdaptiveES):
    """A subclass holds the covariance, and applies each generation's `Update` to it."""

    active: bool = True
    step_size: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.one_of("step_size", self.step_size, ("auto", "cumulative", "two_point"))
        if self.step_size == "two_point" and self._members(1) < two_point.MIN_POP_SIZE:
            raise ValueError(
                f"step_size='two_point' needs a pop_size of at least {two_point.MIN_POP_SIZE}, got "
                f"{self.pop_size}. Raise it, or use 'cumulative'."
            )

    def traits(self) -> Traits:
        return Traits(handles_constraints=True)

    def converged(self, state: AdaptiveState) -> Array:
        if (margin := state.model.margin) is None:
            return super().converged(state)
        dim = len(state.mean)
        return margin.since_change >= 10 + 30 * dim / self._members(dim)

    def _weighed(self, state: AdaptiveState, scores: Scores) -> tuple[AdaptiveState, Array]:
        (*_, lagrangian, margin), fitness = state.model, constraints.ordered(scores)
        if margin is not None:
            sigma = jnp.where(margin.is_held, 0, state.sigma)
            has_collapsed = state.limits.has_collapsed(sigma, state.mean) & ~margin.is_held.all()
            margin = margin.observe(fitness.max(), has_collapsed)
        if lagrangian is not None and scores.constraints is not None:
            constraints.require_count(self, scores, len(lagrangian.penalty))
            lagrangian, fitness = lagrangian.weighed(scores, len(state.mean))
        model = state.model._replace(lagrangian=lagrangian, margin=margin)
        return state._replace(model=model), fitness

    def _refreshed(self, state: AdaptiveState) -> AdaptiveState:
        if (margin := state.model.margin) is None:
            return state
        members, spreads = self._members(len(state.mean)), partial(self._spreads, state.model)
        mean, sigma = margin.kept(state.mean, state.sigma, state.box, members, spreads)
        return state._replace(mean=mean, sigma=sigma)

    def _spreads(self, model: Model, sigma: Array, partner: Array) -> Array:
        """Return the standard deviation `[dim]` of each parameter minus its `partner`."""
        return jnp.hypot(sigma, sigma[partner])

    def _update(self, state: AdaptiveState, samples: Samples) -> AdaptiveState:
        x, z, fitness, is_own = samples
        members, dim = z.shape
        rates, model = self._rates(dim, members), state.model
        _, c_sigma, d_sigma, c_c, c_1, c_mu = rates
        good, bad = by_rank(fitness, rates.weights, z.dtype)
        # If most members failed, they tie for good places, and would draw the search to them.
        # Their weight stays with the old C, which the few others could not span.
        lost = jnp.where(jnp.isfinite(fitness), 0, good)
        good, lost = good - lost, lost.sum()
        mean = state.mean + dot(good / (1 - lost), x - state.mean)  # (42)

        # This is sqrt(mu_eff) <z>, for the weights as ties have left them.
        step = dot(good, z) / jnp.linalg.norm(good)
        p_sigma = accumulate(model.p_sigma, c_sigma, step)  # (43)
        length = jnp.linalg.norm(p_sigma) / adaptive.expected_norm(dim)
        felt = length
        if model.margin is not None:  # Steps within a cell would drown the others (Hansen 2011).
            counts = ~model.margin.is_settled(state.mean, state.sigma, state.box)
            count = jnp.maximum(counts.sum(), 1).astype(z.dtype)
            felt = jnp.linalg.norm(p_sigma * counts) / adaptive.expected_norm(count)
        change, pair = jnp.minimum(c_sigma / d_sigma * (felt - 1), 1), model.two_point  # (44)
        if pair is not None:
            pair, change = pair.updated(step, samples, otherwise=change)
        sigma = state.sigma * jnp.exp(change)

        generation = model.generation + 1
        warm_up = 1 - (1 - c_sigma) ** (2 * generation.astype(z.dtype))
        h_sigma = length < (1.4 + 2 / (dim + 1)) * jnp.sqrt(warm_up)
        p_c = accumulate(model.p_c, c_c, h_sigma * step)  # (45)
        decay = 1 - c_1 - c_mu * float(rates.weights.sum()) + c_mu * lost
        if is_own is not None:  # Foreign rows that are bad in one direction would collapse it.
            bad, decay = bad * is_own, decay + c_mu * jnp.sum(bad * ~is_own)
        weights = good + bad * dim / jnp.maximum(jnp.sum(z**2, axis=1), 1e-12)  # (46)
        kept = jnp.where(h_sigma, decay, decay + c_1 * c_c * (2 - c_c)).astype(z.dtype)
        update = Update(kept, c_mu * weights, z, c_1)  # (47)
        model = model._replace(generation=generation, p_sigma=p_sigma, p_c=p_c, two_point=pair)
        stretch, model = self._adapt(model, update)
        return adaptive.moved(state, mean, sigma * stretch, model)

    def _model(self, key: Array, space: Space) -> Model:
        x0, dim = space.x0, space.dim
        is_large = dim >= two_point.FROM_DIM and self._members(dim) >= two_point.MIN_POP_SIZE
        has_pair = is_large if self.step_size == "auto" else self.step_size == "two_point"
        pair = TwoPoint.begin(x0) if has_pair else None
        lagrangian = Lagrangian.begin(space.num_constraints) if space.num_constraints else None
        parts = pair, lagrangian, Margin.begin(space.variables)
        return Model(jnp.int32(0), jnp.zeros_like(x0), jnp.zeros_like(x0), None, *parts)

    def _noise(self, state: AdaptiveState) -> Array:
        z, pair = super()._noise(state), state.model.two_point
        return z if pair is None else self._placed(pair.with_pair(z))

    @abc.abstractmethod
    def _rates(self, dim: int, members: int) -> Rates: ...

    @abc.abstractmethod
    def _adapt(self, model: Model, update: Update) -> tuple[Array | float, Model]:
        """Return each sigma's factor `[dim]`, and the model in the new coordinates."""
