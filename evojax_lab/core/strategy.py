"""The strategy contract, and the checks that every strategy gets by subclassing it."""

import abc
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import devices
from evojax_lab.core.factors import Centre
from evojax_lab.core.node import Node, keep_if, with_fixed_dtype
from evojax_lab.core.space import Space

State = Any


class Scores(NamedTuple):
    """How a population did: `fitness` `[pop]`, higher is better, and `behavior` `[pop, b]`."""

    fitness: Array
    behavior: Array | None = None


class Strategy(Node, abc.ABC):
    """A search algorithm, as pure functions of its state.

    A subclass is a frozen, keyword-only dataclass and a pytree. Fields annotated as integers,
    booleans, text or functions, or made with `static()`, are compiled in; the others can change
    without recompiling.

    A subclass's methods hold only the algorithm. `init` always receives a `Space`, and `tell`
    always receives `Scores` of the right shape in which a failed member has fitness `-inf`. When
    every member failed, the result of `tell` is dropped. `ask` and `tell` are jitted.
    """

    # If so, the engine counts a member whose behaviour is not finite as failed.
    _uses_behavior = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, guard in (("init", _guard_init), ("ask", jax.jit), ("tell", _guard_tell)):
            if name in vars(cls):
                setattr(cls, name, guard(vars(cls)[name]))

    @abc.abstractmethod
    def init(self, key: Array, space: Any) -> State:
        """Return the first state. A bare `[dim]` array means `Space(x0)`."""

    @abc.abstractmethod
    def ask(self, state: State) -> tuple[Array, State]:
        """Return a population `[pop, dim]` to score, and the state to pass to `tell`."""

    @abc.abstractmethod
    def tell(self, state: State, population: Array, scores: Any) -> State:
        """Learn from `scores`, a `[pop]` fitness array or `Scores`, of the preceding `ask`."""

    @abc.abstractmethod
    def recommend(self, state: State) -> Array:
        """Return the genome `[dim]` that the strategy thinks best."""

    def genome(self, state: State, row: Array) -> Array:
        """Return the genome that a row of the population stands for."""
        return row

    def metrics(self, state: State) -> dict[str, Array]:
        """Return scalars for the history."""
        return {}

    def converged(self, state: State) -> Array:
        """Return whether the search can no longer move, so that `restarts` should begin anew."""
        return jnp.array(False)

    def elites(self, state: State) -> tuple[Array, Scores] | None:
        """Return the genomes `[n, dim]` and scores of an archive, if one is kept. Not jitted."""
        return None

    def _centre(self, state: State) -> Centre | None:
        """Return what the rows are low-rank offsets from, so that they are scored as they are."""
        return None


def _guard_init(method: Callable[..., State]) -> Callable[..., State]:
    @functools.wraps(method)
    def init(self: Strategy, key: Array, space: Any) -> State:
        name = type(self).__name__
        space = space if isinstance(space, Space) else Space(space)
        if space.num_objectives > 1:
            raise ValueError(
                f"{name} optimises one objective, but the problem has {space.num_objectives}. "
                "Combine them into one value, and give one direction."
            )
        population, state = jax.eval_shape(lambda: self.ask(method(self, key, space)))
        devices.require_memory(
            f"{name} with {len(population)} members of {space.dim:,} parameters",
            devices.size_in_bytes((population, state)),
            "Lower pop_size, or use fewer parameters. An ES keeps a smaller state than a GA.",
        )
        return jax.tree.map(with_fixed_dtype, method(self, key, space))

    return init


def _guard_tell(method: Callable[..., State]) -> Callable[..., State]:
    @jax.jit
    def checked(self: Strategy, state: State, population: Array, scores: Scores) -> State:
        name, asked = type(self).__name__, jax.eval_shape(type(self).ask, self, state)[0]
        if population.shape != asked.shape:
            raise ValueError(
                f"{name}.tell needs the whole population of ask, {asked.shape}; got "
                f"{population.shape}. To leave a member out, give it a fitness of NaN."
            )
        scores = _clean(scores, len(population))
        told = method(self, state, population, scores)
        before: Any = jax.tree.structure(state)
        if before != jax.tree.structure(told):
            raise ValueError(
                f"{name}.tell must return a state like the one it got, {before}; "
                f"got {jax.tree.structure(told)}. Give every entry an array in init."
            )
        told = jax.tree.map(_cast_like, told, state)
        return keep_if(jnp.isfinite(scores.fitness).any(), told, state)

    @functools.wraps(method)
    def tell(self: Strategy, state: State, population: Array, scores: Any) -> State:
        fitness, behavior = scores if isinstance(scores, Scores) else (scores, None)
        scores = Scores(_as_array(fitness), None if behavior is None else _as_array(behavior))
        return checked(self, state, _as_array(population), scores)

    return tell


def _as_array(x: Any) -> Any:
    is_traced = isinstance(x, list | tuple) and any(isinstance(i, jax.core.Tracer) for i in x)
    return x if isinstance(x, jax.Array) else jnp.asarray(x) if is_traced else np.asarray(x)


def _cast_like(new: Any, old: Array) -> Array:
    """Keep float64 scores or hyperparameters from widening a float32 state."""
    is_changed_float = new is not old and jnp.issubdtype(old.dtype, jnp.floating)
    return jnp.asarray(new, old.dtype) if is_changed_float else new


def _clean(scores: Scores, pop_size: int) -> Scores:
    fitness, behavior = scores
    if fitness.shape != (pop_size,):
        raise ValueError(
            f"fitness must have shape ({pop_size},), got {fitness.shape}. Give one number for "
            "each member: average over episodes first, or drop the extra axis."
        )
    fitness = fitness.astype(jnp.result_type(float) if fitness.itemsize > 4 else jnp.float32)
    if behavior is not None:
        if behavior.shape[:1] != (pop_size,):
            raise ValueError(f"behavior must have shape ({pop_size}, b), got {behavior.shape}.")
        behavior = behavior.reshape(pop_size, -1).astype(jnp.promote_types(behavior.dtype, "f4"))
    return Scores(jnp.where(jnp.isfinite(fitness), fitness, -jnp.inf), behavior)
