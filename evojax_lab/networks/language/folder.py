"""A model's folder: settings as text, and weights in safetensors. No code, and no pickle."""

import contextlib
import itertools
import json
import math
import os
import pathlib
import tempfile
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evojax_lab.core import devices
from evojax_lab.core.errors import needs_extra
from evojax_lab.networks.language.architecture import Architecture
from evojax_lab.networks.language.decoder import Arrays, stacks
from evojax_lab.networks.language.text import read_json
from evojax_lab.networks.weights import Trainable, chosen

TEXTS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OURS = {"format": "pt", "writer": "evojax_lab"}
WEIGHTS = _WHOLE, _INDEX, "model-*.safetensors"


def find(
    name: str | os.PathLike[str], revision: str | None, files: tuple[str, ...]
) -> pathlib.Path:
    """Return a local folder as it is, or that of a repository, with these files downloaded."""
    with needs_extra("llm", "A LanguageModel"):
        import huggingface_hub
        import jinja2  # noqa: F401
        import safetensors  # noqa: F401
    if (path := pathlib.Path(name).expanduser()).is_dir():
        return path.resolve()
    if not isinstance(name, str) or path.exists() or name.startswith((".", "/", "~")):
        raise FileNotFoundError(f"{name} is no folder. Name the one that holds config.json.")
    try:
        found = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*files])
    except Exception as error:
        error.add_note(f"{name!r} is no folder here, so it was sought on the Hugging Face Hub.")
        raise
    return pathlib.Path(found).resolve()


def read_texts(folder: pathlib.Path) -> dict[str, str]:
    if not (folder / "config.json").exists():
        raise FileNotFoundError(
            f"{folder} has no config.json. Name a model in transformers' format."
        )
    return {x: (folder / x).read_text("utf-8") for x in TEXTS if (folder / x).exists()}


def read_weights(
    folder: pathlib.Path, architecture: Architecture, trainable: Trainable
) -> tuple[Arrays, Arrays]:
    """Return the weights that are evolved, and the frozen ones, in the file's own dtype.

    Neighbouring layers are one stack if the same of their weights are evolved.
    """
    import safetensors

    shapes, names = architecture.shapes(), list(architecture.layer_shapes())
    evolved, parts = chosen(trainable, shapes), tuple[Arrays, Arrays](({}, {}))
    size = jnp.dtype(architecture.dtype).itemsize * sum(map(math.prod, shapes.values()))
    devices.require_memory("This model", size, "Choose a smaller one, or dtype='bfloat16'.")

    def pattern(i: int) -> list[bool]:
        return [f"{architecture.layers}/{i}/{name}" in evolved for name in names]

    with contextlib.ExitStack() as stack:
        try:
            files = [
                stack.enter_context(safetensors.safe_open(x, "numpy")) for x in _shards(folder)
            ]
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"The weights in {folder} are damaged ({error}). Restore them."
            ) from error
        holders = {key: file for file in files for key in file.keys()}  # noqa: SIM118

        def read(path: str) -> np.ndarray:
            key = path.replace("/", ".")
            key = key if key in holders else key.partition(".")[2]  # That of a model with no head.
            x = holders[key].get_tensor(key) if key in holders else None
            if x is None or x.shape != shapes[path] or not jnp.issubdtype(x.dtype, jnp.floating):
                raise ValueError(
                    f"By config.json, {path} is floats of shape {shapes[path]}, but in {folder} it "
                    f"is {'absent' if x is None else f'{x.dtype} of shape {x.shape}'}. Use the "
                    "weights that belong to this config."
                )
            return x

        for path in architecture.outer_shapes():
            parts[path not in evolved][path] = jax.device_put(read(path))
        for flags, group in itertools.groupby(range(architecture.num_layers), pattern):
            layers = list(group)
            for name, is_evolved in zip(names, flags, strict=True):
                stacked = np.stack([read(f"{architecture.layers}/{i}/{name}") for i in layers])
                path = f"{architecture.layers}/{layers[0]}-{layers[-1]}/{name}"
                parts[not is_evolved][path] = jax.device_put(stacked)
    return parts


def write(folder: pathlib.Path, texts: dict[str, str], a: Architecture, weights: Arrays) -> None:
    """Write float32: in 16 bits, much of a small change would be rounded away."""
    import safetensors.numpy

    for path in folder.glob("*.safetensors"):
        with safetensors.safe_open(path, "numpy") as old:
            if old.metadata() != _OURS:
                raise ValueError(
                    f"{folder} holds a model that was not saved from here, whose weights would be "
                    "lost. Name another folder."
                )
    arrays: dict[str, Any] = {x: np.asarray(y, np.float32) for x, y in weights.items()}
    tensors = {path: arrays[path] for path in a.outer_shapes()}
    for layers, stack in stacks(a, arrays).items():
        for name, stacked in stack.items():
            tensors |= {f"{a.layers}/{i}/{name}": x for i, x in zip(layers, stacked, strict=True)}
    tensors = {path.replace("/", "."): np.ascontiguousarray(x) for path, x in tensors.items()}
    config = read_json(texts, "config.json") | {"dtype": "float32", "torch_dtype": "float32"}
    texts = texts | {"config.json": json.dumps(config, indent=2)}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:  # If this fails, the old files stay.
        draft = pathlib.Path(name)
        safetensors.numpy.save_file(tensors, draft / _WHOLE, metadata=_OURS)
        for file, text in texts.items():
            (draft / file).write_text(text, "utf-8")
        for file in (_WHOLE, *texts):
            (draft / file).replace(folder / file)
    for file in {*TEXTS} - texts.keys():  # Another model's would be read as this one's.
        (folder / file).unlink(missing_ok=True)


def _shards(folder: pathlib.Path) -> list[pathlib.Path]:
    if (folder / _WHOLE).exists():
        return [folder / _WHOLE]
    if not (folder / _INDEX).exists():
        raise ValueError(
            f"{folder} has no {_WHOLE}. Pickled weights, such as pytorch_model.bin, are never "
            "read, as loading them can run code. If you trust them, convert them with "
            "transformers: from_pretrained(name).save_pretrained(folder)."
        )
    index = read_json({_INDEX: (folder / _INDEX).read_text("utf-8")}, _INDEX)
    return sorted({folder / pathlib.PurePath(x).name for x in index.get("weight_map", {}).values()})
