"""A whole search as one pure function, for `jit`, `vmap`, `scan` and searches inside searches.

It takes the steps that `evolve` takes, with nothing on the host. Its loop has a fixed length and
never asks for the status: under `vmap`, a loop whose runs may end apart copies all their states in
each generation.
"""

import functools
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from evojax_lab.accel import placement, programs
from evojax_lab.accel.compiling import flags
from evojax_lab.core import checks, lapack, promotion
from evojax_lab.core.code import is_library_code
from evojax_lab.core.genome import Layout, Params, as_params
from evojax_lab.core.node import Node, is_traced
from evojax_lab.core.plan import Plan
from evojax_lab.core.problem import Problem, scorer_of
from evojax_lab.core.random import Stream, as_key, stream_keys
from evojax_lab.core.scorer import Stats
from evojax_lab.core.strategy import State, Strategy
from evojax_lab.core.variables.base import Variable
from evojax_lab.core.variables.options import Options
from evojax_lab.engine import binding, generation, history, schedule, sizes, validating
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.generation import Carry, Log, Setup
from evojax_lab.engine.given import Given, problem_for
from evojax_lab.engine.observers import validation
from evojax_lab.engine.observers.validation import Validation
from evojax_lab.engine.runs.preparing import with_start

_MAX_GENERATIONS = 2**24  # The history has a row for each.


class PureResult(NamedTuple):
    """What `evolve_pure` returns. It holds only arrays, so `vmap` and `scan` can stack it.

    Attributes:
        params: the winner's.
        value: the winner's; under noise, its mean over keys that did not choose it. It is NaN if
            every member failed.
        history: the columns of `Result.history`, each `[generations]`.
        state: the strategy's last state.
        stats: the problem's running statistics, as the winner was scored under them.
        violation: how far the winner breaks the constraints; 0 if it is feasible.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> el.evolve_pure(el.GA(), problem, jax.random.key(0), generations=5).history["best"].shape
    (5,)
    """

    params: Params
    value: Array
    history: dict[str, Array]
    state: State
    stats: Stats
    violation: Array


class _Length(Node):
    generations: int


@promotion.relaxed
def evolve_pure(
    strategy: Strategy,
    problem: Problem,
    key: Array | int,
    *,
    generations: int,
    init: Any = None,
    validate_every: int | None = None,
    repeats: int = 32,
) -> PureResult:
    """Run a whole search, validation included, as a pure function on one device.

    The key, `init`, the strategy's real settings, `x0` and `env_params` may all be traced, and an
    objective may close over traced values.

    Args:
        strategy: any strategy, but no `Plan`, which decides in Python.
        problem: one that is written in JAX.
        key: a JAX key. A whole number gives the run of `evolve` with that `seed`.
        generations: how many. The search never stops early.
        init: as in `evolve`; or an earlier `PureResult`, whose winner brings its `stats`.
        validate_every, repeats: as in `evolve`.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> def search(key):
    ...     return el.evolve_pure(el.CMAES(), problem, key, generations=50).value
    >>> (jax.vmap(search)(jax.random.split(jax.random.key(0), 3)) < 1e-4).tolist()
    [True, True, True]
    """
    problem = problem_for(problem, init)
    _require_pure(strategy, problem)
    length = _Length(generations=checks.count("generations", generations, maximum=_MAX_GENERATIONS))
    repeats = checks.count("repeats", repeats, maximum=2**20)
    if validate_every is not None:
        validate_every = checks.count("validate_every", validate_every, maximum=2**30)
    bound = binding.bind(problem, jax.local_devices()[:1])
    binding.require_encoding(strategy, bound)
    bound, given = _with_start(bound, init)
    own_schedule = schedule.of_validations(bound, sizes.stated(strategy), validate_every, repeats)
    setup = Setup(
        strategy=strategy,
        problem=bound,
        keys=_stream_keys(key),
        target=np.float32(np.inf),
        validate_every=np.int32(own_schedule.validate_every),
        repeats=repeats,
        has_restarts=False,
        is_spaced_by_cost=own_schedule.is_spaced_by_cost,
        may_race=own_schedule.may_race,
        max_population_bytes=0,
    )
    if programs.is_tracing():
        return bound.python.fallback.attempt(lambda: _search_in_trace(setup, given, length))
    # A user's own strategy may close over data, so such a program is not kept on disk.
    is_private = bound.facts.may_hold_data or not is_library_code(jax.tree.structure(strategy))
    compiled = programs.Programs(bound.mesh, bound.python.fallback, is_private=is_private)
    return compiled(_search, *placement.replicate((setup, given), bound.mesh), length)


