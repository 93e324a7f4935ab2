"""Examples and targets as users bring them, turned into clean arrays."""

from typing import Any

import jax
import numpy as np

from evojax_lab.core import devices
from evojax_lab.core.genome import as_array

_WHOLE = 2**24  # float32 holds every whole number up to here
_SAMPLE = 10_000  # rows; among many more, ordinary numbers round to the same one by chance


def examples(x: Any, y: Any, pad_token: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` `[n, size, ...]` and `y` `[n, ...]`; short rows are padded, given a token."""
    require_aligned(x, y)
    x = _numbers("x", _padded(x, pad_token))
    y = _numbers("y", _padded(y, pad_token))
    if len(x) != len(y):
        raise ValueError(
            f"x has {len(x)} examples and y has {len(y)}. Give one target for each example, "
            "with examples along the first axis."
        )
    return x[:, None] if x.ndim == 1 else x, y


def labels(name: str, y: np.ndarray, purpose: str) -> np.ndarray:
    """Return classes or tokens as int32."""
    if (wrong := y[(y < 0) | (y % 1 > 0)]).size:
        raise ValueError(
            f"{purpose} needs classes 0, 1, 2, ..., but {name} has {wrong[0]}. "
            f"Renumber them with numpy.unique({name}, return_inverse=True), or use loss='mse'."
        )
    devices.require_memory(
        f"One member's numbers for classes up to {int(y.max())} in {name}",
        4 * int(y.max()) * min(y.size, 2**16),
        f"Renumber the classes with numpy.unique({name}, return_inverse=True).",
    )
    return y.astype(np.int32)


def tokens(name: str, sequences: np.ndarray) -> np.ndarray:
    """Return sequences of tokens as int32 `[n, length]`."""
    if sequences.ndim > 2 and sequences.shape[2:] != (1,):
        raise ValueError(
            f"For a network that generates, {name} must be tokens of shape (n, length), got "
            f"{sequences.shape}. For one-hot rows, take {name}.argmax(-1)."
        )
    return labels(name, sequences.reshape(len(sequences), -1), "A network that generates")


def is_one_hot(y: np.ndarray) -> bool:
    return y.ndim == 2 and y.shape[1] > 1 and bool(np.allclose(y.sum(axis=1), 1))


def require_aligned(x: Any, y: Any, names: tuple[str, str] = ("x", "y")) -> None:
    """Refuse pandas rows that pair up one way by position, and another by label."""
    if not (hasattr(x, "iloc") and hasattr(y, "iloc")) or x.index.equals(y.index):
        return
    if x.index.isin(y.index).all() and y.index.isin(x.index).all() and len(x) == len(y):
        a, b = names
        raise ValueError(
            f"{a} and {b} have the same index in different orders. To pair their rows by label, "
            f"pass {b}.loc[{a}.index]; by position, {b}.to_numpy()."
        )


def _padded(rows: Any, pad_token: int | None) -> Any:
    is_ragged = isinstance(rows, list | tuple) or np.asarray(rows).dtype == object
    if pad_token is None or not is_ragged or np.ndim(getattr(rows, "columns", 0)):
        return rows
    rows = [np.atleast_1d(row) for row in rows]
    length = max(map(len, rows), default=0)
    return [[*row, *[pad_token] * (length - len(row))] for row in rows]


def _numbers(name: str, data: Any) -> np.ndarray:
    """Return `data` as a finite array `[n, ...]` in the dtype that the device will hold."""
    array = as_array(data, name)
    array = array.astype(float) if array.dtype.kind not in "iuf" else array
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must hold at least one example, got shape {array.shape}.")
    largest = max(float(array.max()), -float(array.min()))
    is_wide = jax.config.read("jax_enable_x64")
    if largest > _WHOLE and not is_wide:
        _require_distinct(name, array[:_SAMPLE].reshape(min(len(array), _SAMPLE), -1))
    # As integers, these would wrap around in int32, or be rounded to float32 by the network.
    if array.dtype.kind in "iu" and largest >= (_WHOLE if is_wide else 2**31):
        array = array.astype(float)
    with np.errstate(over="ignore"):  # It is a copy: the device may share the memory that it gets.
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    if not (is_finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise ValueError(
            f"{name} has NaN or infinity in {np.sum(~is_finite)} row(s), the first being row "
            f"{np.argmin(is_finite)}. Fill or drop them."
        )
    return array


def _require_distinct(name: str, rows: np.ndarray) -> None:
    """Refuse a column of large numbers, such as timestamps, of which float32 merges over 1%."""
    for i in np.flatnonzero(np.abs(rows, dtype=float).max(axis=0) > _WHOLE):
        exact = np.unique(rows[:, i])
        with np.errstate(over="ignore", invalid="ignore"):
            merged = np.flatnonzero(np.diff(exact.astype(np.float32)) == 0)
        if len(merged) > len(exact) / 100:
            a, b = exact[merged[0] :][:2]
            raise ValueError(
                f"Column {i} of {name} has {a} and {b}, which are the same number in float32. "
                "Subtract an offset, such as the first timestamp, and rescale; or turn on "
                "jax_enable_x64."
            )
