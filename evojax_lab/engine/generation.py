"""One generation, as pure functions of the carry. Both drivers are built from these.

A generation is `propose`, then scoring, then `absorb`. `status` says whether the search should go
on. The validations between generations are in `validating.py`.
"""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from evojax_lab.accel import placement, sharding
from evojax_lab.core import constraints, metrics
from evojax_lab.core.errors import warn
from evojax_lab.core.node import Node
from evojax_lab.core.random import Stream, as_key
from evojax_lab.core.scorer import Evaluation, Members, Stats
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.engine import history
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.given import Given
from evojax_lab.engine.observers import validation
from evojax_lab.engine.observers.coverage import Coverage
from evojax_lab.engine.observers.last_population import MAX_BYTES, LastPopulation
from evojax_lab.engine.observers.pace import Pace
from evojax_lab.engine.observers.stagnation import Stagnation, is_at_rounding
from evojax_lab.engine.observers.validation import MAX_CANDIDATES, Validation
from evojax_lab.engine.schedule import ValidationCost

MAX_FAILED = 50  # generations in a row in which every member fails

Log = dict[str, Array]  # a generation's row of the history


class Setup(Node):
    """What stays the same from one restart to the next."""

    strategy: Strategy
    problem: BoundProblem
    keys: Any  # [streams, 2], the data of each stream's root key
    target: Any  # as a fitness; infinite if there is none
    validate_every: Any
    repeats: int
    has_restarts: bool
    is_spaced_by_cost: bool = False  # if so, it validates on only some multiples of the above
    may_race: bool = False
    max_population_bytes: int = MAX_BYTES  # of the last population that the carry keeps
    keeps_noise: bool = False  # whether `Asked` has the noise, for rows that may be told late
    gives_keys: bool = True  # whether a scorer on the host gets its keys

    def key(self, stream: ArrayLike, generation: ArrayLike) -> Array:
        return jax.random.fold_in(as_key(self.keys[stream]), generation)

    def validation_keys(self, stream: ArrayLike, generation: ArrayLike) -> Array:
        keys = jax.random.split(self.key(stream, generation), self.repeats)
        return keys if self.problem.stochastic else keys[:1]

    def validation_cost(self, validation: Validation) -> ValidationCost:
        count = validation.num_candidates
        return ValidationCost.of(self.problem, count, self.repeats, self.is_race(count))

    def is_race(self, num_candidates: int) -> bool:
        """Whether a validation is a race. Among the few of a low-rank search, none would pay."""
        return self.may_race and num_candidates == MAX_CANDIDATES


class Carry(NamedTuple):
    """All that one generation hands to the next. The last five fields are the observers'."""

    generation: Array  # how many have been absorbed
    state: State  # the strategy's
    stats: Stats  # the problem's
    failed_in_a_row: Array
    validation: Validation
    stagnation: Stagnation | None  # if the run restarts
    coverage: Coverage | None  # if the space is small and finite
    last_population: LastPopulation | None  # if it is small enough to keep
    pace: Pace | None  # if validations are spaced by their cost


class Status(enum.IntEnum):
    """Whether the search should go on, and if not, why."""

    RUNNING = 0
    FAILED = 1  # Every member has failed for `MAX_FAILED` generations.
    TARGET = 2  # The winner is good enough.
    EXHAUSTED = 3  # Every point of a finite space has been scored.
    CONVERGED = 4  # The search has nothing more to gain, and should restart.


class Asked(NamedTuple):
    """The rows of one generation. For a scorer on the host, its arrays are NumPy's."""

    population: Any  # as the strategy's `ask` gave them
    members: Members  # the same, as a scorer takes them
    key: Any  # on which they are scored
    is_added: Any  # which rows the engine put in, as the strategy had missed them; or None
    noise: Any  # what `Strategy.asked_noise` gave, or None
    is_first: Any = None  # which rows the strategy wants scored first, if that is known already


class Proposal(NamedTuple):
    state: State  # the strategy's, after its `ask`
    asked: Asked


class NewSearch(NamedTuple):
    """The fields of the carry that a restart begins anew."""

    state: State
    failed_in_a_row: Array
    stagnation: Stagnation | None
    last_population: LastPopulation | None


# Beginning a search


