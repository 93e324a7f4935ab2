"""The compiled part of a run: its start, and blocks of whole generations."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from evojax_lab.accel import placement, rows
from evojax_lab.core.errors import warn
from evojax_lab.core.node import Node
from evojax_lab.core.problem import Stats
from evojax_lab.core.random import Stream, as_key
from evojax_lab.core.strategy import Scores, State, Strategy
from evojax_lab.engine import stall, winner
from evojax_lab.engine.proposal import Proposal
from evojax_lab.engine.task import Task

MAX_BLOCK = 1024  # generations; the size of a block's log
MAX_FAILED = 50  # generations in a row in which every member fails


class Setup(Node):
    """What stays the same through a run."""

    strategy: Strategy
    task: Task
    keys: Any  # [streams, 2], the data of each stream's root key
    target: Any  # as a fitness
    validate_every: Any
    repeats: int
    has_restarts: bool

    def key(self, stream: Any, generation: Any) -> Array:
        return jax.random.fold_in(as_key(self.keys[stream]), generation)


class Carry(NamedTuple):
    """All that one generation hands to the next."""

    generation: Array
    state: State
    stats: Stats
    contest: winner.Contest
    failed_in_a_row: Array
    watch: stall.Watch | None


Log = dict[str, Array]


def start(setup: Setup, members: Array | None, stats: Stats) -> Carry:
    task = setup.task
    space = task.space(as_key(setup.keys[Stream.PARAMS]), members)
    state = setup.strategy.init(as_key(setup.keys[Stream.STRATEGY]), space)
    stats = task.stats(stats)
    contest = winner.begin(task, space.x0, stats, setup.strategy.low_rank_center(state) is not None)
    watch = stall.begin() if setup.has_restarts else None
    return Carry(jnp.int32(0), state, stats, contest, jnp.int32(0), watch)


def restart(
    setup: Setup, stage: Array, members: Array | None, sigma: Any, is_drawn: Array
) -> dict[str, Any]:
    """Return the fields of the carry that a later stage begins anew."""
    key = as_key(setup.keys[Stream.PARAMS])
    first = setup.task.space(key, members)
    x0 = jnp.where(is_drawn, first.sample(setup.key(Stream.PARAMS, stage), sigma), first.x0)
    space = setup.task.space(key, x0.astype(first.x0.dtype)[None])
    state = setup.strategy.init(setup.key(Stream.STRATEGY, stage), space)
    return {"state": state, "watch": stall.begin(), "failed_in_a_row": jnp.int32(0)}


def advance(
    setup: Setup, carry: Carry, orders: Array, length: int = MAX_BLOCK
) -> tuple[Carry, Log]:
    """Follow the `orders`, `[stop, stream, must_validate]`; log each generation from row 0.

    It runs until generation `stop`, at most `length` away, or until the run must end.
    Validation falls on multiples of `validate_every`, wherever blocks begin and end. With
    `must_validate` it happens at once, on `stream`, so the end of a run needs no other program.
    """
    first, (stop, stream, must_validate) = carry.generation, orders
    generation = jax.jit(_generation)  # Its trace gives the log's types, and then serves the loop.
    entry = jax.eval_shape(generation, setup, carry)[1]
    log = jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), entry)

    def goes_on(carry: Carry) -> Array:
        is_failing = carry.failed_in_a_row >= MAX_FAILED
        fitness, failures = carry.contest.incumbent.fitness, carry.contest.failures
        is_over = is_failing | is_at_target(fitness, failures, setup.target)
        if carry.watch is not None:
            is_over |= carry.watch.is_stalled
        return (carry.generation < stop) & (~is_over | (carry.generation == 0))

    def search(carry: Carry, log: Log) -> tuple[Carry, Log]:
        row = carry.generation - first
        carry, entry = generation(setup, carry)
        return carry, jax.tree.map(lambda column, x: column.at[row].set(x), log, entry)

    def leg(loop: tuple[Carry, Log, Array]) -> tuple[Carry, Log, Array]:
        carry, log, is_forced = loop
        due = (carry.generation // setup.validate_every + 1) * setup.validate_every
        carry, log = lax.while_loop(
            lambda x: goes_on(x[0]) & (x[0].generation < due), lambda x: search(*x), (carry, log)
        )
        contest = lax.cond(
            is_forced | (carry.generation == due),
            lambda: _validate(setup, carry, stream),
            lambda: carry.contest,
        )
        return carry._replace(contest=contest), log, jnp.array(False)

    loop = carry, log, must_validate != 0
    return lax.while_loop(lambda x: goes_on(x[0]) | x[2], leg, loop)[:2]


def pop_size(strategy: Strategy, state: State) -> int:
    return len(jax.eval_shape(type(strategy).ask, strategy, state)[0])


def is_at_target(fitness: Any, failures: Any, target: Any) -> Array:
    """Whether the incumbent is good enough, and never fails. It works on the host too."""
    return (fitness[0] >= target).all() & (failures == 0)


def propose(setup: Setup, carry: Carry) -> Proposal:
    """The half of a generation that comes before scoring."""
    with rows.spread_over(setup.task.mesh):
        population, state = setup.strategy.ask(carry.state)
    proposal = Proposal(placement.place_rows(population, setup.task.mesh), state)
    shape = jax.eval_shape(Proposal.genomes, proposal, setup.strategy).shape
    if shape[1:] != (setup.task.layout.dim,):
        raise ValueError(
            f"{type(setup.strategy).__name__}.ask must give a population of shape "
            f"(pop_size, {setup.task.layout.dim}), got {shape}."
        )
    return proposal


def absorb(
    setup: Setup, carry: Carry, proposal: Proposal, scores: Scores, stats: Stats
) -> tuple[Carry, Log]:
    """The half that comes after it."""
    strategy, task = setup.strategy, setup.task
    population, state = proposal
    if strategy.traits().needs_behavior and scores.behavior is not None:
        is_finite = jnp.isfinite(scores.behavior).all(axis=1)
        scores = scores._replace(fitness=jnp.where(is_finite, scores.fitness, -jnp.inf))

    if task.value_shape:
        contest, best = carry.contest, scores.fitness.max(axis=0)
        mean, successes = jax.vmap(winner.finite_mean, 1)(scores.fitness)
        successes = successes[0]
    else:
        contest, best = _enter(setup, carry, proposal, scores.fitness)
        mean, successes = winner.finite_mean(scores.fitness)

    with rows.spread_over(task.mesh):
        state = strategy.tell(state, population, scores)
    metrics = strategy.metrics(state)
    if taken := sorted(metrics.keys() & {"best", "mean", "failed", "evaluations"}):
        name = type(strategy).__name__
        warn(f"The history has its own {taken}, so {name}'s metrics are dropped. Rename them.")
    entry = metrics | {
        "best": task.flip(jnp.where(successes > 0, best, jnp.nan)),
        "mean": task.flip(mean),
        "failed": len(population) - successes,
    }
    failed_in_a_row = jnp.where(successes > 0, 0, carry.failed_in_a_row + 1)
    watch = carry.watch
    if watch is not None:
        # A search for novelty is not meant to improve the fitness, so it never waits in vain.
        wait = math.inf if strategy.traits().needs_behavior else task.layout.dim / len(population)
        is_rounded = stall.is_at_rounding(population.astype(task.layout.dtype))
        watch = stall.observe(watch, best, mean, strategy.converged(state), is_rounded, wait)
    return Carry(carry.generation + 1, state, stats, contest, failed_in_a_row, watch), entry


def _enter(
    setup: Setup, carry: Carry, proposal: Proposal, fitness: Array
) -> tuple[winner.Contest, Array]:
    """Return the contest with a generation's best members in it, and the highest fitness."""
    task = setup.task
    top = winner.top(fitness, min(winner.num_entrants(carry.contest), len(fitness)))
    with rows.spread_over(task.mesh):
        fittest = Proposal(rows.take(proposal.population, top), proposal.state)
    genomes = task.inside(fittest.genomes(setup.strategy).astype(task.layout.dtype))
    entrants = winner.Candidates.of(genomes, carry.stats, fitness[top])
    return winner.enter(carry.contest, entrants), fitness[top[0]]


