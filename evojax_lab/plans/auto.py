"""The rules by which `Auto` chooses strategies. The engine sees only a `Plan`."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from evojax_lab.accel.replay import is_random
from evojax_lab.core.plan import Plan, Stage, Stages, Task
from evojax_lab.core.problem import Problem, scorer_of
from evojax_lab.core.space import Space
from evojax_lab.core.strategy import Strategy
from evojax_lab.core.variables import Choice, Integer, Permutation
from evojax_lab.neat import tables
from evojax_lab.neat.strategy import NEAT
from evojax_lab.plans import sizes
from evojax_lab.plans.race import race
from evojax_lab.strategies import tpe
from evojax_lab.strategies.cma_es import CMAES
from evojax_lab.strategies.crfmnes import CRFMNES
from evojax_lab.strategies.ga import GA
from evojax_lab.strategies.low_rank_es import LowRankES
from evojax_lab.strategies.nsga2 import NSGA2
from evojax_lab.strategies.nsga3 import NSGA3
from evojax_lab.strategies.open_es import OpenES
from evojax_lab.strategies.quasi_newton import QuasiNewton
from evojax_lab.strategies.sep_cma_es import SepCMAES
from evojax_lab.strategies.snes import SNES
from evojax_lab.strategies.surrogate_cma_es import SurrogateCMAES
from evojax_lab.strategies.tpe import TPE

_FULL_MATRIX_DIM = 300  # Beyond it, a covariance or a Hessian takes too long to learn.
_SURROGATE_DIM = 30  # Beyond it, fitting the model takes longer than most objectives do.
LOW_RANK_DIM = 50_000  # From it on, a network's members are cheaper as low-rank factors.
_FEW_CALLS = 200  # for each parameter; up to it, a call is taken to be dear
_AMPLE_CALLS = 150  # for each entry of a covariance matrix
_GRADIENTS = 100  # after which a descent gives way, as the function may not be smooth
_TURNS = 8  # in a budget, between which a population gives way to gradients
_BASIN_SHARE = 0.3  # of a population's evaluations, for gradients from random starts beside it


@dataclasses.dataclass(frozen=True)
class Auto(Plan):
    """Chooses the strategies and their settings from the problem and the budget.

    It looks at the dimension, the kinds of variable, noise, constraints, objectives and the
    hardware's width. It may set `episodes`, `normalize_obs` and `float64` on a problem that has
    them unset. `explain` prints its plan.

    >>> problem = el.FunctionProblem(el.functions.rosenbrock, [0, 0], direction="minimize")
    >>> el.evolve(el.Auto(), problem, max_evaluations=1000).value < 1e-6
    True
    """

    def prepare(self, problem: Problem, max_episodes: float) -> Problem:
        if not problem.episodes_per_score():
            return problem.with_defaults(float64=True)
        # More episodes keep luck from choosing members. They are cheap only where compiled.
        episodes = 8 if scorer_of(problem).is_compiled else 1
        if max_episodes < math.inf:
            episodes = sizes.power_of_two(max_episodes / (64 * sizes.GENERATIONS), 1, 16)
        return problem.with_defaults(
            episodes=episodes if problem.stochastic else 1,
            normalize_obs=is_random(problem.init),  # A model's own weights expect raw inputs.
        )

    def stages(self, task: Task) -> Stages:
        space = task.space
        if task.encoding is not None:
            return _topology(task)
        if space.num_objectives > 1:
            return _objectives(task)
        if task.is_network and (space.starts_trained or space.dim >= LOW_RANK_DIM):
            return _large_network(task)
        if task.episodes:
            return _policy(task)
        if task.is_network and (space.stochastic or space.dim > _FULL_MATRIX_DIM):
            return _network_on_data(task)
        if _has(space, Permutation):
            return _orders(task)
        if space.dim > _FULL_MATRIX_DIM:
            return _many_parameters(task)
        if space.stochastic:
            return _noisy(task)
        return _exact(task)


# Functions


def _exact(task: Task) -> Stages:
    """Open with what is quickest, and go on with ever larger populations."""
    units = sizes.units(task.space)
    if _has_dear_choices(task):
        share = min(0.75 * task.evaluations, 150) if task.is_counted else 75
        why = "keeps trying every option"
        yield Stage(TPE(min_batch=sizes.batch(task)), max_evaluations=int(share), why=why)
    if _has_gradients(task):
        yield from _opening(task, units)

    pop_size = sizes.usual_members(task) if _has_few_calls(task) else sizes.first_members(task)
    spent = 0
    for unit in itertools.cycle(units[::-1]):
        stage = _population_stage(task, unit, pop_size, spent)
        if _has_gradients(task):
            outcome = yield from _with_gradients(task, stage, unit)
        else:
            outcome = yield stage
        spent = outcome.run_evaluations
        if outcome.has_failed:  # Nothing could be scored there, so look closely around the winner.
            yield Stage(CMAES(sigma=0.003 * unit), start="best", why="stays near the winner")
        elif outcome.has_converged:
            pop_size = sizes.doubled(task, pop_size, spent)


def _opening(task: Task, units: list[Any]) -> Stages:
    """Follow gradients from the start, with each guess at the parameters' sizes."""
    why = "is by far the quickest, if the function is smooth"
    first = _descent(task, units[0], "x0", why)
    # With a wrong guess a descent crawls, so it must leave calls for the next.
    share = min(first.max_evaluations, task.evaluations / len(units))
    yield dataclasses.replace(first, max_evaluations=int(share))
    for unit in units[1:]:
        yield _descent(task, unit, "best", "moves what started near zero")
    if _has_ample_calls(task):
        yield _polish(task, units[0])