def start(setup: Setup, given: Given | None) -> Carry:
    """Return the carry before the first generation. `given` is what `init=` held."""
    problem = setup.problem
    space = _first_space(setup, given)
    state = setup.strategy.init(as_key(setup.keys[Stream.STRATEGY]), space)
    stats = problem.stats(None if given is None else given.stats)
    is_low_rank = setup.strategy.low_rank_center(state) is not None
    no_winner = validation.begin(problem, space.x0, stats, is_low_rank)
    pace = None
    if setup.is_spaced_by_cost:
        pace = Pace.begin(setup.validation_cost(no_winner).all_candidates)
    return Carry(
        generation=jnp.int32(0),
        stats=stats,
        validation=no_winner,
        pace=pace,
        coverage=Coverage.begin(problem),
        **_new_search(setup, state)._asdict(),
    )


class Origin(NamedTuple):
    """Where a later stage begins: at a new draw, at `genome`, or else at the run's own start."""

    is_drawn: Any
    spread: Any  # the scale of a draw
    is_at_genome: Any
    genome: Any  # [dim]


def restart(setup: Setup, given: Given | None, stage: Array, origin: Origin) -> NewSearch:
    """Begin the stage of that number."""
    first = _first_space(setup, given)
    drawn = first.sample(setup.key(Stream.PARAMS, stage), origin.spread)
    x0 = jnp.where(origin.is_at_genome, setup.problem.inside(origin.genome), first.x0)
    x0 = jnp.where(origin.is_drawn, drawn, x0).astype(first.x0.dtype)
    space = setup.problem.space(x0, members=x0[None])
    return _new_search(setup, setup.strategy.init(setup.key(Stream.STRATEGY, stage), space))


def _first_space(setup: Setup, given: Given | None) -> Space:
    if given is None:
        return setup.problem.space(setup.problem.draw(as_key(setup.keys[Stream.PARAMS])))
    genomes = jnp.asarray(given.genomes)
    return setup.problem.space(genomes[0], genomes)


def _new_search(setup: Setup, state: State) -> NewSearch:
    last_population = None
    if setup.strategy.low_rank_center(state) is None:  # Low-rank members are never built.
        pop_size = len(population_type(setup.strategy, state))
        last_population = LastPopulation.begin(setup.problem, pop_size, setup.max_population_bytes)
    may_end = setup.has_restarts and not setup.strategy.traits().no_restarts
    stagnation = Stagnation.begin() if may_end else None
    return NewSearch(state, jnp.int32(0), stagnation, last_population)


# A generation


def run_generation(setup: Setup, carry: Carry) -> tuple[Carry, Log]:
    """Run a whole generation, of a problem that is compiled."""
    proposal = propose(setup, carry)
    asked = proposal.asked
    evaluation = setup.problem.scorer()(asked.key, asked.members, carry.stats)
    return absorb(setup, carry, proposal, evaluation)


def propose(setup: Setup, carry: Carry) -> Proposal:
    """Ask the strategy for a population."""
    strategy = setup.strategy
    problem = setup.problem
    key = setup.key(Stream.SEARCH, carry.generation)
    with sharding.spread_over(problem.mesh):
        population, state = strategy.ask(carry.state)

    is_added = None
    if carry.coverage is not None and _are_genomes(strategy, state, population):
        missed, is_added = carry.coverage.missed(key, len(population))
        population = jnp.where(is_added[:, None], missed.astype(population.dtype), population)

    if problem.facts.is_compiled:
        population = placement.stored_if_tiny(population)
    population = placement.place_rows(population, problem.mesh)
    members = problem.members_asked(strategy, state, population)
    members = problem.for_scorer(members.replace(generation=carry.generation))
    noise = strategy.asked_noise(state) if setup.keeps_noise else None
    return Proposal(state, Asked(population, members, key, is_added, noise))


def choose(setup: Setup, proposal: Proposal, evaluation: Evaluation, is_scored: Array) -> Array:
    """Return which rows the strategy wants scored next, given those that have been."""
    asked = proposal.asked
    scores = _scores(setup, evaluation, is_scored)
    is_wanted = setup.strategy.to_score(proposal.state, asked.population, scores)
    if asked.is_added is None:
        return is_wanted
    return is_wanted | (asked.is_added & ~is_scored)


