"""The problem contract."""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
from jax import Array
from jax.extend import core

from evojax_lab.accel.lapack import is_lapack_batch
from evojax_lab.accel.replay import equations
from evojax_lab.core import checks, devices
from evojax_lab.core.genome import Params

if TYPE_CHECKING:
    from evojax_lab.policy.policy import Policy

Stats = Any


class Evaluation(NamedTuple):
    """A member's `value` in the user's sign, what it did, and what `update_stats` should see."""

    value: Array
    behavior: Array | None = None
    observed: Any = None


class Problem(abc.ABC):
    """Something to score params on.

    A subclass sets `direction` and `stochastic`, and writes `init` and one of `score` and
    `score_batch`, as pure JAX functions. Attributes that hold JAX arrays are passed to the
    compiled program; all others are compiled in.

    Attributes:
        direction: `"minimize"` or `"maximize"`; a tuple of them for several objectives.
        stochastic: whether a score depends on its key. If so, winners are validated.
        bounds: None or `(lower, upper)`, each a number, None, or shaped like the params.
    """

    direction: str | tuple[str, ...]
    stochastic: bool
    bounds: Any = None

    # How a solution turns an input into an output, for the problems that have a network.
    policy: "Policy | None" = None

    @abc.abstractmethod
    def init(self, key: Array) -> Params:
        """Return params to start from."""

    def score(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        """Score one member."""
        if type(self).score_batch is Problem.score_batch:
            raise TypeError(f"{type(self).__name__} must define score or score_batch.")
        return self._score_alone(key, params, stats)

    def score_batch(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        """Score any slice of the population on one key; every leaf has a leading member axis."""
        return jax.vmap(self.score, in_axes=(None, 0, None))(key, params, stats)

    def init_stats(self) -> Stats:
        """Return the running statistics before anything is observed."""
        return None

    def update_stats(self, stats: Stats, observed: Any) -> Stats:
        """Fold in a generation's `observed`, whose leaves have a leading member axis."""
        return stats

    def _score_alone(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        """Score one member as `score_batch` would, which a subclass may have changed."""
        if type(self).score_batch is Problem.score_batch:
            return self.score(key, params, stats)
        batch = self.score_batch(key, jax.tree.map(lambda x: x[None], params), stats)
        return jax.tree.map(lambda x: x[0], batch)

    def _traceable(self) -> "Problem":
        """Return what stands for this problem in compiled programs."""
        return self

    def _sketch(self, key: Array, params: Params, stats: Stats) -> Any:
        """Compute anything that passes through all the user's code, to be traced and compared."""
        evaluation = self.score_batch(key, jax.tree.map(lambda x: x[None], params), stats)
        if not isinstance(evaluation, Evaluation):
            raise TypeError(
                f"{type(self).__name__} must score with Evaluation(value), "
                f"got {type(evaluation).__name__}."
            )
        return evaluation, self.update_stats(stats, evaluation.observed)

    def _score_repeats(self, keys: Array, params: Params, stats: Stats) -> Array:
        """Return values `[keys, members]`, for members that each bring their own stats."""

        def on_key(key: Array) -> Array:
            if jax.tree.leaves(stats):
                return jax.vmap(lambda p, s: self._score_alone(key, p, s).value)(params, stats)
            return self.score_batch(key, params, stats).value

        return jax.lax.map(on_key, keys)

    def _score_offsets(self, key: Array, centre: Any, offsets: Any, stats: Stats) -> Evaluation:
        """As `score_batch`, for members given by their offsets, most of them `Factors`."""
        return jax.vmap(partial(centre, lambda params: self._score_alone(key, params, stats)))(
            offsets
        )

    def _bytes_per_member(self, score: Callable[[Any], Any], member: Any) -> int:
        """Estimate the working memory that one more `member` takes in `score(members)`."""
        members = 1009  # A prime tells the member axis from the axes of shared data.
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((members, *x.shape), x.dtype), member)
        jaxpr = jax.make_jaxpr(score)(batch).jaxpr
        avals = [var.aval for eqn in equations(jaxpr) for var in eqn.outvars]
        sizes = [devices.size_in_bytes(x) for x in avals if _has_axis(x, members)]
        # An operation holds its input and its output, and often one value more.
        return 3 * max(sizes, default=0) // members

    def _work_per_member(self, key: Array, params: Params, stats: Stats) -> tuple[float, bool]:
        """Return about how many numbers a member computes, and whether it factorises matrices.

        The count is infinite if it is open.
        """
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), params)
        eqns = list(equations(jax.make_jaxpr(self.score_batch)(key, batch, stats).jaxpr))
        return sum(map(_work, eqns)), any(map(is_lapack_batch, eqns))


def _work(eqn: core.JaxprEqn) -> float:
    name = eqn.primitive.name
    if name in ("while", "scan", "conv_general_dilated") or "callback" in name:
        return math.inf
    size = sum(math.prod(getattr(var.aval, "shape", ())) for var in eqn.outvars)
    if name == "dot_general":  # A matrix product does many terms in the time of one other number.
        (axes, _), _ = eqn.params["dimension_numbers"]
        return size * math.prod(eqn.invars[0].aval.shape[axis] for axis in axes) / 16  # type: ignore[attr-defined]
    return size


def _has_axis(aval: Any, length: int) -> bool:
    return any(size % length == 0 for size in getattr(aval, "shape", ()))


def signs(direction: Any) -> tuple[int, ...]:
    """Return, for each objective, the factor that turns a value into a fitness."""
    names = direction if isinstance(direction, tuple | list) and direction else [direction]
    factors = {"minimize": -1, "maximize": 1}
    return tuple(factors[checks.one_of("direction", name, factors)] for name in names)
