"""One generation, and one validation: the same steps under every loop of the engine.

Each is two pure halves with the scoring between them. A compiled block traces all three together.
For a scorer on the host, `call` compiles each half alone.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.accel import placement, rows
from evojax_lab.core import constraints, devices, promotion
from evojax_lab.core.errors import warn
from evojax_lab.core.node import Node, static
from evojax_lab.core.random import Stream, as_key
from evojax_lab.core.scorer import Evaluation, Members, Stats
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.engine import curves, restarts, validation
from evojax_lab.engine.coverage import Coverage
from evojax_lab.engine.scoring import as_taken
from evojax_lab.engine.task import Task
from evojax_lab.engine.validation import Candidates, Validation

MAX_KEPT = 2**22  # Keeping more would cost an evolution strategy time and memory.


class Setup(Node):
    """What stays the same through a run."""

    strategy: Strategy
    task: Task
    keys: Any  # [streams, 2], the data of each stream's root key
    target: Any  # as a fitness
    validate_every: Any
    repeats: int
    has_restarts: bool
    max_kept: int = static(default=MAX_KEPT)  # bytes of a population

    def key(self, stream: Any, generation: Any) -> Array:
        return jax.random.fold_in(as_key(self.keys[stream]), generation)

    def validation_keys(self, stream: Any, generation: Any) -> Array:
        keys = jax.random.split(self.key(stream, generation), self.repeats)
        return keys if self.task.stochastic else keys[:1]


class Latest(NamedTuple):
    """The members that the last generation scored."""

    is_scored: Array
    genomes: Array
    fitness: Array
    behavior: Array | None
    violation: Array | None


class Carry(NamedTuple):
    """All that one generation hands to the next."""

    generation: Array
    state: State
    stats: Stats
    validation: Validation
    failed_in_a_row: Array
    stagnation: restarts.StagnationState | None
    coverage: Coverage | None = None
    latest: Latest | None = None


class Proposal(NamedTuple):
    population: Array  # as `ask` gave it
    state: State
    members: Members  # the same, as a scorer takes them
    is_added: Array | None = None  # which rows the engine put in, as the strategy had missed them


Log = dict[str, Array]
Call = Callable[..., Any]


def _directly(fn: Callable[..., Any], *args: Any) -> Any:
    return fn(*args)


def generation(
    setup: Setup, carry: Carry, scorer: Any, call: Call = _directly
) -> tuple[Carry, Log]:
    proposal, key = call(propose, setup, carry)
    evaluation = scorer(key, proposal.members, carry.stats)
    return call(absorb, setup, carry, proposal, evaluation)


def propose(setup: Setup, carry: Carry) -> tuple[Proposal, Array]:
    """Ask the strategy. Also return the key that its members are scored on."""
    task = setup.task
    with rows.spread_over(task.mesh):
        population, state = setup.strategy.ask(carry.state)
    key, is_added = setup.key(Stream.SEARCH, carry.generation), None
    if carry.coverage is not None and _are_genomes(setup.strategy, state, population):
        missed, is_added = carry.coverage.missed(key, len(population))
        population = jnp.where(is_added[:, None], missed.astype(population.dtype), population)
    if task.facts.is_compiled:
        population = rows.stored_if_tiny(population)
    population = placement.place_rows(population, task.mesh)
    members = task.asked(setup.strategy, state, population).replace(generation=carry.generation)
    return Proposal(population, state, as_taken(task, members), is_added), key


def choose(setup: Setup, proposal: Proposal, evaluation: Evaluation, is_scored: Array) -> Array:
    """Return which rows the strategy wants scored next."""
    scores = _scores(setup, evaluation, is_scored)
    wanted = setup.strategy.to_score(proposal.state, proposal.population, scores)
    return wanted if proposal.is_added is None else wanted | (proposal.is_added & ~is_scored)


def absorb(
    setup: Setup,
    carry: Carry,
    proposal: Proposal,
    evaluation: Evaluation,
    is_scored: Array | None = None,
    noise: Array | None = None,
    *,
    as_asked: bool = True,
) -> tuple[Carry, Log]:
    """Tell the strategy, note the best members, and return the generation's row of the history.

    A row that is not scored has the value NaN. Late rows may bring their `noise`.
    """
    strategy, task, traits = setup.strategy, setup.task, setup.strategy.traits()
    (population, state, members, is_added), scores = proposal, _scores(setup, evaluation, is_scored)
    ranked = constraints.ordered(scores)

    if task.value_shape:
        is_first = constraints.is_feasible(ranked) | (ranked == ranked.max(axis=0))
        is_first = True if scores.constraints is None else is_first
        candidates, best = carry.validation, scores.fitness.max(0, where=is_first, initial=-jnp.inf)
        mean, successes = jax.vmap(validation.finite_mean, 1)(scores.fitness)
        successes = successes[0]
    else:
        candidates, best = _enter(task, carry, members, scores)
        mean, successes = validation.finite_mean(scores.fitness)

    tell = strategy.tell_as_asked if as_asked and is_added is None else strategy.tell
    with rows.spread_over(task.mesh):
        state = tell(state, population, scores._replace(noise=noise))
    _require_steady(strategy, carry.state, state)
    stats = promotion.call_users(task.problem.update_stats, carry.stats, evaluation.observed)
    if not task.facts.is_compiled:  # What was observed on the host is float64.
        stats = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), stats, carry.stats)

    count = len(population) if is_scored is None else is_scored.sum(dtype=jnp.int32)
    entry = {
        "best": task.flip(jnp.where(successes > 0, best, jnp.nan)),
        "mean": task.flip(mean),
        "failed": count - successes,
    }
    if is_scored is not None:
        entry["evaluations"] = jnp.asarray(count)
    if scores.constraints is not None:
        entry |= _feasibility(scores)
        best = ranked.max(axis=0)
    metrics = strategy.metrics(state)
    if taken := sorted(metrics.keys() & {*entry, "evaluations"}):
        name = type(strategy).__name__
        warn(f"The history has its own {taken}, so {name}'s metrics are dropped. Rename them.")
    entry = metrics | entry | curves.logged(carry.validation, evaluation.steps)
    failed_in_a_row = jnp.where(successes > 0, 0, carry.failed_in_a_row + 1)
    stagnation = carry.stagnation
    if stagnation is not None:
        # A search for novelty is not meant to improve the fitness, so it never waits in vain.
        wait = math.inf if traits.needs_behavior else task.layout.dim / len(population)
        is_rounded = restarts.is_at_rounding(population.astype(task.layout.dtype))
        stagnation = stagnation.observe(best, mean, strategy.converged(state), is_rounded, wait)
    covered = carry.coverage and carry.coverage.observe(members.genomes(), is_scored, is_added)
    latest = carry.latest and _latest(carry.latest, members, scores)
    after = Carry(
        carry.generation + 1, state, stats, candidates, failed_in_a_row, stagnation, covered, latest
    )
    return after, entry


def validate(setup: Setup, carry: Carry, stream: Any, score: Any, call: Call = _directly) -> Carry:
    """Score the candidates on the same fresh keys, and make the best the incumbent."""
    candidates, members, keys, is_wanted = call(_nominate, setup, carry, stream)
    values = score(keys, members, candidates.stats, is_wanted)
    return carry._replace(validation=call(_judge, setup.task, carry.validation, candidates, values))


def start(setup: Setup, members: Array | None, stats: Stats) -> Carry:
    task, space = setup.task, _first_space(setup, members)
    state = setup.strategy.init(as_key(setup.keys[Stream.STRATEGY]), space)
    stats, is_low_rank = task.stats(stats), setup.strategy.low_rank_center(state) is not None
    first = validation.begin(task, space.x0, stats, is_low_rank)
    stagnation = restarts.StagnationState.begin() if setup.has_restarts else None
    covered, latest = Coverage.begin(task), _nobody(setup, state)
    return Carry(jnp.int32(0), state, stats, first, jnp.int32(0), stagnation, covered, latest)


def restart(
    setup: Setup, stage: Array, members: Array | None, sigma: Any, is_drawn: Array
) -> dict[str, Any]:
    """Return the fields of the carry that a later stage begins anew."""
    task, first = setup.task, _first_space(setup, members)
    x0 = jnp.where(is_drawn, first.sample(setup.key(Stream.PARAMS, stage), sigma), first.x0)
    x0 = x0.astype(first.x0.dtype)
    state = setup.strategy.init(setup.key(Stream.STRATEGY, stage), task.space(x0, x0[None]))
    stagnation = restarts.StagnationState.begin() if setup.has_restarts else None
    counts = {"stagnation": stagnation, "failed_in_a_row": jnp.int32(0)}
    return {"state": state, "latest": _nobody(setup, state)} | counts


def asked_rows(strategy: Strategy, state: State) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(lambda state: strategy.ask(state), state)[0]


def rows_are_genomes(strategy: Strategy, state: State) -> bool:
    """Whether the rows of `ask` are genomes themselves, and not offsets or seeds."""
    answers = []

    def look(state: State) -> None:
        population, state = strategy.ask(state)
        answers.append(_are_genomes(strategy, state, population))

    jax.eval_shape(look, state)
    return answers[0]


def _nobody(setup: Setup, state: State) -> Latest | None:
    """Return a place for a generation's members, if they are small enough to keep."""
    task, count = setup.task, len(asked_rows(setup.strategy, state))
    genomes = jax.ShapeDtypeStruct((count, task.layout.dim), task.layout.dtype)
    is_low_rank = setup.strategy.low_rank_center(state) is not None  # Those are never built.
    if is_low_rank or devices.size_in_bytes(genomes) > setup.max_kept:
        return None
    size = task.facts.behavior_size
    behavior = jnp.zeros((count, size)) if size else None
    fitness = jnp.zeros((count, *task.value_shape))
    excess = jnp.zeros(count) if task.num_constraints else None
    return Latest(jnp.zeros(count, bool), jnp.zeros_like(genomes), fitness, behavior, excess)