def absorb(
    setup: Setup,
    carry: Carry,
    proposal: Proposal,
    evaluation: Evaluation,
    is_scored: Array | None = None,
    is_late: bool = False,
) -> tuple[Carry, Log]:
    """Tell the strategy and the observers how the members did, and log the generation.

    Args:
        setup, carry, proposal: as `propose` took and gave them.
        evaluation: what the scorer gave, with the value NaN for a row that was not scored.
        is_scored: which rows were scored, if not all.
        is_late: whether some rows come from other proposals than this one.
    """
    problem = setup.problem
    asked = proposal.asked
    scores = _scores(setup, evaluation, is_scored)
    state = _tell(setup, proposal, scores, is_late)
    _require_steady(setup.strategy, carry.state, state)

    # A search for novelty does not improve the fitness, so its latest members are no better.
    favours_recent = setup.is_spaced_by_cost and not setup.strategy.traits().needs_behavior
    observed_validation, best = validation.observe(
        problem, carry.validation, asked.members, scores, carry.stats, favours_recent
    )
    mean, successes = _mean_fitness(scores)

    stagnation = carry.stagnation
    if stagnation is not None:
        stagnation = _watch(setup, stagnation, state, asked.population, scores, best, mean)
    coverage = carry.coverage
    if coverage is not None:
        coverage = coverage.observe(asked.members.genomes(), is_scored, asked.is_added)
    last_population = carry.last_population
    if last_population is not None:
        last_population = last_population.observe(asked.members, scores)
    pace = carry.pace
    if pace is not None:
        calls = len(scores.fitness) if is_scored is None else is_scored.sum(dtype=jnp.int32)
        pace = pace.observe(calls, best, carry.generation % setup.validate_every == 0)

    after = Carry(
        generation=carry.generation + 1,
        state=state,
        stats=problem.update_stats(carry.stats, evaluation.observed),
        failed_in_a_row=jnp.where(successes > 0, 0, carry.failed_in_a_row + 1),
        validation=observed_validation,
        stagnation=stagnation,
        coverage=coverage,
        last_population=last_population,
        pace=pace,
    )
    log = _log(setup, state, scores, best, mean, successes)
    log |= _own_columns(evaluation, scores, log)
    log[history.VALUE] = validation.unbiased_value(problem, observed_validation)
    if evaluation.steps is not None:
        log[history.STEPS] = history.total_steps(evaluation.steps)
    return after, log


def _scores(setup: Setup, evaluation: Evaluation, is_scored: Array | None) -> Scores:
    scores = setup.problem.scores(evaluation)._replace(is_scored=is_scored)
    if setup.strategy.traits().needs_behavior and scores.behavior is not None:
        is_finite = jnp.isfinite(scores.behavior).all(axis=1)
        scores = scores._replace(fitness=jnp.where(is_finite, scores.fitness, -jnp.inf))
    return scores


def _tell(setup: Setup, proposal: Proposal, scores: Scores, is_late: bool) -> State:
    strategy = setup.strategy
    state, asked = proposal
    with sharding.spread_over(setup.problem.mesh):
        if is_late:
            return strategy.tell(state, asked.population, scores._replace(noise=asked.noise))
        if asked.is_added is not None:
            return strategy.tell(state, asked.population, scores)
        return strategy.tell_as_asked(state, asked.population, scores)


def _mean_fitness(scores: Scores) -> tuple[Array, Array]:
    """Return the mean fitness of the members that have not failed, and their number."""
    if scores.fitness.ndim == 1:
        return validation.finite_mean(scores.fitness)
    means, counts = jax.vmap(validation.finite_mean, in_axes=1)(scores.fitness)
    return means, counts[0]  # A member fails in all objectives or in none.


def _watch(
    setup: Setup,
    stagnation: Stagnation,
    state: State,
    population: Array,
    scores: Scores,
    best: Array,
    mean: Array,
) -> Stagnation:
    """Show a generation to the observer that tells when to restart."""
    layout = setup.problem.layout
    if scores.constraints is not None:  # Less violation is progress too.
        best = constraints.ordered(scores).max(axis=0)
    wait = layout.dim / len(population)
    if setup.strategy.traits().needs_behavior:
        wait = math.inf  # A search for novelty is not meant to improve the fitness.
    is_rounded = is_at_rounding(population.astype(layout.dtype))
    return stagnation.observe(best, mean, setup.strategy.converged(state), is_rounded, wait)


