"""Runs a program on the fast path and on the plain path. It is called in a child process."""

import os
import warnings

import jax
import numpy as np

import evojax_lab as el
from tests.generated import comparison, replay
from tests.generated.programs import Program


def check(program: Program) -> None:
    """Raise an error unless the program runs, ends with finite values, and both paths agree."""
    fast = _run(program.source, "fast path")
    final = np.asarray(fast["final"], float)
    if not np.isfinite(final).all():
        raise AssertionError(f"The final values are not finite: {final}")

    _check_results(fast)

    os.environ["EVOJAX_LAB_PLAIN"] = "1"
    # The reference runs once, on short episodes, so optimising it would only cost time.
    jax.config.update("jax_disable_most_optimizations", True)
    if program.is_replayed:
        plain = replay.first_values(fast["problem"], fast["first"])
    else:
        plain = _run(program.start, "plain path")["first"]

    if isinstance(plain, list):
        pairs = zip(fast["first"], plain, strict=True)
        found = [_compare_run(*pair, program.has_actions) for pair in pairs]
    else:
        found = [comparison.compare_members(fast["first"], plain, has_actions=program.has_actions)]
    if any(found):
        raise AssertionError("\n".join(filter(None, found)))


def _run(source, name):
    """Run `source` as a script, and return its globals. Tracebacks show `name` as its file."""
    script = {"__name__": "__main__"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile(source, f"<program on the {name}>", "exec"), script)
    for warning in caught:
        # When a fast path fails, the library warns and gives way. The scores would then agree.
        if "plain path" in str(warning.message):
            raise AssertionError(f"A fast path gave way: {warning.message}")
    return script


def _check_results(script):
    """A result's trials are its calls, and its constraints add up to its violation."""
    results = script["first"] if isinstance(script["first"], list) else []
    lists_calls = isinstance(script.get("problem"), el.HostProblem)
    if isinstance(script.get("optimizer"), el.Optimizer):
        results = [script["optimizer"].result]
        lists_calls = True
    for result in results:
        trials = list(result.trials)
        if len(trials) != (result.calls if lists_calls else 0):
            raise AssertionError(f"There are {len(trials)} trials for {result.calls} calls.")
        if result.constraints is not None or "violation" in result.history:
            excess = np.maximum(result.constraints, 0).sum()
            np.testing.assert_allclose(excess, result.violation, rtol=1e-5)


def _compare_run(result, plain, has_actions):
    """`plain` is the plain path's `Result`, or its members' values from a replay."""
    is_replayed = isinstance(plain, np.ndarray)
    if result.population is not None:
        if not is_replayed:
            plain = plain.population.value
        return comparison.compare_members(result.population.value, plain, has_actions=has_actions)

    plain_mean = np.nanmean(plain, axis=0) if is_replayed else plain.history["mean"][0]
    return comparison.compare_means(result.history["mean"][0], plain_mean, has_actions=has_actions)
