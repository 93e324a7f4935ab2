"""Running on a `HostProblem`: the compiled halves of a generation, with Python in between.

The function runs in the caller's thread, outside any compiled program, so it may use JAX itself,
and debuggers and Ctrl-C reach it.
"""

import contextlib
from typing import Any

import jax
import numpy as np
from jax import Array

from evojax_lab.accel.distributed import Hosts
from evojax_lab.core import devices
from evojax_lab.core.problem import Evaluation
from evojax_lab.core.random import Stream
from evojax_lab.core.strategy import Scores, State
from evojax_lab.engine import block, winner
from evojax_lab.engine.proposal import Proposal
from evojax_lab.engine.result import Result
from evojax_lab.engine.run import Run
from evojax_lab.engine.task import Task
from evojax_lab.problems.host import HostProblem, seed_of

_HOST_COPIES = 3  # on the device, on the host, and in the calls


class HostRun(Run):
    """A run whose blocks are single generations."""

    _problem: HostProblem
    is_dear = True

    def finish(self, stop_reason: str) -> list[Result]:
        # After Ctrl-C the user is waiting, and a pool's workers may have died of it.
        is_cut_short = stop_reason == "interrupted"
        return self.so_far(stop_reason) if is_cut_short else super().finish(stop_reason)

    def _compile(self, given: Any) -> None:
        """Its halves compile as they are first called."""

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        # Values stay float64, whatever the genomes are: float32 cannot rank 1000 + 1e-5.
        return jax.enable_x64(True)

    def _state(self) -> State:
        return jax.tree.map(_narrowed, self._carry.state)

    def _block(self, carry: block.Carry, stop: int) -> tuple[block.Carry, block.Log]:
        proposal, genomes, key_data = self._call(_propose, self._setup, carry)
        seed = seed_of(np.asarray(key_data))
        scores = score(self._problem, self.task, seed, genomes, self._hosts)
        carry, log = self._call(_absorb, self._setup, carry, proposal, scores)
        if (self.generation + 1) % self._options.validate_every == 0:
            carry = self._validated(carry, Stream.VALIDATION)
        return carry, log

    def _validated(self, carry: block.Carry, stream: Stream) -> block.Carry:
        field, key_data = self._call(_field, self._setup, carry, np.int32(stream))
        # Calls can be dear, so empty places and twins get none.
        is_taken = np.isfinite(np.asarray(field.fitness))
        taken = np.asarray(field.genome)[is_taken]
        as_bytes = taken.view(f"V{taken[0].nbytes}").ravel()  # Row by row, `unique` takes minutes.
        _, first, twin = np.unique(as_bytes, return_index=True, return_inverse=True)
        values = np.full((len(key_data), len(is_taken), *self.task.value_shape), np.nan)
        values[:, is_taken] = repeat(self._problem, key_data, taken[first], self._hosts)[:, twin]
        return carry._replace(contest=self._call(_judge, self.task, carry.contest, field, values))


def score(problem: HostProblem, task: Task, seed: int, genomes: Any, hosts: Hosts) -> Scores:
    """Return the float64 scores of `genomes` `[pop, dim]`, which lie inside the bounds."""
    values, behavior, _ = _evaluate(problem, [seed], genomes, hosts)
    fitness = task.flip(values)
    fitness[~np.isfinite(fitness).reshape(len(fitness), -1).all(axis=1)] = -np.inf
    return Scores(fitness, behavior)


def repeat(problem: HostProblem, key_data: Any, genomes: Any, hosts: Hosts) -> np.ndarray:
    """Return the values `[keys, n]` of `n` genomes that lie inside the bounds."""
    seeds = [seed_of(data) for data in np.asarray(key_data)]
    values = np.asarray(_evaluate(problem, seeds, genomes, hosts).value)
    return values.reshape(len(seeds), len(genomes), *values.shape[1:])


def _narrowed(leaf: Array) -> Any:
    """Return a leaf of the state, such as a stored fitness, in a dtype of the caller's JAX."""
    if leaf.dtype not in (np.float64, np.int64):
        return leaf
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype)
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return leaf if dtype == leaf.dtype else np.asarray(leaf).clip(info.min, info.max).astype(dtype)


def _evaluate(problem: HostProblem, seeds: list[int], genomes: Any, hosts: Hosts) -> Evaluation:
    """Score each genome on each seed. Processes that share a run divide the calls."""
    members = problem._members(genomes)
    jobs = [(member, seed) for seed in seeds for member in members]
    own = [jobs[i] for i in np.array_split(range(len(jobs)), hosts.count)[hosts.index]]
    parts = hosts.gather(lambda: problem._score_jobs(own) if own else None)
    return jax.tree.map(lambda *xs: np.concatenate(xs), *filter(None, parts))


def _propose(setup: block.Setup, carry: block.Carry) -> tuple[Proposal, Array, Array]:
    proposal, key = block.propose(setup, carry), setup.key(Stream.SEARCH, carry.generation)
    genomes = proposal.genomes(setup.strategy).astype(setup.task.layout.dtype)
    devices.require_memory(
        f"Handing {len(genomes)} whole members to a HostProblem",
        _HOST_COPIES * devices.size_in_bytes(genomes),
        "Lower pop_size, or write the objective in JAX.",
    )
    return proposal, setup.task.inside(genomes), jax.random.key_data(key)


def _absorb(
    setup: block.Setup, carry: block.Carry, proposal: Proposal, scores: Scores
) -> tuple[block.Carry, block.Log]:
    carry, entry = block.absorb(setup, carry, proposal, scores, carry.stats)
    return carry, jax.tree.map(lambda x: x[None], entry)


def _field(setup: block.Setup, carry: block.Carry, stream: Array) -> tuple[Any, Array]:
    field, keys = block.challengers(setup, carry, stream)
    return field, jax.random.key_data(keys)


def _judge(task: Task, contest: winner.Contest, field: Any, values: Array) -> winner.Contest:
    return winner.judge(contest, field, task.flip(values))
