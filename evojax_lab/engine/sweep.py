"""Many seeds and settings in one call."""

import dataclasses
import itertools
import math
import numbers
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from evojax_lab.core import checks, promotion
from evojax_lab.core.errors import EvolutionError, explained_memory_errors, warn
from evojax_lab.core.plan import Plan, require_searcher
from evojax_lab.core.problem import Problem, scorer_of
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import sizes
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Entry
from evojax_lab.engine.evolve import default_arguments
from evojax_lab.engine.restarts import check_restarts
from evojax_lab.engine.runs import failures, loop
from evojax_lab.engine.runs.signals import deferred_signals
from evojax_lab.engine.runs.stopping import require_evaluations
from evojax_lab.io.result import Result
from evojax_lab.io.storage import local_path

_MAX_RUNS = 10**5


@promotion.relaxed
def sweep(
    strategy: Strategy | Plan,
    problem: Problem,
    *,
    seeds: int | Iterable[int],
    grid: Mapping[str, Iterable[Any]] | None = None,
    **options: Any,
) -> list[Result]:
    """Run each combination of the grid's values on each seed, vectorised over the runs.

    Results come in the grid's order, the seed changing fastest, and have `.seed` and `.settings`.
    Runs that differ only in real numbers share one program. With a plan, `restarts`, a
    `HostProblem` or a surrogate, runs go one after another.

    Args:
        strategy, problem: as in `evolve`.
        seeds: the seeds, or how many from 0.
        grid: values for fields of the strategy, such as `{"inner.sigma": [0.1, 0.3]}`.
        options: those of `evolve`. Budgets and `callback` apply to each run, but `max_seconds`
            is for the whole sweep.

    Raises:
        EvolutionError: if every run fails. If only some do, there is a warning.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> results = el.sweep(el.GA(), problem, seeds=2, grid={"sigma": [0.1, 1]}, generations=3)
    >>> [(x.settings["sigma"], x.seed) for x in results]
    [(0.1, 0), (0.1, 1), (1, 0), (1, 1)]
    """
    require_searcher(strategy)
    defaults = default_arguments()
    for name in options:
        checks.one_of("option", name, ["seeds", "grid", *defaults])
    arguments = Arguments(**defaults | options)
    entries = _expand(strategy, seeds, grid)
    for entry in entries:
        # A default size is checked later, once it has been fitted to the budget.
        is_given = isinstance(entry.strategy, Strategy) and not sizes.is_default(entry.strategy)
        if is_given and not entry.strategy.traits().chooses_rows:
            pop_size = getattr(entry.strategy, "pop_size", None)
            require_evaluations(arguments.max_evaluations, pop_size)
        check_restarts(arguments.restarts, entry.strategy)
    is_stacked = _can_stack(entries, problem, arguments)

    results: dict[int, Result] = {}  # by the index of the entry
    group: list[int] = []
    has_checkpoints = arguments.checkpoint_dir is not None
    try:
        with deferred_signals(has_checkpoints) as signals, explained_memory_errors():
            for group, own_arguments in _groups(entries, arguments, is_stacked):
                own_entries = [entries[i] for i in group]
                ended = loop.run(own_entries, problem, own_arguments, signals, is_stacked)
                results |= zip(group, ended, strict=True)
                if any(result.stop_reason == "interrupted" for result in ended):
                    break
    except KeyboardInterrupt:
        if not results:
            raise
        warn(f"The sweep was interrupted after {len(results)} of its {len(entries)} runs.")
    except Exception as error:
        results |= zip(group, getattr(error, "results", ()), strict=False)
        if results:
            vars(error)["results"] = [results[i] for i in sorted(results)]
            error.add_note(f"The {len(results)} runs so far are in this error's .results.")
        raise
    return _checked([results[i] for i in sorted(results)])


def _can_stack(entries: list[Entry], problem: Problem, arguments: Arguments) -> bool:
    """Whether runs can share one program. Those that need Python or restart go one by one."""
    if isinstance(entries[0].strategy, Plan):
        return False
    chooses_rows = any(entry.strategy.traits().chooses_rows for entry in entries)
    return scorer_of(problem).is_compiled and arguments.restarts is None and not chooses_rows


def _shape(strategy: Strategy) -> Hashable:
    """Return what two strategies have in common if they differ only in real numbers."""
    leaves, treedef = jax.tree.flatten(strategy)
    return treedef, *map(np.shape, leaves)


def _groups(
    entries: list[Entry], arguments: Arguments, is_stacked: bool
) -> Iterator[tuple[list[int], Arguments]]:
    """Yield the indices of each group of runs that advance together, and its arguments.

    A group has its own directory, and its part of the time that is left.
    """
    groups: dict[Hashable, list[int]] = {}
    for i, entry in enumerate(entries):
        groups.setdefault(_shape(entry.strategy) if is_stacked else i, []).append(i)
    began = time.monotonic()
    for number, group in enumerate(groups.values()):
        own = arguments
        if arguments.max_seconds is not None:
            seconds_left = max(arguments.max_seconds - (time.monotonic() - began), 1e-6)
            own = dataclasses.replace(own, max_seconds=seconds_left / (len(groups) - number))
        if arguments.checkpoint_dir is not None:
            folder = local_path(arguments.checkpoint_dir) / f"group_{number}"
            own = dataclasses.replace(own, checkpoint_dir=folder)
        yield group, own


def _checked(results: list[Result]) -> list[Result]:
    failed = [result for result in results if failures.lack_of_winner(result)]
    if failed:
        first = failed[0]
        message = (
            f"{len(failed)} of {len(results)} runs failed, the first with seed {first.seed} and "
            f"settings {first.settings}. {failures.lack_of_winner(first)}"
        )
        if len(failed) == len(results):
            raise EvolutionError(f"{message} That run is in this error's .result.", first)
        warn(message)
    failures.warn_if_infeasible(results)
    return results


def _expand(strategy: Strategy | Plan, seeds: Any, grid: Any) -> list[Entry]:
    """Return a run for each seed and each combination of the grid's values."""
    if isinstance(seeds, numbers.Real):
        seeds = range(checks.count("seeds", seeds, maximum=_MAX_RUNS))
    seeds = [checks.count("Each seed", seed, minimum=0) for seed in _listed("seeds", seeds)]
    if len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds has a seed twice, which would be the same run twice: {seeds}.")
    checks.instance("grid", grid or {}, Mapping, "{'sigma': [0.1, 0.3]}")
    grid = {name: _listed(f"grid[{name!r}]", values) for name, values in (grid or {}).items()}
    count = len(seeds) * math.prod(map(len, grid.values()))
    if count > _MAX_RUNS:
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
    for field in dataclasses.fields(node) if dataclasses.is_dataclass(node) else ():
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
