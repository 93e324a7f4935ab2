"""Between text and tokens: a model's tokenizer, and its chat template."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from evojax_lab.core.errors import needs_extra

Prompt = str | Sequence[Mapping[str, Any]]


class Text:
    """It is made from the text of the files, so that a saved solution can hold it."""

    def __init__(self, files: dict[str, str]) -> None:
        with needs_extra("llm", "A LanguageModel"):
            import tokenizers
        self.files = files
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(
                f"The model has no usable tokenizer.json ({error!r}). Write one with transformers: "
                "AutoTokenizer.from_pretrained(name).save_pretrained(folder)."
            ) from error
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._settings = read_json(files, "special_tokens_map.json")
        self._settings |= read_json(files, "tokenizer_config.json")
        template = files.get("chat_template.jinja") or self._settings.get("chat_template")
        if isinstance(template, list):
            template = {x["name"]: x["template"] for x in template}.get("default")
        self.template: str | None = template

    def __reduce__(self) -> tuple[Any, ...]:
        return Text, (self.files,)

    def encode(self, prompt: Prompt, chat: bool | None) -> list[int]:
        if not is_prompt(prompt):
            raise TypeError(
                'A prompt must be text, or a list of messages such as {"role": "user", "content": '
                f'"Hello"}}; got {prompt!r}.'
            )
        if isinstance(prompt, str) and not (self.template if chat is None else chat):
            return self._tokenizer.encode(prompt).ids
        if not self.template or chat is False:
            cause = "chat is False" if self.template else "this model has no chat template"
            raise ValueError(f"A chat is not possible, as {cause}. Give plain text to continue.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return self._tokenizer.encode(self._rendered(messages), add_special_tokens=False).ids

    def decode(self, tokens: Any) -> str:
        return self._tokenizer.decode([x for x in np.ravel(tokens).tolist() if x >= 0])

    def _rendered(self, messages: Any) -> str:
        special = {
            name: x["content"] if isinstance(x, dict) else x
            for name, x in self._settings.items()
            if name.endswith("_token") and isinstance(x, str | dict)
        }
        special |= {"tools": None, "documents": None}
        try:
            template = _compiled(self.template)
            return template.render(messages=list(messages), add_generation_prompt=True, **special)
        except Exception as error:
            raise ValueError(
                f"The model's chat template failed, in Jinja's sandbox, with {error!r}. Correct "
                "the messages, or give plain text with chat=False."
            ) from error


def is_prompt(x: Any) -> bool:
    is_chat = isinstance(x, list | tuple | np.ndarray) and len(x) > 0
    is_chat = is_chat and all(isinstance(y, Mapping) and {"role", "content"} <= {*y} for y in x)
    return isinstance(x, str) or is_chat


def as_list(name: str, column: Any) -> list[Any]:
    """Return the items of a list, an array, a Series, or a table of one column."""
    if hasattr(column, "__array__") and (array := np.asarray(column)).ndim:
        array = array[:, 0] if array.shape[1:] == (1,) else array
        return list(array) if array.dtype.kind in "mM" else array.tolist()  # which makes them ints
    if isinstance(column, str | bytes | Mapping | set) or not hasattr(column, "__iter__"):
        raise TypeError(f"{name} must be a list, with an item for each prompt; got {column!r}.")
    return list(column)


def read_json(files: dict[str, str], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, "{}")))
    except (TypeError, ValueError) as error:
        raise ValueError(f"The model's {name} is damaged ({error}). Restore the file.") from error


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    """Templates come with a model, and so are strangers' code."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox.from_string(template)
