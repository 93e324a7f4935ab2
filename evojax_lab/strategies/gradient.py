"""Evolution strategies that estimate a gradient and hand it to an optimiser."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from evojax_lab.core import checks
from evojax_lab.core.algebra import dot, in_units
from evojax_lab.core.bounds import Box
from evojax_lab.core.errors import warn
from evojax_lab.core.node import Default, static
from evojax_lab.core.space import Space, Structure
from evojax_lab.core.strategy import Scores
from evojax_lab.strategies import operators
from evojax_lab.strategies.es import ScheduledES
from evojax_lab.strategies.operators import mirroring, told
from evojax_lab.strategies.operators import sigma as step_size
from evojax_lab.strategies.operators.shaping import penalized

SHAPINGS: dict[str, Callable[[Array], Array]] = {
    "centered_ranks": operators.centered_ranks,
    "standardized": operators.standardized,
    "raw": operators.raw,
}
_OPTIMIZERS = {"adam": optax.adam, "sgd": optax.sgd, "clipup": operators.clipup}
_USUAL_SIGMAS = 1e-4, 100  # Beyond them, the default learning rate would be of no use.
_USUAL_UNITS = 1e-5, 1e5  # Beyond them, a gradient would be lost in the epsilon of Adam.


class GradientState(NamedTuple):
    key: Array
    mean: Array  # [dim]
    sigma: Array
    optimizer_state: optax.OptState
    noise_key: Array
    scale: Array
    box: Box | None
    structure: Structure
    sees_tree: "SeesTree"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class SeesTree:
    """Whether the optimiser gets a pytree like the params, or the genome."""

    is_on: bool


class GradientES(ScheduledES):
    """A subclass says how fitness weights the noise, in `_sums`."""

    optimizer: Any = static(default=optax.adam)
    learning_rate: float = Default(0.05)
    weight_decay: float = 0.0
    # As in a checkpoint of version 3: the optimiser gets a vector, and factors have few axes.
    _is_flat: bool = dataclasses.field(default=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            learning_rate=checks.real("learning_rate", self.learning_rate, above=0),
            weight_decay=checks.real("weight_decay", self.weight_decay, minimum=0),
        )
        if not isinstance(self.optimizer, optax.GradientTransformation):
            if self._rule is self.optimizer:
                self._set(optimizer=checks.lookup("optimizer", self.optimizer, _OPTIMIZERS))
        elif self.learning_rate != type(self).learning_rate:
            raise ValueError(
                f"learning_rate={self.learning_rate} would be ignored, as the optimizer has "
                "its own. Leave it out, or pass the bare function, such as optax.adam."
            )

    @property
    def _is_mirrored(self) -> bool:
        return True

    @property
    def _rule(self) -> Any:
        """The optimiser, or the function that makes it."""
        return self.optimizer

    def init(self, key: Array, space: Space) -> Any:
        return GradientState(**self._start(key, space))

    def tell(self, state: Any, population: Array, scores: Scores) -> Any:
        fitness = self._fitness(scores)
        sums = lax.cond(
            jnp.all(population == self._asked(state)),
            lambda: self._sums_as_asked(state, population, fitness),
            lambda: self._sums_as_told(state, population, fitness),
        )
        return self._update(state, sums)

    def tell_as_asked(self, state: Any, population: Array, scores: Scores) -> Any:
        return self._update(state, self._sums_as_asked(state, population, self._fitness(scores)))

    def _fitness(self, scores: Scores) -> Array:
        """Return fitness whose size can weight the noise, and not only its order."""
        is_ranked = getattr(self, "shaping", None) in ("centered_ranks", operators.centered_ranks)
        is_plain = scores.constraints is None or is_ranked
        return scores.fitness if is_plain else penalized(scores.fitness)

    def _start(self, key: Array, space: Space) -> dict[str, Any]:
        return super()._start(key, space) | self._start_optimizer(space)

    def _start_optimizer(self, space: Space) -> dict[str, Any]:
        # To the built-in optimisers the structure makes no difference, and one vector is faster.
        is_tree = not self._is_flat and self._rule not in _OPTIMIZERS.values()
        is_tree = is_tree and _takes_tree(self._optimizer(), space)
        return {
            "optimizer_state": self._optimizer().init(
                space.unflatten(space.x0) if is_tree else space.x0
            ),
            "structure": Structure(space.treedef, space.shapes),
            "sees_tree": SeesTree(is_tree),
        }

    @abc.abstractmethod
    def _sums(self, state: Any, z: Array, fitness: Array, is_paired: bool) -> Any:
        """Return the sum `[dim]` of the noise `z`, weighted by fitness.

        If `is_paired`, `z` is as `mirroring.noise` gives it, which halves the passes over memory.
        Otherwise it has a row for each member.
        """

    def _sums_as_asked(self, state: Any, population: Array, fitness: Array) -> Any:
        x = population if state.box is None else self._drawn(state)
        if self._is_mirrored:
            return self._sums(
                state, mirroring.noise(x, state.mean, self._sigma(state)), fitness, True
            )
        return self._sums(
            state, in_units(x - state.mean, state.scale) / state.sigma, fitness, False
        )

    def _sums_as_told(self, state: Any, population: Array, fitness: Array) -> Any:
        x, mean, sigma = self._drawn(state), state.mean, self._sigma(state)
        drawn = told.Samples(x, (x - mean) / sigma, fitness)
        _, z, fitness, _ = told.samples(drawn, population, mean, sigma, state.box)
        return self._sums(state, z, fitness, False)

    def _update(self, state: Any, sums: Any) -> Any:
        sigma = step_size.decayed(self, state.sigma, state.scale)
        return self._ascend(state, sums)._replace(sigma=sigma)

    def _gradient(self, state: Any, direction: Array, unit: Array) -> Array:
        """Return the gradient of fitness by `mean / unit`, for the weighted sum of the noise."""
        return direction / state.sigma * (unit / state.scale)

    def _ascend(self, state: Any, direction: Array) -> Any:
        """Have the optimiser step the mean along the weighted sum `[dim]` of the noise."""
        gradient_unit, step_unit = self._units(state)
        gradient = self._gradient(state, direction, gradient_unit)
        # Optimisers square the gradient, which huge raw fitness would overflow.
        limit = jnp.finfo(gradient.dtype).max ** 0.5 / 1024
        gradient = jnp.clip(jnp.nan_to_num(gradient), -limit, limit)
        descent = self.weight_decay * (state.mean / gradient_unit) - gradient
        mean = in_units(state.mean, step_unit)
        given = state.structure.unflatten if state.sees_tree.is_on else lambda x: x
        updates, optimizer_state = self._optimizer().update(
            given(descent), state.optimizer_state, given(mean)
        )
        if state.sees_tree.is_on:
            updates = state.structure.join(jax.tree.leaves(updates), mean.dtype)
        return state._replace(mean=(mean + updates) * step_unit, optimizer_state=optimizer_state)

    def _units(self, state: Any) -> tuple[Array, Array]:
        """Return the units in which the optimiser takes the gradient, and gives its step.

        With the default rate, both are the size of each parameter, as far as sigma or the bounds
        tell it. A given rate is in the parameters' own units.
        """
        size = self._size(state)
        follows = callable(self._rule) and self._is_default("learning_rate")
        step_unit = jnp.where(follows, size, 1)
        if self._rule not in (optax.adam, operators.clipup):  # Those ignore a gradient's size.
            return step_unit, step_unit
        return jnp.where(follows, size, size / jnp.clip(size, *_USUAL_UNITS)), step_unit

    def _size(self, state: Any) -> Array:
        sigma = state.structure.spread("sigma", self.sigma, state.mean.dtype)
        is_usual = jnp.all((_USUAL_SIGMAS[0] <= sigma) & (sigma < _USUAL_SIGMAS[1]))
        return state.scale * jnp.where(is_usual, 1, sigma / float(type(self).sigma))

    def _optimizer(self) -> optax.GradientTransformation:
        return self._rule(self.learning_rate) if callable(self._rule) else self._rule


def _takes_tree(optimizer: optax.GradientTransformation, space: Space) -> bool:
    """Whether an optimiser works on the params' structure. A user's may be written for a vector."""

    def try_on(params: Any) -> None:
        updates = jax.eval_shape(lambda x: optimizer.update(x, optimizer.init(x), x)[0], params)
        if jax.tree.map(jnp.shape, updates) != jax.tree.map(jnp.shape, params):
            raise ValueError("The optimizer must give updates of the params' own shapes.")

    genome = jax.ShapeDtypeStruct(space.x0.shape, space.x0.dtype)
    tree = jax.eval_shape(space.unflatten, genome)
    try:
        try_on(tree)
    except Exception as error:
        try:
            try_on(genome)
        except Exception:
            error.add_note(f"The optimizer gets params of shapes {jax.tree.map(jnp.shape, tree)}.")
            raise error from None
        warn(
            f"The optimizer fails on a pytree like the params ({error!r}), so it gets one vector, "
            "in which it cannot tell the layers apart. Correct its masks or labels; or if it is "
            "written for a vector, say so with optax.flatten(optimizer)."
        )
        return False
    return True


def weighted_sum(z: Array, weights: Array, is_paired: bool, is_even: bool = False) -> Array:
    """Return the members' weighted sum of `z`. A pair shares a row, negated unless `is_even`."""
    if is_paired:
        high, low = mirroring.pairs(weights)
        weights = mirroring.aligned(high + low if is_even else high - low, z)
    return dot(weights, z)
