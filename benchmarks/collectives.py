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
from evojax_lab.engine.arguments import Arguments
from evojax_lab.engine.drivers import compiled as compiled_driver
from evojax_lab.engine.drivers.base import Entry
from evojax_lab.engine.evolve import default_arguments
from evojax_lab.engine.runs import loop

DEVICES, GENERATIONS = 8, 30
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


def compiled_block(driver):
    """Return the program of a block, traced anew, and the arguments for a short run."""
    state = driver.start()
    args = driver.setup, state.carry, np.int32([GENERATIONS, 0, 0])
    block = jax.jit(
        lambda *xs: compiled_driver.run_block(*xs), out_shardings=state.carry.generation.sharding
    )
    jax.clear_caches()
    return block.lower(*args).compile(), args


def mean_rounds(driver):
    """Return the rounds of an average generation: each has the library's only `all_gather`."""
    calls, all_gather = [], jax.lax.all_gather

    def counted(x, axis):
        jax.debug.callback(lambda: calls.append(None))
        return all_gather(x, axis)

    with mock.patch.object(jax.lax, "all_gather", counted):
        block, args = compiled_block(driver)
    generations = int(block(*args)[0].generation)
    jax.effects_barrier()
    return len(calls) / DEVICES / generations


def main(names):
    if unknown := set(names) - set(CASES):
        sys.exit(f"Unknown: {sorted(unknown)}. Choose from {list(CASES)}.")
    devices = jax.devices("cpu")[:DEVICES]
    print(f"KiB that each of {len(devices)} devices receives; compiled, not timed.\n")
    print("| strategy | population | a generation | of that, in rounds | once a block |")
    print("| --- | --- | --- | --- | --- |")
    for name in names or CASES:
        strategy, dim = CASES[name]
        arguments = default_arguments() | {"generations": GENERATIONS, "devices": devices}
        problem = problem_for(strategy, dim)
        driver = loop.new_driver([Entry(strategy, 0, {})], problem, Arguments(**arguments))
        sizes = received(compiled_block(driver)[0].as_text(), DEVICES)
        in_rounds = sizes[3] and sizes[3] * mean_rounds(driver)
        cells = 4 * strategy.pop_size * dim, sizes[2] + in_rounds, in_rounds, sizes[0] + sizes[1]
        label = f"`{type(strategy).__name__}`, {strategy.pop_size:,} x {dim:,}"
        print("|", " | ".join([label, *(f"{x / 1024:,.0f}" for x in cells)]), "|", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", DEVICES)
    main(sys.argv[1:])
