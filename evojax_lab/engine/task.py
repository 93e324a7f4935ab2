"""A problem as the engine sees it: flat genomes in, fitness out, on all devices."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.tree_util import Partial

from evojax_lab.accel import capture, placement
from evojax_lab.accel.low_rank import call_factored
from evojax_lab.accel.replay import reads
from evojax_lab.core import bounds, checks, devices
from evojax_lab.core.factors import Center
from evojax_lab.core.genome import Layout, Params, as_params
from evojax_lab.core.node import Node, static, with_fixed_dtype
from evojax_lab.core.problem import Evaluation, Problem, Stats, signs
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, with_failures
from evojax_lab.io.elites import Elites
from evojax_lab.io.solution import Solution, on_device
from evojax_lab.policy.policy import policy_of

_WORK_PER_GENE = 10  # Drawing its noise is about as much work as this many other numbers.


class _Facts(NamedTuple):
    layout: Layout
    init_is_random: bool
    bytes_per_member: int
    work_per_member: float
    factorises: bool

    def is_light(self, pop_size: float, mesh: Mesh) -> bool:
        work = self.work_per_member + _WORK_PER_GENE * self.layout.dim
        return placement.is_light(pop_size * work, mesh)


class Task(Node):
    """Applies flattening, bounds, direction and placement around a problem."""

    arrays: list[Array]
    box: tuple[Array, Array] | None
    shell: capture.Shell = static()
    facts: _Facts = static()
    signs: tuple[int, ...] = static()
    stochastic: bool
    mesh: Mesh = static()

    @classmethod
    def of(
        cls,
        problem: Problem,
        devices: int | Sequence[Any] | None = None,
        pop_size: float = math.inf,
    ) -> "Task":
        checks.instance("problem", problem, Problem, "FunctionProblem(fn, x0, direction=...)")
        for name, example in (("direction", "'minimize'"), ("stochastic", "False")):
            if not hasattr(problem, name):
                raise TypeError(f"{type(problem).__name__} must set {name}, such as {example}.")
        factors, mesh = signs(problem.direction), placement.make_mesh(devices)
        traceable = problem._traceable()
        shell, arrays = capture.split(traceable)
        facts = _study(shell, _types(arrays))
        if traceable is not problem or (devices is None and facts.is_light(pop_size, mesh)):
            mesh = placement.first_local(mesh)
        box = None
        if problem.bounds is not None:
            box = bounds.flatten_bounds(problem.bounds, facts.layout)
        arrays, box = placement.replicate((arrays, box), mesh)
        return cls(
            arrays=arrays,
            box=box,
            shell=shell,
            facts=facts,
            signs=factors,
            stochastic=bool(problem.stochastic),
            mesh=mesh,
        )

    @property
    def problem(self) -> Problem:
        return self.shell.fill(self.arrays)

    @property
    def layout(self) -> Layout:
        return self.facts.layout

    @property
    def takes_turns(self) -> bool:
        """Whether members are scored one at a time, for the reason of `unbatched_on_cpu`."""
        return self.facts.factorises and placement.is_cpu(self.mesh)

    def inside(self, genomes: Any) -> Array:
        """Map genomes into the bounds."""
        return genomes if self.box is None else bounds.mirror(genomes, *self.box)

    def genomes(self, params: Params, name: str) -> np.ndarray:
        """Return a user's candidate, or a stack of them, as `[n, dim]`."""
        genomes = self.layout.stack(as_params(params, name), name)
        if self.box is not None:
            bounds.check_inside(name, genomes, *self.box, self.layout)
        return genomes

    def stats(self, given: Stats = None) -> Stats:
        """Return the stats that a solution brought, or else the problem's first ones."""
        own, leaves = self.problem.init_stats(), jax.tree.leaves(given)
        if len(leaves) == len(jax.tree.leaves(own)):
            # A file keeps the leaves of a user's own container, but not its class.
            given = jax.tree.unflatten(jax.tree.structure(own), leaves)
        return jax.tree.map(with_fixed_dtype, given if leaves else own)

    def space(self, key: Array, members: Array | None = None) -> Space:
        lower, upper = self.box or (None, None)
        x0 = _draw(self, key) if members is None else members[0]
        behavior = jax.eval_shape(_behavior, self, key, x0)
        return Space(
            x0,
            lower=lower,
            upper=upper,
            shapes=self.layout.shapes,
            sample=Partial(_draw, self) if self.facts.init_is_random else None,
            members=members,
            behavior_size=None if behavior is None else behavior.shape[1],
            num_objectives=len(self.signs),
        )

    def score(
        self, key: Array, rows: Array, stats: Stats, centre: Center | None = None
    ) -> tuple[Scores, Stats]:
        """Score `rows` on one key, and update the stats with what they observed.

        They are genomes `[pop, dim]`, or else offsets from `centre`.
        """

        def score_rows(rows: Array, shared: Any) -> Evaluation:
            task, key, stats, centre = shared
            return task._score_rows(key, stats, centre, rows)

        size = self.facts.bytes_per_member
        if centre is not None and self.box is not None:
            size += 3 * devices.size_in_bytes(centre)
        elif centre is not None:
            row = jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype)
            score = functools.partial(self._score_rows, key, stats, centre)
            size = self.problem._bytes_per_member(score, row)
        if self.takes_turns:
            size = placement.ONE_AT_A_TIME
        value, behavior, observed = placement.map_rows(
            score_rows, rows, (self, key, stats, centre), self.mesh, size
        )
        fitness = with_failures(self.flip(value))
        # Left free, XLA splits it like the population, and gathers it again for each reduction.
        scores = Scores(placement.keep_whole(fitness, self.mesh), behavior)
        return scores, self.problem.update_stats(stats, observed)

    def _score_rows(
        self, key: Array, stats: Stats, centre: Center | None, rows: Array
    ) -> Evaluation:
        if centre is not None and self.box is None:
            offsets = centre.factoring.offsets(rows)

            def around(fn: Any, offsets: Any) -> Any:
                return call_factored(fn, centre.mean, self.layout, offsets)

            return self._checked(
                self.problem._score_offsets(key, around, offsets, stats), len(rows)
            )
        # A member that is mirrored at the bounds is no longer of low rank.
        genomes = rows if centre is None else jax.vmap(centre.genome)(rows)
        params = self.layout.unflatten(self.inside(genomes))
        return self._checked(self.problem.score_batch(key, params, stats), len(rows))

    def repeat(self, keys: Array, genomes: Array, stats: Stats) -> Array:
        """Return the values `[keys, n]` of `n` genomes, each with its own row of `stats`."""

        def score_keys(keys: Array, shared: Any) -> Array:
            task, genomes, stats = shared
            params = task.layout.unflatten(task.inside(genomes))
            score = functools.partial(task.problem._score_repeats, keys)
            if not task.takes_turns:
                return _as_float(score(params, stats))
            singles = jax.tree.map(lambda x: x[:, None], (params, stats))
            return _as_float(jax.lax.map(lambda x: score(*x)[:, 0], singles).swapaxes(0, 1))

        size = len(genomes) * self.facts.bytes_per_member
        values = placement.map_rows(score_keys, keys, (self, genomes, stats), self.mesh, size)
        self._checked(Evaluation(values[0]), len(genomes))
        return values

    def solution(self, genome: Any, stats: Stats) -> Solution:
        params = self.layout.unflatten(np.asarray(genome))
        return Solution(on_device(params), on_device(stats), policy_of(self.problem))

    def elites(self, genomes: Any, scores: Scores, stats: Stats) -> Elites:
        genomes, box = jax.device_get((genomes, self.box))
        # Mirroring compiles for each number of elites, and an archive's are inside already.
        if box is not None and ((genomes < box[0]) | (genomes > box[1])).any():
            genomes = self.inside(genomes)
        stacked = self.solution(genomes, stats)
        fitness, behavior = jax.device_get(scores)
        return Elites(stacked.params, self.flip(fitness), behavior, stacked, self.signs)

    def flip(self, x: Any) -> Any:
        """Turn values into fitness, or back."""
        return x * np.reshape(self.signs, self.value_shape).astype(x.dtype)

    @property
    def value_shape(self) -> tuple[int, ...]:
        return (len(self.signs),) if len(self.signs) > 1 else ()

    def _checked(self, evaluation: Evaluation, n: int) -> Evaluation:
        name = self.shell.kind.__name__
        value, behavior, observed = evaluation
        if jnp.shape(value) != (n, *self.value_shape):
            raise ValueError(
                f"{name} must give values of shape {(n, *self.value_shape)} for {n} member(s), "
                f"got {jnp.shape(value)}. Return one number for each member and direction: sum or "
                "average the rest, or squeeze it."
            )
        if behavior is not None:
            behavior = _as_float(behavior).reshape(n, -1)
        return Evaluation(_as_float(value), behavior, observed)


