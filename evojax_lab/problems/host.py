"""A plain Python objective, which JAX never traces."""

import concurrent.futures
import dataclasses
import functools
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
from evojax_lab.core.problem import Evaluation, Problem, Stats, signs
from evojax_lab.problems.function import checked_start

Job = tuple[Params, int]  # a member, and its seed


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
        self.fn, self.x0, self.executor = fn, checked_start(x0, direction, bounds), executor
        self.direction, self.bounds, self.stochastic = direction, bounds, stochastic
        self.behavior_size = behavior_size
        layout = Layout.of(self.x0)
        dtypes = tuple(map(_host_dtype, layout.treedef.flatten_up_to(x0)))
        self._layout = dataclasses.replace(layout, dtypes=dtypes)
        self._box = None if bounds is None else flatten_bounds(bounds, self._layout)

    def init(self, key: Array) -> Params:
        return self.x0

    def score_batch(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        seed = seed_of(np.asarray(jax.random.key_data(key)))
        genomes = self._layout.stack(params, "params")
        return self._score_jobs([(member, seed) for member in self._members(genomes)])

    def _members(self, genomes: Any) -> list[Params]:
        """Return each row of `genomes` `[n, dim]` as params in NumPy."""
        genomes = np.asarray(genomes).astype(self._layout.dtype)
        if self._box is not None:  # A box of no width may hold a float64, and no float32.
            genomes = genomes.clip(*self._box)
        leaves, treedef = jax.tree.flatten(self._layout.unflatten(genomes))
        return [jax.tree.unflatten(treedef, member) for member in zip(*leaves, strict=True)]

    def _score_jobs(self, jobs: Sequence[Job]) -> Evaluation:
        """Return float64 values `[jobs]`, and behaviours. The first failure ends all the jobs."""
        futures, outputs = [], []
        try:
            calls: list[Callable[[], Any]] = []
            for params, seed in jobs:
                # The function may write to its copy; an error reports the member as it was.
                args = [jax.tree.map(lambda x: x.copy(), params), *[seed] * bool(self.stochastic)]
                if self.executor is None:
                    calls.append(functools.partial(self.fn, *args))
                else:
                    futures.append(self.executor.submit(self.fn, *args))
                    calls.append(futures[-1].result)
            for call, (params, seed) in zip(calls, jobs, strict=True):  # noqa: B007
                outputs.append(self._read(call(), params))
        except _BadOutput:
            raise
        except Exception as error:
            raise self._failure(error, params, seed) from error
        finally:
            for future in futures[len(outputs) :]:
                future.cancel()
        values, behaviors = zip(*outputs, strict=True)
        return Evaluation(np.array(values), np.array(behaviors) if self.behavior_size else None)  # type: ignore[arg-type]

    def _read(self, output: Any, params: Params) -> tuple[np.ndarray, np.ndarray | None]:
        if isinstance(output, float | np.floating) and not np.isfinite(output):
            # One NaN fails a member, however many numbers a success has.
            return np.full(self._value_shape, output, float), np.full(
                self.behavior_size or 0, np.nan
            )
        if not self.behavior_size:
            return _numbers("value", output, self._value_shape, params), None
        if not isinstance(output, tuple | list) or len(output) < 2:
            raise _BadOutput(
                f"With behavior_size, fn must return (value, behavior); got {short(output)}.",
                params=params,
            )
        value = _numbers("value", output[0], self._value_shape, params)
        return value, _numbers("behavior", np.ravel(output[1]), (self.behavior_size,), params)

    def _failure(self, error: Exception, params: Params, seed: int) -> EvolutionError:
        with np.printoptions(threshold=20):
            member = f"{params!r}" + (f" with seed {seed}" if self.stochastic else "")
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

    @functools.cached_property
    def _value_shape(self) -> tuple[int, ...]:
        count = len(signs(self.direction))
        return (count,) if count > 1 else ()

    def _traceable(self) -> Problem:
        return _Outline(self)


class _Outline(Problem):
    """A host problem's shapes without its function, so that all of one shape share programs."""

    def __init__(self, problem: HostProblem) -> None:
        self.x0, self.direction, self.stochastic = problem.x0, problem.direction, problem.stochastic
        self.shapes = problem._value_shape, problem.behavior_size

    def init(self, key: Array) -> Params:
        return self.x0

    def score(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        value_shape, size = self.shapes
        return Evaluation(jnp.zeros(value_shape), jnp.zeros(size) if size else None)


def seed_of(key_data: np.ndarray) -> int:
    """Return a seed below 2^31, which NumPy, scikit-learn and Gymnasium all take."""
    return int(key_data[-1]) >> 1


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
