"""Everything that reads the runs of earlier releases, and turns them into today's record.

An old run goes on under today's rules. It keeps only the settings that fix the shapes of its
state, which are listed at `strategies_as_they_began` and `problem_as_it_began`.

Checkpoints up to version 4 are Orbax folders. Version 1 of an `Optimizer`'s file holds the run as a
checkpoint of version 4 does.
"""

import contextlib
import copy
import itertools
import json
import math
import os
import pathlib
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evojax_lab.core.node import Node
from evojax_lab.core.problem import Problem
from evojax_lab.core.process import logging_untouched
from evojax_lab.core.space import MANY_PARAMETERS
from evojax_lab.core.strategy import Strategy
from evojax_lab.core.types import PyTree
from evojax_lab.io.named_arrays import Arrays, to_arrays
from evojax_lab.policy.policy import Policy, policy_of

Info = dict[str, Any]

LAST_ORBAX_VERSION = 4

_FOLDER = re.compile(r"evojax_generation_(0|[1-9][0-9]*)(\.evojax-new)?")
_ORBAX_ITEMS = "arrays", "manifest"
_ORBAX_MARKS = "_CHECKPOINT_METADATA", "commit_success.txt"
_MEMORY = "scorer."
_PER_PARAMETER = ".scale", ".limits.floor", ".limits.cap"
_RENAMED = {
    "carry.contest.": "carry.validation.",
    "carry.watch.": "carry.stagnation.",
    "carry.latest.": "carry.last_population.",
    "carry.validation.retest[0]": "carry.validation.retest.fitness",
    "carry.validation.retest[1]": "carry.validation.retest.failures",
    "carry.validation.retest[2]": "carry.validation.retest.violation",
}


# Checkpoints


def checkpoint_folders(directory: pathlib.Path) -> list[tuple[int, pathlib.Path]]:
    """Return the folders that hold a checkpoint, or what is left of one, with their steps."""
    found = []
    for folder in sorted(directory.glob("evojax_generation_*")):
        match = _FOLDER.fullmatch(folder.name)
        if match is None or not folder.is_dir():
            continue
        has_item = any((folder / name).is_dir() for name in _ORBAX_ITEMS)
        if has_item or set(os.listdir(folder)) <= set(_ORBAX_MARKS):
            found.append((int(match[1]), folder))
    return found


def read_checkpoint(folder: pathlib.Path) -> tuple[int, Arrays, Arrays, Info]:
    """Return a folder's version, and its arrays, memory and info as today's file has them."""
    manifest, data = _read_with_orbax(folder)
    saved_checksum = manifest.pop("crc32")
    if zlib.crc32(data.data, zlib.crc32(json.dumps(manifest).encode())) != saved_checksum:
        raise ValueError("its checksum is wrong")
    arrays = {}
    memory = {}
    for name, dtype, shape in manifest["arrays"]:  # They lie end to end.
        own, data = np.split(data, [math.prod(shape) * jnp.dtype(dtype).itemsize])
        array = own.copy().view(jnp.dtype(dtype)).reshape(shape)
        if name.startswith(_MEMORY):
            memory[name.removeprefix(_MEMORY)] = array
        else:
            arrays[name] = array

    old = manifest["info"]
    began_under = old.get("defaults", 1)
    identity = _upgraded_identity(old["identity"], began_under)
    # Before `max_calls` came, a run validated as its arguments said.
    every, repeats = old.get("schedule") or (identity["validate_every"], identity["repeats"])
    arrays, info = _upgraded_record(arrays, old)
    info |= {
        "schedule": {"validate_every": int(every), "repeats": int(repeats)},
        "identity": identity,
        "trace": old.get("trace"),
        "host_code": None,
        "began_under": began_under,
    }
    return manifest["version"], arrays, memory, info


def fitted_arrays(arrays: Arrays, carry: PyTree, version: int) -> Arrays:
    """Return a file's arrays with what its version lacks of today's first `carry`."""
    arrays = _with_emitters(_with_unknown_constraints(arrays, carry))
    arrays = _with_surrogate_models(arrays, carry)
    if version > LAST_ORBAX_VERSION:
        return arrays
    fresh = to_arrays({"carry": carry})
    arrays = _with_optimizer_trees(arrays, fresh)
    for name, new in fresh.items():
        is_unit = name.startswith("carry.state") and name.endswith(".scale")
        if name not in arrays and version == 1:
            # The unit of sigma was always 1. The run keeps that, so that its noise does not jump.
            arrays[name] = np.ones_like(new) if is_unit else new
        elif name not in arrays and name.startswith("carry.last_population."):
            arrays[name] = new

    # From a large start, sigma's unit and limits were one number for all parameters.
    for name, old in arrays.items():
        shape = fresh.get(name.replace("proposal.state", "carry.state"), old).shape
        if name.endswith(_PER_PARAMETER) and old.ndim < len(shape):
            arrays[name] = np.broadcast_to(old[..., None], shape)
    return arrays


