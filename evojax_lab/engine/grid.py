"""From a sweep's seeds and grid to its runs."""

import dataclasses
import itertools
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.run import Entry

_MAX_RUNS = 10**5


def expand(strategy: Strategy, seeds: Any, grid: Any) -> list[Entry]:
    if isinstance(seeds, numbers.Real):
        seeds = range(checks.count("seeds", seeds, maximum=_MAX_RUNS))
    seeds = [checks.count("Each seed", seed, minimum=0) for seed in _listed("seeds", seeds)]
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds has a seed twice, which would be the same run twice: {seeds}.")
    checks.instance("grid", grid or {}, Mapping, "{'sigma': [0.1, 0.3]}")
    grid = {name: _listed(f"grid[{name!r}]", values) for name, values in (grid or {}).items()}
    if (count := len(seeds) * math.prod(map(len, grid.values()))) > _MAX_RUNS:
        raise ValueError(f"That is {count:,} runs, and a sweep has at most {_MAX_RUNS:,}.")
    entries = []
    for values in itertools.product(*grid.values()):
        settings = dict(zip(grid, values, strict=True))
        for name in settings:
            checks.one_of(f"field of {type(strategy).__name__}", name, _fields(strategy, settings))
        changed = _changed(strategy, settings)
        entries += [Entry(changed, seed, dict(settings)) for seed in seeds]
    return entries


def _listed(name: str, values: Any) -> list[Any]:
    values = np.asarray(values).tolist() if hasattr(values, "__array__") else values
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    listed = list(itertools.islice(values, _MAX_RUNS + 1)) if is_list else []
    if not listed:
        raise ValueError(f"{name} must be a list of at least one value, got {values!r}.")
    return listed


def _fields(node: Any, settings: dict[str, Any], prefix: str = "") -> Iterable[str]:
    for field in dataclasses.fields(node):
        name = prefix + field.name
        yield name
        if dataclasses.is_dataclass(child := settings.get(name, getattr(node, field.name))):
            yield from _fields(child, settings, f"{name}.")


def _changed(node: Any, settings: dict[str, Any]) -> Any:
    """Change all of a node's fields at once, as it may check them against each other."""
    changes = {name: x for name, x in settings.items() if "." not in name}
    nested: dict[str, dict[str, Any]] = {}
    for head, _, rest in (name.partition(".") for name in settings if "." in name):
        nested.setdefault(head, {})[rest] = settings[f"{head}.{rest}"]
    for head, inner in nested.items():
        changes[head] = _changed(changes.get(head, getattr(node, head)), inner)
    return dataclasses.replace(node, **changes) if changes else node
