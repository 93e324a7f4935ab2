"""Evolution strategies that estimate a gradient and hand it to an optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.node import static
from evojax_lab.core.space import Space
from evojax_lab.strategies import operators
from evojax_lab.strategies.es import ScheduledES
from evojax_lab.strategies.operators import sigma as step_size

SHAPINGS: dict[str, Callable[[Array], Array]] = {
    "centered_ranks": operators.centered_ranks,
    "standardized": operators.standardized,
    "raw": operators.raw,
}
_OPTIMIZERS = {"adam": optax.adam, "sgd": optax.sgd, "clipup": operators.clipup}


class GradientState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array
    optimizer_state: optax.OptState


class GradientES(ScheduledES):
    """A subclass's `tell` estimates the gradient, and calls `_ascend`."""

    optimizer: Any = static(default=optax.adam)
    learning_rate: float = 0.05
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            learning_rate=checks.real("learning_rate", self.learning_rate, above=0),
            weight_decay=checks.real("weight_decay", self.weight_decay, minimum=0),
        )
        if not isinstance(self.optimizer, optax.GradientTransformation):
            self._set(optimizer=checks.lookup("optimizer", self.optimizer, _OPTIMIZERS))
        elif self.learning_rate != type(self).learning_rate:
            raise ValueError(
                f"learning_rate={self.learning_rate} would be ignored, as the optimizer has "
                "its own. Leave it out, or pass the bare function, such as optax.adam."
            )

    @property
    def _is_mirrored(self) -> bool:
        return True

    def init(self, key: Array, space: Space) -> Any:
        sigma = step_size.initial(self.sigma, space)
        return GradientState(key, space.x0, sigma, self._optimizer().init(space.x0))

    def _ascend(self, state: Any, gradient: Array) -> Any:
        """Step the mean up the `gradient` `[dim]` of fitness, and sigma along its schedule."""
        # Optimisers square the gradient, which huge raw fitness would overflow.
        limit = jnp.finfo(gradient.dtype).max ** 0.5 / 1024
        gradient = jnp.clip(jnp.nan_to_num(gradient), -limit, limit)
        descent = self.weight_decay * state.mean - gradient
        updates, optimizer_state = self._optimizer().update(
            descent, state.optimizer_state, state.mean
        )
        return state._replace(
            mean=state.mean + updates,
            sigma=step_size.decayed(self, state.sigma, jnp.ones(())),
            optimizer_state=optimizer_state,
        )

    def _optimizer(self) -> optax.GradientTransformation:
        return self.optimizer(self.learning_rate) if callable(self.optimizer) else self.optimizer