def _latest(like: Latest, members: Members, scores: Scores) -> Latest:
    is_scored = jnp.ones(len(members), bool) if scores.is_scored is None else scores.is_scored
    behavior = None if like.behavior is None else scores.behavior
    excess = jax.tree.map(constraints.violation, scores.constraints)
    excess = like.violation if excess is None or like.violation is None else excess
    new = Latest(is_scored, members.genomes(), scores.fitness, behavior, excess)
    return jax.tree.map(lambda x, old: x.astype(old.dtype).reshape(old.shape), new, like)


def _first_space(setup: Setup, members: Array | None) -> Space:
    task = setup.task
    x0 = task.draw(as_key(setup.keys[Stream.PARAMS])) if members is None else members[0]
    return task.space(x0, members)


def _scores(setup: Setup, evaluation: Evaluation, is_scored: Array | None) -> Scores:
    scores = setup.task.scores(evaluation)._replace(is_scored=is_scored)
    if setup.strategy.traits().needs_behavior and scores.behavior is not None:
        is_finite = jnp.isfinite(scores.behavior).all(axis=1)
        scores = scores._replace(fitness=jnp.where(is_finite, scores.fitness, -jnp.inf))
    return scores


def _are_genomes(strategy: Strategy, state: State, population: Array) -> bool:
    row = population[0]
    return strategy.genome(state, row) is row


