"""The problem contract."""

import abc
import functools
import inspect
from typing import Any

import jax
from jax import Array

from evojax_lab.core import checks, promotion
from evojax_lab.core.genome import Params
from evojax_lab.core.scorer import Evaluation, Members, Scorer, Stats


@promotion.relaxed
class Problem(abc.ABC):
    """Something to score params on.

    A subclass sets `direction` and `stochastic`, and writes `init` and one of `score` and
    `score_batch`, as pure JAX functions, or else `scorer`. Attributes that hold JAX arrays are
    passed to the compiled program; all others are compiled in.

    Attributes:
        direction: `"minimize"` or `"maximize"`; a tuple of them for several objectives.
        stochastic: whether a score depends on its key. If so, winners are validated.
        bounds: None or `(lower, upper)`, each a number, None, or shaped like the params.
        policy: a `Policy`, if the params are a network's. The winner then acts through it.
        stats_move_objective: whether `update_stats` changes what is good, as a curriculum does.
            If so, candidates are compared under the newest stats. If not, as with a normaliser,
            each keeps the stats that it was scored under.
        starts_trained: whether `init` gives trained weights, to whose size `LowRankES` then fits
            its default noise and step.
        searches_in_float64: whether a run turns on float64 for its genomes, whatever JAX is set
            to. It is for a problem on the host.

    >>> class Bowl(el.Problem):
    ...     direction, stochastic = "minimize", False
    ...     def init(self, key):
    ...         return jnp.ones(2)
    ...     def score(self, key, params, stats):
    ...         return el.Evaluation(jnp.sum(params**2))
    >>> el.evaluate(Bowl(), [3, 4], repeats=1).tolist()
    [25.0]
    """

    direction: str | tuple[str, ...]
    stochastic: bool
    bounds: Any = None
    policy: Any = None
    stats_move_objective: bool = True
    starts_trained: bool = False
    searches_in_float64: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        promotion.relax_if_ours(cls)

    @abc.abstractmethod
    def init(self, key: Array) -> Params:
        """Return params to start from."""

    def score(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        """Score one member."""
        if not overrides(self, "score_batch"):
            raise TypeError(f"{type(self).__name__} must define score, score_batch or scorer.")
        return score_alone(self, key, params, stats)

    def score_batch(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        """Score any slice of the population on one key; every leaf has a leading member axis."""
        score = functools.partial(promotion.call_users, self.score)
        return jax.vmap(score, in_axes=(None, 0, None))(key, params, stats)

    def score_together(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        """Score a whole generation of the search. Write this if members meet, as in a tournament.

        It always gets all of them, on any number of devices. As their values are relative, `score`
        must be there too, to judge winners: against a fixed opponent, say.
        """
        return promotion.call_users(self.score_batch, key, params, stats)

    def in_search(self, generation: Array) -> "Problem":
        """Return the problem that the search meets after so many generations, if it is another.

        That is for a curriculum or a shaped reward. Winners are judged on this one.
        """
        return self

    def episodes_per_score(self) -> int:
        """Return how many episodes one score takes, for `max_episodes`; 0 if it plays none."""
        return 0

    def with_defaults(self, **settings: Any) -> "Problem":
        """Return a copy with those of the settings that it has, and that the user left unset.

        A plan calls this, with `episodes`, `normalize_obs` or `float64`.
        """
        return self

    def scorer(self) -> Scorer:
        """Return a new `Scorer`, through which the engine scores. This one compiles the above."""
        return CompiledScorer(self)

    def init_stats(self) -> Stats:
        """Return the running statistics before anything is observed."""
        return None

    def update_stats(self, stats: Stats, observed: Any) -> Stats:
        """Fold in a generation's `observed`, whose leaves have a leading member axis."""
        return stats


class CompiledScorer(Scorer):
    """Scores with a problem's own `score_batch`."""

    is_compiled = True

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.needs_population = overrides(problem, "score_together")
        if self.needs_population and not any(
            overrides(problem, x) for x in ("score", "score_batch")
        ):
            raise TypeError(
                f"{type(problem).__name__} has score_together, whose values hold only within a "
                "generation. Write score too, by which winners are judged: let one member play a "
                "fixed or a random opponent."
            )

    def __call__(self, key: Array, members: Members, stats: Stats) -> Evaluation:
        problem = self.meets(members)
        score = problem.score_batch if members.generation is None else problem.score_together
        return promotion.call_users(score, key, members.params(), stats)

    def meets(self, members: Members) -> Problem:
        is_search = members.generation is not None
        return self.problem.in_search(members.generation) if is_search else self.problem


def scorer_of(problem: Problem) -> Scorer:
    """Return a new scorer for the problem, once both are checked to be what they should."""
    checks.instance("problem", problem, Problem, "FunctionProblem(fn, x0, direction=...)")
    name = type(problem).__name__
    try:
        inspect.signature(problem.scorer).bind()
    except TypeError:
        raise TypeError(
            f"{name}.scorer must be a method that takes no arguments and returns a Scorer. If you "
            "keep something else under that name, rename it."
        ) from None
    scorer = problem.scorer()
    checks.instance(f"What {name}.scorer returns", scorer, Scorer, "an instance of your subclass")
    return scorer


def overrides(problem: Problem, method: str) -> bool:
    return getattr(getattr(problem, method), "__func__", None) is not getattr(Problem, method)


def score_alone(problem: Problem, key: Array, params: Params, stats: Stats) -> Evaluation:
    """Score one member as `score_batch` would, which a subclass may have changed."""
    if not overrides(problem, "score_batch"):
        return promotion.call_users(problem.score, key, params, stats)
    stacked = jax.tree.map(lambda x: x[None], params)
    batch = promotion.call_users(problem.score_batch, key, stacked, stats)
    return jax.tree.map(lambda x: x[0], batch)


def signs(direction: Any) -> tuple[int, ...]:
    """Return, for each objective, the factor that turns a value into a fitness."""
    names = direction if isinstance(direction, tuple | list) and direction else [direction]
    factors = {"minimize": -1, "maximize": 1}
    return tuple(factors[checks.one_of("direction", name, factors)] for name in names)


def value_shape(direction: Any) -> tuple[int, ...]:
    """Return the shape of one member's value."""
    count = len(signs(direction))
    return (count,) if count > 1 else ()
