"""Replies that must be one of a few choices: how likely a model finds each."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.networks.language import generation
from evojax_lab.networks.language.architecture import Architecture
from evojax_lab.networks.language.decoder import Arrays, Decoder
from evojax_lab.networks.language.text import Encoded, Text

_PADDING = -1  # after the tokens of a choice that is shorter than the longest


def checked(choices: Any) -> tuple[str, ...]:
    """Return a user's `choices` as a tuple of texts."""
    is_list = isinstance(choices, list | tuple) or hasattr(choices, "__array__")
    if not is_list or not all(isinstance(x, str) for x in choices):
        raise TypeError(f"choices must be a list of texts, such as ['Yes', 'No']; got {choices!r}.")
    if len(choices) < 2 or "" in list(choices):
        raise ValueError(f"choices must be two or more texts, none of them empty; got {choices!r}.")
    return tuple(map(str, choices))


def encoded(text: Text, prompts: Sequence[Encoded], choices: Sequence[str]) -> np.ndarray:
    """Return the tokens `[prompts, choices, length]` of each choice, as a reply to each prompt."""
    replies = [[text.encode_reply(choice, prompt) for choice in choices] for prompt in prompts]
    longest = max((len(tokens) for own in replies for tokens in own), default=1)
    table = np.full((len(prompts), len(choices), longest), _PADDING, np.int32)
    for row, own in enumerate(replies):
        _require_distinct(choices, own)
        for column, tokens in enumerate(own):
            table[row, column, : len(tokens)] = tokens
    return table


def log_likelihoods(
    params: Arrays, frozen: Arrays, architecture: Architecture, batch: generation.Batch
) -> Array:
    """Return `[prompts, choices]`: the log of the chance that a reply begins with that choice."""
    decoder = Decoder.of(architecture, params | frozen)
    longest = batch.choices.shape[-1]
    shared = batch.read_shared(decoder)

    def of_prompt(tokens: Array, is_real: Array, choices: Array) -> Array:
        outputs, cache = decoder.read(tokens, *shared, is_real=is_real)
        first_tokens = jax.nn.log_softmax(decoder.logits(outputs[-1]))[choices[:, 0]]
        if longest == 1:
            return first_tokens

        def later_tokens(choice: Array) -> Array:
            known = jnp.maximum(choice, 0)
            outputs, _ = decoder.read(known[:-1], *shared, cache)
            table = jax.nn.log_softmax(decoder.logits(outputs))
            each = table[jnp.arange(longest - 1), known[1:]]
            return jnp.sum(each, where=choice[1:] != _PADDING)

        return first_tokens + jax.vmap(later_tokens)(choices)

    return jax.vmap(of_prompt)(batch.tokens, batch.is_real, batch.choices)


def chances(likelihoods: np.ndarray, temperature: float) -> np.ndarray:
    """Return the chance of each choice, from its log-likelihood on the last axis.

    At a temperature of 0 the likeliest is certain. A row with a NaN is all NaN.
    """
    gaps = likelihoods.astype(float) - likelihoods.max(axis=-1, keepdims=True)
    if temperature:
        weights = np.exp(gaps / temperature)
        return weights / weights.sum(axis=-1, keepdims=True)
    is_likeliest = np.arange(gaps.shape[-1]) == gaps.argmax(axis=-1, keepdims=True)
    return np.where(np.isnan(gaps), np.nan, is_likeliest)


def _require_distinct(choices: Sequence[str], tokens: list[list[int]]) -> None:
    """Refuse a choice that begins with another, as it could never be the likelier of the two."""
    for short, long in itertools.permutations(range(len(choices)), 2):
        if tokens[long][: len(tokens[short])] == tokens[short]:
            raise ValueError(
                f"The choice {choices[long]!r} begins with the tokens of {choices[short]!r}, so it "
                "can never be the likelier. Make them differ, such as by a full stop after each."
            )
