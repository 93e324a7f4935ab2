"""Policies whose examples are sequences, of any length."""

import dataclasses
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.core.genome import Params
from evojax_lab.core.node import keep_if
from evojax_lab.core.random import as_key
from evojax_lab.policy.policy import Policy, squeezed

FAILED = -1  # the token that logits of NaN give


class LastStep(Policy):
    """A recurrent network that reads a sequence, and then answers. `input_shape` is one step's."""

    def _predict(self, params: Params, stats: Any, example: Any) -> Array:
        return self._run(params, stats, example)[-1]

    def _outputs(
        self, params: Params, stats: Any, example: Array, target: Array, mask: Array | None = None
    ) -> Array:
        if mask is None:
            return self._predict(params, stats, example)
        return self._run(params, stats, example, mask)[len(mask) - 1 - jnp.argmax(mask[::-1])]

    def _run(self, params: Params, stats: Any, example: Any, mask: Array | None = None) -> Array:
        xs = jnp.asarray(example)
        if not xs.size or not xs.ndim or squeezed(xs.shape[1:]) != squeezed(self.input_shape):
            raise ValueError(
                f"Expected one sequence, with steps of shape {self.input_shape}; got {xs.shape}. "
                "For one step, use solution.step; for a batch, jax.vmap(solution)(sequences)."
            )

        def step(carry: Any, x: Array, is_real: Array | None = None) -> tuple[Any, Array]:
            after, y = self.step(params, stats, carry, x)
            return after if is_real is None else keep_if(is_real, after, carry), y

        # Wider inputs widen the carry, and a loop's types must not change.
        carry = self.initial_carry()
        stepped = jax.eval_shape(step, carry, xs[0])[0]
        carry = jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), carry, stepped)
        return lax.scan(lambda carry, x: step(carry, *x), carry, (xs, mask))[1]


class EachStep(LastStep):
    """A recurrent network that answers at each step of a sequence. `head` is one step's too."""

    def _predict(self, params: Params, stats: Any, example: Any) -> Array:
        return self._run(params, stats, example)

    def _outputs(
        self, params: Params, stats: Any, example: Array, target: Array, mask: Array | None = None
    ) -> Array:
        return self._run(params, stats, example, mask)


class SourceToTarget(Policy):
    """A network with `__call__(source, target) -> logits` and `generate(source, length)`.

    Its head has the shape `(length, tokens)`.
    """

    def with_vocabulary(self, size: int) -> "SourceToTarget":
        """Fill in an open `vocab_size`."""
        if getattr(self.network, "vocab_size", 0) is not None:
            return self
        return self._replace(network=self.network.clone(vocab_size=size))

    def with_length(self, length: int) -> "SourceToTarget":
        return self._replace(
            head=dataclasses.replace(self.head, shape=(length, self._out_features))
        )

    def write(self, params: Params, stats: Any, example: Any, key: Any, temperature: Any) -> Array:
        """Return as many tokens as the head has. The end token, once written, fills the rest."""
        if key is not None:
            raise ValueError("This network's generate takes no temperature. Leave it out.")
        source = self._see(example)
        length = self.head.shape[0]
        tokens = self._apply(params, stats, source, length, method="generate")
        if (end := self._end_token) is None:
            return tokens
        return jnp.where(jnp.cumsum(tokens == end) > 0, end, tokens)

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
        return carry, self.write(params, stats, observation, None, 0)

    def _outputs(
        self, params: Params, stats: Any, example: Array, target: Array, mask: Array | None = None
    ) -> Array:
        return self.head(self._apply(params, stats, example, target))

    def _arguments(self, x: Array) -> tuple[Any, ...]:
        return x, jnp.zeros(self.head.shape[0], jnp.int32)


class NextToken(SourceToTarget):
    """A network from tokens to logits for the token after each, which sees no later token."""

    def step(self, params: Params, stats: Any, carry: Any, observation: Any) -> tuple[Any, Array]:
        return carry, self._apply(params, stats, self._see(observation))[-1]

    def write(self, params: Params, stats: Any, example: Any, key: Any, temperature: Any) -> Array:
        """Each token takes a pass over all before it, which needs nothing more of the network."""
        given = self._see(example)
        end = self._end_token
        tokens = jnp.pad(given, (0, self.head.shape[0]), constant_values=end or 0)

        def goes_on(carry: tuple[Array, Array]) -> Array:
            i, tokens = carry
            is_over = (i > len(given)) & (tokens[i - 1] == end) if end is not None else False
            return (i < len(tokens)) & jnp.logical_not(is_over)

        def add(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            i, tokens = carry
            draw = None if key is None else jax.random.fold_in(as_key(key), i)
            logits = self._apply(params, stats, tokens[:-1])[i - 1]
            return i + 1, tokens.at[i].set(next_token(logits, draw, temperature))

        return lax.while_loop(goes_on, add, (jnp.int32(len(given)), tokens))[1][len(given) :]

    def _see(self, observation: Any) -> Array:
        if self._start_token is None:
            return super()._see(observation)
        given = super()._see(observation) if jnp.asarray(observation).size else jnp.zeros(0, "i4")
        return jnp.pad(given, (1, 0), constant_values=self._start_token)

    def _outputs(
        self, params: Params, stats: Any, example: Array, target: Array, mask: Array | None = None
    ) -> Array:
        return self._apply(params, stats, example)

    def _arguments(self, x: Array) -> tuple[Any, ...]:
        return (x,)


def next_token(logits: Array, key: Array | None, temperature: Any) -> Array:
    """Return the likeliest token, or with a key one that is drawn."""
    if key is not None:  # The largest of logits plus Gumbel noise is a draw by softmax.
        logits += temperature * jax.random.gumbel(key, logits.shape, logits.dtype)
    # On a CPU, these two reductions take a fraction of the time of one `argmax`.
    tokens = jnp.arange(len(logits), dtype=jnp.int32)
    likeliest = jnp.where(logits == logits.max(), tokens, len(logits))
    return jnp.where(jnp.isnan(logits), FAILED, likeliest).min()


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
    "next_token": NextToken,
}