def _require_pure(strategy: Strategy, problem: Problem) -> None:
    if isinstance(strategy, Plan):
        raise TypeError(
            f"{type(strategy).__name__} chooses its stages in Python, so it cannot be a pure "
            "function. Give a strategy, such as CMAES(); explain() shows which it would begin with."
        )
    checks.instance("strategy", strategy, Strategy, "CMAES()")
    if not scorer_of(problem).is_compiled:
        raise TypeError(
            f"A {type(problem).__name__} is scored from Python, so it cannot be a pure function. "
            "Use evolve, or write the problem in JAX."
        )


def _with_start(problem: BoundProblem, init: Any) -> tuple[BoundProblem, Given | None]:
    """As `with_start`, which reads numbers on the host, but also for a `PureResult` or a tracer."""
    if isinstance(init, PureResult):
        if len(jax.tree.leaves(init.stats)) != len(jax.tree.leaves(problem.stats())):
            raise ValueError(
                "init has other running statistics than this problem keeps. Give both problems "
                "the same normalize_obs, or pass init.params."
            )
        problem, given = _with_start(problem, init.params)
        return problem, given and given._replace(stats=init.stats)
    if not is_traced(init):
        with programs.outside_trace(()):
            return with_start(problem, init)
    genome = problem.inside(_traced_genome(problem.layout, init))
    given = Given(genome[None], stats=None)  # type: ignore[arg-type]
    return binding.starting_at(problem, genome), given


def _traced_genome(layout: Layout, init: Any) -> Array:
    """Return the genome of one candidate, of which some numbers are traced."""
    if layout.variables is None:
        params = as_params(init, "init")
    else:
        parts = zip(layout.paths(), layout.kinds, layout.treedef.flatten_up_to(init), strict=True)
        params = layout.treedef.unflatten([_genes(*part) for part in parts])
    shapes = tuple(x.shape for x in jax.tree.leaves(params))
    if jax.tree.structure(params) != layout.treedef or shapes != tuple(layout.shapes):
        raise ValueError(
            f"A traced init must be the params of one candidate, {layout}; got {Layout.of(params)}."
        )
    return layout.flatten(params)


def _genes(path: str, variable: Variable | None, value: Any) -> Any:
    """Return what a strategy searches in place of one leaf of `init`."""
    if variable is None:
        return jnp.asarray(value)
    if not is_traced(value):
        with programs.outside_trace(()), variable._named(f"init{path}", "is for"):
            return variable._genes_of(value)
    if isinstance(variable, Options):
        raise ValueError(
            f"init{path} is for a {type(variable).__name__}, so it cannot be traced. Give the "
            "option itself, or search its index as an Integer."
        )
    if jnp.shape(value) != variable.shape:
        raise ValueError(
            f"init{path} must have the shape {variable.shape} of one candidate's variable; got "
            f"{jnp.shape(value)}."
        )
    return variable.encode(jnp.asarray(value))


