"""How a run fits its budget: its validations, its population and its restarts."""

import math
from typing import Any, NamedTuple

from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import race, restarts, sizes
from evojax_lab.engine.arguments import VALIDATE_EVERY, Arguments
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.observers.validation import MAX_CANDIDATES

NEVER = 2**30  # as `validate_every`

# A compiled program scores a heat in about the time of a generation, however large that is. So from
# this many members for each key, scoring all candidates at once is quicker than a race, and
# the search makes enough calls to pay for it.
_MEMBERS_PER_KEY = 6
_SMALL_POPULATION = 8  # stands in for a size that follows from the dimension


class Means(NamedTuple):
    """The budgets and the hardware that a plan is made for. None stands for no limit."""

    evaluations: int | None = None
    episodes: int | None = None
    width: int = 1


class Schedule(NamedTuple):
    """What a run derives from its first budget, and keeps when it resumes with another.

    Attributes:
        validate_every, repeats: when it validates, and on how many keys.
        pop_size: what replaces a default size that is too large for the budget, if anything.
        restarts_itself: whether it restarts on converging, though it was given no `restarts`.
        means: what its plan is made for, if it has one.
        is_spaced_by_cost: whether it skips the validations that the search has not yet paid for.
        may_race: whether a validation stops scoring the candidates that have lost.
    """

    validate_every: int
    repeats: int
    pop_size: int | None = None
    restarts_itself: bool = False
    means: Means | None = None
    is_spaced_by_cost: bool = False
    may_race: bool = False

    def fitted(self, strategy: Strategy) -> Strategy:
        """Return the user's strategy with the population that fits the budget."""
        return strategy if self.pop_size is None else restarts.resized(strategy, self.pop_size)

    @classmethod
    def from_json(cls, node: dict[str, Any]) -> "Schedule":
        means = node.get("means")
        return cls(**node)._replace(means=means and Means(*means))


class ValidationCost(NamedTuple):
    """The most calls that one validation takes."""

    all_candidates: int
    one_candidate: int  # as for the start, and for the winner's final value

    @classmethod
    def of(
        cls, problem: BoundProblem, candidates: int, repeats: int, is_race: bool = False
    ) -> "ValidationCost":
        keys = repeats if problem.stochastic else 1
        if is_race:
            heat = race.heat_size(keys)
            return cls(race.MAX_HEATS * heat, heat if problem.facts.is_compiled else keys)
        if problem.facts.is_compiled:  # A compiled program scores the empty places too.
            return cls(candidates * keys, candidates * keys)
        return cls(candidates * keys, keys)


def new_schedule(
    arguments: Arguments, strategy: Strategy, problem: BoundProblem, starting_members: int
) -> Schedule:
    """Return the schedule of a run that begins now."""
    validate_every = arguments.validate_every
    repeats = arguments.repeats
    max_calls = arguments.max_calls
    pop_size = None
    if (evaluations := search_evaluations(arguments, problem)) is not None:
        pop_size = sizes.for_budget(strategy, evaluations, starting_members)
    members = pop_size or sizes.stated(strategy)

    restarts_itself = False
    if not problem.stochastic:
        restarts_itself = _would_spin(arguments, strategy, problem)
        if strategy.traits().chooses_rows:
            # A surrogate may make one call a generation, and there is no luck to rule out.
            validate_every = NEVER
    elif max_calls is not None:
        # The first and the last validations together get at most a quarter of the calls.
        per_key = ValidationCost.of(problem, MAX_CANDIDATES, repeats=1)
        at_both_ends = per_key.all_candidates + 2 * per_key.one_candidate
        repeats = min(repeats, max(max_calls // (4 * at_both_ends), 1))
        if validate_every is not None:
            # The others get a quarter of the rest: the search makes three calls for each of theirs.
            search_calls = 3 * per_key.all_candidates * repeats
            least_gap = math.ceil(search_calls / (members or _SMALL_POPULATION))
            validate_every = max(validate_every, least_gap)

    schedule = of_validations(problem, members, validate_every, repeats)
    return schedule._replace(pop_size=pop_size, restarts_itself=restarts_itself)


def of_validations(
    problem: BoundProblem, pop_size: int | None, validate_every: int | None, repeats: int
) -> Schedule:
    """Return a schedule that says only how to validate. `pop_size` is None if it is not stated."""
    is_large = pop_size is not None and pop_size >= _MEMBERS_PER_KEY * repeats
    has_keys_to_race_on = problem.stochastic and repeats >= race.LEAST_KEYS
    can_scores_change = problem.stochastic or problem.facts.stats_move
    return Schedule(
        validate_every or VALIDATE_EVERY,
        repeats,
        is_spaced_by_cost=bool(validate_every is None and can_scores_change),
        may_race=bool(has_keys_to_race_on and not (is_large and problem.facts.is_compiled)),
    )


def search_evaluations(arguments: Arguments, problem: BoundProblem) -> int | None:
    """Return how many members the search can score, if the budget counts calls or members."""
    calls = arguments.max_calls
    if calls is not None and problem.stochastic:
        calls = max(calls // 2, 1)  # Under noise, validation takes up to half of the calls.
    limits = [x for x in (calls, arguments.max_evaluations) if x is not None]
    return min(limits, default=None)


def _would_spin(arguments: Arguments, strategy: Strategy, problem: BoundProblem) -> bool:
    """Whether a search that has converged could not spend its budget, and so should restart.

    Such a search proposes points whose values are remembered, which costs generations but no calls.
    """
    is_on_host = not problem.facts.is_compiled
    keeps_archive = strategy.traits().needs_behavior
    can_restart = restarts.can_restart(strategy) and not keeps_archive
    return is_on_host and can_restart and arguments.could_idle_forever
