"""From a user's arguments to those of the compiled programs."""

import math

import jax
import numpy as np

from evojax_lab.accel import placement
from evojax_lab.core import checks
from evojax_lab.core.genome import encoding_of
from evojax_lab.core.problem import Problem, Stats
from evojax_lab.core.random import stream_keys
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine import block
from evojax_lab.engine.given import given_members
from evojax_lab.engine.options import Options
from evojax_lab.engine.task import Task

_SMALL_POPULATION = 32  # stands in for a size that follows from the dimension


def task_and_start(
    strategy: Strategy, problem: Problem, options: Options, is_sweep: bool = False
) -> tuple[Task, tuple[np.ndarray | None, Stats]]:
    """Return the task, and the genomes and stats that `init` gives."""
    # The runs of a sweep exchange nothing, so no work is too light to share.
    members = math.inf if is_sweep else getattr(strategy, "pop_size", None) or _SMALL_POPULATION
    task = Task.of(problem, options.devices, members)
    name, wanted = type(strategy).__name__, strategy.traits().encoding
    if (found := encoding_of(task.layout.treedef)) and not wanted:
        raise ValueError(f"{name} would add noise to {found.name}. {found.fix}")
    if wanted and not found:
        raise ValueError(f"{name} evolves {wanted.name}, and these params are not. {wanted.fix}")
    return task, (None, None) if options.init is None else given_members(task, options.init, "init")


def setup(strategy: Strategy, task: Task, seed: int, options: Options) -> block.Setup:
    on_host = block.Setup(
        strategy=strategy,
        task=task,
        keys=stream_keys(seed),
        target=_as_fitness(options.target, task.signs),
        validate_every=np.int32(options.validate_every),
        repeats=options.repeats,
        has_restarts=options.restarts is not None,
    )
    return placement.replicate(on_host, task.mesh)


def _as_fitness(target: float | None, signs: tuple[int, ...]) -> np.ndarray:
    """Round a target up to the device's precision, so that reaching it there means reaching it."""
    if target is not None and len(signs) > 1:
        raise ValueError(
            f"A target is for one objective, but the problem has {len(signs)}. Give generations, "
            "max_evaluations or max_seconds, or stop from a callback."
        )
    dtype = jax.dtypes.canonicalize_dtype(float)
    exact = math.inf if target is None else signs[0] * checks.real("target", target)
    with np.errstate(over="ignore"):
        near = np.array(exact, dtype)
    return np.asarray(np.nextafter(near, dtype.type(np.inf))) if float(near) < exact else near