def upgraded_stages(stages: list[Info]) -> list[Info]:
    """Return a run's stages, each with how it ended. An older file tells that by the next one."""
    if not stages or "ending" in stages[0]:
        return stages
    upgraded = []
    for stage, following in itertools.pairwise([*stages, None]):
        assert stage is not None
        ending = ""
        if following is not None and not following.get("is_resized"):
            ending = "converged" if following.get("is_drawn", True) else "failed"
        counts = {name: stage[name] for name in ("pop_size", "evaluations", "generations")}
        upgraded.append(counts | {"ending": ending, "is_resized": stage.get("is_resized", False)})
    return upgraded


def began_with_other_sigma(
    version: int, *, dim: int, has_bounds: bool, starts_large: bool, starts_small: bool
) -> bool:
    """Whether the default sigma was another then, so that the first generation cannot be redone.

    It follows the bounds since version 2, a large start since version 5, and a small start and the
    dimension since version 6.
    """
    return (
        (has_bounds and version < 2)
        or (starts_large and version < 5)
        or ((starts_small or dim > MANY_PARAMETERS) and version < 6)
    )


def own_summary(version: int) -> Callable[[np.ndarray], str] | None:
    """Return how a version's identity described an array, if not as today's does."""
    return _rounded_summary if version == 1 else None


def strategies_as_they_began(strategies: Sequence[Strategy], version: int) -> list[Strategy]:
    """Return strategies whose states have the shapes that they had under that version.

    Up to version 2, CMA-ES had no pair of points for its step size. Up to version 3, an archive had
    no places for members that are being scored again.
    """
    if version >= LAST_ORBAX_VERSION:
        return list(strategies)
    from evojax_lab.strategies.cma_es import CMAES
    from evojax_lab.strategies.quality_diversity import QualityDiversity
    from evojax_lab.strategies.sep_cma_es import SepCMAES

    def convert(node: object) -> Any:
        if not isinstance(node, Node):
            return node
        changes: dict[str, Any] = {}
        if isinstance(node, CMAES | SepCMAES) and node.step_size == "auto" and version <= 2:
            changes["step_size"] = "cumulative"
        if isinstance(node, QualityDiversity):
            changes["rescore_fraction"] = 0.0
        for name, field in vars(node).items():
            parts, treedef = jax.tree.flatten(field, is_leaf=lambda x: isinstance(x, Node))
            converted = list(map(convert, parts))
            if any(new is not old for new, old in zip(converted, parts, strict=True)):
                changes[name] = jax.tree.unflatten(treedef, converted)
        return node.replace(**changes) if changes else node

    # The seeds of a sweep share one strategy, and its identity tells them so.
    by_id = {id(strategy): convert(strategy) for strategy in strategies}
    return [by_id[id(strategy)] for strategy in strategies]


def problem_as_it_began(problem: Problem, version: int) -> Problem:
    """Up to version 3, a network got a discrete observation as an integer, and not one-hot."""
    return _with_integer_input(problem) if version < LAST_ORBAX_VERSION else problem


# Solutions


def problem_for(problem: Problem, policy: Policy | None) -> Problem:
    """Return the problem for a solution's policy, which may have been evolved on such integers."""
    takes_raw_input = policy is not None and not policy._encoder
    return _with_integer_input(problem) if takes_raw_input else problem


# Optimizers


def upgraded_optimizer(trees: dict[str, Any], info: Info) -> tuple[dict[str, Any], Info]:
    """Return what version 1 of an `Optimizer`'s file holds, as today's has it."""
    arrays, run_info = _upgraded_record(trees["run"], info["run"])
    offered = trees["offered"]
    if len(offered["place"]):
        # The carry held the state after `ask`, and the proposal was kept only as these rows.
        for name in [name for name in arrays if name.startswith("carry.state")]:
            arrays[name.replace("carry.", "proposal.", 1)] = arrays[name]
        arrays["proposal.asked.population"] = offered["numbers"]
        arrays["proposal.asked.members.rows"] = offered["genome"]
        arrays["proposal.asked.noise"] = offered["noise"]
        arrays["proposal.asked.is_added"] = offered["is_added"]
    trees["run"] = arrays
    info["run"] = run_info
    info["strategy"] = _without_field(info["strategy"], "_is_flat")
    return trees, info


