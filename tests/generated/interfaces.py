"""Writes the part of a program that runs a search, in each of the ways that users have.

Where a function takes `devices`, that is the argument to pass, or None to leave it out.
"""

import dataclasses

from tests.generated import objectives, strategies
from tests.generated.problem import Problem
from tests.generated.source import call, chance

# Validation scores up to 8 candidates on `repeats` keys. Above this work for one member, a program
# lowers `repeats` from its default of 32.
CHEAP_TO_VALIDATE = 500_000

SWEEP_REST = """\
import tempfile

results = {sweep}
with tempfile.TemporaryDirectory() as folder:
    results[-1].save(f"{{folder}}/run")
    loaded = el.load_result(f"{{folder}}/run")
rows = el.tabulate([*results, loaded])
np.testing.assert_equal(rows[-1], rows[-2])
final = [result.value for result in results]"""

EVALUATOR_START = """\
evaluator = {evaluator}
{set_up}state = strategy.init(jax.random.key({seed}), evaluator.space)


{decorator}def ask_and_score(key, state, stats):
    population, state = strategy.ask(state)
    scores, stats = evaluator.score_and_update(key, population, stats, asked=(strategy, state))
    return population, scores, state, stats


population, scores, state, stats = ask_and_score(jax.random.key(1), state, None)
first = scores.fitness"""

EVALUATOR_REST = """\
for generation in (2, 3):
    state = strategy.tell(state, population, scores)
    population, scores, state, stats = ask_and_score(jax.random.key(generation), state, stats)
final = np.max(np.asarray(scores.fitness), axis=0)"""

PURE_START = """\
def three_searches(generations):
    keys = jax.random.split(jax.random.key({seed}), 3)
    return jax.jit(jax.vmap(lambda key: {search}))(keys)


first = three_searches(1).history["mean"][:, 0]"""

PURE_REST = "final = three_searches(3).value"

OPTIMIZER_START = """\
optimizer = {optimizer}


def generation():
    trials = optimizer.ask({count})
    values = [objective(trial.params) for trial in trials]
    for trial, value in {order}:
        x = trial.params
        {tell}
    return np.array(values)


first = generation()"""

OPTIMIZER_REST = """\
for _ in range(2):
    generation()
final = optimizer.result.value"""


@dataclasses.dataclass(frozen=True)
class Search:
    """`start` runs one generation and sets `first`. `rest` runs more and sets `final`."""

    problem: Problem
    strategy: strategies.Strategy
    start: str
    rest: str
    can_be_replayed: bool = False


def evolve(rng, problem, devices):
    strategy = strategies.draw(rng, problem, may_plan=True)
    options = {"seed": rng.randrange(100), "repeats": _repeats(problem), "devices": devices}
    one = call("el.evolve", "strategy", "problem", generations=1, **options)
    # A cheap problem runs long enough for validations to be skipped, and to fall due.
    generations = 21 if options["repeats"] is None else 3
    more = call("el.evolve", "strategy", "problem", generations=generations, **options)
    start = f"problem = {problem.expression}\nfirst = [{one}]"
    return Search(problem, strategy, start, f"final = {more}.value", strategy.scores_all)


def sweep(rng, problem, devices):
    seeds = rng.choice([1, 2, 2, 3, 5])
    sigmas = rng.choice([[], [0.03, 0.1]])
    strategy = strategies.draw(rng, problem, runs=seeds * max(len(sigmas), 1), may_plan=True)
    options = {"seeds": seeds, "repeats": _repeats(problem, 2 * seeds), "devices": devices}
    if sigmas and strategy.sigma_field:
        options["grid"] = {strategy.sigma_field: sigmas}
    swept = rng.choice(["strategy", "strategy", '{"one": strategy, "other": strategy}'])
    one = call("el.sweep", swept, "problem", generations=1, **options)
    more = call("el.sweep", swept, "problem", generations=3, **options)
    start = f"problem = {problem.expression}\nfirst = {one}"
    rest = SWEEP_REST.format(sweep=more)
    return Search(problem, strategy, start, rest, strategy.scores_all)


def pure(rng, problem, devices):
    if not problem.is_compiled:
        return evolve(rng, problem, devices)
    strategy = strategies.draw(rng, problem, runs=3)
    options = {"generations": "generations", "repeats": _repeats(problem, runs=6)}
    start = PURE_START.format(
        search=call("el.evolve_pure", "strategy", "problem", "key", **options),
        seed=rng.randrange(100),
    )
    return Search(problem, strategy, f"problem = {problem.expression}\n{start}", PURE_REST)


def evaluator(rng, problem, devices):
    strategy = strategies.draw(rng, problem)
    decorator = ""
    if problem.is_compiled and chance(rng, 0.5):
        decorator = "@jax.jit\n"
    set_up = ""
    if not problem.is_compiled and "constraints=" in problem.expression:
        set_up = "evaluator.space.num_constraints = 2\n"  # Only a call of the function could tell.
    loop = EVALUATOR_START.format(
        set_up=set_up,
        evaluator=call("el.Evaluator", "problem", devices=devices),
        seed=rng.randrange(100),
        decorator=decorator,
    )
    return Search(problem, strategy, f"problem = {problem.expression}\n{loop}", EVALUATOR_REST)


def optimizer(rng):
    """An `Optimizer` takes no problem and no devices, so this draws an objective of its own."""
    objective = objectives.draw(rng, "np")
    problem = objectives.as_problem(objective, "", work=5_000_000, is_compiled=False)
    strategy = strategies.draw(rng, problem, may_plan=True)
    told = {}
    if objective.has_constraints:
        told["constraints"] = "constraints(x)"
    if objective.has_behavior:
        told["behavior"] = "behavior(x)"
    options = {"direction": objective.direction, "bounds": objective.bounds}
    start = OPTIMIZER_START.format(
        optimizer=call("el.Optimizer", "strategy", "x0", seed=rng.randrange(100), **options),
        count=rng.choice(["", "", 5, 24, 50]),
        order=rng.choice(["zip(trials, values)", "zip(trials[::-1], values[::-1])"]),
        tell=call("optimizer.tell", "trial", "value", **told),
    )
    rest = OPTIMIZER_REST
    if "LowRank" not in strategy.expression and chance(rng, 0.5):
        added = call("optimizer.add", "x", "objective(x)", **told)
        rest = f"x = optimizer.trials[0].params\n{added}\n{rest}"
    return Search(problem, strategy, start, rest)


def _repeats(problem, runs=1):
    if problem.is_compiled and runs * problem.work <= CHEAP_TO_VALIDATE:
        return None
    return 2
