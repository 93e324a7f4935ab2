"""Compile for an H100 on a machine that needs none, and print what the programs would do there.

Nothing runs, so these are counts and no times. Arguments choose rows.
See docs/reference/devices.md.
"""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import gpu_language
import hlo
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

import evojax_lab as el
from evojax_lab import diagnostics
from evojax_lab.accel import internals, kernel_trial, placement, programs, replay
from evojax_lab.accel.episodes.gpu import kernel
from evojax_lab.accel.episodes.grid import is_rollout
from evojax_lab.core import devices
from evojax_lab.engine.binding import bind_for
from evojax_lab.engine.drivers import compiled as compiled_driver
from evojax_lab.engine.generation import run_generation

MEMORY = 84_942_979_072
H100 = f"""
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info {{ major: 8 minor: 9 patch: 4 }}
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  driver_version: "13.0.0" runtime_version: "12.8.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: {MEMORY} memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
}}
"""
MEMBERS = 65_536
# Optimising machine code is much of a compilation, and changes no count but the kernel's.
QUICK = "--xla_backend_optimization_level=0 --xla_gpu_disable_gpuasm_optimizations=true"
FULL_EFFORT = {"xla_backend_optimization_level": 3, "xla_gpu_disable_gpuasm_optimizations": False}


class Figures(NamedTuple):
    """Of one program. Without episodes, a step and an episode are a generation."""

    launches: float  # in a step
    reads: int  # in an episode
    is_fused: bool  # whether a kernel plays all the steps
    temporary: int
    memory: int  # with the inputs and outputs
    may_loop_more: bool = False


class Kernel(NamedTuple):
    registers: int
    spills: int  # in bytes
    seconds: float


class Measured(NamedTuple):
    ours: Figures
    estimate: float
    kernel: Kernel | None
    peer: Figures | None


class Row(NamedTuple):
    title: str
    ours: Callable  # returns a strategy and a problem
    peer: Callable | None  # given those, returns a program of generations, and its arguments
    targets: tuple[Callable, ...] = ()
    has_kernel: bool = True
    explains: bool = False  # whether `explain` compiles for itself, which takes as long again


def one_kernel(row):
    if not row.ours.is_fused or row.kernel is None:
        yield "the steps are not one kernel"
    elif row.kernel.spills:
        yield f"the kernel spills {row.kernel.spills} bytes"


def few_launches(row):
    if row.ours.launches > 7:
        yield f"{row.ours.launches:g} launches a step, not 7 at most"
    if row.ours.reads > 10:
        yield f"{row.ours.reads} host reads an episode, not 10 at most"


def as_few_as_the_peer(row):
    if row.ours.launches > row.peer.launches:
        yield f"{row.ours.launches:g} launches a step, and the peer has {row.peer.launches:g}"


def misses(targets, row):
    """Return what keeps a row from its own targets, and from those that all rows have."""
    found = [miss for target in targets for miss in target(row)]
    if not 1 <= (ratio := row.estimate / row.ours.memory) <= 1.5:
        found.append(f"our estimate is {ratio:.2f} times the compiler's memory, not 1 to 1.5")
    if row.kernel and row.kernel.seconds >= 10:
        found.append(f"the kernel compiles in {row.kernel.seconds:.1f} s, not under 10")
    return found


def control(env, network=None, members=MEMBERS, episodes=1):
    env, network = el.maze() if env == "maze" else env, network or el.MLP(hidden_sizes=(16,))
    # Ranks would need a sort, which adds nothing to a step, and much to the compilation.
    strategy = el.OpenES(pop_size=members, shaping=el.operators.standardized)
    return strategy, el.GymnaxProblem(env, network, episodes=episodes)


def of_recipe(name):
    recipe = el.experiments.get(name)
    return recipe.strategy, recipe.problem


def sphere(strategy, dim, **settings):
    x0 = np.zeros(dim, np.float32)
    return strategy, el.FunctionProblem(el.functions.sphere, x0, direction="minimize", **settings)


def regression():
    x, y = np.ones((128, 784), np.float32), np.ones((128, 10), np.float32)
    problem = el.SupervisedProblem(el.MLP(hidden_sizes=(1280,)), x, y, loss="mse")
    return el.LowRankES(pop_size=4096), problem


