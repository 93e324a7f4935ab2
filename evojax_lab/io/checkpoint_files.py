"""A directory of checkpoints: Orbax steps, each with named arrays and a JSON manifest."""

import contextlib
import json
import pathlib
import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import filelock
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

FORMAT, VERSION = "evojax_lab.checkpoint", 1

_KEPT = 3
_PREFIX = "evojax_generation"  # Orbax prunes whatever has such a name, so no user should pick it.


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
        """Keep other runs out. The system frees the lock if this process is killed."""
        lock = filelock.FileLock(self.path / "lock", blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise BlockingIOError(
                f"Another run is using {self.path}. Wait for it to end, or give each run its own "
                "checkpoint_dir."
            ) from None
        except OSError as error:
            message = f"Cannot write to {self.path}: {error.strerror}. Choose another directory."
            raise OSError(error.errno, message) from error
        try:
            yield
        finally:
            lock.release()

    def write(self, step: int, arrays: dict[str, np.ndarray], info: dict[str, Any]) -> None:
        """Add a step, whole or not at all, and then drop the oldest."""
        types = [[name, x.dtype.name, x.shape] for name, x in arrays.items()]
        manifest = {"format": FORMAT, "version": VERSION, "info": info, "arrays": types}
        manifest["crc32"] = _checksum(manifest, arrays)
        # Orbax spends milliseconds on each array, and refuses empty ones. So they go end to end.
        data = np.concatenate([_bytes(x) for x in arrays.values()])
        items = {
            "manifest": ocp.args.JsonSave(manifest),
            "arrays": ocp.args.PyTreeSave({"bytes": data}),
        }
        try:
            with self._manager() as manager:
                manager.save(step, args=ocp.args.Composite(**items), force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as the latter.
            raise OSError(
                f"Could not write a checkpoint to {self.path}; the earlier ones are whole. Make "
                f"room there, and run again. The cause: {error}"
            ) from error

    def read(self) -> Saved | None:
        """Return the newest step that is whole, or None if there are no steps."""
        damaged: dict[int, str] = {}
        with self._manager() as manager:
            for step in sorted(manager.all_steps(), reverse=True):
                try:
                    return Saved(step, *self._read(manager, step), damaged)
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
        name = f"{_PREFIX}_{step}"
        folder = pathlib.Path(tempfile.mkdtemp(prefix="damaged_", dir=self.path))
        return (self.path / name).rename(folder / name)

    def _read(self, manager: Any, step: int) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        def item(name: str, args: Any) -> Any:
            return manager.restore(step, args=ocp.args.Composite(**{name: args}))[name]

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

    def _manager(self) -> Any:
        alone = ocp.options.MultiprocessingOptions(active_processes={0})
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(_KEPT),
            step_prefix=_PREFIX,
            create=False,
            cleanup_tmp_directories=True,
            enable_async_checkpointing=False,
            lightweight_initialize=True,
            multiprocessing_options=alone,
        )
        handlers = {
            "manifest": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
            "arrays": ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        }
        return ocp.CheckpointManager(self.path, options=options, item_handlers=handlers)


class _TooNew(ValueError):
    pass


def _bytes(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(np.uint8)


def _checksum(manifest: dict[str, Any], arrays: dict[str, np.ndarray]) -> int:
    """Orbax notices a file that is cut short, but not a changed byte of an array."""
    checksum = zlib.crc32(json.dumps(manifest).encode())
    for x in arrays.values():
        checksum = zlib.crc32(_bytes(x).data, checksum)
    return checksum
