"""Whether a checkpoint holds this very run, and which of its values still hold."""

import math
from typing import Any

import jax
import numpy as np

from evojax_lab.core.errors import warn
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers.base import Driver, Stop
from evojax_lab.engine.record import RunState, StoredRun
from evojax_lab.engine.runs import doubts, elite_retest, ending
from evojax_lab.io import host_code, identity, older_files
from evojax_lab.io.checkpoint_files import RULES_VERSION, Checkpoint
from evojax_lab.io.result import as_text

About = dict[str, Any]


def about(driver: Driver, arguments: Arguments, resumed: Checkpoint | None) -> About:
    """Return what a checkpoint holds beside the record, by which to know the run again.

    - `identity`: a line of text for each setting.
    - `trace`: hashes of a compiled problem's operations and of its constants.
    - `host_code`: hashes of a Python objective's code and of the settings that it reads.
    - `began_under`: the version of the format and the defaults when the run began.
    """
    python = driver.problem.python
    trace = driver.problem.traced.digest()
    return {
        "identity": _identity(driver, arguments),
        "trace": [trace.code, trace.data],
        "host_code": host_code.digest_if_live(python.problem, python.scorer),
        "began_under": RULES_VERSION if resumed is None else resumed.info["began_under"],
    }


def resumed(driver: Driver, arguments: Arguments, saved: Checkpoint, now: About) -> RunState:
    """Return the record in a checkpoint. Raise a `ValueError` if it is that of another run."""
    facts = driver.problem.facts
    then = saved.info
    first = driver.start()

    own_identity = now["identity"]
    if summary := older_files.own_summary(saved.version):
        own_identity = _identity(driver, arguments, summary)
    _refuse(saved, identity.differences(then["identity"], own_identity))

    # A trace shows all that a problem computes, unless that calls back into Python.
    is_trace_complete = facts.is_compiled and not facts.has_callbacks
    is_same_objective = is_trace_complete and then["trace"] == now["trace"]
    if not (is_same_objective and driver.is_built_in()):
        _refuse_other_code(driver, first, saved, now["trace"])

    try:
        state = driver.resume(first, StoredRun(saved.arrays, then), saved.version)
    except LookupError as error:
        _refuse(saved, error.args[0])
    if saved.memory:
        driver.problem.python.scorer.restore(saved.memory)

    if is_same_objective:
        return state
    if facts.is_compiled:
        state = doubts.doubt_old_values(driver, state, is_code_edited=False)
    else:
        state = _doubt_if_edited(driver, state, then["host_code"], now["host_code"])
        _require_calls_for_elites(driver, state, arguments.max_calls, saved)
    return doubts.rescore_winners(driver, state, since=f"in {saved.directory}")


def require_one_run(driver: Driver, arguments: Arguments) -> None:
    """Refuse processes that are to share a run, but were given different ones."""
    processes = driver.problem.python.processes
    if processes.count == 1:
        return
    identities = processes.gather(lambda: _identity(driver, arguments))
    for index, other in enumerate(identities):
        wording = f"{{}} is {{}} on process 0, but {{}} on process {index}"
        if difference := identity.differences(identities[0], other, wording):
            raise ValueError(
                f"The processes must share one run: {difference}. Give all the same seed and "
                "data, or give each a run of its own with devices=jax.local_devices()."
            )


def _identity(
    driver: Driver, arguments: Arguments, summary: identity.Summary = identity.summary
) -> identity.Identity:
    """Return a line for each setting that the run's course depends on."""
    layout = driver.problem.layout
    given = driver.settings.given
    spacing: int | str = arguments.callback_every
    if arguments.validate_every is None and driver.settings.schedule.is_spaced_by_cost:
        spacing = "by cost"
    settings = driver.describe_entries() | identity.of_variables(layout)
    settings |= {
        "the number of parameters": layout.dim,
        "the params' shapes": " ".join(map(str, layout.shapes)),
        "jax_enable_x64": jax.config.read("jax_enable_x64"),
        "init": None if given is None else given.genomes,
        "restarts": arguments.restarts,
        "validate_every": spacing,
        "repeats": arguments.repeats,
    }
    return identity.describe(settings | identity.of_problem(driver.problem.python.problem), summary)


