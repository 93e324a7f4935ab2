"""Makes the calls of a plain Python objective: in order or on an executor, whatever goes wrong."""

import concurrent.futures
import contextlib
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any, NamedTuple, NoReturn

import numpy as np

from evojax_lab.core import promotion
from evojax_lab.core.errors import EvolutionError, warn
from evojax_lab.core.genome import Params
from evojax_lab.problems.host.output import BadOutput
from evojax_lab.problems.host.worker import Failure, Objective

_POOL_SETTINGS = "_max_workers", "_mp_context", "_initializer", "_initargs", "_max_tasks_per_child"


class Requests(NamedTuple):
    """The calls to make, which are known by their indices."""

    seeds: Sequence[int | None]  # one for each call
    params: Callable[[int], Params]  # gives a new copy, as a function may write to its own
    deliver: Callable[[int, Any, Any], None]  # takes what the objective and the constraints gave
    on_finished: Callable[[float], None] | None  # gets the seconds of calls that are delivered


class WorkerDied(RuntimeError):
    """A process ended in the one call that it was making."""


class Caller:
    """Makes calls, counts them, and reports those that fail.

    Attributes:
        begun: the indices of the latest requests whose calls have begun, in that order. One that
            was made again, after its pool had broken, is there twice.
        failures: how many calls failed a member, and `failure` why the last did.
    """

    def __init__(self) -> None:
        self.begun: list[int] = []
        self._earlier_count = 0
        self.failures = 0
        self.failure = ""
        self._warning = ""
        self._stand_ins: dict[Executor, Executor] = {}  # for pools that have broken

    @property
    def count(self) -> int:
        """The number of all calls that have begun."""
        return self._earlier_count + len(self.begun)

    def run(self, objective: Objective, executor: Executor | None, requests: Requests) -> None:
        """Deliver each output. An error ends the calls, and those that have finished are kept."""
        self._earlier_count = self.count
        self.begun = []
        self._objective = objective
        self._requests = requests
        self._executor = executor
        if type(executor) is ProcessPoolExecutor:
            self._executor = self._stand_ins.get(executor, executor)
        # The function is then called as it is, so workers can do without this package.
        self._is_bare = objective.is_bare
        if executor is None:
            self._run_in_order()
        else:
            self._run_on_executor()
        if self._warning:
            warning = self._warning
            self._warning = ""
            warn(warning)

    def _run_in_order(self) -> None:
        on_finished = self._requests.on_finished
        began = time.monotonic()
        with promotion.users():
            for i in range(len(self._requests.seeds)):
                try:
                    fn, *arguments = self._job(i)
                    self.begun.append(i)
                    self._deliver(i, fn(*arguments))
                except Exception as error:
                    self._blame(i, error)
                if on_finished is not None:
                    on_finished(time.monotonic() - began)
                    began = time.monotonic()

    def _run_on_executor(self) -> None:
        """Deliver outputs as they come, so that none waits for a slower call to be saved."""
        began = time.monotonic()
        left = set(range(len(self._requests.seeds)))
        futures: dict[int, Future[Any]] = {}
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()

        def submit(i: int) -> None:
            try:
                futures[i] = self._submit(i)
            except Exception as error:
                self._blame(i, error)
            futures[i].add_done_callback(lambda _: ended.put(i))

        try:
            for i in sorted(left):
                submit(i)
            seconds = 0.0
            while left:
                i = ended.get()
                if i not in left or not futures[i].done():
                    continue  # The call was submitted again, after its pool had broken.
                try:
                    lost = self._replace_pool(futures, left) if _is_broken(futures[i]) else []
                    if not lost:
                        left.remove(i)
                        self._deliver(i, self._outcome(futures[i]))
                except Exception as error:
                    self._blame(i, error)
                for again in lost:
                    submit(again)
                seconds += time.monotonic() - began
                if ended.empty() and self._requests.on_finished is not None:
                    self._requests.on_finished(seconds)
                    seconds = 0.0
        except BaseException as error:
            # After an error, calls that are under way are waited for. After Ctrl-C they are not.
            self._wind_down(futures, left, waits=isinstance(error, Exception))
            raise

    def _job(self, i: int) -> tuple[Any, ...]:
        """Return a function and its arguments."""
        params = self._requests.params
        seed = self._requests.seeds[i]
        arguments = [params(i)] if seed is None else [params(i), seed]
        if self._is_bare:
            return self._objective.fn, *arguments
        return (
            self._objective,
            arguments,
            None if self._objective.constraints is None else params(i),
        )

    def _submit(self, i: int) -> Future[Any]:
        executor: Any = self._executor
        try:
            future = executor.submit(*self._job(i))
        except BrokenExecutor as error:  # The same as if it had broken a moment later.
            future = Future()
            future.set_exception(_NeverBegun(*error.args))
            return future
        self.begun.append(i)
        return future

    def _replace_pool(self, futures: dict[int, Future[Any]], left: set[int]) -> list[int]:
        """Return the calls to make again, now that the executor has broken down.

        One worker's death ends all of a pool's calls. In separate processes, only its own fails.
        """
        pool: Any = self._executor
        if type(pool) is not ProcessPoolExecutor or not vars(pool).keys() >= set(_POOL_SETTINGS):
            return []
        lost = [i for i in sorted(left) if _is_broken(futures[i])]
        workers, *settings = (getattr(pool, name) for name in _POOL_SETTINGS)
        taken = [i for i in lost if not isinstance(futures[i].exception(), _NeverBegun)]
        self._take_back(set(taken[workers:]))  # These were still in its queue.
        if not self._objective.catches:
            return []
        self._executor = self._stand_ins[pool] = _SeparateProcesses(workers, *settings)
        return lost

    def _outcome(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except Exception as error:
            # Another kind, such as Dask's KilledWorker, is about this call alone.
            is_cancelled = isinstance(error, concurrent.futures.CancelledError)
            if not self._objective.catches or is_cancelled or _is_about_workers(error):
                raise
            return Failure.of(error)

    def _deliver(self, i: int, outcome: Any) -> None:
        deliver = self._requests.deliver
        if self._is_bare:
            return deliver(i, outcome, None)
        if not isinstance(outcome, Failure):
            return deliver(i, *outcome)
        self.failures += 1
        self.failure = f"{outcome.summary}, for the member {self._name(i)}"
        if self.failures == 1:
            self._warning = (
                f"A call failed with {self.failure}. Such members rank last, and are counted in "
                f"history['failed']. Only this first error is shown:\n{outcome.traceback}"
            )
        return deliver(i, np.nan, None)

    def _wind_down(self, futures: dict[int, Future[Any]], left: set[int], waits: bool) -> None:
        rest = {i: future for i, future in futures.items() if i in left}
        begun = [i for i, future in rest.items() if future.done() or not future.cancel()]
        self._take_back(rest.keys() - begun)
        for i in begun:
            if waits or rest[i].done():
                with contextlib.suppress(Exception):
                    self._deliver(i, rest[i].result())

    def _take_back(self, never_begun: set[int]) -> None:
        """Stop counting the latest submission of each of these requests."""
        latest = {i: place for place, i in enumerate(self.begun)}
        places = {latest[i] for i in never_begun if i in latest}
        self.begun = [i for place, i in enumerate(self.begun) if place not in places]

    def _blame(self, i: int, error: Exception) -> NoReturn:
        """Raise an error again, naming the member that it came from."""
        params = self._requests.params(i)
        if isinstance(error, BadOutput):
            error.params = params
            raise error
        raise EvolutionError(
            f"{type(error).__name__}: {error}\nThis came from scoring the member {self._name(i)}, "
            f"which is in this error's .params. {_hint(error)}",
            params=params,
        ) from error

    def _name(self, i: int) -> str:
        seed = self._requests.seeds[i]
        with np.printoptions(threshold=20):
            text = repr(self._requests.params(i))
        return text if seed is None else f"{text} with seed {seed}"


class _NeverBegun(BrokenExecutor):
    """The executor was broken before it got the call."""


class _SeparateProcesses(Executor):
    """Stands in for a broken pool, with a pool for each worker, so that a death fails one call.

    The processes end with their threads, and those when nothing refers to this any more.
    """

    def __init__(self, workers: int, context: Any, initializer: Any, args: Any, tasks: Any) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(workers)
        self._own = threading.local()
        self._settings = (1, context, initializer, args)
        self._tasks = tasks
        self._starting = threading.Lock()  # A fork must not inherit another's half-made pipes.

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._run, fn, *args)

    def _run(self, fn: Callable[..., Any], *args: Any) -> Any:
        pool = getattr(self._own, "pool", None)
        self._own.pool = None
        if pool is None:
            pool = ProcessPoolExecutor(*self._settings, max_tasks_per_child=self._tasks)
            with self._starting:
                probe = pool.submit(callable, fn)
            probe.result()  # If a worker dies of importing the function, no member is to blame.
        try:
            output = pool.submit(fn, *args).result()
        except BrokenExecutor:
            raise WorkerDied("the process crashed, was killed, or ignored its timeout") from None
        self._own.pool = pool
        return output


def _is_broken(future: Future[Any]) -> bool:
    """Wait for a call, and return whether its executor broke down."""
    return isinstance(future.exception(), BrokenExecutor)


def _is_about_workers(error: BaseException) -> bool:
    is_pickling = isinstance(error, pickle.PicklingError) or "pickle" in str(error)
    return is_pickling or isinstance(error, BrokenExecutor)


def _hint(error: Exception) -> str:
    if isinstance(error, TypeError) and "positional argument" in str(error):
        return (
            "Check the function's arguments: fn takes (params), or (params, seed) with "
            "stochastic=True, and constraints takes (params) alone."
        )
    if not _is_about_workers(error):
        return "To rank such members last and go on, pass on_error='fail', or let fn return NaN."
    return (
        "Worker processes need a function that they can import, defined at the top of a file, and "
        "a script whose work is under `if __name__ == '__main__':`. If a worker died, any member "
        "that was then running may be the cause; with on_error='fail', a ProcessPoolExecutor's "
        "workers are replaced."
    )