def _stream_keys(key: Any) -> Any:
    """Return the data of each stream's root key."""
    if isinstance(key, numbers.Integral):
        return stream_keys(int(key))
    is_array = isinstance(key, jax.Array | np.ndarray)
    if is_array and (key.dtype, key.shape) == (np.uint32, (2,)):
        key = as_key(key)  # from jax.random.PRNGKey
    if not is_array or key.shape or not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
        got = jax.typeof(key).str_short() if is_array else repr(key)
        raise TypeError(
            f"key must be one key, such as jax.random.key(seed), got {got}. For several searches, "
            "use jax.vmap over the keys."
        )
    return jax.random.bits(key, (len(Stream), 2), jnp.uint32)


def _search_in_trace(setup: Setup, given: Given | None, length: _Length) -> PureResult:
    """The caller compiles, so what our own programs get from `Programs` must be added here."""
    setup, given = jax.tree.map(jnp.asarray, (setup, given))
    search = functools.partial(lapack.one_matrix_at_a_time(_search), setup, given, length)
    problem = setup.problem
    if problem.facts.is_light(sizes.stated(setup.strategy) or 1, problem.mesh):
        return flags.as_light_search(search)
    return search()


def _search(setup: Setup, given: Given | None, length: _Length) -> PureResult:
    problem = setup.problem

    def one_generation(carry: Carry, number: Array) -> tuple[Carry, Any]:
        # This is the same for all runs of a `vmap`, so the validation stays in a branch.
        is_due = number % setup.validate_every == 0
        if carry.pace is not None:
            is_due &= carry.pace.is_due | (number == 0)
        carry = carry._replace(generation=number)
        carry, _ = validating.validate_if(is_due, setup, carry, Stream.VALIDATION)
        after, log = generation.run_generation(setup, carry)
        return after, (log, validation.unbiased_value(problem, carry.validation), is_due)

    def one_closing_validation(carry: Carry, stream: Array) -> tuple[Carry, Validation]:
        carry, _ = validating.validate(setup, carry, stream)
        return carry, carry.validation

    carry = generation.start(setup, given)
    counter = jnp.arange(length.generations, dtype=jnp.int32)
    carry, (log, values, is_validated) = lax.scan(one_generation, carry, counter)

    # The last validation chooses the winner. Under noise, one more then measures it.
    streams = [Stream.VALIDATION, Stream.FINAL] if problem.stochastic else [Stream.VALIDATION]
    _, closing = lax.scan(one_closing_validation, carry, jnp.array(streams, jnp.int32))
    chosen = jax.tree.map(lambda x: x[0], closing)
    winner = chosen.incumbent.take(0)
    measured = jax.tree.map(lambda x: x[-1], closing.retest) if problem.stochastic else winner
    has_winner = jnp.isfinite(measured.fitness) & jnp.isfinite(winner.fitness)
    value = jnp.where(has_winner, problem.flip(measured.fitness), jnp.nan)
    violation = jnp.zeros(())
    if measured.violation is not None:
        violation = jnp.where(has_winner.all(), measured.violation, jnp.nan)

    curve = jnp.concatenate([values[1:], validation.unbiased_value(problem, chosen)[None]])
    if chosen.shortlist is not None:  # Only the next validation measures a winner free of luck.
        measured_at = history.next_true(jnp.append(is_validated[1:], True), jnp)
        curve = curve[jnp.append(measured_at[1:], length.generations - 1)]
    pop_size = len(generation.population_type(setup.strategy, carry.state))
    return PureResult(
        params=problem.layout.unflatten(winner.genome),
        value=value,
        history=_history(log, curve.at[-1].set(value), pop_size),
        state=carry.state,
        stats=winner.stats,
        violation=violation,
    )


def _history(log: Log, value: Array, pop_size: int) -> dict[str, Array]:
    """Return the columns that `History` makes of a log. Totals are floats, lest they overflow."""
    columns = dict(log)
    del columns[history.VALUE]
    totals = {"evaluations": pop_size * jnp.arange(1.0, len(value) + 1)}
    if (steps := columns.pop(history.STEPS, None)) is not None:
        totals["steps"] = jnp.cumsum(steps[:, 0] * 2.0**32 + steps[:, 1])  # from two words
    return {"value": value} | totals | columns
