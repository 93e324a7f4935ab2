"""What evolution strategies share: a mean, and Gaussian noise of scale sigma around it."""

from typing import Any

import jax
from jax import Array

from evojax_lab.core import checks, random
from evojax_lab.core.strategy import Strategy
from evojax_lab.strategies.operators import mirroring
from evojax_lab.strategies.operators import sigma as step_size


class ES(Strategy):
    """Its state has a `key`, a `mean` `[dim]` and a `sigma`."""

    def recommend(self, state: Any) -> Array:
        return state.mean

    def metrics(self, state: Any) -> dict[str, Array]:
        return {"sigma": state.sigma.mean()}


class ScheduledES(ES):
    """An ES whose sigma follows a schedule.

    Attributes:
        pop_size: members in a generation.
        sigma: the scale of the noise; a number, or one for each parameter.
        sigma_decay, sigma_min: sigma's factor in each generation, and where it stops.
    """

    pop_size: int = 128
    sigma: float | Array = 0.2
    sigma_decay: float = 1.0
    sigma_min: float = 0.0

    def __post_init__(self) -> None:
        self._set(
            pop_size=checks.count("pop_size", self.pop_size, minimum=2),
            **step_size.checked_schedule(self),
        )

    @property
    def _is_mirrored(self) -> bool:
        return False

    def ask(self, state: Any) -> tuple[Array, Any]:
        key, noise_key = jax.random.split(state.key)
        draw: Any = mirroring.normal if self._is_mirrored else random.normal
        noise = draw(noise_key, (self.pop_size, len(state.mean)), state.mean.dtype)
        return state.mean + state.sigma * noise, state._replace(key=key)
