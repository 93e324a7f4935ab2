"""The plan contract: which strategies a run uses, one after another."""

import abc
import dataclasses
import math
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from evojax_lab.core import checks, promotion
from evojax_lab.core.genome import Encoding
from evojax_lab.core.problem import Problem
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Strategy

_STARTS = "x0", "best", "random", "zeros"


@promotion.relaxed
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """What a `Plan` may know of a run. It holds no name and no clock, so that a run repeats.

    Attributes:
        evaluations: about how many members the search may score; infinite if no budget counts
            them. A run that is resumed keeps the number of its first budget.
        width: how many members are scored at a time: 1 for a plain Python function, and more with
            an executor, or in a compiled program.
        max_pop_size: the most members that the memory holds.
        episodes: those behind each score, or 0 if the problem plays none.
        has_init: whether the user gave the start, as `init=`.
        has_constraints: whether there are any. If a Python function returns some with its value
            at the start, the plan begins again with this set.
        is_network: whether the params are the weights of a network.
        is_compiled: whether the problem is a JAX program, and not Python code.
        is_in_order: whether each generation is scored before the next is drawn. It is false for an
            `Optimizer`, whose results may come late or never.
        may_skip_rows: whether a strategy may leave members out, as `SurrogateCMAES` does.
        encoding: the `Encoding` of the params, if they are not free numbers.

    >>> class Wide(el.Plan):
    ...     def stages(self, task):
    ...         yield el.Stage(el.CMAES(pop_size=10 * task.space.dim))
    >>> el.minimize(np.sum, [0, 0], strategy=Wide(), generations=1).evaluations
    20
    """

    evaluations: float
    width: int
    max_pop_size: int
    episodes: int
    has_init: bool
    has_constraints: bool
    is_network: bool
    is_compiled: bool
    is_in_order: bool
    may_skip_rows: bool
    encoding: Encoding | None
    _space: Callable[[], Space]
    _entropy: tuple[int, ...]

    @property
    def space(self) -> Space:
        """The genomes to search, with the run's own start as `x0`."""
        return self._space()

    @property
    def is_counted(self) -> bool:
        """Whether a budget limits the `evaluations`. If not, the run may end at any time."""
        return self.evaluations < math.inf

    def rng(self, number: int) -> np.random.Generator:
        """Return the random numbers that follow from the run's seed and from `number`."""
        return np.random.default_rng([*self._entropy, number])


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One search of a plan. It ends when it converges, fails, or has used its evaluations.

    Attributes:
        strategy: what searches.
        start: where: at the run's own `"x0"`, at the `"best"` point so far, at a `"random"` one,
            or at `"zeros"`.
        max_evaluations: its share of the budget. Its last generation may go beyond that.
        spread: the scale of a random start around `x0`, on axes without two bounds; a number, one
            for each parameter, or a pytree.
        keep: whether to keep its state when it ends, so that `Outcome.resume` can go on from it.
        why: a few words for `explain`.

    >>> el.Stage(el.CMAES(), start="best", max_evaluations=500).start
    'best'
    """

    strategy: Strategy
    _: dataclasses.KW_ONLY
    start: str = "x0"
    max_evaluations: float = math.inf
    spread: Any = 1.0
    keep: bool = False
    why: str = ""
    _resumes: int | None = dataclasses.field(default=None, repr=False)  # an `Outcome.number`

    def __post_init__(self) -> None:
        checks.instance("A stage's strategy", self.strategy, Strategy, "CMAES()")
        checks.one_of("start", self.start, _STARTS)
        if self.max_evaluations != math.inf:
            checks.real("max_evaluations", self.max_evaluations, minimum=0)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Outcome:
    """How a stage went. A plan gets it as the value of the `yield` that gave the stage.

    Attributes:
        stage, number: which it was. The first has the number 0.
        evaluations, pop_size: the members that it scored: in all, and in a whole generation.
        run_evaluations: those of the whole run so far. They pass the task's if it was extended.
        has_won: whether it found a better winner than the run had before it. Under noise, the two
            were compared on the same fresh keys.
        has_converged: whether it ended because it had nothing more to gain.
        has_failed: whether it ended because all its members failed for long. If the first stage
            fails, or two in a row do, the run ends.

    >>> class Persist(el.Plan):
    ...     def stages(self, task):
    ...         outcome = yield el.Stage(el.CMAES(), max_evaluations=60, keep=True)
    ...         if outcome.has_won:
    ...             yield outcome.resume(max_evaluations=60)
    >>> el.minimize(np.linalg.norm, [1, 1], strategy=Persist(), generations=99).evaluations
    120
    """

    stage: Stage
    number: int
    evaluations: int
    pop_size: int
    run_evaluations: int
    has_won: bool
    has_converged: bool
    has_failed: bool

    def resume(
        self, *, max_evaluations: float = math.inf, keep: bool = False, why: str = ""
    ) -> Stage:
        """Return a stage that goes on with this search where it ended. See `Stage`."""
        if not self.stage.keep:
            raise ValueError(
                f"Stage {self.number} has not kept its state, so it cannot be resumed. Give that "
                "Stage keep=True."
            )
        return dataclasses.replace(
            self.stage, max_evaluations=max_evaluations, keep=keep, why=why, _resumes=self.number
        )


Stages = Generator[Stage, Outcome, Any]


@promotion.relaxed
class Plan(abc.ABC):
    """Strategies that take turns on one problem. A plan goes wherever a strategy does.

    The winner, the problem's statistics and the history go on from one stage to the next. Make a
    subclass with settings a frozen dataclass, so that checkpoints and sweeps know its fields.

    >>> class ThenPolish(el.Plan):
    ...     def stages(self, task):
    ...         yield el.Stage(el.CMAES(), max_evaluations=task.evaluations / 2)
    ...         yield el.Stage(el.QuasiNewton(), start="best")
    >>> el.minimize(lambda x: x @ x, [1, 2], strategy=ThenPolish(), max_calls=200).stop_reason
    'finished'
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        promotion.relax_if_ours(cls)

    @abc.abstractmethod
    def stages(self, task: Task) -> Stages:
        """Yield each `Stage`, and receive its `Outcome`. If the stages run out, the run ends.

        They must follow from the task and the outcomes alone, as a run that resumes calls this
        again, and sends it the saved outcomes.
        """

    def prepare(self, problem: Problem, max_episodes: float) -> Problem:
        """Return the problem to search. `Problem.with_defaults` sets what the user left unset.

        `max_episodes` is that of the run's first budget, or infinite.
        """
        return problem


def require_searcher(strategy: object) -> None:
    """Refuse what is neither a strategy nor a plan."""
    if not isinstance(strategy, Plan):
        checks.instance("strategy", strategy, Strategy, "Auto() or CMAES()")
