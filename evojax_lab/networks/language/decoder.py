"""The Llama (Touvron et al. 2023) and GPT-2 (Radford et al. 2019) decoders, for one sequence.

A Qwen3 (Yang et al. 2025) is a Llama that normalises each head's queries and keys.
Layers are stacked under paths such as `model/layers/0-29/...`, so that each stack compiles once.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.networks.language.architecture import HEAD, Architecture

Arrays = dict[str, Array]
Attend = Callable[[Array, Array, Array], Array]


class Cache(NamedTuple):
    """What later tokens need of a stretch of text, which has a slot for each of its tokens.

    Each stack has arrays of its own, so that members share the work of the frozen layers below the
    evolved ones. Slots that are not real are padding, which has no position, and is not seen.
    """

    keys: list[Array]  # [layers, key heads, head size, slots]
    values: list[Array]  # [layers, key heads, slots, head size]
    is_real: Array  # [slots]

    def with_room(self, slots: int) -> "Cache":
        """Return it with that many more slots, which are empty."""
        keys = [jnp.pad(x, [(0, 0), (0, 0), (0, 0), (0, slots)]) for x in self.keys]
        values = [jnp.pad(x, [(0, 0), (0, 0), (0, slots), (0, 0)]) for x in self.values]
        return Cache(keys, values, jnp.pad(self.is_real, (0, slots)))

    def filled(self, slot: Array, new: "Cache") -> "Cache":
        """Return it with `new` in its slots from that one on."""
        put = lax.dynamic_update_slice_in_dim
        keys = jax.tree.map(lambda x, y: put(x, y, slot, axis=3), self.keys, new.keys)
        values = jax.tree.map(lambda x, y: put(x, y, slot, axis=2), self.values, new.values)
        return Cache(keys, values, put(self.is_real, new.is_real, slot, axis=0))


class Decoder(NamedTuple):
    architecture: Architecture
    weights: Arrays

    @classmethod
    def of(cls, architecture: Architecture, weights: Arrays) -> "Decoder":
        return cls(architecture, {x: y.astype(architecture.dtype) for x, y in weights.items()})

    def read(
        self, tokens: Array, *earlier: Cache, is_real: Array | None = None
    ) -> tuple[Array, Cache]:
        """Return the last layer's outputs and the cache of `tokens`, which follow `earlier` text.

        Earlier caches are only read, so under `vmap` one that all prompts share is never copied.
        """
        a = self.architecture
        w = self.weights
        count = len(tokens)
        if is_real is None:
            is_real = jnp.ones(count, bool)
        start = sum(cache.is_real.sum() for cache in earlier)
        positions = jnp.maximum(start + jnp.cumsum(is_real) - 1, 0)
        sees_earlier = [jnp.tile(cache.is_real, (count, 1)) for cache in earlier]
        is_visible = jnp.hstack([*sees_earlier, is_real & jnp.tri(count, dtype=bool)])
        x = w[a.embedding][tokens] + (w["transformer/wpe/weight"][positions] if a.is_gpt2 else 0)
        angles = positions[:, None, None].astype(np.float32) * np.array(a.frequencies, np.float32)
        turn = jnp.cos(angles), jnp.sin(angles)

        def layer(stack: int, x: Array, step: tuple[Array, Arrays]) -> Any:
            index, weights = step
            keys = [cache.keys[stack][index] for cache in earlier]
            values = [cache.values[stack][index] for cache in earlier]

            def attend(*projected: Array) -> Array:
                q, k, v = (y.reshape(count, -1, a.head_size) for y in projected)
                if a.has_head_norms:
                    q = _norm(weights, "self_attn/q_norm", q, a.epsilon)
                    k = _norm(weights, "self_attn/k_norm", k, a.epsilon)
                q, k = (q, k) if a.is_gpt2 else (_rotated(q, *turn), _rotated(k, *turn))
                keys.append(k.transpose(1, 2, 0))
                values.append(v.swapaxes(0, 1))
                return _attention(q, keys, values, is_visible)

            x = (_gpt2_layer if a.is_gpt2 else _llama_layer)(weights, x, attend, a.epsilon)
            return x, (keys[-1], values[-1])

        new = Cache([], [], is_real)
        for stack, (layers, weights) in enumerate(stacks(a, w).items()):
            indices = np.arange(len(layers), dtype=np.uint32)
            x, (keys, values) = lax.scan(functools.partial(layer, stack), x, (indices, weights))
            new.keys.append(keys)
            new.values.append(values)
        return x, new

    def logits(self, x: Array) -> Array:
        a, w = self
        x = _norm(w, "transformer/ln_f" if a.is_gpt2 else "model/norm", x, a.epsilon)
        table = w[a.embedding if a.is_tied else HEAD]
        return jnp.einsum("...d,vd->...v", x, table, preferred_element_type=np.float32)


def stacks(architecture: Architecture, weights: dict[str, Any]) -> dict[range, dict[str, Any]]:
    """Return each stack's weights under their names in a layer, from the first layer on."""
    found: dict[range, dict[str, Any]] = {}
    for path, x in weights.items():
        if path.startswith(architecture.layers):
            span, name = path.removeprefix(f"{architecture.layers}/").split("/", 1)
            first, last = map(int, span.split("-"))
            found.setdefault(range(first, last + 1), {})[name] = x
    return dict(sorted(found.items(), key=lambda item: item[0].start))


