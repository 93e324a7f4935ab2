"""Writes a model's folder, and overwrites only what it wrote there itself.

The header of the weights holds a checksum of each file that was written with them. So a later save
can tell those files from another model's, and from any that the user has edited.
"""

import hashlib
import json
import pathlib
import shutil
import tempfile
from typing import NoReturn

import numpy as np

from evojax_lab.core.errors import needs_extra
from evojax_lab.networks.language.architecture import Architecture
from evojax_lab.networks.language.decoder import Arrays, stacks
from evojax_lab.networks.language.folder import INDEX, WHOLE, texts_in
from evojax_lab.networks.language.settings import Files, changed

_WRITER = "evojax_lab"
# Ours would hide these, and the settings that belong to them would be gone.
_OTHER_WEIGHTS = INDEX, "pytorch_model*.bin", "tf_model*.h5", "flax_model*.msgpack"


def write(folder: pathlib.Path, texts: Files, architecture: Architecture, weights: Arrays) -> None:
    """Write float32: in 16 bits, much of a small change would be rounded away."""
    with needs_extra("llm", "A LanguageModel"):
        import safetensors.numpy
    texts = changed(texts, "config.json", {"dtype": "float32", "torch_dtype": "float32"})
    contents = {name: text.encode() for name, text in texts.items()}
    checksums = {name: _checksum(content) for name, content in contents.items()}
    _require_own(folder, checksums)
    header = {"format": "pt", "writer": _WRITER, "checksums": json.dumps(checksums)}

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:  # If this fails, the old files stay.
        draft = pathlib.Path(name)
        for file, content in contents.items():
            (draft / file).parent.mkdir(exist_ok=True)
            (draft / file).write_bytes(content)
        safetensors.numpy.save_file(_tensors(architecture, weights), draft / WHOLE, header)
        shutil.copymode(draft / "config.json", draft / WHOLE)  # safetensors ignores the umask.
        for file in (WHOLE, *contents):
            (folder / file).parent.mkdir(exist_ok=True)
            if (folder / file).exists():
                shutil.copymode(folder / file, draft / file)
            (draft / file).replace(folder / file)
    for file in texts_in(folder):
        if file not in contents:  # The earlier model's would be read as this one's.
            (folder / file).unlink()


def _tensors(architecture: Architecture, weights: Arrays) -> dict[str, np.ndarray]:
    """Return the weights under transformers' names, with each layer by itself."""
    arrays = {path: np.asarray(x, np.float32) for path, x in weights.items()}
    tensors = {path: arrays[path] for path in architecture.outer_shapes()}
    for layers, stack in stacks(architecture, arrays).items():
        for name, stacked in stack.items():
            for i, x in zip(layers, stacked, strict=True):
                tensors[f"{architecture.layers}/{i}/{name}"] = x
    return {path.replace("/", "."): np.ascontiguousarray(x) for path, x in tensors.items()}


def _require_own(folder: pathlib.Path, new_checksums: dict[str, str]) -> None:
    """Refuse a folder if saving would replace, delete or hide a file that is not ours."""
    for pattern in _OTHER_WEIGHTS:
        for path in folder.glob(pattern):
            _refuse(path)
    headers = {path.name: _header(path) for path in folder.glob("*.safetensors")}
    for name, header in headers.items():
        if header.get("writer") != _WRITER:
            _refuse(folder / name)
    for name in texts_in(folder):
        if WHOLE not in headers or (folder / name).is_symlink():
            _refuse(folder / name)
        # Release 0.1 recorded no checksums, so its files are known only by equalling the new ones.
        old_checksums = json.loads(headers[WHOLE].get("checksums", "{}"))
        found = _checksum((folder / name).read_bytes())
        if found not in (old_checksums.get(name), new_checksums.get(name)):
            _refuse(folder / name)


def _header(path: pathlib.Path) -> dict[str, str]:
    """Return the notes in a file of weights. A link, as in the Hub's cache, is never ours."""
    import safetensors

    if path.is_symlink():
        return {}
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except safetensors.SafetensorError:
        return {}


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _refuse(path: pathlib.Path) -> NoReturn:
    raise ValueError(
        f"{path} was not saved from here, or has been edited since. A model saved beside it would "
        "replace or hide it, so nothing was written. Name another folder, or move that file."
    )