def _refuse_other_code(
    driver: Driver, first: RunState, saved: Checkpoint, trace: list[str]
) -> None:
    """Refuse a problem or a strategy that now computes something else."""
    old_code, old_data = saved.info["trace"] or trace  # The first release stored no trace.
    code, data = trace
    if _can_redo_first_generation(driver, saved):
        has_new_trace = (old_code, old_data) != (code, data)
        _compare_first_generations(driver, first, saved, with_metrics=has_new_trace)
    if old_code == code and old_data != data:
        _refuse(saved, "a number or an array that the problem reads has changed")


def _can_redo_first_generation(driver: Driver, saved: Checkpoint) -> bool:
    problem = driver.problem
    if saved.step == 0 or not problem.facts.is_compiled:  # Calls on the host may be dear.
        return False
    return not older_files.began_with_other_sigma(
        saved.info["began_under"],
        dim=problem.layout.dim,
        has_bounds=problem.box is not None,
        starts_large=problem.starts_large,
        starts_small=problem.starts_small,
    )


def _compare_first_generations(
    driver: Driver, first: RunState, saved: Checkpoint, with_metrics: bool
) -> None:
    """Notice code that has changed, by running the first generation again."""
    history = driver.advance(driver.validate_start(first), Stop(1)).history.first(1)
    groups = [["best", "mean"]]
    if with_metrics and driver.strategies[0].traits().needs_behavior:
        # Values do not show that the behaviours have changed, but such a strategy's metrics do.
        shared = [name for name in history if name in saved.info["columns"]]
        groups += [[name] for name in shared if name not in (*groups[0], "value")]

    for names in groups:
        then = np.stack([saved.arrays[f"history[{name!r}]"][0] for name in names], axis=1)
        now = np.stack([history[name][0] for name in names], axis=1)
        for old, new in zip(then, now, strict=True):  # each run's
            slack = 0.01 * np.ptp(np.nan_to_num(old))
            if np.allclose(old, new, rtol=0.01, atol=slack, equal_nan=True):
                continue
            change = f"the first generation's {' and '.join(names)} "
            change += f"were {as_text(old)}, and are now {as_text(new)}"
            if driver.problem.facts.work_per_member < math.inf:  # It has no loop to be chaotic.
                _refuse(saved, change)
            warn(
                f"Resuming from {saved.directory}, though {change}. Other hardware can do that to "
                "a chaotic episode. If the problem has changed, use another checkpoint_dir."
            )
            return


def _doubt_if_edited(
    driver: Driver, state: RunState, saved: list[str] | None, now: host_code.Digest
) -> RunState:
    processes = driver.problem.python.processes
    then = now if saved is None else host_code.Digest(*saved)
    if not any(processes.gather(lambda: then != now)):
        return state
    is_code_edited = any(processes.gather(lambda: then.code != now.code))
    return doubts.doubt_old_values(driver, state, is_code_edited)


def _require_calls_for_elites(
    driver: Driver, state: RunState, max_calls: int | None, saved: Checkpoint
) -> None:
    if max_calls is None or not state.doubts.has_old_elites:
        return
    needed = driver.cost.all_candidates + elite_retest.reserved_calls(driver, state, max_calls)
    missing = needed - ending.calls_left(ending.begin(driver, state, max_calls))
    if missing > 0:
        raise ValueError(
            f"The objective, or a setting that it reads, has changed since {saved.directory} was "
            f"saved, so the elites there must be scored again. Raise max_calls by {missing}, or "
            "undo the change. Nothing was overwritten."
        )


def _refuse(saved: Checkpoint, difference: str) -> None:
    if difference:
        raise ValueError(
            f"{saved.directory} holds another run: {difference}. Undo that to resume it, or use "
            "another checkpoint_dir. Nothing was overwritten."
        )
