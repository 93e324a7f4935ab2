"""What makes two runs the same run, in words that hold in any process and on any machine."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from evojax_lab.core.problem import Problem
from evojax_lab.engine.options import Options
from evojax_lab.engine.task import Task

Identity = dict[str, str]

_MAX_SHOWN = 5
_MAX_DEPTH = 8  # A user's attributes may refer to each other.


def describe(problem: Problem, task: Task, options: Options, init: Any, **others: Any) -> Identity:
    """Return a line for each setting that a run's course depends on."""
    settings = {
        f"problem.{name}": value
        for name, value in vars(problem).items()
        if not name.startswith("_") and name != "executor"
    }
    named = {
        "the number of parameters": task.layout.dim,
        "the params' shapes": " ".join(map(str, task.layout.shapes)),
        "jax_enable_x64": jax.config.read("jax_enable_x64"),
        "init": init,
        **{name: getattr(options, name) for name in ("restarts", "validate_every", "repeats")},
        "problem": type(problem),
        "problem.direction": problem.direction,
        "problem.stochastic": bool(problem.stochastic),
        "problem.network": problem.policy and problem.policy.network,
    }
    return dict(x for item in (others | named | settings).items() for x in _lines(*item))


def differences(old: Identity, new: Identity, wording: str = "{} was {}, and is now {}") -> str:
    """Return how they differ, if they do. A release may add settings, which then do not count."""
    names = [name for name in new if old.get(name, new[name]) != new[name]]
    outermost = [x for x in names if not any(x.startswith((f"{y}.", f"{y}[")) for y in names)]
    return "; ".join(wording.format(x, old[x], new[x]) for x in outermost[:_MAX_SHOWN])


def _lines(name: str, x: Any, depth: int = 0) -> Iterator[tuple[str, str]]:
    arguments: dict[Any, Any] = {}
    if isinstance(x, functools.partial):
        x, arguments = x.func, dict([*enumerate(x.args), *x.keywords.items()])
    parts = {f"{name}.{key}": y for key, y in arguments.items()}
    if isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if x is None or isinstance(x, bool | int | str):
        text = str(x)
    elif isinstance(x, float | np.generic | np.ndarray | jax.Array) or _are_numbers(x):
        text = _summary(np.asarray(x))
    elif isinstance(x, dict):
        text, parts = f"a dict of {_names(x)}", {f"{name}[{key}]": y for key, y in x.items()}
    elif isinstance(x, tuple | list):
        text, parts = f"{len(x)} items", {f"{name}[{i}]": y for i, y in enumerate(x)}
    else:
        # Code goes by its name alone: its address changes with the process.
        text = getattr(x, "__name__", type(x).__name__)
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            fields = [field.name for field in dataclasses.fields(x) if field.name[0] != "_"]
            parts |= {f"{name}.{field}": getattr(x, field, None) for field in fields}
    yield name, f"{text} given {_names(arguments)}" if arguments else text
    for part in parts.items() if depth < _MAX_DEPTH else ():
        yield from _lines(*part, depth + 1)


def _names(items: dict[Any, Any]) -> str:
    """A line that only one run has does not count, so a user's names go in their parent's line."""
    return f"({', '.join(sorted(str(x) for x in items if isinstance(x, str | int)))})"


def _are_numbers(x: Any) -> bool:
    return type(x) in (list, tuple) and all(isinstance(item, int | float) for item in x)


def _summary(x: np.ndarray) -> str:
    """Round, as numbers that were computed on another device differ in their last digits."""
    if not np.can_cast(x.dtype, float):
        return f"{x.dtype.name} of shape {x.shape}"
    if x.size <= _MAX_SHOWN:
        text = ", ".join(f"{float(number):.6g}" for number in x.flat)
        return f"[{text}]" if x.ndim else text
    sample = x.flat[:: x.size // 2**16 + 1].astype(float)
    # Weights that follow no pattern make the sum depend on signs and order too.
    weights = np.cos(np.arange(len(sample), dtype=float) ** 2)
    checksum = weights @ np.where(np.isfinite(sample), sample, 0)
    return f"of shape {x.shape} and checksum {checksum:.4g}"
