"""A plain Python objective, which JAX never traces."""

import concurrent.futures
import math
from collections.abc import Callable
from functools import partial
from reprlib import repr as short
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.bounds import box_of
from evojax_lab.core.genome import Layout, Params
from evojax_lab.core.problem import Problem, signs, value_shape
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.core.worker import Call
from evojax_lab.problems.function import checked_start
from evojax_lab.problems.host_calls import BadOutput, Caller, Request
from evojax_lab.problems.host_memory import Job, Memory

_MAX_TIMEOUT = 1e6  # seconds; some systems' timers hold little more


class HostProblem(Problem):
    """Scores `fn(params)`, or `fn(params, seed)` when `stochastic`, on NumPy values.

    Args:
        fn: any function of one candidate that returns one number. It gets float64, but for leaves
            of `x0` that are arrays of a narrower float, and variables in their own types. To give
            constraints or a behaviour from the same call, it returns an `Evaluation`.
        x0, direction, bounds: as in `FunctionProblem`.
        executor: a `concurrent.futures` executor, which is given a whole generation at once. By
            default members are scored in order, in this thread.
        behavior_size: if given, `fn` returns `(value, behavior)`, with this many numbers in the
            behaviour, for novelty search.
        stochastic: whether `fn` takes an integer seed, which all members of a generation share.
        constraints: `params -> numbers`, satisfied where all are at most 0. It runs right after
            `fn`, in the same place, and its numbers follow any that `fn` gives.
        on_error: what a call that raises or times out does. With `"raise"` the run stops. With
            `"fail"` the member ranks last, and the run goes on.
        timeout: the seconds that one call may take, from when it starts.

    >>> problem = el.HostProblem(np.linalg.norm, [1, 1], direction="minimize")
    >>> el.evaluate(problem, [3, 4], repeats=1).tolist()
    [5.0]
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        x0: Any,
        *,
        direction: str | tuple[str, ...],
        bounds: Any = None,
        executor: concurrent.futures.Executor | None = None,
        behavior_size: int | None = None,
        stochastic: bool = False,
        constraints: Callable[[Params], Any] | None = None,
        on_error: str = "raise",
        timeout: float | None = None,
    ) -> None:
        checks.function("fn", fn)
        if constraints is not None:
            checks.function("constraints", constraints)
        if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
            raise TypeError(
                "executor must be a concurrent.futures executor, such as ThreadPoolExecutor(4) or "
                f"a Dask client's get_executor(); got {executor!r}."
            )
        if behavior_size is not None:
            behavior_size = checks.count("behavior_size", behavior_size)
        self.x0, self.bounds = checked_start(x0, direction, bounds)
        self.fn, self.executor, self.direction, self.stochastic = (
            fn,
            executor,
            direction,
            stochastic,
        )
        self.behavior_size, self.constraints_fn = behavior_size, constraints
        # These are private, and so no part of a run's identity: it may resume with others.
        self._on_error = checks.one_of("on_error", on_error, ("raise", "fail"))
        self._timeout = timeout
        if timeout is not None:
            self._timeout = checks.real("timeout", timeout, above=0, maximum=_MAX_TIMEOUT)
        self._layout = Layout.on_host(x0)

    def init(self, key: Array) -> Params:
        return self.x0

    def score_batch(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        layout = self._layout  # Plain floats are not read as a user's, which would round them.
        genomes = (layout.read if layout.variables else layout.stack)(params, "params")
        members = Members(rows=genomes, center=None, _box=None, _layout=layout)
        return HostScorer(self)(key, members, stats)

    def scorer(self) -> Scorer:
        return HostScorer(self)


class HostScorer(Scorer):
    """Calls a `HostProblem`'s function, once for each point and seed that is not remembered."""

    def __init__(self, problem: HostProblem) -> None:
        self._problem, self.behavior_size = problem, problem.behavior_size
        self._value_shape = value_shape(problem.direction)
        self._num_values = sum(self._value_shape) or 1
        self._width = self._num_values + (self.behavior_size or 0)
        self._num_constraints: int | None = None  # until a call succeeds
        self._box = box_of(problem.bounds, problem._layout)
        # Only a run, which begins with `restore`, remembers: between others, code may be edited.
        self._memory: Memory | None = None
        self._is_tested, self._caller = True, Caller()
        self.objective_calls = 0

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        value, behavior, constraints = jax.tree.map(lambda x: x[0], self._score(key, members))
        return Evaluation(value, behavior, constraints=constraints)

    def repeat(self, keys: Array, members: Members, stats: Stats) -> np.ndarray | Evaluation:
        """An executor gets the calls of all keys at once."""
        values, _, constraints = self._score(keys, members)
        return values if constraints is None else Evaluation(values, constraints=constraints)

    def params(self, members: Members) -> Params:
        return self._problem._layout.unflatten(self._points(members))

    def save(self) -> dict[str, np.ndarray]:
        return (self._memory or self._blank()).save()

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        self._memory = Memory.restored(self._width, saved)
        self._is_tested = not self._memory.outputs
        for output in self._memory.outputs.values():
            if np.isfinite(output[: self._num_values]).all():
                self._num_constraints = len(output) - self._width
                break

    def _blank(self) -> Memory:
        layout = self._problem._layout
        return Memory(self._width, np.zeros((0, layout.dim), layout.dtype))

    def _points(self, members: Members) -> np.ndarray:
        layout = self._problem._layout
        points = members.genomes().astype(layout.dtype)
        # A box of no width may hold a float64, and no float32.
        return layout.snap(points if self._box is None else points.clip(*self._box))

    def _score(self, keys: Array, members: Members) -> tuple[np.ndarray, Any, Any]:
        """Return values, behaviours and constraints, `[keys, n, ...]`, with a call for each new."""
        points = self._points(members)
        seeds = [0] * (keys.size if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key) else 1)
        if self._problem.stochastic:  # NumPy, scikit-learn and Gymnasium all take one below 2^31.
            seeds = (np.ravel(np.asarray(jax.random.key_data(keys))[..., -1]) >> 1).tolist()
        jobs = [Job.of(point, seed) for seed in seeds for point in points]
        if not self._is_tested:
            self._test_memory(jobs)
        memory = self._memory or self._blank()
        try:
            self._run([job for job in jobs if job not in memory], memory)
        finally:
            self._note_best(jobs)
        rows = memory.recall(jobs, self._num_constraints or 0)
        rows = rows.reshape(len(seeds), len(points), rows.shape[1])
        values, *others = np.split(rows, [self._num_values, self._width], axis=-1)
        behavior, constraints = (x if x.shape[-1] else None for x in others)
        return values.reshape(*rows.shape[:2], *self._value_shape), behavior, constraints

    def _note_best(self, jobs: list[Job]) -> None:
        if self._memory and not self._problem.stochastic and not self._value_shape:
            self._memory.note_best(jobs, *signs(self._problem.direction))

    def _test_memory(self, jobs: list[Job]) -> None:
        """Make one remembered call again. If the function has changed, forget them all."""
        memory: Any = self._memory
        self._note_best([])
        if job := next((x for x in memory.best_jobs() + jobs if x in memory), None):
            failures = self._caller.failures
            self._run([job], fresh := self._blank())
            if self._caller.failures > failures and not memory.agrees(fresh, job):
                self._run([job], fresh)  # One crash may be chance, and would cost the winner.
            if not memory.agrees(fresh, job):
                self._memory = fresh
            self._is_tested = True

    def _run(self, jobs: list[Job], memory: Memory) -> None:
        problem, distinct = self._problem, list({job.digest: job for job in jobs}.values())
        if not distinct:
            return
        stacked = problem._layout.unflatten(np.stack([job.point for job in distinct]))
        member = partial(problem._layout.member, stacked)

        def remember(job: Job, output: Any, constraints: Any) -> None:
            memory.outputs[job.digest] = self._read(output, constraints)

        requests = [
            Request(
                partial(member, i), x.seed if problem.stochastic else None, partial(remember, x)
            )
            for i, x in enumerate(distinct)
        ]
        call = Call(
            problem.fn,
            problem.constraints_fn,
            problem._timeout,
            catches=problem._on_error == "fail",
            owns_process=isinstance(problem.executor, concurrent.futures.ProcessPoolExecutor),
        )
        try:
            self._caller.run(call, problem.executor, requests)
        finally:
            self.objective_calls, self.last_failure = self._caller.count, self._caller.failure

    def _read(self, output: Any, constraints: Any) -> np.ndarray:
        """Return a call's values and behaviour, and after them the constraints of a success."""
        value, behavior, own = self._parts(output)
        if _is_failure(value) and behavior is None:
            return np.where(np.arange(self._width) < self._num_values, float(value), np.nan)
        row = np.ravel(_numbers("value", value, self._value_shape))
        if self.behavior_size:
            row = np.append(row, _numbers("behavior", np.ravel(behavior), (self.behavior_size,)))
        if not np.isfinite(row[: self._num_values]).all():
            return row
        limits = [*_constraints(() if own is None else own), *_constraints(constraints)]
        if not all(x < math.inf for x in limits):
            row[: self._num_values] = np.nan
            return row
        if self._num_constraints not in (None, len(limits)):
            raise BadOutput(
                f"A call gave {len(limits)} constraint(s), but earlier ones gave "
                f"{self._num_constraints}. Return the same number each time, with 0 for one that "
                "does not apply, or NaN for a member that fails."
            )
        self._num_constraints = len(limits)
        return np.append(row, limits) if limits else row

    def _parts(self, output: Any) -> tuple[Any, Any, Any]:
        """Return the value, the behaviour and the constraints in what `fn` returned."""
        if isinstance(output, Evaluation):
            return output.value, output.behavior, output.constraints
        if not self.behavior_size or _is_failure(output):
            return output, None, None
        if not isinstance(output, tuple | list) or len(output) < 2:
            raise BadOutput(
                f"With behavior_size, fn must return (value, behavior); got {short(output)}."
            )
        return output[0], output[1], None