def evosax_generations(name, members, solution, loss):
    """Return ten generations of one of evosax's algorithms, on `loss(key, population)`."""
    from evosax import algorithms

    es = getattr(algorithms, name)(members, solution)

    def generation(state, key):
        ask_key, loss_key, tell_key = jax.random.split(key, 3)
        population, state = es.ask(ask_key, state, es.default_params)
        losses = loss(loss_key, population)
        return es.tell(tell_key, population, losses, state, es.default_params)[0], losses.mean()

    def run(state, key):
        return jax.lax.scan(generation, state, jax.random.split(key, 10))

    key = jax.random.key(0)
    return run, jax.eval_shape(lambda: es.init(key, solution, es.default_params)), key


def scorings(fitness, init, members):
    """Return ten scorings of one population, and their arguments."""

    def run(population, key):
        return jax.lax.map(lambda key: fitness(key, population), jax.random.split(key, 10))

    key = jax.random.key(0)
    return run, jax.eval_shape(lambda: jax.vmap(init)(jax.random.split(key, members))), key


def evosax_control(env, strategy, problem):
    from evosax.problems import MLP
    from networks import PlainCNN
    from workloads import evosax_fitness

    def act(x, key):
        return 2 * jnp.tanh(x) if env == "Pendulum-v1" else jnp.argmax(x)

    network = problem.network
    if isinstance(network, el.CNN):
        policy = PlainCNN(network)
    else:
        policy = MLP(layer_sizes=(*network.hidden_sizes, network.out_features), output_fn=act)
    peer, fitness = evosax_fitness(env, policy, problem.episodes)
    return scorings(fitness, peer.sample, strategy.pop_size)


def plain_scan(strategy, problem):
    """For what evosax's problem does not take: a scan to the time limit, which never resets."""
    env, settings, network = problem.env, problem.env_params, problem.network
    has_memory = hasattr(network, "initialize_carry")

    def episode(key, params):
        def step(carry, key):
            memory, observation, state, total, is_running = carry
            if has_memory:
                memory, output = network.apply(params, memory, observation)
            else:
                output = network.apply(params, observation)
            action = jnp.tanh(output) if env.action_space(settings).shape else jnp.argmax(output)
            observation, state, reward, done, _ = env.step_env(key, state, action, settings)
            return (memory, observation, state, total + reward * is_running, is_running & ~done), ()

        memory = network.initialize_carry(key, ()) if has_memory else ()
        first = memory, *env.reset_env(key, settings), 0.0, True
        return jax.lax.scan(step, first, jax.random.split(key, problem.max_steps))[0][3]

    return scorings(jax.vmap(episode, (None, 0)), problem.init, strategy.pop_size)


def evosax_strategy(name, strategy, problem):
    def loss(key, population):
        return problem.score_batch(key, population, problem.init_stats()).value

    return evosax_generations(name, strategy.pop_size, zeros(problem.init), loss)


def zeros(init):
    shapes = jax.eval_shape(init, jax.random.key(0))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def gymnax_row(title, env, target, **settings):
    return Row(title, partial(control, env, **settings), partial(evosax_control, env), (target,))


