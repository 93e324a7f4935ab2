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

    @property
    def reply_slot(self) -> int:
        """Where in the cache the first token of each reply goes."""
        return len(self.shared) + self.tokens.shape[1]

    def real_slots(self, length: Any, room: int) -> Array:
        """Return which slots are no padding, for a prompt with `length` tokens of its own.

        A reply has `room` tokens. Its last is never read, and so has no slot.
        """
        slots = jnp.arange(self.reply_slot + room - 1)
        return (slots < len(self.shared)) | (slots >= self.reply_slot - length)

    def first_cache(self, decoder: Decoder, room: int) -> Cache:
        """Return a cache that holds the shared start."""
        is_real = self.real_slots(0, room)
        cache = decoder.empty_cache(len(is_real))
        if not len(self.shared):
            return cache
        return decoder.read(self.shared, 0, is_real, cache)[1]


def rounded_up(count: int, least: int = 1) -> int:
    """Return a size from a short list, so that few programs are compiled."""
    step = 2 ** max((count - 1).bit_length() - 3, 0)
    return max(-(-count // step) * step, least)


def replies(params: Arrays, frozen: Arrays, architecture: Architecture, batch: Batch) -> Array:
    """Return the new tokens `[prompts, max_new_tokens]`."""
    decoder = Decoder.of(architecture, params | frozen)
    start = len(batch.shared)
    first = batch.reply_slot
    count = batch.max_new_tokens
    decoding = architecture.decoding
    cache = batch.first_cache(decoder, room=count)

    def reply(tokens: Array, length: Array, key: Array | None) -> Array:
        is_real = batch.real_slots(length, room=count)
        prompt = jnp.where(is_real[:first], jnp.concatenate([batch.shared, tokens]), -1)

        def write(i: Any, read: Array, slot: Any, written: Array, cache: Cache) -> Any:
            x, cache = decoder.read(read, slot, is_real, cache)
            logits = decoding.penalized(decoder.logits(x[-1]), prompt, written, i)
            draw = None
            if key is not None:
                logits = decoding.truncated(logits, batch.temperature)
                draw = jax.random.fold_in(as_key(key), i)
            token = next_token(logits, draw, batch.temperature)
            is_over = jnp.isin(token, np.array(decoding.end_tokens, np.int32))
            is_over |= (i > 0) & (written[i - 1] < 0)
            return i + 1, written.at[i].set(jnp.where(is_over, ENDED, token)), cache

        def step(carry: Any) -> Any:
            i, written, cache = carry
            return write(i, jnp.maximum(written[i - 1], 0)[None], first + i - 1, written, cache)

        carry = write(jnp.int32(0), tokens, start, jnp.full(count, ENDED, np.int32), cache)
        return lax.while_loop(
            lambda x: (x[0] < count) & _for_any(x[1][x[0] - 1] >= 0), step, carry
        )[1]

    return jax.vmap(reply)(batch.tokens, batch.lengths, batch.keys)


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
