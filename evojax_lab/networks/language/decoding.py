"""What a model's `generation_config.json` says: where a reply ends, and which tokens it may take.

The arguments of `generate` replace the file's `do_sample`, `temperature` and longest length.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.core import checks
from evojax_lab.networks.language import settings
from evojax_lab.networks.language.settings import Settings, Supported

FILE = "generation_config.json"
# Settings that would change a reply, and the values with which they do not.
_SUPPORTED: Supported = {
    "bad_words_ids": ([],),
    "constraints": (),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_bos_token_to_be_generated": (False,),
    "force_words_ids": (),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "guidance_scale": (1,),
    "max_time": (),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "remove_invalid_values": (False,),
    "sequence_bias": ([],),
    "stop_strings": ([],),
    "token_healing": (False,),
    "watermarking_config": (),
}
# Likewise for settings that act only when tokens are drawn.
_SUPPORTED_FOR_DRAWS: Supported = {
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "top_h": (),
    "typical_p": (1,),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decoding:
    """Its fields have the names of the file's settings, except for the first and the last."""

    end_tokens: tuple[int, ...]
    repetition_penalty: float
    suppress_tokens: tuple[int, ...]
    begin_suppress_tokens: tuple[int, ...]
    min_length: int  # of prompt and reply together
    min_new_tokens: int
    top_k: int  # 0 for all
    top_p: float
    min_p: float
    unsupported_for_draws: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, given: Settings) -> "Decoding":
        settings.require_supported(FILE, given, _SUPPORTED)
        given = settings.without_nulls(given)

        def tokens(name: str) -> tuple[int, ...]:
            return tuple(np.ravel(given.get(name, [])).tolist())

        def number(name: str, default: float) -> float:
            return checks.real(f"{name} in {FILE}", given.get(name, default), minimum=0)

        refused = settings.unsupported(given, _SUPPORTED_FOR_DRAWS)
        return cls(
            end_tokens=tokens("eos_token_id"),
            repetition_penalty=number("repetition_penalty", 1),
            suppress_tokens=tokens("suppress_tokens"),
            begin_suppress_tokens=tokens("begin_suppress_tokens"),
            min_length=0 if "min_new_tokens" in given else int(number("min_length", 0)),
            min_new_tokens=int(number("min_new_tokens", 0)),
            top_k=int(number("top_k", 0)),
            top_p=number("top_p", 1),
            min_p=number("min_p", 0),
            unsupported_for_draws=tuple((name, given[name]) for name in refused),
        )

    def require_drawable(self) -> None:
        """Refuse to draw tokens if the file asks for a kind of draw that is not implemented."""
        settings.require_supported(FILE, dict(self.unsupported_for_draws), _SUPPORTED_FOR_DRAWS)

    def penalized(self, logits: Array, prompt: Array, reply: Array, step: Array) -> Array:
        """Return the logits for token number `step` of a reply.

        In `prompt` and `reply`, a negative number is padding, or a token that is yet to come.
        """
        vocabulary = jnp.arange(len(logits))

        def without(logits: Array, tokens: tuple[int, ...], applies: Array | bool) -> Array:
            if not tokens:
                return logits
            return jnp.where(applies & jnp.isin(vocabulary, np.array(tokens)), -jnp.inf, logits)

        if (penalty := self.repetition_penalty) != 1:  # Keskar et al. 2019, section 4.1
            earlier = jnp.concatenate([prompt, reply])
            places = jnp.where(earlier < 0, len(logits), earlier)
            is_repeat = jnp.zeros(len(logits), bool).at[places].set(True, mode="drop")
            lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
            logits = jnp.where(is_repeat, lowered, logits)
        if self.min_length or self.min_new_tokens:
            length = (prompt >= 0).sum() + step
            is_short = (length < self.min_length) | (step < self.min_new_tokens)
            logits = without(logits, self.end_tokens, is_short)
        logits = without(logits, self.begin_suppress_tokens, step == 0)
        return without(logits, self.suppress_tokens, True)

    def truncated(self, logits: Array, temperature: Array) -> Array:
        """Return logits that leave no chance to the tokens that a draw must not take."""
        lowest: Array | float = -jnp.inf
        if self.top_k or self.top_p < 1:
            top = lax.top_k(logits, min(self.top_k or len(logits), len(logits)))[0]
            lowest = top[-1]
            if self.top_p < 1:  # Keep the fewest tokens whose chances add up to `top_p`.
                chances = jax.nn.softmax(top / temperature)
                lowest = top[jnp.sum(jnp.cumsum(chances[:-1]) < self.top_p)]
        if self.min_p:
            lowest = jnp.maximum(lowest, logits.max() + temperature * jnp.log(self.min_p))
        return jnp.where(logits < lowest, -jnp.inf, logits)  # A NaN stays, and fails the reply.