ROWS = {
    "cartpole": gymnax_row("CartPole", "CartPole-v1", one_kernel),
    "pendulum": gymnax_row("Pendulum", "Pendulum-v1", one_kernel),
    "acrobot": gymnax_row("Acrobot", "Acrobot-v1", one_kernel),
    "mountain-car": gymnax_row("MountainCar", "MountainCar-v0", one_kernel),
    "cartpole-xla": gymnax_row("CartPole, XLA path", "CartPole-v1", few_launches)._replace(
        has_kernel=False
    ),
    "maze": Row("Maze", partial(control, "maze"), plain_scan),
    "gru": Row(
        "CartPole, GRU",
        partial(control, "CartPole-v1", el.GRU(hidden_sizes=(16,))),
        plain_scan,
        (as_few_as_the_peer,),
    ),
    "breakout": gymnax_row(
        "Breakout",
        "Breakout-MinAtar",
        as_few_as_the_peer,
        network=el.CNN(channels=(4,), pool_size=1),
        members=4096,
    ),
    "episodes": Row(
        "CartPole, 16 episodes",
        partial(control, "CartPole-v1", el.MLP(hidden_sizes=(512, 512)), 4096, 16),
        partial(evosax_control, "CartPole-v1"),
        explains=True,
    ),
    "ant": Row("Brax's ant", partial(of_recipe, "ant"), None),
    "humanoid": Row("Brax's humanoid", partial(of_recipe, "humanoid"), None),
    "openes": Row(
        "OpenES",
        partial(sphere, el.OpenES(pop_size=4096), 100_000),
        partial(evosax_strategy, "Open_ES"),
    ),
    "cmaes": Row(
        "CMA-ES",
        partial(sphere, el.CMAES(pop_size=1024), 1000),
        partial(evosax_strategy, "CMA_ES"),
    ),
    "low-rank": Row("LowRankES", regression, None),
    "map-elites": Row(
        "MAP-Elites",
        partial(sphere, el.MAPElites(pop_size=4096), 1000, behavior=lambda x: x[:2]),
        None,
    ),
}


def figures(compiled, length, depth):
    """Read a program whose loop over generations lies `depth` loops deep."""
    counts = hlo.Program(compiled.as_text(), length).generation(depth)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    is_fused = bool(counts.kernels) and not counts.steps
    launches = counts.launches
    if length is not None:
        # Chunks of members take their steps in turn, and each step of each chunk launches anew.
        turns = max(round(counts.steps / length), 1)
        launches = (
            counts.in_steps * turns / counts.steps if counts.steps else counts.kernels / length
        )
    temporary = memory.temp_size_in_bytes
    return Figures(
        launches, counts.reads, is_fused, temporary, temporary + held, counts.guesses > 0
    )


@contextlib.contextmanager
def as_on(device):
    """Leave arrays on the host, since a device that only compiles can hold none."""
    memory = MEMORY * 3 // 4  # JAX takes this share of a GPU.
    with (
        mock.patch.object(placement, "replicate", lambda tree, mesh: tree),
        mock.patch.object(devices, "device_memory", lambda: memory),
    ):
        yield


def block(strategy, problem, device):
    """Return the arguments with which `evolve`, by default, compiles `run_block`."""
    bound = bind_for(strategy, problem, [device])
    # A device that only compiles cannot run the kernel's trial, so that is taken as passed.
    may_fuse = kernel_trial.fits(bound.traced, [device])
    bound = bound.replace(traced=bound.traced.replace(may_fuse=may_fuse))
    return diagnostics.block_arguments(strategy, bound)


def compiled(fn, args, device):
    own = programs.Programs(placement.make_mesh([device]))
    leaves, treedef = jax.tree.flatten(args)
    return own._find(fn, treedef, programs.types(leaves)).executable.result()


def estimate(strategy, problem, device, known=None):
    """Ask `explain`. It would compile the same block again, unless its memory is `known`."""
    shortcuts = {"compiled_bytes": lambda *_: known, "_scoring": lambda *_: ()}
    with mock.patch.multiple(diagnostics, **shortcuts) if known else contextlib.nullcontext():
        text = el.explain(strategy, problem, devices=[device])
    size, unit = re.search(r"^memory +about (\S+) (\w)", text, re.MULTILINE).groups()
    return float(size) * 1024 ** "BKMGT".index(unit)


@contextlib.contextmanager
def native_output():
    """Collect what compilers print, in a list that is filled at the end."""
    text, saved = [], {stream: os.dup(stream) for stream in (1, 2)}
    with tempfile.TemporaryFile("w+") as file:
        try:
            for stream in saved:
                os.dup2(file.fileno(), stream)
            yield text
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
            file.seek(0)
            text.append(file.read())


def read_ptxas(report, seconds):
    registers = re.findall(r"Used (\d+) registers", report)
    spills = re.findall(r"(\d+) bytes spill stores", report)
    if not (registers and spills):
        raise ValueError(f"ptxas has not reported on the kernel. The compilers said: {report!r}")
    return Kernel(max(map(int, registers)), max(map(int, spills)), seconds)


