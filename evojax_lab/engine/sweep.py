"""Many seeds and settings in one call."""

import dataclasses
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from evojax_lab.engine.budget import require_one_generation
from evojax_lab.engine.checkpoints import local_path
from evojax_lab.engine.evolve import begin, evolve
from evojax_lab.engine.grid import expand
from evojax_lab.engine.interrupt import deferred_signals
from evojax_lab.engine.options import Options
from evojax_lab.engine.result import Result
from evojax_lab.engine.run import Entry
from evojax_lab.io.history import flat_columns
from evojax_lab.problems.host import HostProblem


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
    shared, entries = Options(**defaults | options), expand(strategy, seeds, grid)
    for entry in entries:
        require_one_generation(shared.max_evaluations, getattr(entry.strategy, "pop_size", None))

    results: dict[int, Result] = {}
    group: list[int] = []
    try:
        with deferred_signals(with_sigterm=shared.checkpoint_dir is not None) as signals:
            for group, make, own in _groups(entries, problem, shared):
                results |= zip(group, loop.drive(make, own, signals), strict=True)
                if any(results[i].stop_reason == "interrupted" for i in group):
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


def _shape(strategy: Strategy) -> tuple[Any, ...]:
    leaves, treedef = jax.tree.flatten(strategy)
    return treedef, *map(np.shape, leaves)


def _groups(entries: list[Entry], problem: Problem, options: Options) -> Iterator[Any]:
    """Yield the indices of each group, what makes its run, and its options.

    A group has its own directory, and its part of the time that is left.
    """
    takes_turns = options.restarts is not None or isinstance(problem, HostProblem)
    groups: dict[Any, list[int]] = {}
    for i, entry in enumerate(entries):
        groups.setdefault(i if takes_turns else _shape(entry.strategy), []).append(i)
    folder, seconds, began = options.checkpoint_dir, options.max_seconds, time.monotonic()
    for number, group in enumerate(groups.values()):
        left = seconds and max(seconds - (time.monotonic() - began), 1e-6) / (len(groups) - number)
        place = None if folder is None else local_path(folder) / f"group_{number}"
        own = dataclasses.replace(options, checkpoint_dir=place, max_seconds=left)
        if takes_turns:
            yield group, partial(begin, entries[group[0]], problem, own), own
        else:
            yield group, partial(Batch, [entries[i] for i in group], problem, own), own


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
