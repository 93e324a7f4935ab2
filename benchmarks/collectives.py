"""What devices exchange in a generation: `python benchmarks/collectives.py [NAME...]`.

The bytes are read from the program that `evolve` compiles for 8 virtual CPU devices, and nothing is
timed. Winners travel in as many rounds as they need, so those rounds are counted in a short run.
"""

import collections
import math
import re
import sys
from unittest import mock

import jax
import numpy as np

import evojax_lab as el
from evojax_lab.engine import blocks
from evojax_lab.engine.options import Options
from evojax_lab.engine.run import Entry, Run

DEVICES, GENERATIONS = 8, 50
GRID = el.GridArchive(shape=(32, 32), lower=-10, upper=10)
CASES = {
    "OpenES": (el.OpenES(pop_size=1024), 1000),
    "GA": (el.GA(pop_size=1024), 1000),
    "DifferentialEvolution": (el.DifferentialEvolution(pop_size=1024), 1000),
    "NSGA2": (el.NSGA2(pop_size=1024), 1000),
    "MAPElites": (el.MAPElites(pop_size=1024, archive=GRID), 1000),
    "CMAMAE": (el.CMAMAE(pop_size=1152, archive=GRID), 100),
    "CMAES": (el.CMAES(pop_size=256), 1000),
    "CMAES-many": (el.CMAES(pop_size=4096), 100),
}


def problem_for(strategy, dim):
    if isinstance(strategy, el.NSGA2):
        return el.FunctionProblem(
            lambda x: (x @ x, (x - 1) @ (x - 1)), np.zeros(dim), direction=("minimize",) * 2
        )
    return el.FunctionProblem(
        lambda x: ((x - 1) ** 2).sum(),
        np.zeros(dim),
        direction="minimize",
        behavior=lambda x: x[:2],
    )


def received(text, devices):
    """Return the bytes that a device receives in a block's program, by how often it does.

    That is by the number of loops of unknown length around a collective: 0 for once in the block,
    1 for a validation, 2 for a generation, and 3 for a round within one. Every branch counts.
    """
    others = (devices - 1) / devices
    # Over a ring of the devices, for each byte of the result.
    factors = {"all-gather": others, "all-to-all": others, "all-reduce": 2 * others}
    factors |= {"reduce-scatter": devices - 1, "collective-permute": 1}
    bodies = dict(re.findall(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE))
    totals = collections.Counter()

    def visit(name, depth, times):
        for result, opcode, rest in re.findall(r" = (.*?) ([a-z][a-z\-]*)\((.*)", bodies[name]):
            for bits, shape in re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", result):
                size = int(bits or 8) / 8 * math.prod(map(int, re.findall(r"\d+", shape)))
                totals[depth] += times * size * factors.get(opcode.removesuffix("-start"), 0)
            trips = re.search(r'known_trip_count":\{"n":"(\d+)', rest)
            is_open = opcode == "while" and not trips
            for called in bodies.keys() & re.findall(r"%[\w.\-]+", rest):
                visit(called, depth + is_open, times * int(trips[1] if trips else 1))

    visit("ENTRY", 0, 1)
    return totals


def compiled_block(strategy, problem, devices):
    options = el.evolve.__kwdefaults__ | {"generations": 1, "devices": devices}
    run = Run([Entry(strategy, options.pop("seed"), {})], problem, Options(**options))
    block = jax.jit(
        lambda *args: blocks.advance(*args), out_shardings=run.carry.generation.sharding
    )
    return block.lower(run.blocks.setup, run.carry, np.zeros(3, np.int32)).compile()


def mean_rounds(strategy, problem, devices):
    """Return the rounds of an average generation: each has the library's only `all_gather`."""
    calls, all_gather = [], jax.lax.all_gather

    def counted(x, *args, **kwargs):
        jax.debug.callback(lambda: calls.append(None))
        return all_gather(x, *args, **kwargs)

    jax.clear_caches()
    with mock.patch.object(jax.lax, "all_gather", counted):
        el.evolve(strategy, problem, generations=GENERATIONS, devices=devices, show_progress=False)
    jax.effects_barrier()
    return len(calls) / len(devices) / GENERATIONS


def main(names):
    if unknown := set(names) - set(CASES):
        sys.exit(f"Unknown: {sorted(unknown)}. Choose from {list(CASES)}.")
    devices = jax.devices("cpu")
    print(f"KiB that each of {len(devices)} devices receives; compiled, not timed.\n")
    print("| strategy | population | a generation | of that, in rounds | once a block |")
    print("| --- | --- | --- | --- | --- |")
    for name in names or CASES:
        strategy, dim = CASES[name]
        problem = problem_for(strategy, dim)
        sizes = received(compiled_block(strategy, problem, devices).as_text(), len(devices))
        in_rounds = sizes[3] and sizes[3] * mean_rounds(strategy, problem, devices)
        cells = 4 * strategy.pop_size * dim, sizes[2] + in_rounds, in_rounds, sizes[0] + sizes[1]
        label = f"`{type(strategy).__name__}`, {strategy.pop_size:,} x {dim:,}"
        print("|", " | ".join([label, *(f"{x / 1024:,.0f}" for x in cells)]), "|", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    main(sys.argv[1:])
