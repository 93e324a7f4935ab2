"""The tuned path outside `evolve`: for your own loop, and for scoring a solution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.accel import placement, programs
from evojax_lab.accel.distributed import Hosts
from evojax_lab.core import checks
from evojax_lab.core.factors import Center
from evojax_lab.core.problem import Problem, Stats
from evojax_lab.core.random import Stream, as_key, stream_key
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.engine import hosted
from evojax_lab.engine.given import given_solution
from evojax_lab.engine.proposal import Proposal
from evojax_lab.engine.task import Task
from evojax_lab.io.elites import Elites
from evojax_lab.io.solution import Solution
from evojax_lab.problems.host import HostProblem, seed_of

Asked = tuple[Strategy, State]


class Evaluator:
    """Scores populations as `evolve` does. It works inside `jit` and `scan` too, unless the
    problem is a `HostProblem`.

    Args:
        problem: what to score on.
        devices: a list of devices or their number; by default all.
    """

    def __init__(self, problem: Problem, *, devices: int | Sequence[Any] | None = None) -> None:
        self._task = Task.of(problem, devices)
        self._host = problem if isinstance(problem, HostProblem) else None
        self._hosts = Hosts(placement.make_mesh(devices))

    @functools.cached_property
    def space(self) -> Space:
        """What to pass to a strategy's `init`."""
        with jax.core.eval_context():  # A value that is kept must not belong to the caller's trace.
            return self._call(_space, stream_key(0, Stream.PARAMS))

    def __call__(
        self, key: Array, population: Any, stats: Stats = None, *, asked: Asked | None = None
    ) -> Scores:
        """Score `population` `[pop, dim]`. Higher fitness is better, and a failure is `-inf`.

        Where rows are not genomes, as with `LowRankES`, pass `asked=(strategy, state)`.
        """
        return self.score_and_update(key, population, stats, asked=asked)[0]

    def score_and_update(
        self, key: Array, population: Any, stats: Stats = None, *, asked: Asked | None = None
    ) -> tuple[Scores, Stats]:
        """Also return the running statistics, which an observation normaliser needs passed on."""
        if asked is not None:
            strategy, proposal = asked[0], Proposal(jnp.asarray(population), asked[1])
            population, centre = proposal.to_score(strategy)
            if centre is not None and self._host is None:
                centre.require_fit(population, self._task.layout.shapes)
                return self._call(_score, key, population, stats, centre)
            population = population if centre is None else proposal.genomes(strategy)
        genomes = self._genomes("population", population, ndim=2)
        if self._host is None:
            return self._call(_score, key, genomes, stats, None)
        genomes = self._call(Task.inside, genomes)
        if isinstance(genomes, jax.core.Tracer) or isinstance(key, jax.core.Tracer):
            raise TypeError(
                "A HostProblem runs plain Python, so it cannot be scored under jit, scan or vmap. "
                "Call the evaluator from an ordinary loop."
            )
        seed = seed_of(np.asarray(jax.random.key_data(key)))
        return hosted.score(self._host, self._task, seed, genomes, self._hosts), stats

    def solution(self, genome: Any, stats: Stats = None) -> Solution:
        """Return a genome `[dim]` as a solution that can act and be saved."""
        genome = self._task.inside(self._genomes("genome", genome, ndim=1))
        return self._task.solution(genome, self._task.stats(stats))

    def _genomes(self, name: str, x: Any, ndim: int) -> Array:
        layout = self._task.layout
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if x.ndim != ndim or x.shape[-1] != layout.dim or not x.size:
            shape = f"(pop, {layout.dim})" if ndim == 2 else (layout.dim,)
            fix = "pass asked=(strategy, state)" if ndim == 2 else "use strategy.genome(state, row)"
            raise ValueError(
                f"{name} must have shape {shape}, got {x.shape}. For rows of LowRankES, {fix}."
            )
        return x if x.dtype == layout.dtype else x.astype(layout.dtype)

    def _call(self, fn: Any, *args: Any) -> Any:
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((self._task, args))):
            return jax.jit(fn)(self._task, *args)  # Compiler options belong to the outermost jit.
        with jax.core.eval_context():
            args = placement.replicate(args, self._task.mesh)
            return programs.compiled(fn, self._task.mesh)(self._task, *args)


def evaluate(
    problem: Problem,
    solution: Any,
    *,
    repeats: int = 32,
    seed: int = 0,
    devices: int | Sequence[Any] | None = None,
) -> np.ndarray:
    """Return the values `[repeats]` of a `Solution` or params, on keys that no search has used."""
    evaluator = Evaluator(problem, devices=devices)
    genomes, stats = given_solution(evaluator._task, solution)
    root, indices = _fresh(evaluator._task, repeats, seed)
    if evaluator._host is None:
        values = np.asarray(evaluator._call(_repeat, root, indices, genomes, stats))
    else:
        key_data, inside = (
            jax.random.key_data(_keys(root, indices)),
            evaluator._task.inside(genomes),
        )
        values = hosted.repeat(evaluator._host, key_data, inside, evaluator._hosts)[:, 0]
    return np.repeat(values, int(repeats) // len(values), axis=0)


def reevaluate(
    problem: Problem,
    elites: Elites,
    *,
    repeats: int = 32,
    seed: int = 0,
    devices: int | Sequence[Any] | None = None,
) -> Elites:
    """Return `elites` with their mean values and behaviours on keys that no search has used.

    On a stochastic problem, an archive keeps the luckiest score that each cell has seen. An elite
    that fails on some keys gets its mean over the others, and NaN if it fails on all.
    """
    checks.instance("elites", elites, Elites, "result.elites")
    evaluator = Evaluator(problem, devices=devices)
    task, stacked = evaluator._task, elites._stacked
    stacked._require_fit(task.problem.policy)
    genomes = jax.device_put(task.genomes(elites.params, "elites"))
    totals: list[Any] = [0.0, 0.0]
    counts: list[Any] = [0, 0]
    for key in _keys(*_fresh(task, repeats, seed)):
        for i, x in enumerate(jax.device_get(evaluator(key, genomes, stacked.stats))):
            if x is not None:
                totals[i] += np.where(np.isfinite(x), x.astype(float), 0)
                counts[i] += np.isfinite(x)
    with np.errstate(invalid="ignore"):
        fitness, behavior = map(np.divide, totals, counts)
    return dataclasses.replace(
        elites,
        value=task.flip(fitness),
        behavior=behavior if behavior.ndim else None,
        _signs=task.signs,
    )


def _fresh(task: Task, repeats: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the root and the indices of keys. A deterministic problem needs only one."""
    repeats = checks.count("repeats", repeats, maximum=2**24)
    indices = np.arange(repeats if task.stochastic else 1, dtype=np.uint32)
    return stream_key(seed, Stream.EVALUATE), indices


def _space(task: Task, root: Array) -> Space:
    return task.space(as_key(root))


def _score(
    task: Task, key: Array, population: Array, stats: Stats, centre: Center | None
) -> tuple[Scores, Stats]:
    return task.score(key, population, task.stats(stats), centre)


def _repeat(task: Task, root: Array, indices: Array, genomes: Array, stats: Stats) -> Array:
    stats = jax.tree.map(lambda x: jnp.expand_dims(x, 0), task.stats(stats))
    return task.repeat(_keys(root, indices), genomes, stats)[:, 0]


def _keys(root: Any, indices: Any) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(as_key(root), indices)
