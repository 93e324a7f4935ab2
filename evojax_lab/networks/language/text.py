"""Between text and tokens: a model's tokenizer, and its chat template."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from evojax_lab.core.errors import needs_extra
from evojax_lab.networks.language.settings import Files, read_json

Prompt = str | Sequence[Mapping[str, Any]]

_CLEANS_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
# What loses its spaces under `clean_up_tokenization_spaces`, in this order.
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"


class Encoded(NamedTuple):
    tokens: list[int]
    is_chat: bool  # whether the reply is a message of its own, and not the rest of a text


class Text:
    """It is made from the text of the files, so that a saved solution can hold it."""

    def __init__(self, files: Files) -> None:
        with needs_extra("llm", "A LanguageModel"):
            import tokenizers

            from evojax_lab.networks.language.chat import templates_in
            from evojax_lab.networks.language.tokenizer import load_tokenizer
        self.files = files
        self._tokenizer, self._special_tokens = load_tokenizer(files)
        self._templates = templates_in(files)
        settings = read_json(files, "tokenizer_config.json")
        self._cleans_spaces = bool(settings.get("clean_up_tokenization_spaces"))
        if isinstance(self._tokenizer.model, tokenizers.models.BPE):  # It adds no spaces to clean.
            self._cleans_spaces &= bool(settings.get(_CLEANS_BPE))

    def __reduce__(self) -> tuple[Any, ...]:
        return Text, (self.files,)

    def encode(
        self,
        prompt: Prompt,
        chat: bool | None,
        now: datetime.datetime,
        thinking: bool | None = None,
    ) -> Encoded:
        """A template that asks for the date is told `now`, and likewise `thinking` if given."""
        from evojax_lab.networks.language.chat import render

        if not is_prompt(prompt):
            raise TypeError(
                'A prompt must be text, or a list of messages such as {"role": "user", "content": '
                f'"Hello"}}; got {prompt!r}.'
            )
        if isinstance(prompt, str) and not (self._templates if chat is None else chat):
            return Encoded(self._tokenizer.encode(prompt).ids, is_chat=False)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = render(self._template(chat), messages, self._special_tokens, now, thinking)
        return Encoded(self._tokenizer.encode(text, add_special_tokens=False).ids, is_chat=True)

    def encode_reply(self, reply: str, prompt: Encoded) -> list[int]:
        """Return the tokens that add `reply` to a prompt."""
        if not prompt.is_chat:
            # Encoded alone, a reply would get the space that a Llama 2 puts before every text.
            start = self._tokenizer.decode(prompt.tokens)
            before = self._tokenizer.encode(start, add_special_tokens=False).ids
            whole = self._tokenizer.encode(start + reply, add_special_tokens=False).ids
            if whole[: len(before)] == before:  # Otherwise a token spans the prompt's end.
                return whole[len(before) :]
        return self._tokenizer.encode(reply, add_special_tokens=False).ids

    def decode(self, tokens: Any, prompt: Encoded | None = None) -> str:
        """Return the text of `tokens`, or with a `prompt` of plain text, what they add to it."""
        tokens = [x for x in np.ravel(tokens).tolist() if x >= 0]
        text = self._tokenizer.decode(tokens)
        if prompt is not None and not prompt.is_chat:
            # A Llama 2's tokenizer drops the space that a text begins with. A reply must keep it.
            start = self._tokenizer.decode(prompt.tokens)
            whole = self._tokenizer.decode(prompt.tokens + tokens)
            if whole.startswith(start):  # Stray bytes in a reply can spoil the prompt's last ones.
                text = whole.removeprefix(start)
        if self._cleans_spaces:
            for spaced in _SPACED:
                text = text.replace(spaced, spaced.strip())
        return text

    def require_thinking_switch(self) -> None:
        """Refuse a model on which `thinking=` would have no effect."""
        from evojax_lab.networks.language.chat import THINKING_SWITCH

        if THINKING_SWITCH not in self._templates.get("default", ""):
            raise ValueError(
                f"This model has no chat template that reads {THINKING_SWITCH}, so its thinking "
                "cannot be switched on or off. Leave out thinking=."
            )

    def _template(self, chat: bool | None) -> str:
        if not self._templates:
            cause = "this model has no chat template"
        elif chat is False:
            cause = "chat is False"
        elif "default" not in self._templates:
            cause = f"none of this model's chat templates {list(self._templates)} is the 'default'"
        else:
            return self._templates["default"]
        raise ValueError(
            f"A chat is not possible, as {cause}. Give plain text to continue, with chat=False."
        )


def is_prompt(x: Any) -> bool:
    if isinstance(x, list | tuple | np.ndarray):
        return len(x) > 0 and all(map(_is_message, x))
    return isinstance(x, str)


def _is_message(x: Any) -> bool:
    return isinstance(x, Mapping) and "role" in x and ("content" in x or "tool_calls" in x)


def as_list(name: str, column: Any) -> list[Any]:
    """Return the items of a list, an array, a Series, or a table of one column."""
    if hasattr(column, "__array__") and (array := np.asarray(column)).ndim:
        array = array[:, 0] if array.shape[1:] == (1,) else array
        return list(array) if array.dtype.kind in "mM" else array.tolist()  # which makes them ints
    if isinstance(column, str | bytes | Mapping | set) or not hasattr(column, "__iter__"):
        raise TypeError(f"{name} must be a list, with an item for each prompt; got {column!r}.")
    return list(column)