def _llama_layer(w: Arrays, x: Array, attend: Attend, epsilon: float) -> Array:
    def linear(name: str, x: Array) -> Array:
        return jnp.einsum("ti,oi->to", x, w[f"{name}_proj/weight"]) + w.get(f"{name}_proj/bias", 0)

    h = _norm(w, "input_layernorm", x, epsilon)
    x += linear("self_attn/o", attend(*(linear(f"self_attn/{name}", h) for name in "qkv")))
    h = _norm(w, "post_attention_layernorm", x, epsilon)
    return x + linear("mlp/down", jax.nn.silu(linear("mlp/gate", h)) * linear("mlp/up", h))


def _gpt2_layer(w: Arrays, x: Array, attend: Attend, epsilon: float) -> Array:
    def linear(name: str, x: Array) -> Array:
        return x @ w[f"{name}/weight"] + w[f"{name}/bias"]

    h = _norm(w, "ln_1", x, epsilon)
    x += linear("attn/c_proj", attend(*jnp.split(linear("attn/c_attn", h), 3, axis=-1)))
    h = _norm(w, "ln_2", x, epsilon)
    return x + linear("mlp/c_proj", jax.nn.gelu(linear("mlp/c_fc", h)))


def _norm(w: Arrays, name: str, x: Array, epsilon: float) -> Array:
    """LayerNorm if it has a bias, and else RMSNorm."""
    y = x.astype(np.float32)
    bias = w.get(f"{name}/bias")
    y = y if bias is None else y - y.mean(-1, keepdims=True)
    y = (y * lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + epsilon)).astype(x.dtype)
    return y * w[f"{name}/weight"] + (0 if bias is None else bias)


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _attention(q: Array, keys: list[Array], values: list[Array], is_visible: Array) -> Array:
    """Attend from `q` `[tokens, heads, size]` to one layer's part of each cache.

    Each head of the keys and values serves a group of those of `q`.
    """
    count, _, size = q.shape
    # The products below are of plain stacks of matrices, so that no cache has to be transposed.
    q = q.swapaxes(0, 1).reshape(len(keys[0]), -1, size)  # [key heads, group * tokens, size]
    parts = [jnp.matmul(q, x, preferred_element_type=np.float32) for x in keys]
    scores = jnp.concatenate(parts, axis=-1) / size**0.5
    is_visible = jnp.tile(is_visible, (q.shape[1] // count, 1))
    weights = jax.nn.softmax(jnp.where(is_visible, scores, np.finfo(np.float32).min))

    ends = np.cumsum([x.shape[-1] for x in keys])
    shares = jnp.split(weights.astype(q.dtype), ends[:-1], axis=-1)
    mixed = functools.reduce(jnp.add, map(jnp.matmul, shares, values))
    return mixed.reshape(-1, count, size).swapaxes(0, 1).reshape(count, -1)
