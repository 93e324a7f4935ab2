"""A plain Python objective, which JAX never traces."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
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
from evojax_lab.core.problem import Problem, value_shape
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats
from evojax_lab.problems.function import checked_start

Job = tuple[Params, int]  # a member, and its seed

_MEMORY_BYTES = 2**24  # for the calls that are remembered
_BYTES_PER_CALL = 200  # beside its numbers: its digest, and Python's own
_DIGEST_BYTES = 16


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
        self._box = None if bounds is None else flatten_bounds(bounds, self._layout)

    def init(self, key: Array) -> Params:
        return self.x0

    def score_batch(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        genomes = self._layout.stack(params, "params")
        members = Members(rows=genomes, center=None, _box=None, _layout=self._layout)
        return self.scorer()(key, members, stats)

    def scorer(self) -> Scorer:
        return HostScorer(self)


class HostScorer(Scorer):
    """Calls a `HostProblem`'s function, once for each point and seed that is not remembered."""

    def __init__(self, problem: HostProblem) -> None:
        self._problem, self.behavior_size = problem, problem.behavior_size
        self._value_shape = value_shape(problem.direction)
        self._num_values = sum(self._value_shape) or 1
        self._width = self._num_values + (self.behavior_size or 0)
        # By a digest of each point and its seed: its values, and then its behaviour.
        self._calls: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()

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
        digests = np.frombuffer(b"".join(self._calls), np.uint8).reshape(-1, _DIGEST_BYTES)
        outputs = np.array(list(self._calls.values()), float).reshape(-1, self._width)
        return {"points": digests, "outputs": outputs}

    def restore(self, saved: dict[str, np.ndarray]) -> None:
        digests = (x.tobytes() for x in saved["points"])
        self._calls = collections.OrderedDict(zip(digests, saved["outputs"], strict=True))

    def _points(self, members: Members) -> np.ndarray:
        points, box = members.genomes().astype(self._problem._layout.dtype), self._problem._box
        return points if box is None else points.clip(*box)  # A box of no width may need float64.

    def _score(self, keys: Array, members: Members) -> np.ndarray:
        """Return the outputs `[keys, n, width]`, calling the function for those that are new."""
        points, seeds = self._points(members), [0] * keys.size
        if self._problem.stochastic:  # NumPy, scikit-learn and Gymnasium all take one below 2^31.
            seeds = (np.ravel(np.asarray(jax.random.key_data(keys))[..., -1]) >> 1).tolist()
        leaves, treedef = jax.tree.flatten(self._problem._layout.unflatten(points))
        digests, jobs = [], {}
        for seed in seeds:
            for i, point in enumerate(points):
                salt = seed.to_bytes(4)
                digest = hashlib.blake2b(
                    point.tobytes(), digest_size=_DIGEST_BYTES, salt=salt
                ).digest()
                digests.append(digest)
                if digest in self._calls:
                    self._calls.move_to_end(digest)
                else:
                    jobs[digest] = jax.tree.unflatten(treedef, [x[i] for x in leaves]), seed
        self._run(jobs)
        outputs = np.array([self._calls[digest] for digest in digests])
        room = _MEMORY_BYTES // (_BYTES_PER_CALL + 8 * self._width)
        while len(self._calls) > max(room, 2 * len(digests)):
            self._calls.popitem(last=False)
        return outputs.reshape(len(seeds), len(points), self._width)

    def _run(self, jobs: dict[bytes, Job]) -> None:
        """Make the calls. The first failure ends them, and those that have finished are kept."""
        problem, futures = self._problem, {}

        def arguments(params: Params, seed: int) -> Sequence[Any]:
            # The function may write to its copy; an error reports the member as it was.
            return [jax.tree.map(lambda x: x.copy(), params), *[seed] * bool(problem.stochastic)]

        try:
            if problem.executor is not None:
                for digest, job in jobs.items():
                    futures[digest] = problem.executor.submit(problem.fn, *arguments(*job))
            for digest, job in jobs.items():
                output = futures[digest].result() if futures else problem.fn(*arguments(*job))
                self._calls[digest] = self._read(output, job[0])
        except BaseException as error:
            # After an error, calls that are under way are waited for. After Ctrl-C they are not.
            waits = isinstance(error, Exception)
            begun = [x for x, future in futures.items() if future.done() or not future.cancel()]
            for digest in (x for x in begun if waits or futures[x].done()):
                with contextlib.suppress(Exception):
                    self._calls[digest] = self._read(futures[digest].result(), jobs[digest][0])
            if isinstance(error, _BadOutput) or not waits:
                raise
            raise self._failure(error, *job) from error

    def _read(self, output: Any, params: Params) -> np.ndarray:
        if isinstance(output, float | np.floating) and not np.isfinite(output):
            # One NaN fails a member, however many numbers a success has.
            return np.where(np.arange(self._width) < self._num_values, float(output), np.nan)
        if not self.behavior_size:
            return np.ravel(_numbers("value", output, self._value_shape, params))
        if not isinstance(output, tuple | list) or len(output) < 2:
            raise _BadOutput(
                f"With behavior_size, fn must return (value, behavior); got {short(output)}.",
                params=params,
            )
        value = _numbers("value", output[0], self._value_shape, params)
        return np.append(
            value, _numbers("behavior", np.ravel(output[1]), (self.behavior_size,), params)
        )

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


def _host_dtype(leaf: Any) -> Any:
    is_float_array = isinstance(leaf, np.ndarray | Array) and jnp.issubdtype(
        leaf.dtype, jnp.floating
    )
    return leaf.dtype if is_float_array else np.dtype(float)


def _numbers(name: str, x: Any, shape: tuple[int, ...], params: Params) -> Any:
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
            "that fails.",
            params=params,
        )
    return array.astype(float)


def _is_real(x: Any) -> bool:
    return hasattr(x, "__float__") and not isinstance(x, str | bytes | complex | np.complexfloating)
