"""A plain rollout on gymnax's own `step`, one episode at a time, to hold the tuned one against."""

from typing import NamedTuple

import jax
import numpy as np


class Played(NamedTuple):
    total_reward: float
    final_observation: np.ndarray
    observations: list  # those that the policy acted on
    actions: list


def dim_of(problem):
    return sum(x.size for x in jax.tree.leaves(jax.eval_shape(problem.init, jax.random.key(0))))


def play(problem, solution, key):
    """Return each of the episodes that `key` stands for."""
    return [_episode(problem, solution, k) for k in jax.random.split(key, problem.episodes)]


def _episode(problem, solution, key):
    env, params = problem.env, problem.env_params
    observation, state = env.reset(jax.random.fold_in(key, 0), params)
    carry, total, observations, actions = solution.initial_carry(), 0.0, [], []
    for t in range(1, problem.max_steps + 1):
        carry, action = solution.step(carry, observation)
        observations.append(np.asarray(observation))
        actions.append(np.asarray(action))
        # In NumPy no value is weakly typed, which would compile `step` a second time.
        state = jax.device_get(state)
        observation, state, reward, terminated, truncated, info = env.step(
            jax.random.fold_in(key, t), state, action, params
        )
        total += np.asarray(reward).item()
        if terminated or truncated:
            break
    return Played(total, np.ravel(info["final_observation"]), observations, actions)
