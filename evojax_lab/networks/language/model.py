"""A pretrained language model."""

import dataclasses
import datetime
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from evojax_lab.accel.held import Frozen, Held
from evojax_lab.core import checks, promotion
from evojax_lab.core.errors import EvolutionError
from evojax_lab.core.random import Stream, stream_key
from evojax_lab.networks.language import choosing, decoding, folder, generation, migration, saving
from evojax_lab.networks.language.architecture import Architecture
from evojax_lab.networks.language.decoder import Arrays, Decoder
from evojax_lab.networks.language.settings import Files, changed, read_json
from evojax_lab.networks.language.text import Encoded, Prompt, Text, as_list, is_prompt
from evojax_lab.networks.weights import Trainable

BATCH = 32  # prompts that one model answers at once
SHORTEST = 16  # Fewer tokens are padded to this.
_WINDOW = 512  # tokens, for the loss on a long text
_OVERFLOWED = "The model's logits are NaN. Its weights have overflowed."


@promotion.relaxed
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LanguageModel:
    """A Llama, Qwen or GPT-2 with its tokenizer. Make one with `load`; it needs the extra `llm`.

    >>> model = el.LanguageModel.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> model.generate("What is the capital of France?", max_new_tokens=7)
    'The capital of France is Paris.'
    """

    _architecture: Architecture
    _text: Text
    _evolved: Held
    _frozen: Frozen
    _date: datetime.datetime | None = None  # what a chat template is told; None for the present
    _thinking: bool | None = None  # None leaves it to the chat template

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        trainable: Trainable = None,
        dtype: Any = "float32",
        revision: str | None = None,
        thinking: bool | None = None,
    ) -> "LanguageModel":
        """Read a model in transformers' format. Nothing in it is run as code.

        Args:
            name_or_folder: a local folder, or else a repository on the Hugging Face Hub.
            trainable: says from a weight's path, such as `"model/layers/29/mlp/up_proj/weight"`,
                whether it is evolved. By default all are.
            dtype: `"float32"` or `"bfloat16"`, in which it computes. Params are always float32.
            revision: the repository's branch, tag or commit.
            thinking: whether a model such as Qwen3 reasons before it answers in a chat. By default
                its chat template decides, and Qwen3's says yes.
        """
        name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
        name = checks.one_of("dtype", name, ("float32", "bfloat16"))
        if not isinstance(thinking, bool | None):
            raise TypeError(f"thinking must be True, False or None, got {thinking!r}.")
        texts = folder.read_texts(folder.find(name_or_folder, revision, folder.TEXTS))
        # What is not supported is refused before its weights are downloaded.
        architecture = _architecture(texts, name)
        text = Text(texts)
        if thinking is not None:
            text.require_thinking_switch()
        with folder.open_weights(name_or_folder, revision) as tensors:
            if architecture.is_tied and tensors.has_own_head(architecture):
                architecture = dataclasses.replace(architecture, is_tied=False)
                text = Text(changed(texts, "config.json", {"tie_word_embeddings": False}))
            evolved, frozen = folder.read_weights(tensors, architecture, trainable)
        return cls(architecture, text, Held(evolved), Frozen(frozen), _thinking=thinking)

    @property
    def params(self) -> Arrays:
        """The weights that are evolved, by path. Layers are stacked: `model/layers/0-29/...`."""
        return {path: x.astype(np.float32) for path, x in sorted(self._evolved.arrays.items())}

    def with_params(self, params: Mapping[str, Any]) -> "LanguageModel":
        """Return a copy that has other `params`."""
        wanted = {path: x.shape for path, x in self._evolved.arrays.items()}
        checks.instance("params", params, Mapping, "model.params")
        found = {path: jnp.shape(x) for path, x in params.items()}
        if wrong := sorted(x for x in wanted | found if wanted.get(x) != found.get(x)):
            raise ValueError(
                f"params has {found.get(wrong[0], 'nothing')} for {wrong[0]}, and the model has "
                f"{wanted.get(wrong[0], 'nothing')}. Load it with the trainable= that they had."
            )
        arrays = {x: y if isinstance(y, jax.Array) else jnp.array(y) for x, y in params.items()}
        return dataclasses.replace(self, _evolved=Held(arrays))

    def encode(self, prompt: Prompt, *, chat: bool | None = None) -> list[int]:
        """Return the tokens of text or of a list of messages.

        With `chat`, the default if the model has a template, text is a user's message to answer.
        """
        return self._encode(prompt, chat).tokens

    def decode(self, tokens: Any) -> str:
        """Return the text of `tokens`, without the special ones."""
        return self._text.decode(tokens)

    def generate(
        self,
        prompts: Any,
        *,
        max_new_tokens: int = 32,
        temperature: float = 0.0,
        seed: int = 0,
        chat: bool | None = None,
        choices: Sequence[str] | None = None,
    ) -> Any:
        """Return the reply to a prompt, or a list of those to several, up to the end token.

        At a `temperature` of 0 each token is the likeliest; otherwise it is drawn, by `seed`. The
        model's `generation_config.json` applies too, such as its repetition penalty.

        With `choices` the reply is one of those: the likeliest, or one that is drawn.
        """
        count = checks.count("max_new_tokens", max_new_tokens)
        is_one = is_prompt(prompts)
        temperature = checks.real("temperature", temperature, minimum=0)
        prompts = [prompts] if is_one else as_list("prompts", prompts)
        keys = sampling_keys(stream_key(seed, Stream.EVALUATE), len(prompts))
        if choices is None:
            texts = self._written(prompts, chat, count, temperature, keys)
        else:
            texts = self._chosen(prompts, chat, choosing.checked(choices), temperature, keys)
        return texts[0] if is_one else texts

    def probabilities(
        self, prompts: Any, choices: Sequence[str], *, chat: bool | None = None
    ) -> np.ndarray:
        """Return how likely each of `choices` is as the reply, given that it is one of them.

        That is `[choices]` for a prompt, and `[prompts, choices]` for several.
        """
        is_one = is_prompt(prompts)
        prompts = [prompts] if is_one else as_list("prompts", prompts)
        chances = self._chances(prompts, chat, choosing.checked(choices), temperature=1)
        return chances[0] if is_one else chances

    def logits(self, tokens: Any) -> np.ndarray:
        """Return `[len(tokens), vocabulary]`, each row for the token that comes next.

        Text is encoded as it is, with no chat template.
        """
        a = self._architecture
        tokens = np.asarray(self.encode(tokens, chat=False) if isinstance(tokens, str) else tokens)
        tokens = tokens[0] if tokens.ndim == 2 and len(tokens) == 1 else tokens
        is_valid = tokens.ndim == 1 and 0 < len(tokens) <= a.max_positions
        if not is_valid or not np.isin(tokens, np.arange(a.vocab_size)).all():
            raise ValueError(
                f"tokens must be one sequence of 1 to {a.max_positions} whole numbers below "
                f"{a.vocab_size}, got {tokens!r}."
            )
        padding = generation.rounded_up(len(tokens), SHORTEST) - len(tokens)
        padded = np.pad(tokens.astype(np.int32), (0, padding))
        return np.array(_logits(self._evolved.arrays, *self._rest, padded))[: len(tokens)]

    def loss(self, text: str) -> float:
        """Return the cross-entropy on plain `text`, in nats a token, read in windows of 512."""
        if len(tokens := np.array(self.encode(text, chat=False))) < 2:
            raise ValueError(f"The loss needs a text of two tokens or more, got {text!r}.")
        total = 0.0
        size = min(_WINDOW, self._architecture.max_positions)
        for start in range(0, len(tokens) - 1, size):
            window = tokens[start : start + size + 1]
            losses = optax.softmax_cross_entropy_with_integer_labels
            total += float(losses(self.logits(window[:-1]), window[1:]).sum())
        return total / (len(tokens) - 1)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a folder that `load` and transformers read, with the weights in float32.

        It refuses a folder with a model's files that it did not write, or that have been edited.
        """
        weights = self._evolved.arrays | self._frozen.arrays
        saving.write(pathlib.Path(path).expanduser(), self._text.files, self._architecture, weights)

    def __repr__(self) -> str:
        evolved, frozen = (
            sum(y.size for y in x.arrays.values()) for x in (self._evolved, self._frozen)
        )
        kind = read_json(self._text.files, "config.json")["model_type"]
        return f"LanguageModel({kind}, {evolved:,} weights to evolve, {frozen:,} frozen)"

    @property
    def _rest(self) -> tuple[Arrays, Architecture]:
        """What a program takes beside the params."""
        return self._frozen.arrays, self._architecture

    def _encode(self, prompt: Prompt, chat: bool | None) -> Encoded:
        now = self._date or datetime.datetime.now()
        encoded = self._text.encode(prompt, chat, now, self._thinking)
        largest = max(encoded.tokens, default=0)
        if largest >= (size := self._architecture.vocab_size):
            raise ValueError(
                f"The tokenizer gives the token {largest}, but the model has {size}. Use the "
                "tokenizer's files that belong to it."
            )
        return encoded

    def _prepared(
        self, prompts: list[Prompt], chat: bool | None, room: int, temperature: float
    ) -> list[Encoded]:
        """Return the encoded prompts, if replies of `room` tokens can be written after them."""
        if temperature:
            self._architecture.decoding.require_drawable()
        encoded = [self._encode(prompt, chat) for prompt in prompts]
        self._require_room(encoded, room, f"max_new_tokens={room}")
        return encoded

    def _with_choices(
        self, prompts: list[Prompt], chat: bool | None, choices: Sequence[str]
    ) -> tuple[list[Encoded], np.ndarray]:
        """Return the encoded prompts, and the tokens of the choices after each."""
        encoded = [self._encode(prompt, chat) for prompt in prompts]
        table = choosing.encoded(self._text, encoded, choices)
        self._require_room(encoded, table.shape[-1], "the longest choice")
        return encoded, table

    def _require_room(self, encoded: list[Encoded], room: int, reply: str) -> None:
        limit = self._architecture.max_positions
        for i, (tokens, _) in enumerate(encoded):
            if not 0 < len(tokens) <= limit - room:
                raise ValueError(
                    f"Prompt {i} has {len(tokens)} tokens. It needs one or more, and with "
                    f"{reply} it must fit the model's {limit} positions."
                )

    def _written(
        self,
        prompts: list[Prompt],
        chat: bool | None,
        count: int,
        temperature: float,
        keys: np.ndarray,
    ) -> list[str]:
        encoded = self._prepared(prompts, chat, count, temperature)
        texts = list[str]()
        for rows, batch in _batches(encoded, count, temperature):
            batch = batch.replace(keys=keys[rows] if temperature else None)
            tokens = np.asarray(_replies(self._evolved.arrays, *self._rest, batch))
            if generation.has_failed(tokens):
                raise EvolutionError(_OVERFLOWED)
            texts += map(self._text.decode, tokens, encoded[rows[0] :])
        return texts

    def _chosen(
        self,
        prompts: list[Prompt],
        chat: bool | None,
        choices: Sequence[str],
        temperature: float,
        keys: np.ndarray,
    ) -> list[str]:
        chances = self._chances(prompts, chat, choices, temperature)
        draws = zip(map(np.random.default_rng, keys), chances, strict=True)
        return [choices[rng.choice(len(choices), p=own)] for rng, own in draws]

    def _chances(
        self, prompts: list[Prompt], chat: bool | None, choices: Sequence[str], temperature: float
    ) -> np.ndarray:
        encoded, table = self._with_choices(prompts, chat, choices)
        likelihoods = np.zeros(table.shape[:2])
        for rows, batch in _batches(encoded, table.shape[-1], temperature):
            batch = batch.replace(choices=table[rows])
            likelihoods[rows] = _log_likelihoods(self._evolved.arrays, *self._rest, batch)
        if np.isnan(likelihoods).any():
            raise EvolutionError(_OVERFLOWED)
        return choosing.chances(likelihoods, temperature)

    def _description(self) -> dict[str, Any]:
        return {
            "text_version": migration.VERSION,
            "files": self._text.files,
            "dtype": self._architecture.dtype,
            "date": self._date and self._date.isoformat(),
            "thinking": self._thinking,
        }

    @classmethod
    def _described(cls, saved: dict[str, Any], evolved: Arrays, frozen: Arrays) -> "LanguageModel":
        saved = migration.migrated(saved)
        texts = {name: text for name, text in saved["files"].items() if folder.is_text(name)}
        date = saved["date"] and datetime.datetime.fromisoformat(saved["date"])
        architecture = _architecture(texts, saved["dtype"])
        thinking = saved.get("thinking")
        return cls(architecture, Text(texts), Held(evolved), Frozen(frozen), date, thinking)


def sampling_keys(key: np.ndarray, count: int) -> np.ndarray:
    """Return the data `[count, 2]` of a key for each prompt."""
    return np.random.SeedSequence(key.tolist()).generate_state(2 * count).reshape(count, 2)


def _batches(
    encoded: list[Encoded], room: int, temperature: float
) -> Iterator[tuple[np.ndarray, generation.Batch]]:
    """Yield batches of one size, each with its prompts' rows. The last prompt fills the last."""
    size = min(generation.rounded_up(len(encoded)), BATCH)
    settings = {"keys": None, "temperature": temperature, "max_new_tokens": room}
    for start in range(0, len(encoded), size):
        rows = np.minimum(np.arange(start, start + size), len(encoded) - 1)
        own = [encoded[i].tokens for i in rows]
        length = generation.rounded_up(max(map(len, own)), SHORTEST)
        yield rows, generation.Batch.of(own, 0, length, **settings)


def _architecture(texts: Files, dtype: str) -> Architecture:
    config = read_json(texts, "config.json")
    # Older models keep the settings for generation in their config.json.
    for_replies = read_json(texts, decoding.FILE) if decoding.FILE in texts else config
    return Architecture.of(config, for_replies, dtype)


_replies = jax.jit(generation.replies)
_log_likelihoods = jax.jit(choosing.log_likelihoods)


@jax.jit
def _logits(params: Arrays, frozen: Arrays, architecture: Architecture, tokens: Array) -> Array:
    decoder = Decoder.of(architecture, params | frozen)
    return decoder.logits(decoder.read(tokens)[0])
