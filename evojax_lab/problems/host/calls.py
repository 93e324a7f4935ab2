"""Makes the calls of a plain Python objective: in order or on an executor, whatever goes wrong."""

import concurrent.futures
import contextlib
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from evojax_lab.core import promotion
from evojax_lab.core.errors import EvolutionError, warn
from evojax_lab.core.genome import Params
from evojax_lab.problems.host.output import BadOutput
from evojax_lab.problems.host.worker import Call, Failure

_POOL_SETTINGS = "_max_workers", "_mp_context", "_initializer", "_initargs", "_max_tasks_per_child"


class Request(NamedTuple):
    """A call to make."""

    params: Callable[[], Params]  # gives a new copy, as a function may write to its own
    seed: int | None
    deliver: Callable[[Any, Any], None]  # takes the outputs of the objective and the constraints


class WorkerDied(RuntimeError):
    """A process ended in the one call that it was making."""


class Caller:
    """Makes calls, counts them, and reports those that fail.

    Attributes:
        count: the calls that have begun.
        failures: how many of them failed a member, and `failure` why the last did.
    """

    def __init__(self) -> None:
        self.count, self.failures, self.failure = 0, 0, ""
        self._warning = ""
        self._stand_ins: dict[Executor, Executor] = {}  # for pools that have broken

    def run(self, call: Call, executor: Executor | None, requests: Sequence[Request]) -> None:
        """Deliver each output. An error ends the calls, and those that have finished are kept."""
        self._call, self._executor = call, executor
        if type(executor) is ProcessPoolExecutor:
            self._executor = self._stand_ins.get(executor, executor)
        # Workers can then do without this package.
        self._is_bare = call.constraints is None and call.timeout is None and not call.catches
        futures: dict[int, Future[Any]] = {}
        left, i = dict(enumerate(requests)), 0
        try:
            for i, request in enumerate(requests if self._executor is not None else ()):
                futures[i] = self._submit(request)
            for i, request in enumerate(requests):
                if futures and _is_broken(futures[i]):
                    self._submit_again(futures, left)
                del left[i]
                self._deliver(
                    request, self._outcome(futures[i]) if futures else self._make(request)
                )
        except BaseException as error:
            # After an error, calls that are under way are waited for. After Ctrl-C they are not.
            self._wind_down(futures, left, waits=isinstance(error, Exception))
            if isinstance(error, BadOutput):
                error.params = requests[i].params()
            elif isinstance(error, Exception):
                raise _explained(error, requests[i]) from error
            raise
        if self._warning:
            warning, self._warning = self._warning, ""
            warn(warning)

    def _job(self, request: Request) -> tuple[Any, ...]:
        arguments = [request.params(), *([] if request.seed is None else [request.seed])]
        if self._is_bare:
            return self._call.fn, *arguments
        return self._call, arguments, None if self._call.constraints is None else request.params()

    def _make(self, request: Request) -> Any:
        fn, *arguments = self._job(request)
        self.count += 1
        with promotion.users():
            return fn(*arguments)

    def _submit(self, request: Request) -> Future[Any]:
        executor: Any = self._executor
        try:
            future = executor.submit(*self._job(request))
        except BrokenExecutor as error:  # The same as if it had broken a moment later.
            future = Future()
            future.set_exception(_NeverBegun(*error.args))
            return future
        self.count += 1
        return future

    def _submit_again(self, futures: dict[int, Future[Any]], left: dict[int, Request]) -> None:
        """One worker's death ends all of a pool's calls. Make them again, apart, to find whose."""
        pool: Any = self._executor
        if type(pool) is not ProcessPoolExecutor or not vars(pool).keys() >= set(_POOL_SETTINGS):
            return
        lost = [i for i in left if _is_broken(futures[i])]
        workers, *settings = (getattr(pool, name) for name in _POOL_SETTINGS)
        taken = sum(not isinstance(futures[i].exception(), _NeverBegun) for i in lost)
        self.count -= max(taken - workers, 0)  # The others were still in its queue.
        if self._call.catches:
            self._executor = self._stand_ins[pool] = _SeparateProcesses(workers, *settings)
            futures.update({i: self._submit(left[i]) for i in lost})

    def _outcome(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except Exception as error:
            # Another kind, such as Dask's KilledWorker, is about this call alone.
            is_cancelled = isinstance(error, concurrent.futures.CancelledError)
            if not self._call.catches or is_cancelled or _is_about_workers(error):
                raise
            return Failure.of(error)

    def _deliver(self, request: Request, outcome: Any) -> None:
        if self._is_bare:
            return request.deliver(outcome, ())
        if not isinstance(outcome, Failure):
            return request.deliver(*outcome)
        self.failures += 1
        self.failure = f"{outcome.summary}, for the member {_name(request)}"
        if self.failures == 1:
            self._warning = (
                f"A call failed with {self.failure}. Such members rank last, and are counted in "
                f"history['failed']. Only this first error is shown:\n{outcome.traceback}"
            )
        return request.deliver(np.nan, ())

    def _wind_down(
        self, futures: dict[int, Future[Any]], left: dict[int, Request], waits: bool
    ) -> None:
        rest = {i: future for i, future in futures.items() if i in left}
        begun = [i for i, future in rest.items() if future.done() or not future.cancel()]
        self.count -= len(rest) - len(begun)
        for i in (i for i in begun if waits or rest[i].done()):
            with contextlib.suppress(Exception):
                self._deliver(left[i], rest[i].result())


class _NeverBegun(BrokenExecutor):
    """The executor was broken before it got the call."""


class _SeparateProcesses(Executor):
    """Stands in for a broken pool, with a pool for each worker, so that a death fails one call.

    The processes end with their threads, and those when nothing refers to this any more.
    """

    def __init__(self, workers: int, context: Any, initializer: Any, args: Any, tasks: Any) -> None:
        self._threads, self._own = concurrent.futures.ThreadPoolExecutor(workers), threading.local()
        self._settings, self._tasks = (1, context, initializer, args), tasks
        self._starting = threading.Lock()  # A fork must not inherit another's half-made pipes.

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._run, fn, *args)

    def _run(self, fn: Callable[..., Any], *args: Any) -> Any:
        pool, self._own.pool = getattr(self._own, "pool", None), None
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


def _name(request: Request) -> str:
    with np.printoptions(threshold=20):
        return repr(request.params()) + (
            "" if request.seed is None else f" with seed {request.seed}"
        )


def _explained(error: Exception, request: Request) -> EvolutionError:
    hint = "To rank such members last and go on, pass on_error='fail', or let fn return NaN."
    if _is_about_workers(error):
        hint = (
            "Worker processes need a function that they can import, defined at the top of a "
            "file, and a script whose work is under `if __name__ == '__main__':`. If a worker "
            "died, any member that was then running may be the cause; with on_error='fail', a "
            "ProcessPoolExecutor's workers are replaced."
        )
    return EvolutionError(
        f"{type(error).__name__}: {error}\nThis came from scoring the member {_name(request)}, "
        f"which is in this error's .params. {hint}",
        params=request.params(),
    )
