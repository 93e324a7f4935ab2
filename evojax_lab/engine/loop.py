"""The host's side of a run or of a sweep: all that happens between two compiled blocks."""

import dataclasses
import logging
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evojax_lab.accel import placement
from evojax_lab.accel.distributed import Hosts
from evojax_lab.core import devices
from evojax_lab.core.errors import EvolutionError, warn
from evojax_lab.engine import identity
from evojax_lab.engine.batch import Batch
from evojax_lab.engine.block import MAX_FAILED
from evojax_lab.engine.budget import Budget
from evojax_lab.engine.checkpoints import Checkpoints, checkpointing
from evojax_lab.engine.options import Options
from evojax_lab.engine.progress import Status, progress_bar
from evojax_lab.engine.result import Result
from evojax_lab.engine.run import Run

_FAILURE_HINT = (
    "Look for a division by zero, the log or root of a negative number, or an overflow; "
    "bounds or a smaller sigma can keep the search away from them."
)
_FAILURE_WARNING = (
    "Some values or behaviours were NaN or infinite. Those members rank last, and are counted in "
    f"history['failed']. {_FAILURE_HINT}"
)
_log = logging.getLogger("evojax_lab")


def drive(begin: Callable[[], Run | Batch], options: Options, signals: set[int]) -> list[Result]:
    """Take what `begin` makes, or its checkpoint, to its end, and return each run's result."""
    hosts = Hosts(placement.make_mesh(options.devices))
    budget = Budget(options, hosts)
    if options.devices is None:
        devices.warn_of_idle_gpu()
    with (
        checkpointing(options, hosts) as checkpoints,
        progress_bar(options.show_progress if jax.process_index() == 0 else False) as draw,
    ):
        run = begin()
        if hosts.count > 1:
            _require_same(hosts.gather(run.identity))
        if checkpoints is not None:
            checkpoints.resume(run)
        try:
            stop_reason = _Loop(run, options, budget, hosts, checkpoints, signals, draw).search()
            if checkpoints is not None:  # Before the last validation, which a longer run lacks.
                hosts.from_leader(checkpoints.save)
            results = run.finish(stop_reason)
        except KeyboardInterrupt:
            if run.generation == 0 or hosts.count > 1:
                raise
            results = run.finish("interrupted")
        except (EvolutionError, OSError) as error:
            if getattr(error, "result", None) is None:
                results = run.so_far("failed")
                vars(error).update(result=results[0], results=results)
                error.add_note("The run so far is in this error's .result.")
            raise
    for result in results:
        is_told = result.stop_reason in ("callback", "interrupted") or lack_of_winner(result)
        if options.callback is not None and not is_told:
            options.callback(result)
    return results


def lack_of_winner(result: Result) -> str:
    """Return why a run that has ended has no winner to trust, if so."""
    if result.stop_reason == "failed":
        cause = f"Every value or behaviour was NaN or infinite for {MAX_FAILED} generations."
    elif np.isnan(result.value).any() and result.stop_reason != "interrupted":
        cause = "There is no winner: the values of all candidates were NaN or infinite."
    else:
        return ""
    floats = [x for x in jax.tree.leaves(result.state) if jnp.issubdtype(x.dtype, jnp.floating)]
    if any(np.isnan(x).any() for x in floats):
        return (
            f"{cause} The state of {type(result.strategy).__name__} holds NaN. A failed member's "
            "fitness is -inf, so let tell rank the fitness, or mask those members."
        )
    return f"{cause} {_FAILURE_HINT}"


@dataclasses.dataclass
class _Loop:
    run: Run | Batch
    options: Options
    budget: Budget
    hosts: Hosts
    checkpoints: Checkpoints | None
    signals: set[int]
    draw: Callable[[Status], None] | None

    def search(self) -> str:
        """Run blocks and restarts until there is a reason to stop, and return it."""
        run, unsaid = self.run, self.run.strategy.traits().warnings | {"failed": _FAILURE_WARNING}
        title = run.title + (f", resumed at generation {run.generation}" if run.generation else "")
        _log.info(title)
        self.budget.warn_if_overspent(run)
        stop_reason = self._stop_reason() if run.generation else self.budget.spent(run)
        while stop_reason is None:
            if isinstance(run, Run) and (stage := run.next_stage()) is not None:
                if not self.budget.affords(run, stage.pop_size):
                    return "evaluations"
                run.restart(stage)
                if run.is_at_target:  # The search that has ended was validated once more.
                    return "target"
            log = self._block()
            if self.checkpoints is not None:
                self.checkpoints.note(run)
            if self.draw is not None:
                self.draw(self._status(title))
            for name in [name for name in unsaid if np.any(log.get(name, 0))]:
                warn(unsaid.pop(name))
            self.signals.update(*self.hosts.gather(self.signals.copy))
            stop_reason = "interrupted" if self.signals else self._stop_reason()
            is_due = self.options.callback and run.generation % self.options.validate_every == 0
            if stop_reason is None and is_due and run.report(self._asks_to_stop):
                return "callback"
            if stop_reason is None and self.checkpoints is not None:
                self.checkpoints.save_if_due()
        return stop_reason

    def _block(self) -> dict[str, np.ndarray]:
        run, every = self.run, self.options.validate_every
        first, began, stop = run.generation, time.perf_counter(), self.budget.next_stop(run)
        if self.options.callback is not None:
            stop = min(stop, first - first % every + every)
        log = run.advance(stop)
        self.budget.record(run.generation - first, run.pop_size, time.perf_counter() - began)
        return log

    def _asks_to_stop(self, result: Result) -> bool:
        callback: Any = self.options.callback
        return any(self.hosts.gather(lambda: bool(callback(result))))

    def _stop_reason(self) -> str | None:
        if self.run.is_at_target:
            return "target"
        return "failed" if self.run.is_failing else self.budget.spent(self.run)

    def _status(self, title: str) -> Status:
        run, budget = self.run, self.budget
        return Status(
            title,
            run.generation,
            budget.last_generation(run),
            *run.latest(),
            run.members / budget.seconds_per_generation,
            budget.elapsed(),
            budget.seconds_left(run),
        )


def _require_same(identities: list[identity.Identity]) -> None:
    for index, other in enumerate(identities):
        wording = f"{{}} is {{}} on process 0, but {{}} on process {index}"
        if difference := identity.differences(identities[0], other, wording):
            raise ValueError(
                f"The processes must share one run: {difference}. Give all the same seed and "
                "data, or give each a run of its own with devices=jax.local_devices()."
            )
