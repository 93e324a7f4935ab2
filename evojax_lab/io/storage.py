"""The file format: a NumPy `.npz` archive of arrays and one JSON manifest. Never pickle."""

import contextlib
import errno
import json
import os
import pathlib
import shutil
import uuid
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from evojax_lab.core.types import PyTree
from evojax_lab.core.variables import Variable
from evojax_lab.io import choices

Path = str | os.PathLike[str]


class Format(NamedTuple):
    holds: str
    version: int  # the newest

    @property
    def name(self) -> str:
        return f"evojax_lab.{self.holds}"


SOLUTION = Format("solution", version=5)
_VARIABLES_SINCE = 3
# The first version of each format that holds the variables for which `choices.is_recent` is true
_RECENT_VARIABLES_SINCE = {"solution": 5, "optimizer": 3}
_READERS = {
    SOLUTION.name: "load",
    "evojax_lab.optimizer": "Optimizer.load",
    "evojax_lab.checkpoint": "evolve, given its directory as checkpoint_dir",
}
_DRAFT = ".{name}.{mark}.tmp"


class TooNew(ValueError):
    """A later release has written the file."""


@jax.tree_util.register_pytree_with_keys_class
class _Foreign:
    """Stands in for a container whose class the file cannot hold."""

    def __init__(self, name: str, children: dict[str, Any]) -> None:
        self.name = name
        self.children = children

    def tree_flatten_with_keys(self) -> tuple[list[Any], Any]:
        children = [(jax.tree_util.DictKey(key), x) for key, x in self.children.items()]
        return children, (self.name, *self.children)

    @classmethod
    def tree_unflatten(cls, names: Any, children: Any) -> "_Foreign":
        return cls(names[0], dict(zip(names[1:], children, strict=True)))


class _Entries(dict[str, Any]):
    """A part of a file. Any key that a reader asks for should be there."""

    def __init__(self, path: Path, entries: dict[str, Any]) -> None:
        super().__init__(entries)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return _Entries, (self.path, dict(self))

    def __missing__(self, key: str) -> Any:
        raise damaged(self.path, f"it has no {key!r}")


def write(
    path: Path,
    trees: dict[str, Any],
    info: dict[str, Any],
    version: int = 1,
    kind: Format = SOLUTION,
) -> None:
    """Store named pytrees of arrays and variables, and `info`, which JSON must be able to hold."""
    arrays: dict[str, Any] = {}
    variables = [x for x in jax.tree.leaves(trees) if isinstance(x, Variable)]
    if kind == SOLUTION and variables:
        version = max(version, _VARIABLES_SINCE)
    if any(map(choices.is_recent, variables)):
        version = max(version, _RECENT_VARIABLES_SINCE[kind.holds])
    manifest = {"format": kind.name, "version": version, "info": info}
    manifest["trees"] = {name: _encode(tree, arrays) for name, tree in trees.items()}
    arrays["manifest"] = np.frombuffer(json.dumps(manifest).encode(), np.uint8)
    write_atomically(path, lambda file: np.savez(file, **arrays))


def write_atomically(path: Path, fill: Callable[[BinaryIO], Any]) -> None:
    """Write a file that appears whole or not at all. One that it replaces passes on its mode."""
    path = pathlib.Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. Name a file, such as {path / 'agent'}.")
    draft = path.with_name(_DRAFT.format(name=path.name[:40], mark=uuid.uuid4().hex))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                if path.exists():
                    _inherit_access(draft, path)
                fill(file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        reason = error.strerror or error
        message = f"Could not write {path}: {reason}. An earlier file there is unchanged."
        raise OSError(error.errno, message) from error


def drafts(folder: pathlib.Path, pattern: str) -> list[pathlib.Path]:
    """Return what is left of unfinished writes to the files that match a glob pattern."""
    return list(folder.glob(_DRAFT.format(name=pattern, mark="[0-9a-f]" * 32)))


def _inherit_access(draft: pathlib.Path, old: pathlib.Path) -> None:
    """Give a draft the group and the mode of the file that it will replace.

    Renaming needs no right to write the old file, so a write-protected one is refused here.
    """
    if not os.access(old, os.W_OK):
        raise PermissionError(errno.EACCES, "it is write-protected")
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):  # Only a member of the group may give it a file.
            os.chown(draft, -1, old.stat().st_gid)
    with contextlib.suppress(OSError):  # A mounted bucket or a FAT drive has no modes.
        shutil.copymode(old, draft)


