"""Many seeds and settings in one call."""

import dataclasses
import itertools
import math
import numbers
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from evojax_lab.core import checks
from evojax_lab.core.errors import EvolutionError, warn
from evojax_lab.core.problem import Problem
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import loop
from evojax_lab.engine.batch import Batch
from evojax_lab.engine.checkpoints import local_path
from evojax_lab.engine.evolve import begin, evolve
from evojax_lab.engine.history import flat_columns
from evojax_lab.engine.options import Options
from evojax_lab.engine.result import Result
from evojax_lab.engine.run import Entry
from evojax_lab.problems.host import HostProblem

_MAX_RUNS = 10**5


def sweep(
    strategy: Strategy,
    problem: Problem,
    *,
    seeds: int | Iterable[int],
    grid: Mapping[str, Iterable[Any]] | None = None,
    **options: Any,
) -> list[Result]:
    """Run each combination of the grid's values on each seed, vectorised over the runs.

    Results come in the grid's order, the seed changing fastest, and have `.seed` and `.settings`.
    Runs that differ only in real numbers share one program. With `restarts` or a `HostProblem`,
    runs take turns.

    Args:
        seeds: the seeds, or how many from 0.
        grid: values for fields of the strategy, such as `{"inner.sigma": [0.1, 0.3]}`.
        options: those of `evolve`. Budgets and `callback` apply to each run, but `max_seconds`
            is for the whole sweep.

    Raises:
        EvolutionError: if every run fails. If only some do, there is a warning.
    """
    checks.instance("strategy", strategy, Strategy, "GA(pop_size=128)")
    defaults = {name: x for name, x in (evolve.__kwdefaults__ or {}).items() if name != "seed"}
    for name in options:
        checks.one_of("option", name, ["seeds", "grid", *defaults])
    shared, entries = Options(**defaults | options), _entries(strategy, seeds, grid)
    takes_turns = shared.restarts is not None or isinstance(problem, HostProblem)
    groups: dict[Any, list[int]] = {}
    for i, entry in enumerate(entries):
        groups.setdefault(i if takes_turns else _shape(entry.strategy), []).append(i)

    results: dict[int, Result] = {}
    began = time.monotonic()
    for number, group in enumerate(groups.values()):
        own = _share(shared, number, len(groups), time.monotonic() - began)
        make: Callable[[], Any]
        if takes_turns:
            make = partial(begin, entries[group[0]], problem, own)
        else:
            make = partial(Batch, [entries[i] for i in group], problem, own)
        results |= zip(group, loop.drive(make, own), strict=True)
        if any(results[i].stop_reason == "interrupted" for i in group):
            break
    return _checked([results[i] for i in sorted(results)])


def tabulate(results: Iterable[Result]) -> list[dict[str, Any]]:
    """Return a row for each run, as `pandas.DataFrame` and `csv.DictWriter` take them.

    A row has the run's settings, `seed`, `value`, `generations`, `evaluations` and `stop_reason`,
    and the last of each metric, such as `last_qd_score`.
    """

    def row(result: Result) -> dict[str, Any]:
        checks.instance("Each run", result, Result, "what sweep returns")
        numbers = {"value": np.asarray(result.value)[None]}
        numbers |= {f"last_{name}": x[-1:] for name, x in result.history.items() if len(x)}
        numbers.pop("last_evaluations", None)
        spent = {x: getattr(result, x) for x in ("generations", "evaluations", "stop_reason")}
        columns = {name: x.item() for name, x in flat_columns(numbers).items()}
        return result.settings | {"seed": result.seed} | columns | spent

    return [row(result) for result in ([results] if isinstance(results, Result) else results)]


def _entries(strategy: Strategy, seeds: Any, grid: Any) -> list[Entry]:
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


def _shape(strategy: Strategy) -> tuple[Any, ...]:
    leaves, treedef = jax.tree.flatten(strategy)
    return treedef, *map(np.shape, leaves)


def _share(options: Options, number: int, count: int, elapsed: float) -> Options:
    """Return the options of a group: its own directory, and its part of the time that is left."""
    folder, seconds = options.checkpoint_dir, options.max_seconds
    return dataclasses.replace(
        options,
        checkpoint_dir=None if folder is None else local_path(folder) / f"group_{number}",
        max_seconds=seconds and max((seconds - elapsed) / (count - number), 1e-9),
    )


def _checked(results: list[Result]) -> list[Result]:
    failed: Sequence[Result] = [result for result in results if loop.lack_of_winner(result)]
    if failed:
        first = failed[0]
        message = (
            f"{len(failed)} of {len(results)} runs failed, the first with seed {first.seed} and "
            f"settings {first.settings}. {loop.lack_of_winner(first)}"
        )
        if len(failed) == len(results):
            raise EvolutionError(f"{message} That run is in this error's .result.", first)
        warn(message)
    return results
