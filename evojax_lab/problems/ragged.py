"""Sequences of unequal length, as padded arrays and a mask of their real steps."""

from typing import Any, NamedTuple

import numpy as np

from evojax_lab.core import devices
from evojax_lab.core.genome import as_array
from evojax_lab.networks.fields import optional_count
from evojax_lab.policy.policy import Policy
from evojax_lab.policy.sequences import LastStep, NextToken, SourceToTarget, generates
from evojax_lab.problems import data


class Ends(NamedTuple):
    """The tokens that start, end and pad a sequence, where there are any."""

    start: int | None
    end: int | None
    pad: int | None

    @classmethod
    def of(cls, start: Any, end: Any, pad: int | None) -> "Ends":
        end = optional_count("end_token", end, minimum=0)
        if end is not None and end == pad:
            raise ValueError(f"end_token is {end}, as pad_token is, so it would never be learnt.")
        return cls(optional_count("start_token", start, minimum=0), end, pad)


class Examples(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    mask: np.ndarray | None = None  # [n, steps]; None if all count
    per_step: bool | None = None  # as it was given, or as the lengths tell


def reading(network: Any, y: Any, mask: Any, ends: Ends) -> type[Policy]:
    """Return how a network reads an example; `LastStep` for any that is recurrent."""
    kind: type[Policy] = NextToken if y is None or getattr(network, "is_causal", False) else Policy
    kind = SourceToTarget if generates(network) else kind
    kind = LastStep if hasattr(network, "initialize_carry") else kind
    if y is None and kind is not NextToken:
        raise ValueError("y is missing. Only a network such as CausalTransformer does without.")
    for name, value, fits, use in (
        ("mask", mask, kind in (LastStep, NextToken), "recurrent networks, or CausalTransformer"),
        ("start_token", ends.start, y is None, "next tokens, without y; a Transformer has its own"),
        ("end_token", ends.end, issubclass(kind, SourceToTarget), "networks that write tokens"),
    ):
        if value is not None and not fits:
            raise ValueError(f"{name} is for {use}. Leave it out.")
    return kind


def examples(
    kind: type[Policy], x: Any, y: Any, mask: Any, ends: Ends, per_step: bool | None
) -> Examples:
    """Return examples as arrays, in which padding is zeros unless there is a token for it."""
    data.require_aligned(x, y)
    found = Examples(x, y, None, per_step)
    if kind is NextToken and y is None:
        found = _shifted(x, mask, ends)._replace(per_step=per_step)
    elif kind is NextToken or (kind is LastStep and (mask is not None or _is_ragged(x))):
        found = _in_step(x, y, mask, kind is NextToken, per_step)
    elif ends.end is not None:
        rows = [np.append(row[row != ends.pad], ends.end) for row in _rows("y", y)]
        y, is_real = _padded(rows, ends.pad or 0)
        found = Examples(x, y, is_real if ends.pad is None else None, per_step)
    return Examples(*data.examples(found.x, found.y, ends.pad), *found[2:])


def _shifted(x: Any, mask: Any, ends: Ends) -> Examples:
    rows = _rows("x", x)
    if mask is not None:
        rows = [row[keep[: len(row)]] for row, keep in zip(rows, _mask(mask, rows), strict=True)]
    first, last = ([] if token is None else [token] for token in ends[:2])
    tokens, is_real = _padded([np.array([*first, *row.ravel(), *last]) for row in rows])
    are_tokens = all(row.size == len(row) for row in rows) and not (tokens % 1).any()
    if not are_tokens or not is_real[:, 1:].any():
        raise ValueError(
            "Without y, x must be sequences of two or more tokens, as whole numbers. For other "
            "data, give the targets y."
        )
    return Examples(tokens[:, :-1], tokens[:, 1:], is_real[:, 1:])


def _in_step(x: Any, y: Any, mask: Any, is_causal: bool, per_step: bool | None) -> Examples:
    """Return sequences whose targets, if they have one for each step, are padded alike."""
    inputs = _rows("x", x)
    x, is_real = _padded(inputs)
    is_real = is_real if mask is None else is_real & _mask(mask, inputs)
    if not is_causal and not (has_step := is_real.any(axis=1)).all():
        raise ValueError(f"Sequence {np.argmin(has_step)} of x has no step that counts. Drop it.")
    is_ragged = is_causal or _is_ragged(y)
    if is_ragged:
        targets = _rows("y", y)
        lengths = (list(map(len, rows)) for rows in (inputs, targets))
        if wrong := [(i, a, b) for i, (a, b) in enumerate(zip(*lengths, strict=False)) if a != b]:
            raise ValueError(
                "Sequence {} has {} steps in x and {} in y. Give a target for each step.".format(
                    *wrong[0]
                )
            )
        y = _padded(targets)[0]
    y = as_array(y, "y")
    if is_causal:  # It reads the steps that do not count, up to the last that does.
        is_read = np.logical_or.accumulate(is_real[:, ::-1], axis=1)[:, ::-1]
        return Examples(_blanked(x, is_read), _blanked(y, is_real), is_real, per_step)
    if per_step is None and (is_ragged or mask is None):
        per_step = is_ragged
    has_steps = y.shape[:2] == is_real.shape and not (per_step is None and data.is_one_hot(y))
    y = _blanked(y, is_real) if has_steps and per_step is not False else y
    return Examples(_blanked(x, is_real), y, is_real, per_step)


def _blanked(table: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """Zero the padding, which may be anything, such as NaN or -100."""
    table = table.copy()
    if table.shape[:2] == is_real.shape:  # If not, the lengths are refused later.
        table[~is_real] = 0
    return table


def _is_ragged(rows: Any) -> bool:
    is_objects = isinstance(rows, list | tuple) or np.asarray(rows).dtype == object
    if not is_objects or hasattr(rows, "columns") or not hasattr(rows, "__iter__"):
        return False
    return len({len(row) for row in rows if hasattr(row, "__len__") and np.ndim(row[:1])}) > 1


def _rows(name: str, rows: Any) -> list[np.ndarray]:
    rows = rows if _is_ragged(rows) else np.atleast_1d(as_array(rows, name))
    found = [np.atleast_1d(as_array(row, name)) for row in rows]
    if len(shapes := {row.shape[1:] for row in found if len(row)}) != 1:
        raise ValueError(
            f"{name} must hold sequences whose steps all have one shape, got {sorted(shapes)}. "
            "Only their first axis, the steps, may differ."
        )
    return found


def _mask(mask: Any, rows: list[np.ndarray]) -> np.ndarray:
    flags = _padded(_rows("mask", mask))[0]
    shape = (len(rows), max(map(len, rows)))
    flags = flags[..., 0] if flags.shape[2:] == (1,) else flags
    if flags.shape != shape or not np.isin(flags, (0, 1)).all() or not flags.any():
        raise ValueError(
            f"mask must be booleans of shape {shape}, true at each step that counts; got "
            f"{flags.dtype} of shape {flags.shape}, from {flags.min()} to {flags.max()}."
        )
    return flags.astype(bool)


def _padded(rows: list[np.ndarray], fill: int = 0) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array(list(map(len, rows)))
    filled = [row for row in rows if len(row)] or rows
    shape = len(rows), int(lengths.max()), *filled[0].shape[1:]
    fix = "Cut the longest sequences into pieces."
    devices.require_memory(f"Padding the sequences to {shape}", 8 * int(np.prod(shape)), fix)
    steps = np.concatenate(filled)
    is_real = np.arange(shape[1]) < lengths[:, None]
    table = np.full(shape, fill, steps.dtype)
    table[is_real] = steps
    return table, is_real
