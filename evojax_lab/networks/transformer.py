"""The Transformer (Vaswani et al. 2017, arXiv 1706.03762), and its decoder alone."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks, promotion
from evojax_lab.networks import fields
from evojax_lab.networks.mlp import dense_layers


class Transformer(nn.Module):
    """Maps one sequence of tokens to another. Tokens are integers from 0.

    Attributes:
        embed_size: the width of embeddings and of every layer's output.
        num_heads: attention heads, which share that width.
        num_layers: layers in the encoder, and in the decoder.
        hidden_sizes: the hidden widths of a feed-forward block.
        pad_token: the token that fills up short sequences. Nothing attends to it.
        vocab_size: the number of source tokens; None lets the problem fill it in.
        out_features: the number of target tokens; None lets the problem fill it in.

    >>> sources, targets = [[1, 2, 3], [4]], [[3, 2, 1], [4]]
    >>> network = el.Transformer(embed_size=4, pad_token=0)
    >>> el.SupervisedProblem(network, sources, targets, loss="cross_entropy").network.vocab_size
    5
    """

    embed_size: int = 16
    num_heads: int = 2
    num_layers: int = 1
    hidden_sizes: Sequence[int] = (32,)
    pad_token: int | None = None
    vocab_size: int | None = None
    out_features: int | None = None

    def __post_init__(self) -> None:
        _clean_sizes(self)
        self.pad_token = fields.optional_count("pad_token", self.pad_token, minimum=0)
        super().__post_init__()

    def setup(self) -> None:
        self.source_embedding = nn.Embed(fields.filled(self, "vocab_size"), self.embed_size)
        # The one extra token starts every target.
        self.target_embedding = nn.Embed(fields.filled(self) + 1, self.embed_size)
        self.encoder = [_Layer(self.num_heads, self.hidden_sizes) for _ in range(self.num_layers)]
        self.decoder = [_Layer(self.num_heads, self.hidden_sizes) for _ in range(self.num_layers)]
        self.readout = nn.Dense(fields.filled(self))

    @promotion.relaxed
    def __call__(self, source: Any, target: Any) -> Array:
        """Return logits `[len(target), out_features]`. Row `t` knows `target[:t]`, and no more."""
        encoded = self._encode(source)
        target = _sequence("target", target)
        tokens = jnp.roll(target, 1).at[0].set(self.out_features)
        y = self._embed(self.target_embedding, tokens, _positions(len(tokens), self.embed_size))
        is_visible = np.tri(len(tokens), dtype=bool) & self._is_real(tokens).at[0].set(True)
        for layer in self.decoder:
            y = layer(y, (y, is_visible), encoded)
        return self.readout(y)

    @promotion.relaxed
    def generate(self, source: Any, length: int) -> Array:
        """Return `length` tokens, each the likeliest after those before it; -1 for NaN logits."""
        encoded = self._encode(source)
        length = checks.count("length", length)

        def write(self: Transformer, carry: Any, place: Any) -> tuple[Any, Array]:
            # Each layer's inputs so far are kept, so that a step computes one new row.
            token, is_visible, inputs = carry
            t, position = place
            is_visible = is_visible.at[t].set((t == 0) | self._is_real(token))
            y = self._embed(self.target_embedding, token[None], position)
            for i, layer in enumerate(self.decoder):
                inputs = inputs.at[i, t].set(y[0])
                y = layer(y, (inputs[i], is_visible), encoded)
            logits = self.readout(y[0])
            token = jnp.argmax(logits).astype(jnp.int32)
            return (token, is_visible, inputs), jnp.where(jnp.isnan(logits).any(), -1, token)

        inputs = jnp.zeros((self.num_layers, length, self.embed_size), encoded[0].dtype)
        start = jnp.int32(self.out_features), jnp.zeros(length, bool), inputs
        places = np.arange(length), _positions(length, self.embed_size)
        loop = nn.scan(write, variable_broadcast="params", split_rngs={"params": False})
        return loop(self, start, places)[1]

    def _encode(self, source: Any) -> tuple[Array, Array]:
        source = _sequence("source", source)
        x = self._embed(self.source_embedding, source, _positions(len(source), self.embed_size))
        for layer in self.encoder:
            x = layer(x, (x, self._is_real(source)))
        return x, self._is_real(source)

    def _embed(self, table: nn.Embed, tokens: Array, positions: Any) -> Array:
        return table(tokens) * self.embed_size**0.5 + positions

    def _is_real(self, tokens: Array) -> Array:
        return jnp.ones_like(tokens, bool) if self.pad_token is None else tokens != self.pad_token


class CausalTransformer(nn.Module):
    """The decoder alone, for predicting the next token. Tokens are integers from 0.

    Attributes:
        embed_size, num_heads, num_layers, hidden_sizes: as in `Transformer`.
        vocab_size, out_features: the number of tokens that it reads, and that it predicts; None
            lets the problem fill them in.

    >>> network, texts = el.CausalTransformer(embed_size=4), [[1, 2, 3], [2]]
    >>> problem = el.SupervisedProblem(network, texts, loss="cross_entropy", end_token=0)
    >>> problem.network.vocab_size
    4
    """

    embed_size: int = 16
    num_heads: int = 2
    num_layers: int = 1
    hidden_sizes: Sequence[int] = (32,)
    vocab_size: int | None = None
    out_features: int | None = None

    is_causal = True

    def __post_init__(self) -> None:
        _clean_sizes(self)
        super().__post_init__()

    @nn.compact
    @promotion.relaxed
    def __call__(self, tokens: Any) -> Array:
        """Return logits `[len(tokens), out_features]`. Row `t` is for the token after `t`."""
        tokens = _sequence("input", tokens)
        width = self.embed_size
        x = nn.Embed(fields.filled(self, "vocab_size"), width)(tokens) * width**0.5
        x += _positions(len(tokens), width)
        for _ in range(self.num_layers):
            x = _Layer(self.num_heads, self.hidden_sizes)(x, (x, jnp.tri(len(x), dtype=bool)))
        return nn.Dense(fields.filled(self))(x)


def _clean_sizes(network: Transformer | CausalTransformer) -> None:
    for name in "embed_size", "num_heads", "num_layers":
        setattr(network, name, checks.count(name, getattr(network, name)))
    for name in "vocab_size", "out_features":
        setattr(network, name, fields.optional_count(name, getattr(network, name)))
    network.hidden_sizes = fields.sizes("hidden_sizes", network.hidden_sizes)
    if network.embed_size % network.num_heads:
        raise ValueError(
            f"embed_size must be a multiple of num_heads={network.num_heads}, "
            f"got {network.embed_size}."
        )


class _Layer(nn.Module):
    """Attends to each context in turn, then feeds forward; all as `LayerNorm(x + sublayer(x))`."""

    num_heads: int
    hidden_sizes: Sequence[int]

    @nn.compact
    def __call__(self, x: Array, *contexts: tuple[Array, Array]) -> Array:
        """A context is rows `[n, width]`, and which of them `x` may see, `[n]` or `[len(x), n]`."""
        for rows, is_visible in contexts:
            attention = nn.MultiHeadDotProductAttention(self.num_heads)
            x = nn.LayerNorm()(x + attention(x, rows, mask=is_visible))
        return nn.LayerNorm()(x + dense_layers(x, self.hidden_sizes, "relu", x.shape[-1]))


def _positions(length: int, width: int) -> np.ndarray:
    """Return the sinusoids of section 3.5, `[length, width]`."""
    i = np.arange(width)
    angles = np.arange(length)[:, None] / 10_000 ** (i // 2 * 2 / width)
    return np.where(i % 2, np.cos(angles), np.sin(angles)).astype(np.float32)


def _sequence(name: str, tokens: Any) -> Array:
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 1 or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(
            f"A Transformer's {name} must be one sequence of integers, got {tokens.dtype} of shape "
            f"{tokens.shape}. For a batch, use jax.vmap."
        )
    return tokens.astype(jnp.int32)