def read(path: Path, kind: Format = SOLUTION) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `trees` and `info` that `write` stored. A key that they lack is a `ValueError`."""
    if (path := pathlib.Path(path).expanduser()).is_dir():
        raise IsADirectoryError(
            f"{path} is a directory, but a saved {kind.holds} is one file. If it holds "
            "checkpoints, call evolve again with it as checkpoint_dir, and save the result."
        )
    with path.open("rb") as file:
        try:
            arrays = np.lib.npyio.NpzFile(file)
            manifest = json.loads(arrays["manifest"].tobytes())
            if (found := manifest["format"]) not in _READERS:
                raise ValueError(f"its format is {found!r}")
            if (version := manifest["version"]) <= kind.version and found == kind.name:
                trees = {name: _decode(tree, arrays) for name, tree in manifest["trees"].items()}
                if "elites" in trees:  # The other trees are the user's own, and stay plain.
                    trees["elites"] = _Entries(path, trees["elites"])
                return _Entries(path, trees), _entries(path, dict(manifest["info"]))
        except KeyError as error:
            raise damaged(path, f"a key is missing: {error}") from error
        except _DAMAGE as error:
            raise damaged(path, repr(error)) from error
    if found != kind.name:
        raise ValueError(f"{path} holds no {kind.holds}. Read it with {_READERS[found]}.")
    raise TooNew(
        f"{path} has format version {version}, but this evojax_lab reads up to {kind.version}. "
        "Upgrade evojax_lab."
    )


def version_of(path: Path, kind: Format) -> int | None:
    """Return the version of a file of that kind, or None if there is no such manifest to read."""
    try:
        with pathlib.Path(path).expanduser().open("rb") as file:
            manifest = json.loads(np.lib.npyio.NpzFile(file)["manifest"].tobytes())
        return int(manifest["version"]) if manifest["format"] == kind.name else None
    except (KeyError, *_DAMAGE):
        return None


def holds(path: Path, kind: Format) -> bool:
    """Whether there is a file of that kind, of any version."""
    return version_of(path, kind) is not None


_DAMAGE = (
    zipfile.BadZipFile,
    AttributeError,
    EOFError,
    IndexError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def damaged(path: Path, cause: str) -> ValueError:
    return ValueError(
        f"{path} is damaged, cut short, or not a saved solution or optimizer ({cause}). "
        "Restore it from a copy, or save it again."
    )


def _entries(path: Path, node: object) -> Any:
    if not isinstance(node, dict):
        return node
    return _Entries(path, {key: _entries(path, child) for key, child in node.items()})


def unknown_classes(tree: PyTree) -> list[str]:
    """Return the names of the containers in a tree from `read` that could not be rebuilt."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, _Foreign))
    return [node.name for node in nodes if isinstance(node, _Foreign)]


def require_known_classes(tree: PyTree, path: Path) -> None:
    """Refuse params from `read` whose containers could not be rebuilt."""
    if classes := unknown_classes(tree):
        raise ValueError(
            f"The params in {path} were held in {classes[0]}. Pass like=, params of the same "
            "structure, such as the problem's x0."
        )


def name_of(path: KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def by_name(tree: PyTree, is_leaf: Any = None) -> dict[tuple[str, ...], Any]:
    """Return the leaves under their keys, attribute names or indices, as text."""
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def _encode(tree: PyTree, arrays: dict[str, Any]) -> Any:
    if tree is None:
        return None
    if type(tree) is dict and all(type(key) in (str, int) for key in tree):
        return {"dict": [[key, _encode(child, arrays)] for key, child in tree.items()]}
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [_encode(child, arrays) for child in tree]}
    if isinstance(tree, Variable):
        return choices.variable_to_json(tree)
    if jax.tree_util.all_leaves([tree]):
        name = f"array_{len(arrays)}"
        array = np.asarray(tree)
        if array.dtype.kind in "OSU":
            raise ValueError(
                f"A file holds numbers, and {tree!r} is none. Text and other objects can be saved "
                "as the options of a Choice, in the solution that a run gives."
            )
        # NumPy's format has no bfloat16 or float8, so those are stored as their bits.
        arrays[name] = array if array.dtype.isbuiltin == 1 else array.view(f"u{array.itemsize}")
        return {"array": name, "dtype": array.dtype.name}
    children = by_name(tree, is_leaf=lambda x: x is not tree).items()
    name = tree.name if isinstance(tree, _Foreign) else type(tree).__name__
    return {"class": name, "children": [[key, _encode(x, arrays)] for (key,), x in children]}


def _decode(node: Any, arrays: Any) -> Any:
    match node:
        case None:
            return None
        case {"array": name, "dtype": dtype}:
            return arrays[name].view(jnp.dtype(dtype))
        case {"variable": kind, "fields": fields}:
            return choices.variable_from_json(kind, fields)
        case {"dict": items}:
            return {key: _decode(child, arrays) for key, child in items}
        case {"list": children}:
            return [_decode(child, arrays) for child in children]
        case {"tuple": children}:
            return tuple(_decode(child, arrays) for child in children)
    return _Foreign(node["class"], {key: _decode(x, arrays) for key, x in node["children"]})


def local_path(path: Path) -> pathlib.Path:
    """Return a `checkpoint_dir` as an absolute path."""
    if not isinstance(path, str | os.PathLike) or not str(path) or "://" in str(path):
        raise ValueError(
            f"checkpoint_dir must be the path of a directory, got {path!r}. A bucket must be "
            "mounted first."
        )
    return pathlib.Path(path).expanduser().resolve()