def _log(
    setup: Setup, state: State, scores: Scores, best: Array, mean: Array, successes: Array
) -> Log:
    """Return the engine's columns of the history, and the strategy's metrics."""
    log = {
        "best": setup.problem.flip(jnp.where(successes > 0, best, jnp.nan)),
        "mean": setup.problem.flip(mean),
        "failed": len(scores.fitness) - successes,
    }
    if scores.is_scored is not None:
        log["evaluations"] = scores.is_scored.sum(dtype=jnp.int32)
        log["failed"] = log["evaluations"] - successes
    if scores.constraints is not None:
        has_succeeded = _has_succeeded(scores)
        violation = jnp.where(has_succeeded, constraints.violation(scores.constraints), jnp.nan)
        log["violation"] = jnp.nanmin(violation)
        log["feasible"] = jnp.sum(violation == 0, dtype=jnp.int32)

    of_strategy = setup.strategy.metrics(state)
    # A driver adds these columns. A metric may be named "value" or "steps": see `History`.
    later = ["evaluations", "restarts", "pop_size"] if setup.has_restarts else ["evaluations"]
    taken = sorted(of_strategy.keys() & {*log, *later})
    if taken:
        name = type(setup.strategy).__name__
        warn(f"The history has its own {taken}, so {name}'s metrics are dropped. Rename them.")
    return {name: x for name, x in of_strategy.items() if name not in taken} | log


def _own_columns(evaluation: Evaluation, scores: Scores, log: Log) -> Log:
    """Return the mean of each of the problem's metrics, over the members that have not failed."""
    columns = {}
    for name, x in (evaluation.metrics or {}).items():
        column = name
        if name in log or name in history.ADDED_LATER:
            column = f"problem_{name}"
            warn(f"The history has its own {name!r}, so the problem's metric is {column!r} there.")
        columns[column] = metrics.mean(jnp.where(_has_succeeded(scores), x, jnp.nan), jnp)
    return columns


def _has_succeeded(scores: Scores) -> Array:
    return jnp.isfinite(scores.fitness).reshape(len(scores.fitness), -1)[:, 0]


# Whether to go on


def status(setup: Setup, carry: Carry, is_just_validated: Any = False) -> Array:
    """Return the `Status` of the search. Where several apply, it is the first in that enum.

    It is also asked just after a restart, when `carry.stagnation.age` is 0 and the new search has
    had no generation.
    """
    is_at_target = validation.is_at_target(carry.validation, setup.target)
    if setup.problem.facts.stats_move:
        # Between validations, the incumbent's value is for stats that no longer hold.
        is_at_target &= is_just_validated | (carry.generation == last_validation(setup, carry))
    if carry.pace is not None:
        is_at_target |= carry.pace.checked_fitness >= setup.target
    applies = {
        Status.FAILED: carry.failed_in_a_row >= MAX_FAILED,
        Status.TARGET: is_at_target,
    }
    if carry.coverage is not None:
        applies[Status.EXHAUSTED] = carry.coverage.is_complete
    if carry.stagnation is not None:
        applies[Status.CONVERGED] = carry.stagnation.is_stalled

    code = jnp.int32(Status.RUNNING)
    for candidate in sorted(applies, reverse=True):
        code = jnp.where(applies[candidate], jnp.int32(candidate), code)
    # The first generation always runs, even from a start that meets the target.
    return jnp.where(carry.generation == 0, jnp.int32(Status.RUNNING), code)


def last_validation(setup: Setup, carry: Carry) -> Array:
    """Return the generation of the last validation. A fixed schedule knows only its own."""
    if carry.pace is None:
        return carry.generation // setup.validate_every * setup.validate_every
    return carry.pace.validated_at


# What tracing a strategy tells


def population_type(strategy: Strategy, state: State) -> jax.ShapeDtypeStruct:
    """Return the shape and dtype of what the strategy's `ask` gives."""
    return jax.eval_shape(lambda state: strategy.ask(state), state)[0]


def rows_are_genomes(strategy: Strategy, state: State) -> bool:
    """Whether the rows of `ask` are genomes themselves, and not offsets or seeds."""
    answers = []

    def look(state: State) -> None:
        population, state = strategy.ask(state)
        answers.append(_are_genomes(strategy, state, population))

    jax.eval_shape(look, state)
    return answers[0]


def _are_genomes(strategy: Strategy, state: State, population: Array) -> bool:
    row = population[0]
    return strategy.genome(state, row) is row


def _require_steady(strategy: Strategy, before: State, after: State) -> None:
    leaves = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=False)
    for (path, old), new in leaves:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(
                f"{type(strategy).__name__}'s state{jax.tree_util.keystr(path)} changes from "
                f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}. Give it its "
                "lasting shape and type in init, such as 1.0 in place of 1."
            )