def _numbers(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(x, float) and not shape:
        return x
    if np.ma.isMaskedArray(x):
        x = np.ma.filled(x.astype(float), np.nan)
    # A ragged sequence has no shape, and NumPy would read None as NaN and text as a number.
    array = np.array(x, object) if isinstance(x, tuple | list) else np.asarray(x)
    if array.shape != shape or not all(_is_real(item) for item in array.flat):
        raise BadOutput(
            f"fn must return a {name} of real numbers, of shape {shape}; got {short(x)}, "
            f"of shape {array.shape}. Sum or squeeze what is left over, or return NaN for a member "
            "that fails."
        )
    return array.astype(float)


def _constraints(x: Any) -> list[float]:
    """Return a number, or numbers and arrays in any nesting, as one flat list."""
    if isinstance(x, tuple | list):
        return [number for part in x for number in _constraints(part)]
    if isinstance(x, dict):  # in the order that JAX gives them
        return _constraints([x[name] for name in sorted(x)])
    array = np.ma.filled(x.astype(float), np.nan) if np.ma.isMaskedArray(x) else np.asarray(x)
    if array.dtype == bool or not all(map(_is_real, array.flat)):
        raise BadOutput(
            "Constraints must be real numbers, at most 0 where they are satisfied; got "
            f"{short(x)}. For a <= b, return a - b."
        )
    return array.astype(float).ravel().tolist()


def _is_failure(x: Any) -> bool:
    """One NaN fails a member, however many numbers a success has."""
    return isinstance(x, float | np.floating) and not math.isfinite(x)


def _is_real(x: Any) -> bool:
    return hasattr(x, "__float__") and not isinstance(x, str | bytes | complex | np.complexfloating)
