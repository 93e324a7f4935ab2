"""Makes the calls of a plain Python objective: in order or on an executor, whatever goes wrong."""

import concurrent.futures
import contextlib
import pickle
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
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

    Args:
        on_finished: gets the seconds that calls have taken, once their outputs are delivered.

    Attributes:
        count: the calls that have begun.
        failures: how many of them failed a member, and `failure` why the last did.
    """

    def __init__(self, on_finished: Callable[[float], None]) -> None:
        self.count, self.failures, self.failure = 0, 0, ""
        self._on_finished = on_finished
        self._warning = ""
        self._stand_ins: dict[Executor, Executor] = {}  # for pools that have broken

    def run(self, call: Call, executor: Executor | None, requests: Sequence[Request]) -> None:
        """Deliver each output. An error ends the calls, and those that have finished are kept."""
        self._call, self._executor = call, executor
        if type(executor) is ProcessPoolExecutor:
            self._executor = self._stand_ins.get(executor, executor)
        # Workers can then do without this package.
        self._is_bare = call.constraints is None and call.timeout is None and not call.catches
        if executor is None:
            self._run_in_order(requests)
        else:
            self._run_on_executor(requests)
        if self._warning:
            warning, self._warning = self._warning, ""
            warn(warning)

    def _run_in_order(self, requests: Sequence[Request]) -> None:
        for request in requests:
            began = time.monotonic()
            with _blamed_on(request):
                self._deliver(request, self._make(request))
            self._on_finished(time.monotonic() - began)

    def _run_on_executor(self, requests: Sequence[Request]) -> None:
        """Deliver outputs as they come, so that none waits for a slower call to be saved."""
        began = time.monotonic()
        left = dict(enumerate(requests))
        futures: dict[int, Future[Any]] = {}
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()

        def submit(i: int) -> None:
            with _blamed_on(requests[i]):
                futures[i] = self._submit(requests[i])
            futures[i].add_done_callback(lambda _: ended.put(i))

        try:
            for i in left:
                submit(i)
            seconds = 0.0
            while left:
                i = ended.get()
                if i not in left or not futures[i].done():
                    continue  # The call was submitted again, after its pool had broken.
                with _blamed_on(requests[i]):
                    lost = self._replace_pool(futures, left) if _is_broken(futures[i]) else []
                    if not lost:
                        self._deliver(left.pop(i), self._outcome(futures[i]))
                for again in lost:
                    submit(again)
                seconds += time.monotonic() - began
                if ended.empty():
                    self._on_finished(seconds)
                    seconds = 0.0
        except BaseException as error:
            # After an error, calls that are under way are waited for. After Ctrl-C they are not.
            self._wind_down(futures, left, waits=isinstance(error, Exception))
            raise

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

    def _replace_pool(self, futures: dict[int, Future[Any]], left: dict[int, Request]) -> list[int]:
        """Return the calls to make again, now that the executor has broken down.

        One worker's death ends all of a pool's calls. In separate processes, only its own fails.
        """
        pool: Any = self._executor
        if type(pool) is not ProcessPoolExecutor or not vars(pool).keys() >= set(_POOL_SETTINGS):
            return []
        lost = [i for i in left if _is_broken(futures[i])]
        workers, *settings = (getattr(pool, name) for name in _POOL_SETTINGS)
        taken = sum(not isinstance(futures[i].exception(), _NeverBegun) for i in lost)
        self.count -= max(taken - workers, 0)  # The others were still in its queue.
        if not self._call.catches:
            return []
        self._executor = self._stand_ins[pool] = _SeparateProcesses(workers, *settings)
        return lost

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


@contextlib.contextmanager
def _blamed_on(request: Request) -> Iterator[None]:
    """Have any error name the member that it came from."""
    try:
        yield
    except BadOutput as error:
        error.params = request.params()
        raise
    except Exception as error:
        raise _explained(error, request) from error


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
