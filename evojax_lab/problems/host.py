"""A plain Python objective, which JAX never traces."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import math
import pickle
from collections.abc import Callable, Sequence
from reprlib import repr as short
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.bounds import flatten_bounds
from evojax_lab.core.errors import EvolutionError
from evojax_lab.core.genome import Layout, Params
from evojax_lab.core.problem import Problem, signs, value_shape
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.problems.function import checked_start

Job = tuple[bytes, np.ndarray, int]  # a digest of the two others, a point and a seed
Calls = collections.OrderedDict[bytes, np.ndarray]  # by that digest: values, and then a behaviour

_MEMORY_BYTES = 2**24  # for the calls that are remembered
_BYTES_PER_CALL = 200  # beside its numbers: its digest, and Python's own
_DIGEST_BYTES = 16
_ROUNDING = 16 * np.finfo(float).eps


class _BadOutput(EvolutionError, ValueError):
    """The function returned something other than numbers of the right shape."""


class HostProblem(Problem):
    """Scores `fn(params)`, or `fn(params, seed)` when `stochastic`, on NumPy values.

    Args:
        fn: any function of one candidate that returns one number. It gets float64, but for leaves
            of `x0` that are arrays of a narrower float.
        x0, direction, bounds: as in `FunctionProblem`.
        executor: a `concurrent.futures` executor, which is given a whole generation at once. By
            default members are scored in order, in this thread.
        behavior_size: if given, `fn` returns `(value, behavior)`, with this many numbers in the
            behaviour, for novelty search.
        stochastic: whether `fn` takes an integer seed, which all members of a generation share.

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
    ) -> None:
        checks.function("fn", fn)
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
        self.behavior_size = behavior_size
        layout = Layout.of(self.x0)
        dtypes = tuple(map(_host_dtype, layout.treedef.flatten_up_to(x0)))
        self._layout = dataclasses.replace(layout, dtypes=dtypes)

    def init(self, key: Array) -> Params:
        return self.x0

    def score_batch(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        genomes = self._layout.stack(params, "params")
        members = Members(rows=genomes, center=None, _box=None, _layout=self._layout)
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
        self._box = None
        if problem.bounds is not None:
            self._box = flatten_bounds(problem.bounds, problem._layout)
        # Only a run, which begins with `restore`, remembers: between others, code may be edited.
        self._memory: Calls | None = None
        self._best = np.zeros((0, problem._layout.dim), problem._layout.dtype)  # of those points
        self._is_tested = True

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        (rows,) = self._score(key, members)
        behavior = rows[:, self._num_values :] if self.behavior_size else None
        return Evaluation(rows[:, : self._num_values].reshape(-1, *self._value_shape), behavior)

    def repeat(self, keys: Array, members: Members, stats: Stats) -> np.ndarray:
        """An executor gets the calls of all keys at once."""
        values = self._score(keys, members)[..., : self._num_values]
        return values.reshape(len(keys), len(members), *self._value_shape)

    def params(self, members: Members) -> Params:
        return self._problem._layout.unflatten(self._points(members))

    def save(self) -> dict[str, np.ndarray]:
        calls: Calls = self._memory or collections.OrderedDict()
        digests = np.frombuffer(b"".join(calls), np.uint8).reshape(-1, _DIGEST_BYTES)
        outputs = np.array(list(calls.values()), float).reshape(-1, self._width)
        return {"points": digests, "outputs": outputs, "best": self._best}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        digests = (x.tobytes() for x in saved["points"])
        self._memory = collections.OrderedDict(zip(digests, saved["outputs"], strict=True))
        self._best, self._is_tested = saved["best"], not self._memory

    def _points(self, members: Members) -> np.ndarray:
        points = members.genomes().astype(self._problem._layout.dtype)
        # A box of no width may hold a float64, and no float32.
        return points if self._box is None else points.clip(*self._box)

    def _score(self, keys: Array, members: Members) -> np.ndarray:
        """Return the outputs `[keys, n, width]`, calling the function for those that are new."""
        points = self._points(members)
        seeds = [0] * (keys.size if jnp.issubdtype(keys.dtype, jax.dtypes.prng_key) else 1)
        if self._problem.stochastic:  # NumPy, scikit-learn and Gymnasium all take one below 2^31.
            seeds = (np.ravel(np.asarray(jax.random.key_data(keys))[..., -1]) >> 1).tolist()
        jobs = [(_digest(point, seed), point, seed) for seed in seeds for point in points]
        if not self._is_tested:
            self._test_memory(jobs)
        calls = Calls() if self._memory is None else self._memory
        try:
            self._run([job for job in jobs if job[0] not in calls], calls)
        finally:
            self._note_best(jobs)
        for digest, _, _ in jobs:
            calls.move_to_end(digest)
        outputs = np.array([calls[digest] for digest, _, _ in jobs])
        room = _MEMORY_BYTES // (_BYTES_PER_CALL + 8 * self._width)
        while len(calls) > max(room, 2 * len(jobs)):
            calls.popitem(last=False)
        return outputs.reshape(len(seeds), len(points), self._width)

    def _note_best(self, jobs: list[Job]) -> None:
        """Keep the best point that is remembered. No other of them could become the winner."""
        calls, problem = self._memory, self._problem
        if calls and not problem.stochastic and not self._value_shape:
            (sign,), known = signs(problem.direction), self._best_jobs() + jobs
            scored = [(sign * calls[x][0], point) for x, point, _ in known if x in calls]
            finite = [x for x in scored if math.isfinite(x[0])]
            self._best = max(finite, key=lambda x: x[0])[1][None].copy() if finite else self._best

    def _best_jobs(self) -> list[Job]:
        return [(_digest(point, 0), point, 0) for point in self._best]

    def _test_memory(self, jobs: list[Job]) -> None:
        """Make one remembered call again. If the function has changed, forget them all."""
        calls: Any = self._memory
        self._note_best([])
        if job := next((x for x in self._best_jobs() + jobs if x[0] in calls), None):
            self._run([job], fresh := Calls())
            if not np.allclose(fresh[job[0]], calls[job[0]], _ROUNDING, 0, equal_nan=True):
                self._memory, self._best = fresh, self._best[:0]
            self._is_tested = True

    def _run(self, jobs: list[Job], calls: Calls) -> None:
        """Make the calls. The first failure ends them, and those that have finished are kept."""
        problem, futures = self._problem, {}
        distinct = {digest: (point, seed) for digest, point, seed in jobs}
        if not distinct:
            return
        stacked = problem._layout.unflatten(np.stack([point for point, _ in distinct.values()]))
        leaves, treedef = jax.tree.flatten(stacked)
        rows = {digest: i for i, digest in enumerate(distinct)}

        def member(digest: bytes) -> Params:
            """The function may write to its copy; an error reports the member as it was."""
            return jax.tree.unflatten(treedef, [x[rows[digest]].copy() for x in leaves])

        def arguments(digest: bytes) -> Sequence[Any]:
            return [member(digest), *distinct[digest][1:] * bool(problem.stochastic)]

        try:
            if problem.executor is not None:
                for digest in distinct:
                    futures[digest] = problem.executor.submit(problem.fn, *arguments(digest))
            for digest in distinct:
                output = futures[digest].result() if futures else problem.fn(*arguments(digest))
                calls[digest] = self._read(output)
        except BaseException as error:
            # After an error, calls that are under way are waited for. After Ctrl-C they are not.
            waits = isinstance(error, Exception)
            begun = [x for x, future in futures.items() if future.done() or not future.cancel()]
            for other in (x for x in begun if waits or futures[x].done()):
                with contextlib.suppress(Exception):
                    calls[other] = self._read(futures[other].result())
            if isinstance(error, _BadOutput):
                error.params = member(digest)
            elif waits:
                raise self._failure(error, member(digest), distinct[digest][1]) from error
            raise

    def _read(self, output: Any) -> np.ndarray:
        if isinstance(output, float | np.floating) and not np.isfinite(output):
            # One NaN fails a member, however many numbers a success has.
            return np.where(np.arange(self._width) < self._num_values, float(output), np.nan)
        if not self.behavior_size:
            return np.ravel(_numbers("value", output, self._value_shape))
        if not isinstance(output, tuple | list) or len(output) < 2:
            raise _BadOutput(
                f"With behavior_size, fn must return (value, behavior); got {short(output)}."
            )
        value = _numbers("value", output[0], self._value_shape)
        return np.append(value, _numbers("behavior", np.ravel(output[1]), (self.behavior_size,)))

    def _failure(self, error: BaseException, params: Params, seed: int) -> EvolutionError:
        with np.printoptions(threshold=20):
            member = f"{params!r}" + (f" with seed {seed}" if self._problem.stochastic else "")
        hint = "To rank such members last and go on, catch the error in fn and return NaN."
        is_pickling = isinstance(error, pickle.PicklingError) or "pickle" in str(error)
        if is_pickling or isinstance(error, concurrent.futures.BrokenExecutor):
            hint = (
                "Worker processes need a function that they can import, defined at the top of a "
                "file, and a script whose work is under `if __name__ == '__main__':`. If a worker "
                "died, any member that was then running may be the cause."
            )
        return EvolutionError(
            f"{type(error).__name__}: {error}\nThis came from scoring the member {member}, which "
            f"is in this error's .params. {hint}",
            params=params,
        )


def _digest(point: np.ndarray, seed: int) -> bytes:
    return hashlib.blake2b(
        point.tobytes(), digest_size=_DIGEST_BYTES, salt=seed.to_bytes(4)
    ).digest()


def _host_dtype(leaf: Any) -> Any:
    is_float_array = isinstance(leaf, np.ndarray | Array) and jnp.issubdtype(
        leaf.dtype, jnp.floating
    )
    return leaf.dtype if is_float_array else np.dtype(float)


def _numbers(name: str, x: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(x, float) and not shape:
        return x
    if np.ma.isMaskedArray(x):
        x = np.ma.filled(x.astype(float), np.nan)
    # A ragged sequence has no shape, and NumPy would read None as NaN and text as a number.
    array = np.array(x, object) if isinstance(x, tuple | list) else np.asarray(x)
    if array.shape != shape or not all(_is_real(item) for item in array.flat):
        raise _BadOutput(
            f"fn must return a {name} of real numbers, of shape {shape}; got {short(x)}, "
            f"of shape {array.shape}. Sum or squeeze what is left over, or return NaN for a member "
            "that fails."
        )
    return array.astype(float)


def _is_real(x: Any) -> bool:
    return hasattr(x, "__float__") and not isinstance(x, str | bytes | complex | np.complexfloating)