def challengers(setup: Setup, carry: Carry, stream: Array) -> tuple[winner.Candidates, Array]:
    """Return the candidates of a validation, and the keys to score them on."""
    task = setup.task
    genome = task.inside(setup.strategy.recommend(carry.state).astype(task.layout.dtype))
    keys = jax.random.split(setup.key(stream, carry.generation), setup.repeats)
    field = winner.challengers(carry.contest, genome, carry.stats)
    return field, keys if task.stochastic else keys[:1]


def _generation(setup: Setup, carry: Carry) -> tuple[Carry, Log]:
    proposal, key = propose(setup, carry), setup.key(Stream.SEARCH, carry.generation)
    members, centre = proposal.to_score(setup.strategy)
    scored = setup.task.score(key, members, carry.stats, centre)
    after, entry = absorb(setup, carry, proposal, *scored)
    leaves = jax.tree.leaves_with_path(carry.state), jax.tree.leaves(after.state)
    for (path, old), new in zip(*leaves, strict=False):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise TypeError(
                f"{type(setup.strategy).__name__}'s state{jax.tree_util.keystr(path)} changes from "
                f"{old.dtype}{list(old.shape)} to {new.dtype}{list(new.shape)}. Give it its "
                "lasting shape and type in init, such as 1.0 in place of 1."
            )
    return after, entry


def _validate(setup: Setup, carry: Carry, stream: Array) -> winner.Contest:
    field, keys = challengers(setup, carry, stream)
    if setup.strategy.low_rank_center(carry.state) is None:
        values = setup.task.repeat(keys, field.genome, field.stats)
    else:
        # The last evaluation is of the winner alone, who comes first.
        is_wanted = (stream != Stream.FINAL) | (jnp.arange(len(field.fitness)) == 0)
        values = _in_turn(setup.task, keys, field, is_wanted & jnp.isfinite(field.fitness))
    return winner.judge(carry.contest, field, setup.task.flip(values))


def _in_turn(task: Task, keys: Array, field: winner.Candidates, is_wanted: Array) -> Array:
    """Return the values `[keys, n]` of large candidates, each dear enough to skip if it can be."""

    def scored(candidate: winner.Candidates) -> Array:
        return task.repeat(keys, candidate.genome, candidate.stats)[:, 0]

    def one(row: Array) -> Array:
        candidate = field.take(row[None])
        blank = jnp.full_like(jax.eval_shape(scored, candidate), jnp.nan)
        return lax.cond(is_wanted[row], scored, lambda _: blank, candidate)

    return lax.map(one, jnp.arange(len(is_wanted))).T