def _without_field(node: object, name: str) -> Any:
    if not isinstance(node, dict):
        return node
    return {key: _without_field(child, name) for key, child in node.items() if key != name}


# Helpers


def _upgraded_record(old_arrays: Arrays, old: Info) -> tuple[Arrays, Info]:
    """Return a run as `record.to_stored` gives it, but for its schedule."""
    arrays = {}
    for name, array in old_arrays.items():
        for old_name, new_name in _RENAMED.items():
            if name.startswith(old_name):
                name = new_name + name.removeprefix(old_name)
        arrays[name] = array

    generations = np.atleast_1d(arrays["carry.generation"])
    runs = np.arange(len(generations))
    is_dismissed = arrays.pop("dismissed", None)
    if is_dismissed is None:  # Only a sweep had these flags, and an axis of runs in its history.
        is_dismissed = np.zeros(1, bool)
        for name in old["columns"]:
            arrays[f"history[{name!r}]"] = arrays[f"history[{name!r}]"][:, None]
    evaluations = np.zeros(len(runs), np.int64)
    if generations.any():
        evaluations = arrays["history['evaluations']"][generations - 1, runs].astype(np.int64)
    arrays["runs['evaluations']"] = evaluations
    arrays["runs['calls']"] = np.array(old.get("calls", evaluations), np.int64, ndmin=1)
    arrays["runs['is_dismissed']"] = is_dismissed

    stages = [dict(stage) for stage in old.get("stages", ())]
    for stage in stages:
        stage.setdefault("generations", stage["evaluations"] // stage["pop_size"])
    # Before the curves came, a column of either name was a strategy's metric.
    curves = old.get("curves", [name for name in ("value", "steps") if name not in old["columns"]])
    info = {
        "columns": old["columns"],
        "curves": curves,
        "stages": stages,
        "num_constraints": old.get("constraints", 0),
        "doubts": {},
        "closing": None,
    }
    return arrays, info


def _upgraded_identity(old: dict[str, str], began_under: int) -> dict[str, str]:
    """Rename lines, and drop those that tell only which defaults a release had."""
    identity = {}
    for name, text in old.items():
        owner, _, field = name.rpartition(".")
        is_old_default = (field == "is_default" and began_under == 1) or (
            (old.get(owner), field, text) == ("LowRankES", "optimizer", "adam") and began_under < 4
        )
        if not is_old_default:
            identity[re.sub(r"^problem\.search_options\[(\w+)\]", r"problem.\1", name)] = text
    return identity


def _with_unknown_constraints(arrays: Arrays, carry: Any) -> Arrays:
    """A file may hold only the violation of its winner. The run then measures the constraints."""
    if carry.validation.incumbent.constraints is None:
        return arrays
    fresh = to_arrays({"carry.validation": carry.validation})
    names = [name for name in fresh if name.endswith(".constraints")]
    return {name: np.full_like(fresh[name], np.nan) for name in names} | arrays


def _with_surrogate_models(arrays: Arrays, carry: Any) -> Arrays:
    """A file may lack the last model of a `SurrogateCMAES`. Its next generation fits a new one."""
    states = [x.removesuffix(".has_optimum") for x in arrays if x.endswith(".has_optimum")]
    if not states:
        return arrays
    models = tuple(f"{state}.model." for state in states)
    fresh = to_arrays({"carry.state": carry.state})
    return {name: x for name, x in fresh.items() if name.startswith(models)} | arrays


def _with_emitters(arrays: Arrays) -> Arrays:
    """Move what `MAPElites` and `CMAMAE` kept beside their cells into the state of an emitter."""
    arrays = dict(arrays)
    states = [x.removesuffix(".cells.filled") for x in arrays if x.endswith(".cells.filled")]
    for state in states:
        search = f"{state}.search"
        emitter = f"{search}.emitters[0]"
        if search in arrays:  # `MAPElites` had its sigma there.
            moves = {search: f"{emitter}.sigma", f"{state}.scale": f"{emitter}.scale"}
        elif f"{search}.is_spent" in arrays:
            moves = {f"{search}.threshold": f"{state}.threshold"}
            for old, new in ("emitters", "states"), ("fresh", "origin"):
                names = [x for x in arrays if x.startswith(f"{search}.{old}.")]
                moves |= {x: x.replace(f"{search}.{old}", f"{emitter}.{new}", 1) for x in names}
            samples = arrays.pop(f"{search}.samples")  # [..., emitters, members, dim]
            *runs, _, _, dim = samples.shape
            arrays[f"{search}.asked[0]"] = samples.reshape(*runs, -1, dim)
            arrays[f"{emitter}.waits"] = (~arrays.pop(f"{search}.is_spent")).astype(np.int32)
        else:
            continue
        arrays[f"{emitter}.key"] = arrays[f"{state}.key"]
        arrays |= {new: arrays.pop(old) for old, new in moves.items() if old in arrays}
    return arrays


def _with_optimizer_trees(arrays: Arrays, fresh: Arrays) -> Arrays:
    """Split the moments of an optimiser that got one flat vector into the leaves of the params."""
    arrays = dict(arrays)
    for name in [x for x in arrays if ".optimizer_state" in x and x not in fresh]:
        flat = arrays[name]
        leaves = [x for x in fresh if x.startswith((f"{name}[", f"{name}."))]
        if not leaves or not flat.ndim:
            continue
        sizes = [fresh[x].size * flat.shape[-1] // flat.size for x in leaves]
        if sum(sizes) == flat.shape[-1]:
            parts = np.split(flat, np.cumsum(sizes)[:-1], axis=-1)
            arrays |= {x: y.reshape(fresh[x].shape) for x, y in zip(leaves, parts, strict=True)}
    # Params that are one matrix have the same name as their vector had.
    for name in [x for x in arrays if ".optimizer_state" in x and x in fresh]:
        if arrays[name].size == fresh[name].size:
            arrays[name] = arrays[name].reshape(fresh[name].shape)
    return arrays


def _with_integer_input(problem: Problem) -> Problem:
    """Return a problem whose network gets a lone discrete observation as it is."""
    policy = policy_of(problem)
    if policy is None or policy._encoder is None:
        return problem
    part = policy._encoder.parts[0]
    if part.path:
        return problem
    raw = policy._replace(_encoder=None, input_shape=part.shape, input_dtype=part.dtype)
    problem = copy.copy(problem)
    for name in "policy", "_policy":
        if isinstance(vars(problem).get(name), type(policy)):
            vars(problem)[name] = raw
    return problem


def _rounded_summary(x: np.ndarray) -> str:
    """Describe an array as version 1 did: rounded, and by a sample of a large one."""
    if not np.can_cast(x.dtype, float):
        return f"{x.dtype.name} of shape {x.shape}"
    if x.size <= 5:
        text = ", ".join(f"{float(number):.6g}" for number in x.flat)
        return f"[{text}]" if x.ndim else text
    sample = x.flat[:: x.size // 2**16 + 1].astype(float)
    weights = np.cos(np.arange(len(sample), dtype=float) ** 2)
    total = weights @ np.where(np.isfinite(sample), sample, 0)
    return f"of shape {x.shape} and checksum {total:.4g}"


def _read_with_orbax(folder: pathlib.Path) -> tuple[Info, np.ndarray]:
    """Return a folder's manifest and its bytes."""
    with logging_untouched(), _plainly_named(folder) as path:
        import orbax.checkpoint as ocp  # It is slow to import, and nothing else needs it.

        # Only the first process reads, so Orbax must not wait for the others.
        alone = ocp.options.MultiprocessingOptions(active_processes={0})
        registry = ocp.handlers.create_default_handler_registry(
            manifest=ocp.JsonCheckpointHandler(multiprocessing_options=alone),
            arrays=ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        )
        handler = ocp.CompositeCheckpointHandler(
            composite_options=ocp.CompositeOptions(multiprocessing_options=alone),
            handler_registry=registry,
        )
        items = ocp.args.Composite(manifest=ocp.args.JsonRestore(), arrays=ocp.args.PyTreeRestore())
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            restored = checkpointer.restore(path, args=items)
    return restored["manifest"], np.asarray(restored["arrays"]["bytes"])


@contextlib.contextmanager
def _plainly_named(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """Yield a path to a folder, through a link if Orbax might take it for a pattern or a URL."""

    def is_plain(path: pathlib.Path) -> bool:
        return all(
            re.fullmatch(r"[\w.-]+", part, re.ASCII) and ".orbax-checkpoint-tmp" not in part
            for part in path.parts[1:]
        )

    folder = folder.absolute()
    if is_plain(folder):
        yield folder
        return
    scratch = pathlib.Path(tempfile.gettempdir())
    if not is_plain(scratch) and os.access("/tmp", os.W_OK):
        scratch = pathlib.Path("/tmp")
    with tempfile.TemporaryDirectory(dir=scratch) as holder:
        link = pathlib.Path(holder, "run")
        with contextlib.suppress(OSError):  # Windows may allow no links.
            link.symlink_to(folder.parent, target_is_directory=True)
            folder = link / folder.name
        yield folder
