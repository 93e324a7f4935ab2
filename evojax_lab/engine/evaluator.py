"""The tuned path outside `evolve`: for your own loop, and for scoring a solution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from evojax_lab.accel import placement, plain, programs
from evojax_lab.core import checks, promotion
from evojax_lab.core.errors import explained_memory_errors
from evojax_lab.core.node import is_traced
from evojax_lab.core.problem import Problem, scorer_of
from evojax_lab.core.random import Stream, as_key, stream_key
from evojax_lab.core.scorer import Stats
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.core.types import Numbers
from evojax_lab.engine.binding import bind
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.given import given_solution, problem_for
from evojax_lab.io.elites import Elites
from evojax_lab.io.solution import Solution


@promotion.relaxed
class Evaluator:
    """Scores populations as `evolve` does, inside `jit` and `scan` too if the scorer is compiled.

    As `jax.jit` does, it traces the problem when it first meets a shape, and keeps that program.

    Args:
        problem: what to score on.
        devices: a list of devices or their number; by default all, but inside your own `jit` one
            core of a CPU.

    >>> score = el.Evaluator(el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize"))
    >>> score(jax.random.key(0), [[3, 4], [0, 1]]).fitness.tolist()
    [-25.0, -1.0]
    """

    def __init__(self, problem: Problem, *, devices: int | Sequence[Any] | None = None) -> None:
        self._problem = problem
        self._devices = devices
        self._by_signature: dict[Any, BoundProblem] = {}
        self._fallback = plain.Fallback()
        self._bound = self._bind()

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), devices=self._devices), (self._problem,)

    @functools.cached_property
    def space(self) -> Space:
        """What to pass to a strategy's `init`."""
        bound = self._bind()
        with programs.outside_trace(bound):
            return bound.starting_space(seed=0)

    def __call__(
        self,
        key: Array,
        population: Numbers,
        stats: Stats = None,
        *,
        asked: tuple[Strategy, State] | None = None,
        generation: ArrayLike = 0,
    ) -> Scores:
        """Score `population` `[pop, dim]`. Higher fitness is better, and a failure is `-inf`.

        Where rows are not genomes, as with `LowRankES`, pass `asked=(strategy, state)`. A
        curriculum needs the `generation`.
        """
        return self.score_and_update(key, population, stats, asked=asked, generation=generation)[0]

    @explained_memory_errors()
    def score_and_update(
        self,
        key: Array,
        population: Any,
        stats: Stats = None,
        *,
        asked: tuple[Strategy, State] | None = None,
        generation: Any = 0,
    ) -> tuple[Scores, Stats]:
        """Also return the running statistics, which an observation normaliser needs passed on."""
        center = None
        if asked is not None:
            members = self._bound.members_asked(*asked, jnp.asarray(population))
            population = members.rows
            center = members.center
        if center is None:
            population = self._genomes("population", population, ndim=2)
        if not isinstance(generation, jax.Array):
            generation = checks.count("generation", generation, minimum=0)
            generation = _on_devices(generation, self._bound.mesh)
        leaves, treedef = jax.tree.flatten((key, population, center, stats, generation))
        bound = self._bound_for(leaves, treedef)
        scored = bound.score(key, population, center, stats, generation)
        # A user's loop would queue programs without end. A CPU's devices share their threads, so
        # one can then wait for ever for another at an exchange. We therefore wait for each result.
        if _has_cpu_exchanges(bound) and not is_traced(scored):
            jax.block_until_ready(scored)
        return scored

    def solution(self, genome: Any, stats: Stats = None) -> Solution:
        """Return a genome `[dim]` as a solution that can act and be saved."""
        genome = self._bound.inside(self._genomes("genome", genome, ndim=1))
        return self._bound.solution(genome, self._bound.stats(stats))

    def _bound_for(self, leaves: list[Any], treedef: Any) -> BoundProblem:
        """Return the problem as it was when arguments of these types first came."""
        quick = programs.quick_signature(leaves, treedef)
        if bound := self._by_signature.get(quick):
            return bound
        # NumPy's and JAX's arrays differ in the quick signature, but must meet the same trace.
        signature = treedef, programs.types(leaves), is_traced(leaves)
        if signature not in self._by_signature:
            bound = self._bound = self._bind()
            if is_traced(leaves):
                bound = self._for_users_program(bound)
            self._by_signature[signature] = bound
        self._by_signature[quick] = self._by_signature[signature]
        return self._by_signature[quick]

    def _for_users_program(self, bound: BoundProblem) -> BoundProblem:
        """Return the problem on one core of a CPU, unless the user has named its devices.

        Inside a user's own program we cannot wait for each result, so an exchange could hang.
        """
        is_own_choice = self._devices is None and bound.python.processes.count == 1
        if is_own_choice and _has_cpu_exchanges(bound):
            return bound.replace(mesh=placement.first_local(bound.mesh))
        return bound

    def _bind(self) -> BoundProblem:
        problem = self._problem
        scorer = scorer_of(problem)
        with programs.outside_trace(vars(problem) if scorer.is_compiled else None):
            return bind(problem, self._devices, scorer=scorer, fallback=self._fallback)

    def _genomes(self, name: str, x: Any, ndim: int) -> Array:
        layout = self._bound.layout
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if x.ndim != ndim or x.shape[-1] != layout.dim or not x.size:
            shape = f"(pop, {layout.dim})" if ndim == 2 else (layout.dim,)
            fix = "pass asked=(strategy, state)" if ndim == 2 else "use strategy.genome(state, row)"
            raise ValueError(
                f"{name} must have shape {shape}, got {x.shape}. For rows of LowRankES, {fix}."
            )
        return x if x.dtype == layout.dtype else x.astype(layout.dtype)


def _has_cpu_exchanges(bound: BoundProblem) -> bool:
    return bound.mesh.size > 1 and placement.is_cpu(bound.mesh)


@functools.lru_cache(maxsize=1)
def _on_devices(generation: int, mesh: Mesh) -> Array:
    """Most loops leave the generation at 0, and this spares them a transfer in each call."""
    with programs.outside_trace(()):
        return placement.replicate(np.int32(generation), mesh)


@promotion.relaxed
@explained_memory_errors()
def evaluate(
    problem: Problem,
    solution: Any,
    *,
    repeats: int = 32,
    seed: int = 0,
    devices: int | Sequence[Any] | None = None,
    env_params: Any = None,
) -> np.ndarray:
    """Return a winner's values `[repeats]`, on keys that no search has used.

    Args:
        problem: what to score on.
        solution: a `Solution`, a `Result`, or params.
        repeats: how many keys.
        seed: which keys.
        devices: a list of devices or their number; by default all.
        env_params: changes to an environment's params, or a function that draws them, to test
            transfer. They are made by the problem's `with_env_params`.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> el.evaluate(problem, [3, 4], repeats=2).tolist()
    [25.0, 25.0]
    """
    if env_params is not None:
        if not hasattr(problem, "with_env_params"):
            raise TypeError(f"A {type(problem).__name__} has no environment. Leave out env_params.")
        problem = problem.with_env_params(env_params)
    problem = problem_for(problem, solution)
    with promotion.float64_if(problem.searches_in_float64):
        bound = bind(problem, devices)
        genomes, stats = given_solution(bound, solution)
        values = bound.repeat(_fresh_keys(bound, repeats, seed), genomes, stats).value[:, 0]
    return np.repeat(values, int(repeats) // len(values), axis=0)


@promotion.relaxed
@explained_memory_errors()
def reevaluate(
    problem: Problem,
    elites: Elites,
    *,
    repeats: int = 32,
    seed: int = 0,
    devices: int | Sequence[Any] | None = None,
) -> Elites:
    """Return `elites` with their mean values and behaviours on keys that no search has used.

    An elite that fails on some keys gets its mean over the others, and NaN if it fails on all.

    Args:
        elites: an archive or a front, such as `result.elites`.
        problem, repeats, seed, devices: as in `evaluate`.

    >>> problem = el.FunctionProblem(jnp.sum, [1, 1], direction="minimize", behavior=abs)
    >>> elites = el.evolve(el.MAPElites(pop_size=8), problem, generations=2).elites
    >>> np.allclose(el.reevaluate(problem, elites).value, elites.value)
    True
    """
    checks.instance("elites", elites, Elites, "result.elites")
    problem = problem_for(problem, elites)
    with promotion.float64_if(problem.searches_in_float64):
        return _reevaluated(bind(problem, devices), elites, repeats, seed)


def _reevaluated(bound: BoundProblem, elites: Elites, repeats: int, seed: int) -> Elites:
    stacked = elites._stacked
    stacked._require_fit(bound.python.policy)
    genomes = jax.device_put(bound.genomes(elites.params, "elites"))
    keys = jax.device_get(jax.random.key_data(_fresh_keys(bound, repeats, seed)))
    fitness, behavior = jax.device_get(bound.mean_scores(keys, genomes, stacked.stats))
    return dataclasses.replace(
        elites, value=bound.flip(fitness), behavior=behavior, _signs=bound.signs
    )


def _fresh_keys(bound: BoundProblem, repeats: int, seed: int) -> Array:
    """Return keys that no search uses. A deterministic problem needs only one."""
    repeats = checks.count("repeats", repeats, maximum=2**24)
    indices = np.arange(repeats if bound.stochastic else 1, dtype=np.uint32)
    return _fold_in(stream_key(seed, Stream.EVALUATE), indices)


@jax.jit
def _fold_in(root: Array, indices: Array) -> Array:
    return jax.vmap(jax.random.fold_in, (None, 0))(as_key(root), indices)
