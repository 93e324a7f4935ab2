"""The one call that runs any strategy on any problem."""

from collections.abc import Callable, Sequence
from typing import Any

from evojax_lab.core import checks, promotion
from evojax_lab.core.errors import EvolutionError, explained_memory_errors
from evojax_lab.core.plan import Plan, require_searcher
from evojax_lab.core.problem import Problem
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Entry
from evojax_lab.engine.restarts import IPOP, check_restarts
from evojax_lab.engine.runs import failures, loop
from evojax_lab.engine.runs.signals import deferred_signals
from evojax_lab.io.result import Result
from evojax_lab.io.storage import Path


@promotion.relaxed
def evolve(
    strategy: Strategy | Plan,
    problem: Problem,
    *,
    generations: int | None = None,
    max_evaluations: int | None = None,
    max_calls: int | None = None,
    max_episodes: int | None = None,
    max_seconds: float | None = None,
    target: float | None = None,
    seed: int = 0,
    init: Any = None,
    restarts: IPOP | None = None,
    validate_every: int | None = None,
    repeats: int = 32,
    checkpoint_dir: Path | None = None,
    checkpoint_seconds: float | None = None,
    callback: Callable[[Result], bool | None] | None = None,
    show_progress: bool | None = None,
    devices: int | Sequence[Any] | None = None,
) -> Result:
    """Run `strategy` on `problem` until a budget is spent. Ctrl-C returns the result so far.

    Args:
        strategy: the search algorithm, such as `CMAES()`; or a `Plan`, such as `Auto()`.
        problem: what its members are scored on.
        generations: stop after this many.
        max_evaluations: stop before the search would score more members than this.
        max_calls: stop before the objective would be called more often than this, validation
            included. On a stochastic problem, validation is cut down to under half of it. A
            default `pop_size` fits it, and a search on the host restarts if it converges early.
        max_episodes: stop before the search would play more episodes than this. Those of
            validation do not count.
        max_seconds: stop after about this long, compilation included.
        target: stop once the winner's value is this good, and it is feasible; on a stochastic
            problem, its mean over `repeats` fresh keys.
        seed: the same seed, hardware and versions give the same run, bit for bit.
        init: where to start: params, a `Solution`, a list of solutions, `Elites`, or params
            stacked along a leading axis.
        restarts: `IPOP()` or `BIPOP()`, to begin again whenever the search has converged.
        validate_every: generations between validations, and between calls of `callback`. By
            default the callback comes every 10, and validations are spaced by what they cost.
        repeats: fresh keys behind each validation's winner, and behind `result.value`.
        checkpoint_dir: where the run is saved: at intervals, on Ctrl-C or SIGTERM, and at its end.
            A run that is there is resumed. All budgets but `max_seconds` are totals.
        checkpoint_seconds: between saves; by default 10, or 50 times what a save takes.
        callback: gets the `Result` so far, and the last one; returning True stops the run.
        show_progress: by default, there is a bar in terminals and notebooks only.
        devices: a list of devices or their number; by default all, but one core of a CPU
            where a generation is too little work to share.

    Raises:
        EvolutionError: if values are nothing but NaN or infinite for long, or the function of a
            `HostProblem` raises an error.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> el.evolve(el.GA(), problem, generations=50, target=0.01).stop_reason
    'target'
    """
    require_searcher(strategy)
    arguments = Arguments(
        generations=generations,
        max_evaluations=max_evaluations,
        max_calls=max_calls,
        max_episodes=max_episodes,
        max_seconds=max_seconds,
        target=target,
        init=init,
        restarts=restarts,
        validate_every=validate_every,
        repeats=repeats,
        checkpoint_dir=checkpoint_dir,
        checkpoint_seconds=checkpoint_seconds,
        callback=callback,
        show_progress=show_progress,
        devices=devices,
    )
    entry = Entry(strategy, checks.count("seed", seed, minimum=0), {})
    check_restarts(restarts, strategy)
    with deferred_signals(checkpoint_dir is not None) as signals, explained_memory_errors():
        (result,) = loop.run([entry], problem, arguments, signals)
    if cause := failures.lack_of_winner(result):
        raise EvolutionError(f"{cause} The run so far is in this error's .result.", result)
    failures.warn_if_infeasible([result])
    return result


def default_arguments() -> dict[str, Any]:
    """Return the defaults of `evolve` that `Arguments` holds."""
    return {name: x for name, x in (evolve.__kwdefaults__ or {}).items() if name != "seed"}
