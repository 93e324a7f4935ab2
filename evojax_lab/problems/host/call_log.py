"""The calls that a run has made of a plain Python objective, in order, for `result.trials`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evojax_lab.core.genome import Layout
from evojax_lab.core.trial import LazyTrials, Trial
from evojax_lab.problems.host.output import Output, OutputReader

MAX_BYTES = 2**25  # of the latest calls, which are those that are kept

_NO_SEED = -1


class CallRows(NamedTuple):
    """Calls as arrays, with a row for each."""

    points: np.ndarray
    seeds: np.ndarray
    outputs: np.ndarray  # filled up with NaN where a call failed

    @classmethod
    def of(
        cls,
        points: np.ndarray,
        seeds: Sequence[int | None],
        outputs: Sequence[Output],
        reader: OutputReader,
    ) -> "CallRows":
        """A call that gave nothing has the output `()`."""
        width = reader.width + (reader.num_constraints or 0)
        padded = [x if len(x) == width else x + (math.nan,) * (width - len(x)) for x in outputs]
        numbers = [_NO_SEED if seed is None else seed for seed in seeds]
        return cls(points, np.array(numbers, np.int32), np.array(padded).reshape(-1, width))

    def take(self, rows: slice) -> "CallRows":
        return CallRows(self.points[rows], self.seeds[rows], self.outputs[rows])


class CallLog:
    """Keeps the latest calls in arrays with room to grow.

    A row that has been written never changes. So `trials` needs no copy, and takes the same time
    however long the run is.
    """

    def __init__(self, layout: Layout, reader: OutputReader) -> None:
        self._layout = layout
        self._reader = reader
        self._room = CallRows.of(np.zeros((0, layout.dim), layout.dtype), [], [], reader)
        self._filled = 0  # rows of `_room`
        self._count = 0  # all calls, also those that are no longer kept

    def add(self, new: CallRows) -> None:
        count = len(new.seeds)
        is_full = self._filled + count > len(self._room.seeds)
        width = new.outputs.shape[1]  # It grows once, when the first success gives constraints.
        if is_full or width > self._room.outputs.shape[1]:
            self._move(count, width)
        rows = slice(self._filled, self._filled + count)
        self._room.points[rows] = new.points
        self._room.seeds[rows] = new.seeds
        self._room.outputs[rows, :width] = new.outputs
        self._filled += count
        self._count += count

    def trials(self) -> LazyTrials:
        kept = self._kept()
        ids = range(self._count - len(kept.seeds), self._count)
        return LazyTrials(len(ids), lambda rows: self._decoded(ids[rows], kept.take(rows)))

    def save(self, under_way: CallRows | None) -> dict[str, np.ndarray]:
        """Return the log, followed by the calls of a batch that has not been added yet.

        Constraints are flat, so that they join those of a process that has had no success.
        """
        parts = [self._kept()] if under_way is None else [self._kept(), under_way]
        width = self._reader.width
        constraints = [x.outputs[self._successes(x.outputs), width:].ravel() for x in parts]
        return {
            "trials.points": np.concatenate([x.points for x in parts]),
            "trials.seeds": np.concatenate([x.seeds for x in parts]),
            "trials.outputs": np.concatenate([x.outputs[:, :width] for x in parts]),
            "trials.constraints": np.concatenate(constraints),
            "trials.dropped": np.array([self._count - len(parts[0].seeds)]),
        }

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        """Fill an empty log with what `save` gave. Older checkpoints have none of that."""
        if "trials.points" not in saved:
            return
        outputs = saved["trials.outputs"]
        is_success = self._successes(outputs)
        num_constraints = len(saved["trials.constraints"]) // max(is_success.sum(), 1)
        constraints = np.full((len(outputs), num_constraints), np.nan)
        constraints[is_success] = saved["trials.constraints"].reshape(constraints[is_success].shape)
        outputs = np.concatenate([outputs, constraints], axis=1)
        self._count = int(saved["trials.dropped"].sum())
        self.add(CallRows(saved["trials.points"], saved["trials.seeds"], outputs))

    def _kept(self) -> CallRows:
        first = max(self._filled - self._most_rows(), 0)
        return self._room.take(slice(first, self._filled))

    def _most_rows(self) -> int:
        row_bytes = sum(x.itemsize * math.prod(x.shape[1:]) for x in self._room)
        return MAX_BYTES // row_bytes

    def _move(self, more: int, width: int) -> None:
        """Copy the rows that are kept into new arrays, with room for as many again, and `more`."""
        kept = self._kept()
        count, old_width = kept.outputs.shape
        size = 2 * count + more
        room = CallRows(
            points=np.empty((size, self._layout.dim), self._layout.dtype),
            seeds=np.empty(size, np.int32),
            outputs=np.full((size, max(width, old_width)), np.nan),
        )
        room.points[:count] = kept.points
        room.seeds[:count] = kept.seeds
        room.outputs[:count, :old_width] = kept.outputs
        self._room = room
        self._filled = count

    def _successes(self, outputs: np.ndarray) -> np.ndarray:
        return np.isfinite(outputs[:, : self._reader.num_values]).all(axis=1)

    def _decoded(self, ids: range, rows: CallRows) -> list[Trial]:
        params_of = self._layout.members_of(self._layout.unflatten(rows.points))
        seeds = [None if seed == _NO_SEED else seed for seed in rows.seeds.tolist()]
        outputs = rows.outputs.tolist()
        return [
            self._reader.as_trial(number, params_of(i), outputs[i], seeds[i])
            for i, number in enumerate(ids)
        ]
