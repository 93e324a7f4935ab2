"""Examples and targets as users bring them, turned into clean arrays."""

from typing import Any

import jax
import numpy as np

from evojax_lab.core import devices


def examples(x: Any, y: Any, pad_token: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` `[n, size, ...]` and `y` `[n, ...]`; short rows are padded, given a token."""
    x, y = _numbers("x", _padded(x, pad_token)), _numbers("y", _padded(y, pad_token))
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


def _padded(rows: Any, pad_token: int | None) -> Any:
    is_ragged = isinstance(rows, list | tuple) or np.asarray(rows).dtype == object
    if pad_token is None or not is_ragged or np.ndim(getattr(rows, "columns", 0)):
        return rows
    rows = [np.atleast_1d(row) for row in rows]
    length = max(map(len, rows), default=0)
    return [[*row, *[pad_token] * (length - len(row))] for row in rows]


def _numbers(name: str, data: Any) -> np.ndarray:
    """Return `data` as a finite array `[n, ...]` in the dtype that the device will hold."""
    try:
        array = np.asarray(data)
        if array.dtype == object and array.ndim == 1:  # such as a Series of images
            array = np.asarray(array.tolist())
        if array.dtype.kind not in "iuf":
            array = array.astype(float, casting="same_kind" if array.dtype != object else "unsafe")
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must be numbers, in rows of equal length ({error}). Encode text as numbers, "
            "fill or drop missing values, and pad sequences; a Transformer with a pad_token "
            "pads them itself."
        ) from error
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must hold at least one example, got shape {array.shape}.")
    if array.dtype.kind in "iu" and max(int(array.max()), -int(array.min())) >= 2**31:
        array = array.astype(float)  # These would wrap around as int32.
    with np.errstate(over="ignore"):
        array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if not (is_finite := np.isfinite(array).reshape(len(array), -1).all(axis=1)).all():
        raise ValueError(
            f"{name} has NaN or infinity in {np.sum(~is_finite)} row(s), the first being row "
            f"{np.argmin(is_finite)}. Fill or drop them."
        )
    return array