def _with_gradients(task: Task, stage: Stage, unit: Any) -> Stages:
    """Run a population in turns with gradients from random starts. Return its last outcome."""
    is_in_turns = task.is_counted and _has_ample_calls(task)
    if is_in_turns:
        stage = dataclasses.replace(stage, max_evaluations=task.evaluations // _TURNS, keep=True)
    owed = 0.0
    while True:
        population = yield stage
        is_over = population.has_converged or population.has_failed or not is_in_turns
        if is_over and population.has_won:
            yield _polish(task, unit)
        if _has_ample_calls(task) or _has_few_calls(task):
            owed += _BASIN_SHARE * population.evaluations
        while owed > 0:
            outcome = yield _descent(task, unit, "random", "tries another basin")
            owed -= outcome.evaluations
            if outcome.has_won and not outcome.has_converged:
                yield _polish(task, unit)
        if is_over:
            return population
        stage = population.resume(max_evaluations=stage.max_evaluations, keep=True, why="goes on")


def _descent(task: Task, unit: Any, start: str, why: str) -> Stage:
    share = _GRADIENTS * (task.space.dim + 1)
    is_dear = _has_few_calls(task) or not task.is_compiled
    strategy = QuasiNewton(sigma=0.4 * unit, skip_rows=is_dear and task.may_skip_rows)
    return Stage(strategy, start=start, spread=unit, max_evaluations=share, why=why)


def _polish(task: Task, unit: Any) -> Stage:
    stage = _descent(task, unit, "best", "polishes the winner")
    share = stage.max_evaluations
    if task.is_counted and _has_ample_calls(task):
        share = max(share, min(int(task.evaluations / 4), 10 * share))
    strategy = stage.strategy.replace(differences="central")
    return dataclasses.replace(stage, strategy=strategy, max_evaluations=share)


def _population_stage(task: Task, unit: Any, pop_size: int, spent: int) -> Stage:
    """Return CMA-ES, with a surrogate where calls may be dear.

    `spent` is the run's evaluations when the last such stage ended, and 0 for the first.
    """
    dim = task.space.dim
    # With no budget to go by, a call from Python may be dear, and a compiled one is not.
    is_unsure = not task.is_counted and not task.is_compiled and not spent
    # A run that is extended beyond its first budget has calls to spare after all.
    is_dear = is_unsure or (_has_few_calls(task) and spent < task.evaluations)
    has_model = is_dear and task.may_skip_rows and dim <= _SURROGATE_DIM

    if not spent and _has_dear_choices(task):
        start, sigma = "best", 0.1  # It refines what TPE has found.
    elif not spent and has_model and _has_gradients(task):
        start, sigma = "best", 0.2
    else:
        start = "random" if spent else "x0"
        sigma = 0.3 if has_model else 0.4

    if not has_model:
        why = "copes with rough and rotated valleys"
        return Stage(
            CMAES(pop_size=pop_size, sigma=sigma * unit), start=start, spread=unit, why=why
        )
    strategy = SurrogateCMAES(pop_size=pop_size, sigma=sigma * unit, min_batch=sizes.batch(task))
    share = 100 * dim if is_unsure else math.inf
    why = "lets a model stand in for most calls"
    return Stage(strategy, start=start, spread=unit, max_evaluations=share, why=why)


def _noisy(task: Task) -> Stages:
    """Noise that all members share does no harm, and only a race can tell it from the rest."""
    unit = sizes.units(task.space)[-1]
    plain = CMAES(pop_size=sizes.usual_members(task), sigma=0.5 * unit)
    careful = plain.replace(adapt_learning_rate=True)
    entrants = [
        Stage(plain, spread=unit, why="is quick while noise does not upset the ranks"),
        Stage(careful, spread=unit, why="averages noise away"),
    ]
    return race(task, entrants)


def _many_parameters(task: Task) -> Stages:
    pop_size = 2 * math.ceil(sizes.usual_members(task) / 2)  # Mirrored pairs need an even number.
    strategies: list[Strategy]
    if task.space.stochastic:
        strategies = [SepCMAES(pop_size=pop_size), OpenES(pop_size=sizes.fitted(task, 128))]
    elif _is_mixed(task):
        strategies = [SepCMAES(pop_size=pop_size)]
    elif _has_few_calls(task):  # A race would be decided before any search had learnt its scales.
        strategies = [CRFMNES(pop_size=pop_size)]
    else:
        strategies = [kind(pop_size=pop_size) for kind in (CRFMNES, SepCMAES, SNES)]
    return race(task, [Stage(x, why="is linear in the dimension") for x in strategies])


def _orders(task: Task) -> Stages:
    strategy = GA(pop_size=sizes.fitted(task, 128, generations=50))
    return race(task, [Stage(strategy, why="has crossover and mutation for permutations")])


def _objectives(task: Task) -> Stages:
    kind = NSGA2 if task.space.num_objectives == 2 else NSGA3
    yield Stage(
        kind(pop_size=sizes.fitted(task, 128, generations=20)), why="keeps the whole trade-off"
    )


# Networks


def _policy(task: Task) -> Stages:
    """Wide noise finds sparse rewards, and narrow noise keeps a delicate gait."""
    space = task.space
    kind = CMAES if space.dim <= 2 * _FULL_MATRIX_DIM else CRFMNES
    pop_size = sizes.fitted(task, 64, least=16)
    # A linear policy has no symmetry for random weights to break, and they only saturate it.
    is_linear = sum(len(shape) > 1 for shape in space.shapes) == 1
    is_given = task.has_init or space.starts_from_guess  # as a model's own weights are
    start = "zeros" if is_linear and not is_given else "x0"
    narrow = Stage(kind(pop_size=pop_size, sigma=0.1), start=start, why="refines")
    wide = Stage(kind(pop_size=pop_size, sigma=1.0), start=start, why="explores widely")
    is_delicate = is_linear or is_given or space.dim > _FULL_MATRIX_DIM
    return race(task, [narrow, wide] if is_delicate else [wide, narrow])


def _network_on_data(task: Task) -> Stages:
    pop_size = sizes.fitted(task, 128)
    strategies = [
        OpenES(pop_size=pop_size, sigma=0.02, learning_rate=0.01),
        SepCMAES(pop_size=pop_size, sigma=0.1),
    ]
    return race(task, [Stage(x, why="averages over many members") for x in strategies])


def _large_network(task: Task) -> Stages:
    strategy = LowRankES(pop_size=sizes.fitted(task, 256, generations=30))
    yield Stage(strategy, why="fits its noise to the weights, and never builds a member")
    while True:
        yield Stage(strategy, start="best", why="goes on from the winner")


def _topology(task: Task) -> Stages:
    assert task.encoding is not None
    if task.encoding not in tables.ENCODINGS:
        raise ValueError(f"Auto has no strategy for {task.encoding.name}. {task.encoding.fix}")
    if task.space.num_objectives > 1:
        raise ValueError("NEAT optimises one objective. Combine them, or use an MLP with Auto.")
    yield Stage(NEAT(pop_size=sizes.fitted(task, 256, generations=50)), why="grows the network")


# What the rules look at


def _has(space: Space, *kinds: type) -> bool:
    return space.variables is not None and bool(space.variables.mask(*kinds).any())


def _is_mixed(task: Task) -> bool:
    """Whether the function has steps or walls, which gradients cannot cross."""
    return _has(task.space, Integer, Choice) or task.has_constraints


def _has_gradients(task: Task) -> bool:
    """Finite differences also need their results in time, which an `Optimizer` may not get."""
    is_affordable = task.evaluations >= 8 * (task.space.dim + 1)
    return is_affordable and task.is_in_order and not _is_mixed(task)


def _has_dear_choices(task: Task) -> bool:
    """Whether a few calls must decide among options, of which CMA-ES would settle on one early."""
    space = task.space
    is_dear = _has_few_calls(task) or not (task.is_counted or task.is_compiled)
    suits_tpe = task.may_skip_rows and bool(np.all(space.has_range)) and space.dim <= tpe.MAX_DIM
    return is_dear and suits_tpe and _has(space, Choice) and not task.has_constraints


def _has_ample_calls(task: Task) -> bool:
    """Whether CMA-ES can converge several times, and so can spare calls for more gradients."""
    return task.evaluations >= _AMPLE_CALLS * task.space.dim**2 and not _has_few_calls(task)


def _has_few_calls(task: Task) -> bool:
    return task.evaluations <= _FEW_CALLS * task.space.dim
