"""Reads a model's folder: settings as text, and weights in safetensors. No code, and no pickle."""

import contextlib
import dataclasses
import itertools
import math
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evojax_lab.core import devices
from evojax_lab.core.errors import needs_extra, warn
from evojax_lab.networks.language.architecture import HEAD, Architecture
from evojax_lab.networks.language.decoder import Arrays
from evojax_lab.networks.language.settings import Files, read_json
from evojax_lab.networks.weights import Trainable, chosen

Source = str | os.PathLike[str]  # a folder, or a repository on the Hub

ADAPTER = "adapter_config.json"
WHOLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    ADAPTER,
)
TEXTS = *_SETTINGS, "additional_chat_templates/*.jinja"

_FLOATS = "BF16", "F16", "F32", "F64"
# Older versions of transformers saved these constants among the weights.
_CONSTANTS = ".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"


def is_text(name: str) -> bool:
    """Whether `name` is one of `TEXTS`. A name from a file must not lead out of the folder."""
    is_template = re.fullmatch(r"additional_chat_templates/[^/\\]+\.jinja", name)
    return name in _SETTINGS or bool(is_template)


def texts_in(folder: pathlib.Path) -> list[str]:
    """Return the names of the files among `TEXTS` that a folder has."""
    paths = [path for pattern in TEXTS for path in sorted(folder.glob(pattern))]
    return [path.relative_to(folder).as_posix() for path in paths]


def find(name: Source, revision: str | None, files: Sequence[str]) -> pathlib.Path:
    """Return a local folder as it is, or that of a repository, with these files downloaded."""
    with needs_extra("llm", "A LanguageModel"):
        import huggingface_hub
        import jinja2  # noqa: F401
        import safetensors  # noqa: F401
    if (path := pathlib.Path(name).expanduser()).is_dir():
        if revision is not None:
            raise ValueError(
                f"{name} is a local folder, which has no revision {revision!r}. Leave out "
                "revision, or move the folder to get the repository of that name."
            )
        return path.resolve()
    if not isinstance(name, str) or path.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is no folder. Name the one that holds config.json.")
    try:
        found = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*files])
    except Exception as error:
        error.add_note(f"{name!r} is no folder here, so it was sought on the Hugging Face Hub.")
        raise
    return pathlib.Path(found).resolve()


def read_texts(folder: pathlib.Path) -> Files:
    if (folder / ADAPTER).exists():
        raise ValueError(
            f"{folder} has an {ADAPTER}, and adapters such as LoRA are not supported. Merge it "
            "into the model with PEFT: merge_and_unload().save_pretrained(another_folder)."
        )
    if not (folder / "config.json").exists():
        raise FileNotFoundError(
            f"{folder} has no config.json. Name a model in transformers' format."
        )
    return {name: (folder / name).read_text("utf-8") for name in texts_in(folder)}


@dataclasses.dataclass(frozen=True)
class Tensors:
    """The weights in a folder's open files, which are read when they are asked for."""

    folder: pathlib.Path
    holders: dict[str, Any]  # the file that holds each key

    def key(self, path: str) -> str | None:
        """Return the key of a weight, if it is there. A model with no head has shorter keys."""
        whole = path.replace("/", ".")
        short = whole.removeprefix("model.").removeprefix("transformer.")
        return next((key for key in (whole, short) if key in self.holders), None)

    def read(self, path: str, shape: tuple[int, ...]) -> np.ndarray:
        found = "absent"
        if (key := self.key(path)) is not None:
            entry = self.holders[key].get_slice(key)
            if entry.get_dtype() in _FLOATS and tuple(entry.get_shape()) == shape:
                return self.holders[key].get_tensor(key)
            found = f"{entry.get_dtype()} of shape {tuple(entry.get_shape())}"
        raise ValueError(
            f"By config.json, {path} is floats of shape {shape}, but in {self.folder} it is "
            f"{found}. Use the weights that belong to this config, in 16 bits or more."
        )

    def has_own_head(self, architecture: Architecture) -> bool:
        """Whether the files' head differs from their embedding, whatever config.json says."""
        if not (self.key(HEAD) and self.key(architecture.embedding)):
            return False
        shape = architecture.vocab_size, architecture.width
        return not np.array_equal(self.read(HEAD, shape), self.read(architecture.embedding, shape))


