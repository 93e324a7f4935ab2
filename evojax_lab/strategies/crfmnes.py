"""Cost-reduction fast moving NES (Nomura and Ono 2022, arXiv 2201.11422)."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from scipy.special import lambertw

from evojax_lab.core import random
from evojax_lab.core.algebra import dot
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies import adaptive
from evojax_lab.strategies.adaptive import AdaptiveES, AdaptiveState, accumulate
from evojax_lab.strategies.gaussian import Gaussian, with_new_noise
from evojax_lab.strategies.operators import mirroring, narrowing
from evojax_lab.strategies.operators.ranks import by_rank, log_weights


class Model(NamedTuple):
    """`C = S (I + v v^T) S`. The state's sigma, the diagonal of `S`, is the paper's `sigma D`."""

    v: Array  # [dim]
    p_sigma: Array  # [dim]
    p_c: Array  # [dim], the paper's over D


class CRFMNES(AdaptiveES):
    """Learns a sigma for each parameter and one long axis, in time and memory linear in `dim`.

    Attributes:
        pop_size: members in a generation, in mirrored pairs; by default `4 + floor(3 ln dim)`,
            rounded up to even. The last of an odd population is the mean.
        sigma: the first scale of the noise; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.

    >>> strategy = el.CRFMNES(sigma=0.3)
    >>> population, state = strategy.ask(strategy.init(jax.random.key(0), [0, 0, 0]))
    >>> population.shape
    (8, 3)
    """

    def init(self, key: Array, space: Space) -> AdaptiveState:
        x0 = space.x0
        v = random.normal(jax.random.split(key)[1], x0.shape, x0.dtype) / math.sqrt(len(x0))
        model = Model(v, jnp.zeros_like(x0), jnp.zeros_like(x0))
        state = adaptive.first_state(self, key, space, model)
        return state._replace(sigma=state.sigma * narrowing.for_many_parameters(self, space))

    def ask(self, state: AdaptiveState) -> tuple[Array, AdaptiveState]:
        state = with_new_noise(state)
        return self._gaussian(state).population(), state

    def tell(self, state: AdaptiveState, population: Array, scores: Scores) -> AdaptiveState:
        return self._learn(state, population, scores, as_asked=False)

    def tell_as_asked(
        self, state: AdaptiveState, population: Array, scores: Scores
    ) -> AdaptiveState:
        return self._learn(state, population, scores, as_asked=True)

    def _learn(
        self, state: AdaptiveState, population: Array, scores: Scores, as_asked: bool
    ) -> AdaptiveState:
        gaussian = self._gaussian(state)
        _, z, fitness, _ = gaussian.samples(population, scores.fitness, scores.noise, as_asked)
        v, p_sigma, p_c = state.model
        members, dim = z.shape
        feasible = jnp.isfinite(fitness).sum().astype(z.dtype)
        mu_eff = float(1 / (log_weights(members) ** 2).sum())
        c_sigma, c_c, c_1 = adaptive.path_rates(dim, mu_eff)
        ranked = by_rank(fitness, log_weights(members), z.dtype)
        p_sigma = accumulate(p_sigma, c_sigma, mu_eff**0.5 * dot(ranked - 1 / members, z))
        length = jnp.linalg.norm(p_sigma) / adaptive.expected_norm(dim)

        # While the search is moving, the far ones among the good members count for more.
        squares = jnp.sum(z**2, axis=1)
        alpha = _h_inverse(dim) * min(1, math.sqrt(members / dim)) * jnp.sqrt(feasible / members)
        far = jax.nn.softmax(jnp.log(jnp.maximum(ranked, 0)) + alpha * jnp.sqrt(squares))
        weights = jnp.where(length >= 1, far, ranked) - 1 / members
        eta_stagnating = jnp.tanh((0.024 * feasible + 0.7 * dim + 20) / (dim + 12))
        eta_converging = 2 * jnp.tanh((0.025 * feasible + 0.75 * dim + 10) / (dim + 4))
        eta_sigma = jnp.select([length >= 1, length >= 0.1], [1, eta_stagnating], eta_converging)
        eta_b = jnp.tanh((jnp.minimum(0.02 * feasible, 3 * math.log(dim)) + 5) / (0.23 * dim + 25))
        eta_path = c_1 * max(dim - 5, 0) / 6 * feasible / members

        y = gaussian.shape(z)
        step = dot(weights, y)
        p_c = accumulate(p_c, c_c, mu_eff**0.5 * step)
        dv, dd = _natural_gradient(v, [(eta_b * weights, y), (eta_path[None], p_c[None])])
        # Unlike the paper, no step more than doubles a scale: on a long slope they would blow up.
        # And v stays short enough for `1 + |v|^2` to tell its two terms apart.
        dv = jnp.nan_to_num(dv)
        dd = jnp.nan_to_num(dd)
        eps = jnp.finfo(z.dtype).eps
        new_v = _shortened(v + _shortened(dv, 1 + jnp.linalg.norm(v)), eps**-0.5)
        stretch = jnp.clip(1 + dd, 0.5, 2)
        # The shape keeps its determinant, which leaves the volume to sigma's own gradient.
        growth = jnp.log1p(dot(new_v, new_v)) - jnp.log1p(dot(v, v))
        stretch /= jnp.exp(jnp.log(stretch).mean() + growth / (2 * dim))
        scale = jnp.exp(eta_sigma / 2 * dot(weights, squares - dim) / dim)
        p_c = _shortened(p_c / stretch, 1 / eps)
        mean = state.mean + state.sigma * step
        sigma = state.sigma * stretch * scale
        return adaptive.moved(state, mean, sigma, Model(new_v, p_sigma, p_c))

    def _gaussian(self, state: AdaptiveState) -> Gaussian:
        dim = len(state.mean)
        members = self.pop_size or (adaptive.num_members(None, dim) + 1) // 2 * 2
        v = state.model.v
        root = jnp.sqrt(1 + dot(v, v))
        return Gaussian(
            state.mean,
            state.sigma,
            state.box,
            noise=lambda: mirroring.normal(state.noise_key, (members, dim), state.mean.dtype),
            is_mirrored=True,
            shape=lambda z: z + jnp.outer(dot(z, v) / (1 + root), v),
            unshape=lambda y: y - jnp.outer(dot(y, v) / (root * (1 + root)), v),
        )

    def asked_noise(self, state: AdaptiveState) -> Array:
        return self._gaussian(state).noise()


def _natural_gradient(v: Array, steps: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """Return the weighted natural gradients of `v` and of `log D` at `steps`, each `(weights, y)`.

    These are the five steps of Akimoto et al. 2014. After the first they are linear, so the sum
    over members comes first, and the rest works on vectors.
    """
    norm2 = dot(v, v)
    gamma = 1 + norm2
    unit = v / jnp.sqrt(norm2)
    unit2 = unit**2
    s = jnp.zeros_like(v)
    t = jnp.zeros_like(v)
    for weights, y in steps:
        along = dot(y, unit)
        total = weights.sum()
        moment = dot(weights * along, y)
        s += dot(weights, y**2) - norm2 / gamma * moment * unit - total
        t += moment - unit * (dot(weights, along**2) + gamma * total) / 2

    alpha = jnp.sqrt(norm2**2 + (2 * gamma - jnp.sqrt(gamma)) / unit2.max()) / (2 + norm2)
    alpha = jnp.minimum(alpha, 1)
    b = 2 * alpha**2 - (1 - alpha**2) * norm2**2 / gamma
    h = 2 - (b + 2 * alpha**2) * unit2
    s -= alpha / gamma * ((2 + norm2) * unit * t - norm2 * dot(unit, t) * unit2)
    s = (s - b * dot(s, unit2 / h) / (1 + b * dot(unit2, unit2 / h)) * unit2) / h
    t -= alpha * ((2 + norm2) * unit * s - dot(s, unit2) * unit)
    return t / jnp.sqrt(norm2), s


def _shortened(x: Array, limit: Any) -> Array:
    return x * jnp.minimum(1, limit / jnp.linalg.norm(x))


def _h_inverse(dim: int) -> float:
    """Return the `a` for which `(1 + a^2) exp(a^2 / 2) = 0.24 (10 + dim)`."""
    return math.sqrt(2 * lambertw(0.12 * (10 + dim) * math.exp(0.5)).real - 1)
