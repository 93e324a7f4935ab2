"""The processes that share a run under `jax.distributed`.

All of them launch the same programs, so whatever follows a clock, a signal or a file is agreed on
first. So is an error: the others would wait for a process that has left.
"""

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from evojax_lab.core.errors import EvolutionError

T = TypeVar("T")

_SHARED_ERRORS = EvolutionError, OSError, ValueError, TypeError, MemoryError


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str


class Processes:
    def __init__(self, mesh: Mesh) -> None:
        self.count = len({device.process_index for device in mesh.devices})
        self.has_failed_together = False
        self.index = jax.process_index() if self.count > 1 else 0

    def gather(self, fn: Callable[[], T]) -> list[T]:
        """Return what `fn` gives on each process. If it fails on any, all of them raise."""
        return self._exchange(fn, multihost_utils.process_allgather)

    def from_leader(self, fn: Callable[[], T]) -> T:
        """Call `fn` on the first process alone, and return its result on all."""

        def broadcast(x: np.ndarray) -> np.ndarray:
            return multihost_utils.broadcast_one_to_all(x)[None]

        return self._exchange(lambda: fn() if self.index == 0 else None, broadcast)[0]

    def _exchange(self, fn: Callable[[], Any], share: Callable[[np.ndarray], Any]) -> list[Any]:
        if self.count == 1:
            return [fn()]

        def sent(value: object) -> list[Any]:
            data = np.frombuffer(pickle.dumps(value), np.uint8)
            # Each length compiles, so lengths are powers of two. Unpickling ignores the padding.
            bits = np.array([max(len(data), 256).bit_length()], np.int32)
            length = 2 ** int(share(bits).max())
            return [pickle.loads(x.tobytes()) for x in share(np.pad(data, (0, length - len(data))))]

        try:
            value = fn()
        except Exception as error:
            kind = next((x for x in _SHARED_ERRORS if isinstance(error, x)), RuntimeError)
            sent(_Failure(kind, f"On process {self.index}: {error}"))
            self.has_failed_together = True
            raise
        values = sent(value)
        for value in values:
            if isinstance(value, _Failure):
                self.has_failed_together = True
                raise value.kind(value.message)
        return values
