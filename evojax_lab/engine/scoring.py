"""A problem made ready for one call of the engine: traced, placed on devices, and with a scorer."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.accel import analysis, placement, plain, programs
from evojax_lab.accel.distributed import Processes
from evojax_lab.accel.mapping import Mapper
from evojax_lab.accel.scorers import DividedScorer
from evojax_lab.core import bounds, constraints, promotion
from evojax_lab.core import devices as hardware
from evojax_lab.core.errors import warn
from evojax_lab.core.factors import Center
from evojax_lab.core.genome import Params, as_params, encoding_of
from evojax_lab.core.problem import Problem, scorer_of, signs
from evojax_lab.core.random import as_key
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.core.space import is_large
from evojax_lab.core.strategy import Scores
from evojax_lab.engine.task import Task, one_for_each
from evojax_lab.io.elites import Elites
from evojax_lab.io.result import Result
from evojax_lab.io.solution import Solution, on_device
from evojax_lab.policy.policy import policy_of

_HOST_COPIES = 3  # on the device, on the host, and in the calls


class Scoring:
    """It computes what the problem did when this was made, so each call makes its own.

    Args:
        pop_size: the members of a generation, if so few may be better off on one core.
        is_stacked: whether it is for a sweep, whose runs exchange nothing, and so always spread.
        fallback: that of the run, if the run has made a `Scoring` before.
    """

    def __init__(
        self,
        problem: Problem,
        devices: int | Sequence[Any] | None = None,
        pop_size: int | None = None,
        scorer: Scorer | None = None,
        is_stacked: bool = False,
        fallback: plain.Fallback | None = None,
    ) -> None:
        self.problem, self.scorer = problem, scorer or scorer_of(problem)
        factors = signs(_required(problem, "direction", "'minimize'"))
        stochastic = bool(_required(problem, "stochastic", "False"))
        self.policy, mesh = policy_of(problem), placement.make_mesh(devices)
        self.processes = Processes(mesh)
        self.fallback = fallback or plain.Fallback()
        traced = self.fallback.attempt(lambda: analysis.trace(problem, self.scorer, pop_size))
        facts = traced.static.facts
        hardware.require_memory(
            "Scoring one member",
            facts.bytes_per_member // 3,
            "Use fewer episodes, a batch_size, or a smaller network.",
        )
        # Where the search has values of its own, the winner's must be measured, as under noise.
        stochastic |= facts.search_differs
        self.why_one_device, is_search = "", pop_size is not None and not is_stacked
        if not facts.is_compiled:
            self.why_one_device = "the scoring is on the host"
        elif devices is None and plain.is_on() and not mesh.is_multi_process:
            self.why_one_device = f"{plain.VARIABLE} is set"
        elif facts.needs_population and is_search and not mesh.is_multi_process:
            self.why_one_device = "the members meet each other"
        elif devices is None and is_search and facts.is_light(pop_size or 0, mesh):
            self.why_one_device = "a generation is too little work to share"
        mapper = None
        if facts.maps_members:
            mapper = Mapper(mesh, self.fallback, is_chosen=devices is not None)
        self.on_host = DividedScorer(self.scorer, problem, self.processes, mapper)
        mesh = placement.first_local(mesh) if self.why_one_device else mesh
        if not facts.is_compiled and not facts.maps_members:
            mesh = placement.with_float64(mesh)
        box = bounds.box_of(problem.bounds, facts.layout)
        traced, box = placement.replicate((traced, box), mesh)
        self.task = Task(traced=traced, box=box, signs=factors, stochastic=stochastic, mesh=mesh)
        self.task = self.task.replace(num_constraints=facts.num_constraints)
        self._programs = programs.Programs(mesh, self.fallback, is_private=facts.may_hold_data)
        self._has_tried_kernel = False
        if self._has_own_start:
            with programs.outside_trace(()):
                start = promotion.call_users(problem.init, as_key(np.zeros(2, np.uint32)))
                self.note_start(as_params(start))

    @property
    def _has_own_start(self) -> bool:
        """Whether the start is a user's guess, whose size tells the scale of each parameter."""
        facts = self.task.facts
        return self.policy is None and not facts.init_is_random and not facts.starts_trained

    def note_start(self, start: Params) -> None:
        """Have the default sigma follow a start that is large."""
        if self._has_own_start:
            self.task = self.task.replace(starts_large=is_large(start))

    def try_kernel(self, first: Callable[[], tuple[Array, Members, Stats]]) -> None:
        """Let rollouts use the GPU kernel, if it matches XLA on the members that `first` gives."""
        task = self.task
        if self._has_tried_kernel or not (task.facts.has_rollout and placement.is_gpu(task.mesh)):
            return
        self._has_tried_kernel = True

        def passes() -> bool:
            if plain.is_on():
                return False
            from evojax_lab.accel import kernel_trial

            return kernel_trial.passes(task.traced, first, task.mesh.local_devices)

        may_fuse = self.fallback.attempt(passes)
        self.task = task.replace(traced=task.traced.replace(may_fuse=may_fuse))

    def call(self, fn: Any, *args: Any) -> Any:
        """Return `fn(task, *args)`, compiled."""
        if programs.is_traced((self.task, args)):
            return self._programs(fn, self.task, *args)
        with programs.outside_trace(()):
            return self._programs(fn, self.task, *placement.replicate(args, self.task.mesh))

    def score(
        self, key: Array, rows: Any, center: Center | None, stats: Stats, generation: Any = None
    ) -> tuple[Scores, Stats]:
        """Score genomes, or offsets from `center`, and update the stats with what they observed.

        With a `generation` they are scored as in the search, and without as in validation.
        """
        if self.scorer.is_compiled:
            given = key, rows, center, stats, generation
            if programs.is_traced((self.task, given)):
                return self.call(_score, *given)
            self.try_kernel(lambda: self.call(_as_scored, *given))
            return self.call(_score_inputs, *given)
        members, stats = self.call(_for_host, rows, center, stats)
        members = members.replace(generation=generation)
        if programs.is_traced((key, members)):
            raise TypeError(
                f"A {type(self.problem).__name__} runs plain Python, so it cannot be scored under "
                "jit, scan or vmap. Call the evaluator from an ordinary loop."
            )
        evaluation = self.on_host(key, members, stats)
        return self.task.scores(evaluation), self.problem.update_stats(stats, evaluation.observed)

    def repeat(self, keys: Array, genomes: Any, stats: Stats) -> Evaluation:
        """Return the values and constraints `[keys, n, ...]` of genomes that share their stats."""
        if self.scorer.is_compiled:
            return jax.tree.map(np.asarray, self.call(_repeat, keys, genomes, stats))
        members, stats = jax.device_get(self.call(_for_host, genomes, None, stats))
        return self.on_host.repeat(keys, members, one_for_each(stats, len(members)))

    def averaged(self, keys: np.ndarray, genomes: Any, stats: Stats) -> Scores:
        """Return the means over the keys `[n, 2]` on which each member succeeds, or else NaN."""
        totals: dict[str, Any] = collections.defaultdict(float)
        counts: dict[str, Any] = collections.defaultdict(int)
        for key in keys:
            scores, _ = self.score(as_key(key), genomes, None, stats)
            for name, x in jax.device_get(scores)._asdict().items():
                if x is not None:
                    totals[name] += np.where(np.isfinite(x), x.astype(float), 0)
                    counts[name] += np.isfinite(x)
        with np.errstate(invalid="ignore"):
            return Scores(**{name: totals[name] / counts[name] for name in totals})

    def solution(self, genomes: Any, stats: Stats) -> Solution:
        """Return a genome `[dim]` inside the bounds, or a stack of them, as it is scored."""
        rows, layout = np.asarray(genomes), self.task.layout
        if layout.variables is not None:
            stacked = self._typed(np.atleast_2d(rows))
            params = stacked if rows.ndim == 2 else layout.member(stacked, 0)
            return Solution(params, on_device(stats), self.policy, layout)
        if self.scorer.is_compiled or self.scorer.maps_members:
            params = on_device(layout.unflatten(rows))
        else:
            params = self._as_on_host(np.atleast_2d(rows))
            params = params if rows.ndim == 2 else jax.tree.map(lambda x: x[0], params)
        return Solution(params, on_device(stats), self.policy)

    def _as_on_host(self, genomes: np.ndarray) -> Params:
        return self.scorer.params(self.task.members(genomes.copy()).replace(_box=None))

    def _typed(self, genomes: np.ndarray) -> Params:
        """Return stacked params with variables, in NumPy."""
        if not self.scorer.is_compiled:
            return self._as_on_host(genomes)
        # The device decodes them, to round as it did. A few sizes of stack share their programs.
        padded = np.resize(
            genomes, (4 ** math.ceil(math.log(len(genomes) or 1, 4)), genomes.shape[1])
        )
        traced = jax.tree.map(lambda x: np.asarray(x)[: len(genomes)], self.call(_decoded, padded))
        return self.task.layout.with_options(traced, genomes)

    def elites(self, genomes: Any, scores: Scores, cell: Any, stats: Stats) -> Elites:
        genomes, scores, box = jax.device_get((genomes, scores, self.task.box))
        if self.task.num_constraints:
            is_kept = constraints.is_feasible(scores.fitness).all(tuple(range(1, scores[0].ndim)))
            if scores.constraints is not None:
                is_kept &= constraints.violation(scores.constraints) == 0
            genomes, scores, cell = jax.tree.map(lambda x: x[is_kept], (genomes, scores, cell))
        # Mirroring compiles for each number of elites, and an archive's are inside already.
        if box is not None and ((genomes < box[0]) | (genomes > box[1])).any():
            genomes = self.task.inside(genomes)
        stacked, value = self.solution(genomes, stats), self.task.flip(scores.fitness)
        behavior = jax.tree.map(np.asarray, scores.behavior)
        return Elites(stacked.params, value, behavior, stacked, self.task.signs, cell)

    def population(self, latest: Any, stats: Stats) -> Elites | None:
        """Return the members of a `stepper.Latest` that were scored, if any were."""
        if latest is None or not latest.is_scored.any():
            return None
        _, genomes, fitness, behavior, excess = jax.tree.map(lambda x: x[latest.is_scored], latest)
        stacked = self.solution(genomes, stats)
        value = np.where(np.isfinite(fitness), self.task.flip(fitness), np.nan)
        return Elites(stacked.params, value, behavior, stacked, self.task.signs, violation=excess)

    def given_members(self, given: Any, name: str) -> tuple[np.ndarray, Stats]:
        """Return the genomes `[n, dim]` and the stats of whatever a user holds candidates in."""
        task, given = self.task, given.solution if isinstance(given, Result) else given
        genomes = functools.partial(task.genomes, name=name)
        if isinstance(given, Elites):
            if not len(given):
                raise ValueError(f"{name} holds no elites. Select at least one.")
            first_objective = given.value.reshape(len(given), -1)[:, 0]
            excess = np.zeros(len(given)) if given.violation is None else given.violation
            fittest_first = np.lexsort((-task.signs[0] * first_objective, excess))
            return genomes(given.params)[fittest_first], given._stacked.stats
        given = [given] if isinstance(given, Solution) else given
        if (
            isinstance(given, list | tuple)
            and given
            and all(isinstance(x, Solution) for x in given)
        ):
            if encoding_of(task.layout.treedef):  # Tables for other inputs can be just as long.
                for solution in given:
                    solution._require_fit(self.policy)
            return np.concatenate([genomes(x.params) for x in given]), given[0].stats
        return genomes(given), None

    def given_solution(self, given: Any) -> tuple[np.ndarray, Stats]:
        """Return the genome `[1, dim]` and the stats of a candidate that is to act as before."""
        given, policy = (
            given.solution if isinstance(given, Result) else given,
            self.policy,
        )
        if isinstance(given, Solution):
            given._require_fit(policy)
        genomes, stats = self.given_members(given, "solution")
        if len(genomes) != 1:
            raise ValueError(f"Expected one solution, got {len(genomes)}. Make a call for each.")
        if stats is None and policy is not None and policy.normalize_obs:
            warn(
                "Bare params have no observation statistics, so they act on raw observations. Pass "
                "the Solution, which has them.",
                UserWarning,
            )
        return genomes, stats


