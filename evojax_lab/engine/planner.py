"""Runs a plan: tells it the task, sends it how each stage went, and takes its next stage."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
from jax import Array

from evojax_lab.accel import placement
from evojax_lab.core import checks, devices, promotion
from evojax_lab.core.genome import encoding_of
from evojax_lab.core.plan import Outcome, Plan, Stage, Task
from evojax_lab.core.random import Stream, stream_key
from evojax_lab.core.space import Space
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.given import Given
from evojax_lab.engine.schedule import Means
from evojax_lab.engine.stages import StageRecord, whole_stages

_POPULATION_COPIES = 16  # that a stage leaves memory for
_CPU_WIDTH = 16  # members that a core scores side by side, in its vector lanes
_ACCELERATOR_WIDTH = 1024


class Planner:
    """Holds a plan's generator. A record can be asked about twice, and a generator cannot."""

    def __init__(self, plan: Plan, task: Task) -> None:
        self._plan = plan
        self._task = task
        self._begin()

    @property
    def first(self) -> Stage:
        """The stage that a run begins with."""
        stage = self._stages[0]
        if stage is None:
            name = type(self._plan).__name__
            raise ValueError(f"{name}.stages gave no stage. Yield at least one.")
        return stage

    def after(self, records: Sequence[StageRecord]) -> Stage | None:
        """Return the stage that follows these, which are all over; None if the plan has no more."""
        ends = whole_stages(records)
        while len(self._stages) <= len(ends):
            stage = self._stages[-1]
            if stage is None:
                return None
            number = len(self._stages) - 1
            record = ends[number]
            outcome = Outcome(
                stage=stage,
                number=number,
                evaluations=record.evaluations,
                pop_size=record.pop_size,
                run_evaluations=sum(x.evaluations for x in ends[: number + 1]),
                has_won=record.has_won,
                has_converged=record.ending == "converged",
                has_failed=record.ending == "failed",
            )
            self._take(functools.partial(self._generator.send, outcome))
        return self._stages[len(ends)]

    def note_constraints(self) -> None:
        """Plan anew for a function that turns out to have constraints."""
        if not self._task.has_constraints:
            self._task = dataclasses.replace(self._task, has_constraints=True)
            self._begin()

    def _begin(self) -> None:
        self._generator = promotion.call_users(self._plan.stages, self._task)
        if not hasattr(self._generator, "send"):
            raise TypeError(
                f"{type(self._plan).__name__}.stages must yield its stages, but it returned "
                f"{type(self._generator).__name__}. Write `yield el.Stage(strategy)` for each."
            )
        self._stages: list[Stage | None] = []
        self._take(functools.partial(next, self._generator))

    def _take(self, step: Callable[[], Stage]) -> None:
        try:
            stage = step()
        except StopIteration:
            self._stages.append(None)
            return
        checks.instance("What a plan yields", stage, Stage, "Stage(CMAES())")
        self._stages.append(stage)


def task_of(
    problem: BoundProblem, means: Means, given: Given | None, seed: int, is_in_order: bool
) -> Task:
    python = problem.python
    layout = problem.layout
    memory = min(python.processes.gather(devices.device_memory))
    has_stats = bool(jax.tree.leaves(python.problem.init_stats()))
    has_constraints_fn = getattr(python.problem, "constraints_fn", None) is not None
    space: Callable[[], Space] = functools.partial(_space_of, problem, given, seed)
    if not problem.has_large_genomes:  # The task outlasts the run, and a space holds a genome.
        space = functools.cache(space)
    return Task(
        evaluations=means.evaluations or math.inf,
        width=means.width,
        max_pop_size=memory // (_POPULATION_COPIES * layout.nbytes),
        episodes=python.problem.episodes_per_score(),
        has_init=given is not None,
        has_constraints=problem.num_constraints > 0 or has_constraints_fn,
        is_network=python.policy is not None or problem.facts.starts_trained,
        is_compiled=problem.facts.is_compiled,
        is_in_order=is_in_order,
        may_skip_rows=not has_stats and not python.scorer.needs_population,
        encoding=encoding_of(layout.treedef),
        _space=space,
        _entropy=tuple(stream_key(seed, Stream.STRATEGY)),
    )


def _space_of(problem: BoundProblem, given: Given | None, seed: int) -> Space:
    if given is not None:
        return problem.space(problem.call(_first_row, given.genomes))
    return problem.starting_space(seed)


def width_of(problem: BoundProblem) -> int:
    """Return how many members the hardware scores at a time.

    A CPU counts as one device however many cores JAX is given, so that a seed gives the same plan
    on any of them.
    """
    python = problem.python
    if not problem.facts.is_compiled and not problem.facts.maps_members:
        return python.scorer.width * python.processes.count
    if placement.is_cpu(python.chosen_mesh):
        return _CPU_WIDTH
    return _ACCELERATOR_WIDTH * python.chosen_mesh.size


def _first_row(problem: BoundProblem, genomes: Array) -> Array:
    return genomes[0]