def _feasibility(scores: Scores) -> Log:
    is_usable = jnp.isfinite(scores.fitness).reshape(len(scores.fitness), -1)[:, 0]
    excess = jnp.where(is_usable, constraints.violation(scores.constraints), jnp.nan)
    return {"violation": jnp.nanmin(excess), "feasible": jnp.sum(excess == 0, dtype=jnp.int32)}


def _enter(task: Task, carry: Carry, members: Members, scores: Scores) -> tuple[Validation, Array]:
    """Return the candidates with a generation's best members among them, and the best fitness."""
    fitness, count = scores.fitness, validation.num_entrants(carry.validation)
    excess = jax.tree.map(constraints.violation, scores.constraints)
    top = validation.top(fitness, min(max(count, 1), len(fitness)), excess)
    if not count:
        return carry.validation, fitness[top[0]]
    with rows.spread_over(task.mesh):
        fittest = members.replace(rows=rows.take(members.rows, top))
    genomes = fittest.genomes().astype(task.layout.dtype)
    entrants = Candidates.of(
        genomes, carry.stats, fitness[top], None if excess is None else excess[top]
    )
    return validation.enter(carry.validation, entrants), fitness[top[0]]


def _nominate(
    setup: Setup, carry: Carry, stream: Array
) -> tuple[Candidates, Members, Array, Array]:
    task = setup.task
    genome = task.inside(setup.strategy.recommend(carry.state).astype(task.layout.dtype))
    candidates = validation.challengers(carry.validation, genome, carry.stats)
    if task.facts.stats_move:  # An early candidate must not win for having had an easier task.
        candidates = Candidates.of(candidates.genome, carry.stats, *candidates[2:])
    members = task.members(candidates.genome).replace(_box=None)  # They are inside already.
    # The last evaluation is of the winner alone, who comes first.
    is_wanted = (stream != Stream.FINAL) | (jnp.arange(len(members)) == 0)
    is_wanted &= jnp.isfinite(candidates.fitness)
    return candidates, members, setup.validation_keys(stream, carry.generation), is_wanted


def _judge(
    task: Task, before: Validation, candidates: Candidates, values: Evaluation
) -> Validation:
    return validation.judge(before, candidates, task.flip(values.value), values.constraints)


def _require_steady(strategy: Strategy, before: State, after: State) -> None:
    leaves = jax.tree.leaves_with_path(before), jax.tree.leaves(after)
    for (path, old), new in zip(*leaves, strict=False):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(
                f"{type(strategy).__name__}'s state{jax.tree_util.keystr(path)} changes from "
                f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}. Give it its "
                "lasting shape and type in init, such as 1.0 in place of 1."
            )
