"""Plays episodes in a vector environment, a wave at a time: one in each sub-environment.

A wave starts with a reset of them all, and lasts until its longest episode is over. A
sub-environment whose episode is over may have to step on, but nothing that it then gives is scored.
"""

import functools
import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from evojax_lab.problems.envs.gymnasium import worker
from evojax_lab.problems.envs.gymnasium.batch import Batch, info_row, row
from evojax_lab.problems.envs.gymnasium.worker import Episode, Job, LiveEpisode, Outcome, Simulator

# Runs in several threads may have been given the same vector environment.
IN_USE = threading.RLock()
_MAX_DISCARDED_STEPS = 100


def play(job: Job) -> list[Outcome]:
    """Play a job's episodes, as `worker.play` does in single environments."""
    width = job.policy.width
    outcomes = []
    with worker.opened(job) as simulator, simulator.environment() as batch:
        for start in range(0, len(job.episodes), width):
            outcomes += _wave(job, simulator, batch, job.episodes[start : start + width])
    return outcomes


def takes(simulator: Simulator, name: str) -> bool:
    """Whether any of the user's functions has an argument of this name."""
    for fn in simulator.behavior, simulator.reward_shaping, simulator.metrics:
        try:
            if name in inspect.signature(fn).parameters:  # type: ignore[arg-type]
                return True
        except (TypeError, ValueError):  # None, or a function in C
            continue
    return False


class _Slot:
    """Stands for one sub-environment to its `LiveEpisode`, and hands over what the batch gave."""

    def __init__(self, observation: Any, info: dict[str, Any]) -> None:
        self.given: tuple[Any, ...] = observation, info

    def reset(self, seed: int) -> tuple[Any, ...]:
        return self.given

    def step(self, action: Any) -> tuple[Any, ...]:
        return self.given


class _Inputs:
    """What the policy sees. Idle rows are kept up too, so that their actions obey their masks."""

    def __init__(self, policy: worker.ExportedPolicy, mask_in_info: bool) -> None:
        self.columns = [np.zeros((policy.width, *shape), kind) for _, shape, kind in policy.inputs]
        self._paths = [path for path, *_ in policy.inputs]
        self._mask_in_info = mask_in_info

    def update(self, slots: np.ndarray, observations: Any, infos: Any) -> None:
        seen = {"observation": observations} if self._mask_in_info else observations
        for column, path in zip(self.columns, self._paths, strict=True):
            if self._mask_in_info and path[0] == "action_mask":
                for i, slot in enumerate(slots):
                    info = info_row(infos, i)
                    if "action_mask" in info:  # A partial reset has none for the other rows.
                        column[slot] = functools.reduce(operator.getitem, path, info)
                continue
            part = np.asarray(functools.reduce(operator.getitem, path, seen))
            column[slots] = part.reshape(len(slots), *column.shape[1:])
            if column.dtype.kind != "f":
                worker.require_whole(part, column[slots])


def _use_up_second_resets(batch: Batch, discard_first_step: Callable[[], np.ndarray]) -> None:
    """Throw first steps away until no sub-environment can remember an ending.

    `discard_first_step` resets all, takes a step, and returns whose episodes that has ended.
    """
    ended_before = np.zeros(batch.size, bool)
    for _ in range(_MAX_DISCARDED_STEPS):
        ended = discard_first_step()
        if (ended & ended_before).any():  # Had it remembered, this step would have been a reset.
            batch.may_reset_twice = False
        if not ended.any() or not batch.may_reset_twice:
            return
        ended_before = ended
    raise ValueError(
        f"{batch.vector} remembers through reset() that an episode has ended, and some of its "
        "episodes last one step, so they cannot all be started at once. Have reset() clear that."
    )


def _wave(job: Job, simulator: Simulator, batch: Batch, episodes: list[Episode]) -> list[Outcome]:
    # Spare sub-environments repeat the episodes of others, and are not scored.
    padded = [episodes[i % len(episodes)] for i in range(batch.size)]
    weights = jax.device_put([x[[episode.member for episode in padded]] for x in job.weights])
    state = worker.compiled(job.policy.begin)(np.stack([x.key for x in padded]))
    act = worker.compiled(job.policy.act)
    action_format = worker.ActionFormat(batch.action_space)
    with_info = simulator.mask_in_info or takes(simulator, "info")
    inputs = _Inputs(job.policy, simulator.mask_in_info)
    seeds = [x.seed for x in padded]
    every_slot = np.arange(batch.size)

    def discard_first_step() -> np.ndarray:
        inputs.update(every_slot, *batch.start(seeds))
        outputs = act(*weights, *state, *inputs.columns)
        actions = action_format.for_all_episodes(outputs[len(state) :])
        return np.array(batch.advance(actions, every_slot.tolist()).ended)

    if batch.may_reset_twice:
        _use_up_second_resets(batch, discard_first_step)
    observations, infos = batch.start(seeds)
    inputs.update(every_slot, observations, infos)
    running = {}
    for slot, episode in enumerate(episodes):
        env = _Slot(row(observations, slot), info_row(infos, slot) if with_info else {})
        running[slot] = LiveEpisode(simulator, env, episode, job.is_search)

    outcomes = {}
    while running:
        outputs = act(*weights, *state, *inputs.columns)
        actions = action_format.for_all_episodes(outputs[len(state) :])
        state = outputs[: len(state)]
        step = batch.advance(actions, list(running))
        if with_info:
            batch.require_final_info(step)
        for i, slot in enumerate(step.slots.tolist()):
            if (live := running.get(slot)) is None:
                continue
            live.env.given = batch.transition(step, i, with_info)
            if live.step(row(actions, slot)):
                outcomes[slot] = running.pop(slot).outcome(np.asarray(state[0])[slot])
        inputs.update(step.slots, step.observations, step.infos)
        if running and (restarted := batch.restart_ended(step)):
            inputs.update(step.slots, *restarted)
    return [outcomes[slot] for slot in range(len(episodes))]
