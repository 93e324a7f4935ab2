"""A directory of checkpoints: Orbax steps, each with named arrays and a JSON manifest."""

import contextlib
import json
import os
import pathlib
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import filelock
import jax.numpy as jnp
import numpy as np

from evojax_lab.core.process import logging_untouched
from evojax_lab.io import locks

with logging_untouched():
    import orbax.checkpoint as ocp

FORMAT, VERSION = "evojax_lab.checkpoint", 5

_KEPT = 3
_PREFIX = "evojax_generation"
# A step is written as a draft, is whole once it is new, and then takes the place of any older one.
_NEW, _DRAFT = ".evojax-new", ".orbax-checkpoint-tmp"
_STEP = re.compile(rf"{_PREFIX}_(0|[1-9][0-9]*)({re.escape(_NEW)})?({re.escape(_DRAFT)})?")
_MARKS, _ITEMS = ("_CHECKPOINT_METADATA", "commit_success.txt"), ("arrays", "manifest")


class Saved(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    info: dict[str, Any]
    damaged: dict[int, str]  # the later steps, and what is wrong with each


class Directory:
    """It is used by the first process alone, however many share the run."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out."""
        file = self.path / "lock"
        marker = self.path / "evojax_running"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if file.is_symlink() or file.is_dir() or (file.exists() and file.stat().st_size):
                file = self.path / "evojax_lock"  # Ours is an empty file, so that is the user's.
            lock = locks.acquired(file, marker)
        except filelock.Timeout:
            if_killed = f" If that run was killed, delete {marker}." if marker.exists() else ""
            raise BlockingIOError(
                f"Another run is using {self.path}. Wait for it to end, or give each run its own "
                f"checkpoint_dir.{if_killed}"
            ) from None
        except OSError as error:
            message = f"Cannot write to {self.path}: {error.strerror}. Choose another directory."
            raise OSError(error.errno, message) from error
        try:
            yield
        finally:
            lock.release()

    def write(self, step: int, arrays: dict[str, np.ndarray], info: dict[str, Any]) -> None:
        """Add or replace a step, whole or not at all, and then drop the oldest."""
        types = [[name, x.dtype.name, x.shape] for name, x in arrays.items()]
        manifest = {"format": FORMAT, "version": VERSION, "info": info, "arrays": types}
        manifest["crc32"] = _checksum(manifest, arrays)
        # Orbax spends milliseconds on each array, and refuses empty ones. So they go end to end.
        data = np.concatenate([_bytes(x) for x in arrays.values()])
        items = {
            "manifest": ocp.args.JsonSave(manifest),
            "arrays": ocp.args.PyTreeSave({"bytes": data}),
        }
        name = f"{_PREFIX}_{step}"
        if os.path.lexists(place := self.path / name) and (
            place.is_symlink() or not _is_step(place)
        ):
            raise FileExistsError(f"{place} is in the way of a checkpoint. Move or rename it.")
        try:
            self._tidy()
            with _plain_name(self.path) as path, _checkpointer() as checkpointer:
                checkpointer.save(path / (name + _NEW), args=ocp.args.Composite(**items))
            self._tidy()
            for old, folder in sorted(self._steps().items())[:-_KEPT]:
                if old != step and not folder.is_symlink():
                    _remove(folder)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as the latter.
            with contextlib.suppress(OSError):
                self._tidy()
            raise OSError(
                f"Could not write a checkpoint to {self.path}; the earlier ones are whole. Make "
                f"room there, and run again. The cause: {error}"
            ) from error

    def read(self) -> Saved | None:
        """Return the newest step that is whole, or None if there are no steps."""
        damaged: dict[int, str] = {}
        for step, folder in sorted(self._steps().items(), reverse=True):
            with _plain_name(self.path) as path:
                try:
                    return Saved(step, *self._read(path / folder.name), damaged)
                except (_TooNew, MemoryError):
                    raise
                except Exception as error:  # Orbax's errors have no common class.
                    damaged[step] = f"{type(error).__name__}: {str(error)[:100]}"
        if damaged:
            raise ValueError(
                f"Every checkpoint in {self.path} is damaged: {damaged}. Restore them from a copy, "
                "or use another checkpoint_dir to start again."
            )
        return None

    def set_aside(self, step: int) -> pathlib.Path:
        """Move a damaged step out of the way of the one that will replace it."""
        self._tidy()
        name = f"{_PREFIX}_{step}"
        folder = pathlib.Path(tempfile.mkdtemp(prefix="damaged_", dir=self.path))
        return (self.path / name).rename(folder / name)

    def _named(self) -> list[tuple[pathlib.Path, re.Match[str]]]:
        """Return the folders that are named as ours are; a new step comes after its older one."""
        folders = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [(x, match) for x in folders if (match := _STEP.fullmatch(x.name)) and x.is_dir()]

    def _steps(self) -> dict[int, pathlib.Path]:
        return {int(match[1]): x for x, match in self._named() if not match[3] and _is_step(x)}

    def _tidy(self) -> None:
        """Drop drafts, and put new steps in their places. A kill at any point loses nothing."""
        for folder, match in self._named():
            if match[3] and not folder.is_symlink():
                shutil.rmtree(folder)
            elif match[2] and not match[3]:
                if (place := self.path / f"{_PREFIX}_{match[1]}").exists():
                    _remove(place, others_to=folder)
                folder.rename(place)

    def _read(self, folder: pathlib.Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        def item(name: str, args: Any) -> Any:
            with _checkpointer() as checkpointer:
                return checkpointer.restore(folder, args=ocp.args.Composite(**{name: args}))[name]

        manifest = item("manifest", ocp.args.JsonRestore())
        if manifest["version"] > VERSION:
            raise _TooNew(
                f"{self.path} has format version {manifest['version']}, but this evojax_lab reads "
                f"up to {VERSION}. Upgrade evojax_lab."
            )
        data, arrays = item("arrays", ocp.args.PyTreeRestore())["bytes"], {}
        for name, dtype, shape in manifest["arrays"]:
            own, data = np.split(data, [np.prod(shape, dtype=int) * jnp.dtype(dtype).itemsize])
            arrays[name] = own.copy().view(jnp.dtype(dtype)).reshape(shape)
        if manifest.pop("crc32") != _checksum(manifest, arrays):
            raise ValueError("its checksum is wrong")
        return arrays, manifest["info"]


class _TooNew(ValueError):
    pass


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    with logging_untouched(), _new_checkpointer() as checkpointer:
        yield checkpointer


def _new_checkpointer() -> Any:
    """Orbax's manager will not do, as it deletes whatever is named like a step or a draft."""
    alone = ocp.options.MultiprocessingOptions(active_processes={0})
    registry = ocp.handlers.create_default_handler_registry(
        manifest=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
        arrays=ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
    )
    handler = ocp.CompositeCheckpointHandler(
        composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
        handler_registry=registry,
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextlib.contextmanager
def _plain_name(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yield `path`, or a link to it if Orbax might take a part of it for a pattern or a URL."""

    def is_plain(path: pathlib.Path) -> bool:
        return all(
            re.fullmatch(r"[\w.-]+", part, re.ASCII) and _DRAFT not in part
            for part in path.parts[1:]
        )

    if is_plain(path := path.absolute()):
        yield path
        return
    scratch = pathlib.Path(tempfile.gettempdir())
    scratch = (
        scratch if is_plain(scratch) or not os.access("/tmp", os.W_OK) else pathlib.Path("/tmp")
    )
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        with contextlib.suppress(OSError):  # Windows may allow no links.
            (link := pathlib.Path(folder, "run")).symlink_to(path, target_is_directory=True)
            path = link
        yield path


def _is_step(folder: pathlib.Path) -> bool:
    """Whether a folder with the name of a step holds one, or what is left of one."""
    return folder.is_dir() and (
        any((folder / x).is_dir() for x in _ITEMS) or set(os.listdir(folder)) <= set(_MARKS)
    )


def _remove(step: pathlib.Path, others_to: pathlib.Path | None = None) -> None:
    """Delete a step, but not what a user has put in its folder."""
    for name in _MARKS:
        (step / name).unlink(missing_ok=True)
    for entry in list(step.iterdir()):
        if entry.name in _ITEMS:
            shutil.rmtree(entry)
        elif others_to is not None:
            entry.rename(others_to / entry.name)
    if not any(step.iterdir()):
        step.rmdir()


def _bytes(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _checksum(manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    """Orbax notices a file that is cut short, but not a changed byte of an array."""
    checksum = zlib.crc32(json.dumps(manifest).encode())
    for x in arrays.values():
        checksum = zlib.crc32(_bytes(x).data, checksum)
    return checksum
