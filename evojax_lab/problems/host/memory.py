"""What a run remembers of a plain Python objective's calls, so that it makes none twice."""

import collections
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MEMORY_BYTES = 2**24
_BYTES_PER_CALL = 200  # beside its numbers: its digest, and Python's own
_DIGEST_BYTES = 16
_ROUNDING = 16 * np.finfo(float).eps


class Job(NamedTuple):
    digest: bytes  # of the two others
    point: np.ndarray
    seed: int

    @classmethod
    def of(cls, point: np.ndarray, seed: int) -> "Job":
        digest = hashlib.blake2b(point.tobytes(), digest_size=_DIGEST_BYTES, salt=seed.to_bytes(4))
        return cls(digest.digest(), point, seed)


class Memory:
    """The outputs of the latest calls, by their jobs' digests.

    An output is `width` numbers, the values and then a behaviour. If the call succeeded, its
    constraints follow.

    Attributes:
        best: `[0 or 1, dim]`, the best of the points. No other of them could become the winner.
        unused: the digests of calls that the search has not got yet, as their batch is unfinished.
    """

    def __init__(self, width: int, best: np.ndarray) -> None:
        self.outputs: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()
        self._width, self.best = width, best
        self.unused: set[bytes] = set()

    def __contains__(self, job: Job) -> bool:
        return job.digest in self.outputs

    def add(self, job: Job, output: np.ndarray) -> None:
        self.outputs[job.digest] = output
        self.unused.add(job.digest)

    def forget_used(self) -> None:
        """Keep only the successes of an unfinished batch, and the best point, to test them by."""
        kept = self.unused | {job.digest for job in self.best_jobs()}
        for digest, output in list(self.outputs.items()):
            if digest not in kept or not np.isfinite(output[0]):
                del self.outputs[digest]

    def recall(self, jobs: Sequence[Job], num_constraints: int) -> np.ndarray:
        """Return their outputs as rows, filled up with NaN, and forget the oldest of the others."""
        rows = np.full((len(jobs), self._width + num_constraints), np.nan)
        for row, job in zip(rows, jobs, strict=True):
            self.outputs.move_to_end(job.digest)
            self.unused.discard(job.digest)
            output = self.outputs[job.digest]
            row[: len(output)] = output
        room = _MEMORY_BYTES // (_BYTES_PER_CALL + 8 * rows.shape[1])
        while len(self.outputs) > max(room, 2 * len(jobs)):
            self.outputs.popitem(last=False)
        return rows

    def best_jobs(self) -> list[Job]:
        return [Job.of(point, 0) for point in self.best]

    def note_best(self, jobs: Sequence[Job], sign: int) -> None:
        """Keep the point with the least violation, and of those the best value."""
        known = [(self.outputs[x.digest], x.point) for x in [*self.best_jobs(), *jobs] if x in self]

        def standing(pair: tuple[np.ndarray, np.ndarray]) -> tuple[float, float]:
            output = pair[0].tolist()
            return -sum(x for x in output[self._width :] if x > 0), sign * output[0]

        if finite := [pair for pair in known if np.isfinite(pair[0][0])]:
            self.best = max(finite, key=standing)[1][None].copy()

    def agrees(self, other: "Memory", job: Job) -> bool:
        old, new = self.outputs[job.digest], other.outputs[job.digest]
        return len(old) == len(new) and np.allclose(new, old, _ROUNDING, 0, equal_nan=True)

    def save(self) -> dict[str, np.ndarray]:
        """Constraints are flat, so that they join those of a process that has had no success."""
        width, outputs = self._width, self.outputs
        longer = {digest: x[width:] for digest, x in outputs.items() if len(x) > width}
        return {
            "points": _as_rows(b"".join(outputs)),
            "outputs": np.array([x[:width] for x in outputs.values()], float).reshape(-1, width),
            "best": self.best,
            "unused": _as_rows(b"".join(sorted(self.unused))),
            "constrained": _as_rows(b"".join(longer)),
            "constraints": np.concatenate([np.zeros(0), *longer.values()]),
        }

    @classmethod
    def restored(cls, width: int, saved: dict[str, np.ndarray]) -> "Memory":
        memory = cls(width, saved["best"])
        memory.unused = {digest.tobytes() for digest in saved.get("unused", ())}
        outputs = memory.outputs
        outputs.update(zip((x.tobytes() for x in saved["points"]), saved["outputs"], strict=True))
        if len(digests := saved.get("constrained", np.zeros(0))):
            for digest, row in zip(
                digests, saved["constraints"].reshape(len(digests), -1), strict=True
            ):
                outputs[digest.tobytes()] = np.append(outputs[digest.tobytes()][:width], row)
        return memory


def _as_rows(digests: bytes) -> np.ndarray:
    return np.frombuffer(digests, np.uint8).reshape(-1, _DIGEST_BYTES)
