"""What evolution strategies share: a mean, and Gaussian noise of scale sigma around it."""

from typing import Any

import jax
from jax import Array

from evojax_lab.core import bounds, checks, random
from evojax_lab.core.node import Default, DefaultSize
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Strategy
from evojax_lab.strategies.operators import mirroring
from evojax_lab.strategies.operators import sigma as step_size


class ES(Strategy):
    """Its state has a `key`, a `sigma`, a `box`, and a `mean` `[dim]` that may lie outside it.

    It searches the landscape that mirroring makes of the box, which has no walls.
    """

    def recommend(self, state: Any) -> Array:
        return bounds.inside(state.mean, state.box)

    def metrics(self, state: Any) -> dict[str, Array]:
        return {"sigma": state.sigma.mean()}


class ScheduledES(ES):
    """An ES whose sigma follows a schedule.

    Attributes:
        pop_size: members in a generation.
        sigma: the scale of the noise; a number, one for each parameter, or a pytree.
            By default it follows the range of each that has bounds.
        sigma_decay, sigma_min: sigma's factor in each generation, and where it stops.
    """

    pop_size: int = DefaultSize(128)
    sigma: float | Array = Default(0.2)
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
        state = state._replace(key=key, noise_key=noise_key)
        return self._asked(state), state

    def metrics(self, state: Any) -> dict[str, Array]:
        return {"sigma": step_size.average(state.sigma, state.scale)}

    def _start(self, key: Array, space: Space) -> dict[str, Any]:
        """Return the fields that every such state has. `scale` is the unit of `sigma`."""
        return {
            "key": key,
            "noise_key": key,
            "mean": space.x0,
            "sigma": step_size.initial(self.sigma, space),
            "scale": step_size.fixed_scale(self, space),
            "box": space.bounds,
        }

    def _sigma(self, state: Any) -> Array:
        return state.sigma * state.scale

    def _asked(self, state: Any) -> Array:
        """Return the rows of the last `ask`."""
        return bounds.inside(self._drawn(state), state.box)

    def _drawn(self, state: Any) -> Array:
        """Return them as they were before they were mirrored into the box."""
        draw: Any = mirroring.normal if self._is_mirrored else random.normal
        noise = draw(state.noise_key, (self.pop_size, len(state.mean)), state.mean.dtype)
        return state.mean + self._sigma(state) * noise
