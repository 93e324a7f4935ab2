"""OpenAI's evolution strategy (Salimans et al. 2017, arXiv 1703.03864)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from evojax_lab.core import checks, random
from evojax_lab.core.node import static
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, Strategy
from evojax_lab.strategies import operators
from evojax_lab.strategies.operators import sigma as step_size

_SHAPINGS = {
    "centered_ranks": operators.centered_ranks,
    "standardized": operators.standardized,
    "raw": operators.raw,
}


class OpenESState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array
    optimizer_state: optax.OptState


class OpenES(Strategy):
    """Estimates the gradient of the fitness smoothed by Gaussian noise, and follows it.

    Attributes:
        pop_size: members in a generation.
        sigma: the scale of the noise; a number, or one for each parameter.
        sigma_decay, sigma_min: sigma's factor in each generation, and where it stops.
        mirrored: whether members come in pairs, `mean + noise` and `mean - noise`. The last
            member of an odd population is then the mean itself.
        shaping: `"centered_ranks"`, `"standardized"`, `"raw"`, or a function like them.
        optimizer: a function of the learning rate, such as `optax.sgd`. A finished optimiser, such
            as one with a schedule, works too; it brings its own rate, and compiles anew.
        learning_rate: passed to `optimizer`.
        weight_decay: the coefficient of an L2 penalty on the mean, added to the gradient.
    """

    pop_size: int = 128
    sigma: float | Array = 0.2
    sigma_decay: float = 1.0
    sigma_min: float = 0.0
    mirrored: bool = True
    shaping: str | Callable[[Array], Array] = "centered_ranks"
    optimizer: Any = static(default=optax.adam)
    learning_rate: float = 0.05
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._set(
            pop_size=checks.count("pop_size", self.pop_size, minimum=2),
            learning_rate=checks.real("learning_rate", self.learning_rate, above=0),
            weight_decay=checks.real("weight_decay", self.weight_decay, minimum=0),
            **step_size.checked_schedule(self),
        )
        checks.lookup("shaping", self.shaping, _SHAPINGS)
        if not callable(self.optimizer):
            if not isinstance(self.optimizer, optax.GradientTransformation):
                raise ValueError(
                    f"optimizer must come from optax, as optax.adam does; got {self.optimizer!r}."
                )
            if self.learning_rate != OpenES.learning_rate:
                raise ValueError(
                    f"learning_rate={self.learning_rate} would be ignored, as the optimizer has "
                    "its own. Leave it out, or pass the bare function, such as optax.adam."
                )

    def init(self, key: Array, space: Space) -> OpenESState:
        sigma = step_size.initial(self.sigma, space)
        return OpenESState(key, space.x0, sigma, self._optimizer().init(space.x0))

    def ask(self, state: OpenESState) -> tuple[Array, OpenESState]:
        key, noise_key = jax.random.split(state.key)
        draw = random.mirrored_normal if self.mirrored else random.normal
        noise = draw(noise_key, (self.pop_size, len(state.mean)), state.mean.dtype)
        return state.mean + state.sigma * noise, state._replace(key=key)

    def tell(self, state: OpenESState, population: Array, scores: Scores) -> OpenESState:
        """Step the mean along the fitness-weighted noise (algorithm 1)."""
        weights = checks.lookup("shaping", self.shaping, _SHAPINGS)(scores.fitness)
        weights = weights.astype(population.dtype) / self.pop_size
        if self.mirrored:  # One term for each pair, which halves the passes over memory.
            (up, down), (high, low) = random.pairs(population), random.pairs(weights)
            noise, weights = (up - down) / (2 * state.sigma), high - low
        else:
            noise = (population - state.mean) / state.sigma
        gradient = jnp.matmul(weights, noise, precision="highest") / state.sigma
        # Optimisers square the gradient, which huge raw fitness would overflow.
        limit = jnp.finfo(gradient.dtype).max ** 0.5 / 1024
        gradient = jnp.clip(jnp.nan_to_num(gradient), -limit, limit)

        descent = self.weight_decay * state.mean - gradient
        updates, optimizer_state = self._optimizer().update(
            descent, state.optimizer_state, state.mean
        )
        sigma = step_size.decayed(self, state.sigma)
        return OpenESState(state.key, state.mean + updates, sigma, optimizer_state)

    def recommend(self, state: OpenESState) -> Array:
        return state.mean

    def metrics(self, state: OpenESState) -> dict[str, Array]:
        return {"sigma": state.sigma.mean()}

    def _optimizer(self) -> optax.GradientTransformation:
        return self.optimizer(self.learning_rate) if callable(self.optimizer) else self.optimizer
