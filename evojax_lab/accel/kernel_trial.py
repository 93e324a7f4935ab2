"""Decides, at the start of a run on a GPU, whether its rollouts may use the fused kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from evojax_lab.accel.analysis import TracedProblem
from evojax_lab.accel.episodes.gpu import proof
from evojax_lab.accel.episodes.gpu.unroll import Declined
from evojax_lab.accel.episodes.grid import Episodes, is_rollout
from evojax_lab.accel.replay import equations
from evojax_lab.accel.scorers import score_rows
from evojax_lab.core.scorer import Evaluation, Members, Stats

_MEMBERS = 256  # that are compared

# The hashes of the problems that have passed, so that a second run compiles nothing.
_passed: set[Any] = set()


def fits(problem: TracedProblem, devices: Sequence[Any]) -> bool:
    """Whether these devices can run the kernel, and it can hold each of the problem's steps."""
    try:
        for trace in problem.static.traces:
            for eqn in filter(is_rollout, equations(trace.jaxpr)):
                proof.plan(Episodes(**eqn.params), devices)
    except Declined:
        return False
    return True


def passes(
    problem: TracedProblem,
    first: Callable[[], tuple[Array, Members, Stats]],
    devices: Sequence[Any],
) -> bool:
    """Whether the kernel fits the problem's steps, and matches XLA on the `first` members."""
    if not fits(problem, devices):
        return False
    key, members, stats = first()
    hashes = problem.static.fingerprint.code, problem.static.fingerprint.data
    name = hashes, members.center is None, devices[0]
    if name in _passed:
        return True
    facts = problem.static.facts
    searched = members if facts.needs_population else members[:_MEMBERS]
    kinds = [searched]
    if facts.search_differs or members.center is not None:  # Validation then takes other steps.
        kinds.append(searched.replace(rows=searched.genomes(), center=None, generation=None))

    def score(shared: tuple[TracedProblem, Array, Members, Stats]) -> Evaluation:
        return score_rows(shared[2].rows, shared)

    for kind in kinds:
        # Another process may hold some of the devices that these arrays lie on.
        shared = jax.tree.map(_local, (problem, key, kind, stats))
        if not proof.passes(score, shared, devices[0]):
            return False
    _passed.add(name)
    return True


def _local(x: object) -> Any:
    return x.addressable_data(0) if isinstance(x, jax.Array) else x
