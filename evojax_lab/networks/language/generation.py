"""Writing replies to a batch of prompts, token by token, with a cache of keys and values."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.core.node import Node
from evojax_lab.core.random import as_key
from evojax_lab.networks.language.architecture import Architecture
from evojax_lab.networks.language.decoder import Arrays, Cache, Decoder
from evojax_lab.policy.sequences import FAILED, next_token

ENDED = -2  # in place of the end token, and of all after it


class Batch(Node):
    """Prompts as a program takes them. The start that all share is read once."""

    shared: Any  # [n]
    tokens: Any  # [prompts, length], padded on the left, so that all write to the same slot
    lengths: Any  # [prompts]
    keys: Any  # [prompts, 2], or None to take the likeliest token
    temperature: Any
    max_new_tokens: int
    choices: Any = None  # [prompts, choices, length], if a reply must be one of those

    @classmethod
    def of(
        cls, prompts: Sequence[Sequence[int]], shared: int, length: int, **others: Any
    ) -> "Batch":
        """Pad all to `length` after their first `shared` tokens."""
        own = [x[shared:] for x in prompts]
        return cls(
            shared=np.array(prompts[0][:shared], np.int32),
            tokens=np.array([[0] * (length - len(x)) + list(x) for x in own], np.int32),
            lengths=np.array(list(map(len, own)), np.int32),
            **others,
        )

    def read_shared(self, decoder: Decoder) -> list[Cache]:
        """Return the cache of the shared start, if there is one."""
        return [decoder.read(self.shared)[1]] if len(self.shared) else []

    @property
    def is_real(self) -> Array:
        """Which of the `tokens` are no padding."""
        length = self.tokens.shape[1]
        return jnp.arange(length) >= length - self.lengths[:, None]


def rounded_up(count: int, least: int = 1) -> int:
    """Return a size from a short list, so that few programs are compiled."""
    step = 2 ** max((count - 1).bit_length() - 3, 0)
    return max(-(-count // step) * step, least)


def replies(params: Arrays, frozen: Arrays, architecture: Architecture, batch: Batch) -> Array:
    """Return the new tokens `[prompts, max_new_tokens]`."""
    decoder = Decoder.of(architecture, params | frozen)
    count = batch.max_new_tokens
    decoding = architecture.decoding
    shared = batch.read_shared(decoder)

    def reply(tokens: Array, is_real: Array, key: Array | None) -> Array:
        prompt = jnp.concatenate([batch.shared, jnp.where(is_real, tokens, -1)])

        def with_token(written: Array, i: Array, output: Array) -> Array:
            logits = decoding.penalized(decoder.logits(output), prompt, written, i)
            draw = None
            if key is not None:
                logits = decoding.truncated(logits, batch.temperature)
                draw = jax.random.fold_in(as_key(key), i)
            token = next_token(logits, draw, batch.temperature)
            is_over = jnp.isin(token, np.array(decoding.end_tokens, np.int32))
            is_over |= (i > 0) & (written[i - 1] < 0)
            return written.at[i].set(jnp.where(is_over, ENDED, token))

        def goes_on(carry: tuple[Array, Array, Cache]) -> Array:
            i, written, _ = carry
            return (i < count) & _for_any(written[i - 1] >= 0)

        def step(carry: tuple[Array, Array, Cache]) -> tuple[Array, Array, Cache]:
            i, written, cache = carry
            outputs, new = decoder.read(jnp.maximum(written[i - 1], 0)[None], *shared, cache)
            return i + 1, with_token(written, i, outputs[0]), cache.filled(len(tokens) + i - 1, new)

        outputs, cache = decoder.read(tokens, *shared, is_real=is_real)
        written = with_token(jnp.full(count, ENDED, np.int32), jnp.int32(0), outputs[-1])
        if count == 1:
            return written
        return lax.while_loop(goes_on, step, (jnp.int32(1), written, cache.with_room(count - 1)))[1]

    return jax.vmap(reply)(batch.tokens, batch.is_real, batch.keys)


def has_failed(tokens: np.ndarray) -> bool:
    """Whether a reply came from logits that were NaN."""
    return bool((tokens == FAILED).any())


@jax.custom_batching.custom_vmap
def _for_any(is_true: Array) -> Array:
    """Under `vmap`, whether it is true anywhere. A loop that some leave early copies its cache."""
    return is_true


@_for_any.def_vmap
def _for_any_of_batch(size: int, is_batched: Sequence[bool], is_true: Array) -> tuple[Array, bool]:
    return _for_any(is_true.any(axis=0) if is_batched[0] else is_true), False