def _as_float(x: Any) -> Array:
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise ValueError("The problem gave complex numbers. Return their abs or real part.")
    return x.astype(jnp.result_type(float) if x.itemsize > 4 else jnp.float32)


def _types(arrays: list[Array]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def _draw(task: Task, key: Array) -> Array:
    return task.inside(task.layout.flatten(as_params(task.problem.init(key))))


def _behavior(task: Task, key: Array, genome: Array) -> Array | None:
    return task.score(key, genome[None], task.problem.init_stats())[0].behavior


@functools.lru_cache(maxsize=64)
def _study(shell: capture.Shell, arrays: tuple[Any, ...]) -> _Facts:
    """Learn a problem's shapes by tracing it, which allocates nothing."""
    facts = []

    def trace(arrays: list[Array]) -> None:
        problem, key = shell.fill(arrays), jax.random.key(0)
        init = jax.make_jaxpr(lambda key: as_params(problem.init(key)), return_shape=True)
        jaxpr, params = init(key)
        is_random, stats = reads(jaxpr.jaxpr, 0), problem.init_stats()
        size = problem._bytes_per_member(lambda x: problem.score_batch(key, x, stats), params)
        work = problem._work_per_member(key, params, stats)
        facts.append(_Facts(Layout.of(params), is_random, size, *work))

    jax.eval_shape(trace, list(arrays))
    devices.require_memory(
        "Scoring one member",
        facts[0].bytes_per_member // 3,
        "Use fewer episodes, a batch_size, or a smaller network.",
    )
    return facts[0]