def kernel_alone(setup, carry, device):
    """Lower and compile the rollout of a generation by itself, if that is a kernel."""
    generation = jax.make_jaxpr(lambda x, y: run_generation(x, y))
    eqn = next(filter(is_rollout, replay.equations(generation(setup, carry).jaxpr)))
    there = jax.sharding.SingleDeviceSharding(device)
    args = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype, sharding=there) for x in eqn.invars]
    began = sum(os.times()[:4])  # CPU time, ptxas's included
    lowered = jax.jit(partial(internals.bind, eqn)).lower(*args)
    if "mosaic_gpu" not in lowered.as_text():
        return None
    with native_output() as report:
        lowered.compile(FULL_EFFORT)
    return read_ptxas(*report, sum(os.times()[:4]) - began)


def without_kernel():
    return mock.patch.object(kernel, "device_obstacle", lambda _: "it is switched off")


def measure(row, device):
    strategy, problem = row.ours()
    length, fused, peer = getattr(problem, "max_steps", None), None, None
    programs._cache.clear()  # Neither cache knows whether the kernel is switched off.
    jax.clear_caches()
    with as_on(device), contextlib.nullcontext() if row.has_kernel else without_kernel():
        args = block(strategy, problem, device)
        if args[0].problem.facts.has_rollout:
            fused = kernel_alone(*args[:2], device)
        with native_output():
            ours = figures(compiled(compiled_driver.run_block, args, device), length, depth=2)
            estimated = estimate(strategy, problem, device, None if row.explains else ours.memory)
    if row.peer is not None:
        run, *args = row.peer(strategy, problem)
        with native_output():
            peer = figures(compiled(run, args, device), length, depth=1)
    return Measured(ours, estimated, fused, peer)


HEADER = [
    "compiled, not timed",
    "launches a step",
    "host reads an episode",
    "temporary MiB",
    "all MiB",
    "our estimate",
    "registers",
    "spills",
    "kernel compiles in",
]


def cells(row):
    def beside_the_peer(name, unit=1):
        def text(figures):
            x, is_open = getattr(figures, name) / unit, figures.may_loop_more and unit == 1
            return f"{round(x, 1 if x < 100 else 0):,g}" + "+" * is_open

        ours, *peer = map(text, filter(None, (row.ours, row.peer)))
        ours = "1 in all" if name == "launches" and row.ours.is_fused else ours
        return " ".join([ours, *(f"({x})" for x in peer)])

    counts = beside_the_peer("launches"), beside_the_peer("reads")
    memory = (f"{x / 2**20:,.0f}" for x in (row.ours.memory, row.estimate))
    fused = [*row.kernel[:2], f"{row.kernel.seconds:.1f} s"] if row.kernel else [""] * 3
    return [*counts, beside_the_peer("temporary", 2**20), *memory, *fused]


def report(names, measure):
    """Print the table and the targets that are missed, and return the exit status."""

    def line(cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    line(HEADER)
    line(["---"] * len(HEADER))
    missed = []
    for row in map(ROWS.get, names):
        measured = measure(row)
        line([row.title, *cells(measured)])
        missed += [f"MISSED {row.title}: {miss}" for miss in misses(row.targets, measured)]
    print("\nIn brackets: evosax, or a plain scan for the maze and the GRU.")
    print("\n".join(missed) or "Every target of these rows is met.")
    return int(bool(missed))


def main(names):
    known = [*ROWS, *gpu_language.MODELS]
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"There is no row {unknown[0]!r}. Choose from: {' '.join(known)}")
    os.environ |= {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
    os.environ["XLA_FLAGS"] = f"{QUICK} {os.environ.get('XLA_FLAGS', '')}"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # It would hide the compile time.
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    print(f"For an H100, by jax {jax.__version__}\n")
    names, device, status = names or known, topology.devices[0], 0
    if rows := [name for name in names if name in ROWS]:
        status = report(rows, partial(measure, device=device))
    if models := [name for name in names if name not in ROWS]:
        with as_on(device):
            status |= gpu_language.report(models, partial(compiled, device=device), device)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
