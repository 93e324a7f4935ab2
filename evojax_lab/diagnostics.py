"""Which path a run takes, why, and what would make it faster."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from evojax_lab.accel import analysis, placement, plain, scorers
from evojax_lab.core import checks, promotion
from evojax_lab.core import devices as hardware
from evojax_lab.core.code import is_library_code
from evojax_lab.core.devices import bytes_as_text as _bytes
from evojax_lab.core.plan import Plan, require_searcher
from evojax_lab.core.problem import Problem
from evojax_lab.core.scorer import Members
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import generation, plan_text, sizes
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.binding import Devices, bind_for
from evojax_lab.engine.bound_problem import BoundProblem
from evojax_lab.engine.drivers import compiled
from evojax_lab.engine.drivers.base import Entry, RunSettings, new_setup
from evojax_lab.engine.evolve import default_arguments
from evojax_lab.engine.runs import preparing
from evojax_lab.engine.schedule import of_validations
from evojax_lab.plans.auto import LOW_RANK_DIM

_HEADROOM = 1.1
_BUDGETS = "generations", "max_evaluations", "max_calls", "max_episodes", "max_seconds", "target"
_PLAN_OPTIONS = *_BUDGETS, "init", "seed"


@promotion.relaxed
def explain(
    strategy: Strategy | Plan,
    problem: Problem,
    *,
    devices: int | Sequence[Any] | None = None,
    **options: Any,
) -> str:
    """Return the path that `evolve` would take, the reasons for it, and its estimated memory.

    For a plan such as `Auto`, also return its first stages, and the same run as ordinary code.
    Nothing is scored. On a CPU no generation is compiled either; on an accelerator, the memory is
    what the compiler finds for a run with the default `repeats`.

    Args:
        strategy, problem, devices: as in `evolve`.
        options: the budget, `init` and `seed` of `evolve`, which a plan follows.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> print(el.explain(el.GA(), problem).splitlines()[0])
    run        GA with 128 members of 2 parameters, on a FunctionProblem
    >>> print(el.explain(el.Auto(), problem, max_calls=200).splitlines()[0][:41])
    plan       0. QuasiNewton, from the start
    """
    require_searcher(strategy)
    for name in options:
        checks.one_of("option", name, ["devices", *_PLAN_OPTIONS])
    if isinstance(strategy, Plan):
        return _explained_plan(strategy, problem, devices, options)
    if options:  # A default population fits the budget.
        arguments = _arguments(devices, options).in_evaluations(problem)
        bound, settings = preparing.settle([Entry(strategy, 0, {})], problem, arguments)
        strategy = settings.schedule.fitted(strategy)
    else:
        bound = bind_for(strategy, problem, devices)
    fitted = strategy
    return bound.python.fallback.attempt(lambda: _explained(fitted, bound))


def _arguments(devices: Devices, options: dict[str, Any]) -> Arguments:
    given = {name: x for name, x in options.items() if name != "seed"}
    # A run needs some budget, and one of generations changes no plan.
    defaults: dict[str, Any] = default_arguments() | {"generations": 1, "devices": devices}
    return Arguments(**defaults | given)


def _explained_plan(plan: Plan, problem: Problem, devices: Devices, options: dict[str, Any]) -> str:
    entry = Entry(plan, checks.count("seed", options.get("seed", 0), minimum=0), {})
    arguments = _arguments(devices, options)
    prepared = preparing.problem_to_search(entry, problem, arguments)
    with promotion.float64_if(prepared.searches_in_float64):
        bound, settings = preparing.settle([entry], prepared, arguments.in_evaluations(prepared))
        planner = settings.planner
        means = settings.schedule.means
        assert planner is not None and means is not None
        path = bound.python.fallback.attempt(lambda: _explained(planner.first.strategy, bound))
        stages = plan_text.likely_stages(planner, means.evaluations or math.inf)

    words = plan_text.in_words(stages)
    words.append("The stages after the first depend on how it goes. These follow if each improves.")
    lines = {"plan": "\n".ljust(12).join(words)}
    changes = plan_text.changed_settings(problem, prepared)
    if changes:
        lines["problem"] = ", ".join(f"{name}={x}" for name, x in changes.items())
    keywords = {name: x for name, x in options.items() if name != "init"} or {"generations": 100}
    code = plan_text.as_code(stages, changes, keywords, has_init="init" in options)
    return f"{as_table(lines)}\n{path}\n\nThe same stages as code:\n\n{code}"


def _explained(strategy: Strategy, bound: BoundProblem) -> str:
    problem = bound.python.problem
    lines = {}

    def trace(key: jax.Array) -> None:
        state = strategy.init(key, bound.space(bound.draw(key)))
        population, state = strategy.ask(state)
        members = bound.members_asked(strategy, state, population).replace(generation=np.int32(0))
        lines["run"] = (
            f"{type(strategy).__name__} with {len(members):,} members of {bound.layout.dim:,} "
            f"parameters, on a {type(problem).__name__}"
        )
        held = hardware.size_in_bytes((state, population))
        lines.update(_scoring(bound, key, members, held, strategy.traits().chooses_rows))

    jax.eval_shape(trace, jax.ShapeDtypeStruct((), jax.random.key_dtype("threefry2x32")))
    if bound.facts.is_compiled and not placement.is_cpu(bound.mesh):
        size = _bytes(_HEADROOM * compiled_bytes(strategy, bound))
        lines["memory"] = f"about {size} on each device: what the compiler finds, and a tenth"
    if plain.is_on():
        lines["programs"] = "compiled anew for each run"
    elif is_library_code(jax.tree.structure((strategy, bound))):
        lines["programs"] = "a later run traces only the problem, and compiles if that has changed"
    else:
        lines["programs"] = (
            "a later run traces everything again, as your own code or classes are in the loop, "
            "and compiles if that has changed"
        )
    return as_table(lines | {"fast paths": fast_paths()})


def block_arguments(strategy: Strategy, bound: BoundProblem) -> tuple[Any, ...]:
    """Return the types of the arguments with which `evolve`, by default, compiles a block."""
    defaults = default_arguments()
    pop_size = sizes.stated(strategy)
    schedule = of_validations(bound, pop_size, defaults["validate_every"], defaults["repeats"])
    setup = new_setup(bound, strategy, RunSettings([Entry(strategy, 0, {})], schedule))
    return jax.eval_shape(lambda x: (x, generation.start(x, None), compiled.orders_for(0)), setup)


def compiled_bytes(strategy: Strategy, bound: BoundProblem) -> int:
    """Return the memory of a block of generations on one device, by compiling it."""
    whole = NamedSharding(bound.mesh, PartitionSpec())
    args = block_arguments(strategy, bound)
    args = jax.tree.map(lambda x: x.update(sharding=whole), args)
    program = jax.jit(lambda *args: compiled.run_block(*args), out_shardings=whole).trace(*args)
    memory: Any = program.lower().compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def fast_paths() -> str:
    if plain.is_chosen():
        return f"off, as {plain.VARIABLE} is set. Unset it for speed."
    if plain.is_on():
        return "off, as one of them has failed."
    return f"on. To rule them out as the cause of a fault, set {plain.VARIABLE}=1."


def idle_cores() -> str:
    """Return advice for a CPU whose cores JAX does not share work among, if this is one."""
    cores = hardware.num_cores()
    if jax.default_backend() != "cpu" or jax.local_device_count() >= cores:
        return ""
    return f" Call use_all_cores() before JAX starts, to spread members over all {cores} cores."


def as_table(lines: dict[str, str]) -> str:
    return "\n".join(f"{name:10} {text}" for name, text in lines.items())


def _scoring(
    bound: BoundProblem, key: Any, members: Members, held: int, chooses_rows: bool
) -> Iterator[tuple[str, str]]:
    mapper = bound.python.divided_scorer.mapper
    why = "" if mapper else bound.python.why_one_device
    where = hardware.as_text(bound.mesh.devices)
    if mapper:
        where = f"up to {hardware.as_text(mapper.mesh.devices)}"
    yield "devices", f"{where}, as {why}." if why else f"{where}.{idle_cores()}"
    if not bound.facts.is_compiled:
        advice = "In JAX, whole generations would be compiled; for slow calls, use an executor."
        advice = bound.python.scorer.summary or advice
        if chooses_rows:
            advice = "It is called only for the members that the strategy chooses."
        yield "scoring", f"on the host, by {type(bound.python.scorer).__name__}. {advice}"
        # A mapped chunk is about as large as the weights, and validation holds five copies more.
        copies = 6 if mapper and members.center is not None else 3 * len(members)
        working = copies * bound.layout.dim * bound.layout.dtype.itemsize
    else:
        stats = bound.stats()
        share = -(-len(members) // bound.mesh.size)
        chunk, working = bound.scorer().plan(key, members, stats)
        chunks = -(-share // chunk)
        size = working / chunk
        working *= len(bound.mesh.local_devices)  # The cores of a CPU draw on one memory.
        yield "scoring", f"compiled, with {share:,} members on each device"
        yield "chunks", f"{chunks:,} of {chunk:,} members, each member taking {_bytes(size)}"
        if layouts := analysis.episode_layouts(
            lambda: scorers.score_rows(members.rows[:chunk], (bound.traced, key, members, stats)),
            bound.mesh.devices[0],
        ):
            yield "episodes", " ".join(layouts)
        elif bound.facts.time_varies and not plain.is_on():
            yield "loops", "all members wait for the longest. With rollout, they would end singly."
    yield "low rank", _low_rank(bound, members)
    data = hardware.size_in_bytes(bound.traced.arrays)
    parts = f"{_bytes(held)} of state and population, {_bytes(data)} of data"
    total = 2 * held + data + working  # A block holds its input and its output.
    yield "memory", f"about {_bytes(total)}: twice {parts}, and {_bytes(working)} for scoring"


def _low_rank(bound: BoundProblem, members: Members) -> str:
    if members.center is None:
        matrix_weights = sum(np.prod(x) for x in bound.layout.shapes if len(x) > 1)
        is_large = bool(matrix_weights >= LOW_RANK_DIM)
        return "no." + " LowRankES would score matrices of this size far faster." * is_large
    if why := scorers.why_built(bound.python.scorer, members):
        return f"each member is built in full, as {why}."
    factoring = members.center.factoring
    count = sum(len(factoring.sides(shape)) == 2 for shape in factoring.shapes)
    return (
        f"{count} of {len(factoring.shapes)} leaves come as factors of rank {factoring.rank}, so "
        f"a member is {factoring.width:,} numbers. "
        + scorers.what_is_built(bound.traced, bound.python.scorer, members, bound.stats())
    ).strip()