def _required(problem: Problem, name: str, example: str) -> Any:
    if name not in dir(problem) and not hasattr(problem, name):
        raise TypeError(f"{type(problem).__name__} must set {name}, such as {example}.")
    return getattr(problem, name)


def as_taken(task: Task, members: Members) -> Members:
    """Return members as the scorer takes them: on the host, as whole genomes inside the bounds."""
    if task.facts.is_compiled or task.facts.maps_members:
        return members
    genomes = members.genomes().astype(members._layout.dtype)
    hardware.require_memory(
        f"Handing {len(genomes)} whole members to a scorer on the host",
        _HOST_COPIES * hardware.size_in_bytes(genomes),
        "Lower pop_size, or write the objective in JAX.",
    )
    return members.replace(rows=genomes, center=None, _box=None)


def _decoded(task: Task, genomes: Array) -> Params:
    return task.layout.unflatten(genomes)


def _for_host(
    task: Task, rows: Array, center: Center | None, stats: Stats
) -> tuple[Members, Stats]:
    return as_taken(task, task.members(rows, center)), task.stats(stats)


def _as_scored(
    task: Task, key: Array, rows: Array, center: Center | None, stats: Stats, generation: Any = None
) -> tuple[Array, Members, Stats]:
    return key, task.members(rows, center).replace(generation=generation), task.stats(stats)


def _score(task: Task, *given: Any, are_whole: bool = False) -> tuple[Scores, Stats]:
    key, members, stats = _as_scored(task, *given)
    evaluation = task.scorer(are_whole=are_whole)(key, members, stats)
    return task.scores(evaluation), task.problem.update_stats(stats, evaluation.observed)


def _score_inputs(task: Task, *given: Any) -> tuple[Scores, Stats]:
    """As `_score`, for a program of its own. In a user's, the rows may be spread over devices."""
    return _score(task, *given, are_whole=True)


def _repeat(task: Task, keys: Array, genomes: Array, stats: Stats) -> Evaluation:
    stats = one_for_each(task.stats(stats), len(genomes))
    return task.scorer().repeat(keys, task.members(genomes), stats)
