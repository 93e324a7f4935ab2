"""A plain Python objective, which JAX never traces."""

import concurrent.futures
from collections.abc import Callable
from functools import partial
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
from evojax_lab.problems.function import checked_start
from evojax_lab.problems.host.calls import Caller, Request
from evojax_lab.problems.host.memory import Job, Memory
from evojax_lab.problems.host.output import Outputs
from evojax_lab.problems.host.worker import Call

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
        timeout: the seconds that one call may take, from when it starts. A late call is
            interrupted, and the programs that it has started are killed.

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
        checks.executor(executor)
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
        self._outputs = Outputs(value_shape(problem.direction), self.behavior_size)
        self._box = box_of(problem.bounds, problem._layout)
        # Only a run, which begins with `restore`, remembers: between others, code may be edited.
        self._memory: Memory | None = None
        self._is_tested = True
        self._batch: list[Job] = []  # what is being scored
        self._caller = Caller(self._after_calls)
        self.objective_calls = 0

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        return self._outputs.split(self._score(key, members)[0])

    def repeat(self, keys: Array, members: Members, stats: Stats) -> np.ndarray | Evaluation:
        """An executor gets the calls of all keys at once."""
        found = self._outputs.split(self._score(keys, members))
        return found.value if found.constraints is None else found._replace(behavior=None)

    def params(self, members: Members) -> Params:
        return self._problem._layout.unflatten(self.points(members.genomes()))

    def save(self) -> dict[str, np.ndarray]:
        self._note_best(self._batch)
        return (self._memory or self._blank()).save()

    def forget(self) -> None:
        if self._memory is not None:
            self._memory.forget_used()

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        self._memory = Memory.restored(self._outputs.width, saved)
        self._is_tested = not self._memory.outputs
        for output in self._memory.outputs.values():
            if self._outputs.is_success(output):
                self._outputs.num_constraints = len(output) - self._outputs.width
                break

    def _blank(self) -> Memory:
        layout = self._problem._layout
        return Memory(self._outputs.width, np.zeros((0, layout.dim), layout.dtype))

    def points(self, genomes: np.ndarray) -> np.ndarray:
        """Return genomes in the function's precision, so written that equal points are equal."""
        layout = self._problem._layout
        points = genomes.astype(layout.dtype)
        # A box of no width may hold a float64, and no float32.
        return layout.snap(points if self._box is None else points.clip(*self._box))

    def _score(self, keys: Array, members: Members) -> np.ndarray:
        """Return the outputs `[keys, n, columns]`, with a call for each that is new."""
        points = self.points(members.genomes())
        seeds = [0] * (keys.size if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key) else 1)
        if self._problem.stochastic:  # NumPy, scikit-learn and Gymnasium all take one below 2^31.
            seeds = (np.ravel(np.asarray(jax.random.key_data(keys))[..., -1]) >> 1).tolist()
        jobs = [Job.of(point, seed) for seed in seeds for point in points]
        if not self._is_tested:
            self._test_memory(jobs)
        memory = self._memory or self._blank()
        self._batch = jobs
        self._run([job for job in jobs if job not in memory], memory)
        self._note_best(jobs)
        rows = memory.recall(jobs, self._outputs.num_constraints or 0)
        return rows.reshape(len(seeds), len(points), rows.shape[1])

    def _note_best(self, jobs: list[Job]) -> None:
        if self._memory and not self._problem.stochastic and self._outputs.num_values == 1:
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
            memory.add(job, self._outputs.read(output, constraints))

        requests = [
            Request(
                partial(member, i), x.seed if problem.stochastic else None, partial(remember, x)
            )
            for i, x in enumerate(distinct)
        ]
        is_pool = isinstance(problem.executor, concurrent.futures.ProcessPoolExecutor)
        call = Call(
            problem.fn,
            problem.constraints_fn,
            problem._timeout,
            catches=problem._on_error == "fail",
            owns_process=is_pool,
            may_overlap=problem.executor is not None and not is_pool,
        )
        try:
            self._caller.run(call, problem.executor, requests)
        finally:
            self.objective_calls = self._caller.count
            self.last_failure = self._caller.failure

    def _after_calls(self, seconds: float) -> None:
        self.objective_calls = self._caller.count
        if self.on_finished is not None:
            self.on_finished(seconds)