@contextlib.contextmanager
def open_weights(name: Source, revision: str | None) -> Iterator[Tensors]:
    """Open a model's weights, after downloading those of a repository."""
    import safetensors

    folder = find(name, revision, (WHOLE, INDEX))
    shards = [WHOLE]
    if not (folder / WHOLE).exists():
        shards = _shards(folder)
        folder = find(name, revision, shards)
    holders: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for shard in shards:
            try:
                file = stack.enter_context(safetensors.safe_open(folder / shard, "numpy"))
            except (safetensors.SafetensorError, FileNotFoundError) as error:
                raise ValueError(
                    f"{folder / shard} is damaged or absent ({error}). Restore the file."
                ) from error
            holders |= dict.fromkeys(file.keys(), file)
        yield Tensors(folder, holders)


def read_weights(
    tensors: Tensors, architecture: Architecture, trainable: Trainable
) -> tuple[Arrays, Arrays]:
    """Return the weights that are evolved, and the frozen ones, in the file's own dtype.

    Neighbouring layers are one stack if the same of their weights are evolved.
    """
    shapes = architecture.shapes()
    names = list(architecture.layer_shapes())
    evolved_paths = chosen(trainable, shapes)
    size = jnp.dtype(architecture.dtype).itemsize * sum(map(math.prod, shapes.values()))
    devices.require_memory("This model", size, "Choose a smaller one, or dtype='bfloat16'.")
    evolved: Arrays = {}
    frozen: Arrays = {}

    def read(path: str) -> np.ndarray:
        # A tied table is saved once, under either of its names.
        is_under_head = path == architecture.embedding and architecture.is_tied
        if is_under_head and not tensors.key(path) and tensors.key(HEAD):
            return tensors.read(HEAD, shapes[path])
        return tensors.read(path, shapes[path])

    def pattern(i: int) -> list[bool]:
        return [f"{architecture.layers}/{i}/{name}" in evolved_paths for name in names]

    for path in architecture.outer_shapes():
        part = evolved if path in evolved_paths else frozen
        part[path] = jax.device_put(read(path))
    for flags, group in itertools.groupby(range(architecture.num_layers), pattern):
        layers = list(group)
        for name, is_evolved in zip(names, flags, strict=True):
            stacked = np.stack([read(f"{architecture.layers}/{i}/{name}") for i in layers])
            part = evolved if is_evolved else frozen
            part[f"{architecture.layers}/{layers[0]}-{layers[-1]}/{name}"] = jax.device_put(stacked)
    _report_unused(tensors, [*shapes, HEAD])
    return evolved, frozen


def _report_unused(tensors: Tensors, paths: list[str]) -> None:
    """transformers too loads such a model, which may have a trainer's value head, and says so."""
    used = set(map(tensors.key, paths))
    unused = [key for key in tensors.holders if key not in used and not key.endswith(_CONSTANTS)]
    if unused:
        warn(
            f"{tensors.folder} has {len(unused)} weights that its config.json has no place for, "
            f"such as {unused[0]}. They are left out, as in transformers.",
            UserWarning,
        )


def _shards(folder: pathlib.Path) -> list[str]:
    if not (folder / INDEX).exists():
        raise ValueError(
            f"{folder} has no {WHOLE}. Pickled weights, such as pytorch_model.bin, are never "
            "read, as loading them can run code. If you trust them, convert them with "
            "transformers: from_pretrained(name).save_pretrained(folder)."
        )
    index = read_json({INDEX: (folder / INDEX).read_text("utf-8")}, INDEX)
    shards = sorted(set(index.get("weight_map", {}).values()))
    for shard in map(pathlib.PurePath, shards):
        if shard.anchor or ".." in shard.parts:
            raise ValueError(
                f"The model's {INDEX} names {shard}, which is outside its folder. Put the shards "
                "in the folder, and name them from there."
            )
    return shards
