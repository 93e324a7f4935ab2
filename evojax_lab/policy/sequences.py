"""Policies whose examples are sequences, of any length."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.core.genome import Params
from evojax_lab.policy.policy import Policy, squeezed


class LastStep(Policy):
    """A recurrent network that reads a sequence, and then answers. `input_shape` is one step's."""

    def _predict(self, params: Params, stats: Any, example: Any) -> Array:
        return self._run(params, stats, example)[-1]

    def _run(self, params: Params, stats: Any, example: Any) -> Array:
        xs = jnp.asarray(example)
        if not xs.size or not xs.ndim or squeezed(xs.shape[1:]) != squeezed(self.input_shape):
            raise ValueError(
                f"Expected one sequence, with steps of shape {self.input_shape}; got {xs.shape}. "
                "For one step, use solution.step; for a batch, jax.vmap(solution)(sequences)."
            )

        def step(carry: Any, x: Array) -> tuple[Any, Array]:
            return self.step(params, stats, carry, x)

        # Wider inputs widen the carry, and a loop's types must not change.
        carry = self.initial_carry()
        stepped = jax.eval_shape(step, carry, xs[0])[0]
        carry = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), carry, stepped)
        return lax.scan(step, carry, xs)[1]


class EachStep(LastStep):
    """A recurrent network that answers at each step of a sequence. `head` is one step's too."""

    def _predict(self, params: Params, stats: Any, example: Any) -> Array:
        return self._run(params, stats, example)


class SourceToTarget(Policy):
    """A network with `__call__(source, target) -> logits` and `generate(source, length)`.

    Its head has the shape `(length, tokens)`.
    """

    def with_vocabulary(self, size: int) -> "SourceToTarget":
        """Fill in an open `vocab_size`."""
        if getattr(self.network, "vocab_size", 0) is not None:
            return self
        return self._replace(network=self.network.clone(vocab_size=size))

    @property
    def _out_features(self) -> int:
        return self.head.shape[-1]

    def _check(self, example: np.ndarray) -> None:
        size = getattr(self.network, "vocab_size", np.inf)
        if (wrong := example[~((example >= 0) & (example < size) & (example % 1 == 0))]).size:
            raise ValueError(
                f"Source tokens must be whole numbers from 0 to {size - 1}, got {wrong[0]}. "
                "For more of them, give the network a larger vocab_size before evolving it."
            )

    def _see(self, observation: Any) -> Array:
        source = jnp.asarray(observation)
        if not source.size or len(squeezed(source.shape)) > 1:
            raise ValueError(
                f"Expected one sequence of tokens, got shape {source.shape}. "
                "For a batch, use jax.vmap(solution)(sources)."
            )
        return source.ravel().astype(jnp.int32)

    def step(self, params: Params, stats: Any, carry: Any, observation: Any) -> tuple[Any, Array]:
        source, length = self._see(observation), self.head.shape[0]
        return carry, self._apply(params, stats, source, length, method="generate")

    def _outputs(self, params: Params, stats: Any, example: Array, target: Array) -> Array:
        return self.head(self._apply(params, stats, example, target))

    def _arguments(self, x: Array) -> tuple[Any, ...]:
        return x, jnp.zeros(self.head.shape[0], jnp.int32)


def generates(network: Any) -> bool:
    """Whether a network maps tokens to tokens. An autoencoder may have a `generate` too."""
    if not hasattr(network, "generate") or hasattr(network, "initialize_carry"):
        return False
    inputs = inspect.signature(network.__call__).parameters.values()
    return sum(x.default is x.empty and x.kind <= x.POSITIONAL_OR_KEYWORD for x in inputs) == 2


# Under the names that files hold.
KINDS: dict[str, type[Policy]] = {
    "one_input": Policy,
    "last_step": LastStep,
    "each_step": EachStep,
    "source_to_target": SourceToTarget,
}
