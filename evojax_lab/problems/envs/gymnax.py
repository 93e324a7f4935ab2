"""The mean return of a policy in a gymnax environment."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.accel.rollout import rollout
from evojax_lab.core import checks
from evojax_lab.core.genome import Params
from evojax_lab.core.problem import Evaluation, Stats
from evojax_lab.core.random import as_key
from evojax_lab.policy import normalizer
from evojax_lab.policy.policy import Policy
from evojax_lab.policy.sequences import generates
from evojax_lab.problems.behavior import OverSteps, as_vector
from evojax_lab.problems.envs import environment
from evojax_lab.problems.network import NetworkProblem


class _Episode(NamedTuple):
    is_running: Array
    steps: Array
    key: Array  # as plain integers, which can lie in lanes
    observation: Any
    state: Any
    carry: Any
    total_reward: Array
    accumulated: Array | None
    moments: normalizer.Moments | None


class GymnaxProblem(NetworkProblem):
    """Maximises the mean return of `network` over `episodes` episodes.

    A discrete action is the largest output; a continuous one is the output, squashed by tanh into
    the action space. An environment that draws no random numbers gives a deterministic problem.

    Args:
        env: a gymnax name, `Environment` or wrapper.
        network: a Flax module from one observation to raw outputs.
        episodes: episodes behind one score. All members of a generation play the same ones.
        max_steps: the time limit, in place of the environment's own.
        env_params: the environment's params object, or a dict of the fields to change.
        observe: maps an observation to the array that the network sees.
        behavior: `"final_observation"`, a function of the final state, an `OverSteps`, or None.
            It is averaged over the episodes.
        normalize_obs: whether inputs are standardised by their running mean and variance.
    """

    direction = "maximize"
    stochastic = True

    def __init__(
        self,
        env: Any,
        network: nn.Module,
        *,
        episodes: int = 1,
        max_steps: int | None = None,
        env_params: Any = None,
        observe: Callable[[Any], Array] | None = None,
        behavior: str | Callable[[Any], Any] | OverSteps | None = "final_observation",
        normalize_obs: bool = False,
    ) -> None:
        if generates(network):
            raise ValueError(
                f"{type(network).__name__} writes sequences of tokens, which is for a "
                "SupervisedProblem. For a policy with memory, use GRU, LSTM or RNN."
            )
        self.env, self.env_params = environment.make(env, env_params)
        self.episodes = checks.count("episodes", episodes)
        limit = int(self.env_params.max_steps_in_episode)
        self.max_steps = checks.count(
            "max_steps", limit if max_steps is None else max_steps, maximum=2**31 - 1
        )
        if self.max_steps > limit:
            self.env_params = self.env_params.replace(max_steps_in_episode=self.max_steps)
        self.behavior, self.normalize_obs = behavior, normalize_obs
        if not (callable(behavior) or isinstance(behavior, OverSteps | None)):
            checks.one_of("behavior", behavior, ["final_observation"])
        elif behavior is not None and environment.hides_final_state(self.env):
            raise ValueError(
                f"{type(self.env).__name__} has its own step, which resets before the final state "
                "can be read. Use behavior='final_observation', or move the change into step_env."
            )

        def first_input() -> Any:
            observation, _ = self.env.reset(jax.random.key(0), self.env_params)
            return observation if observe is None else jnp.asarray(observe(observation))

        x = jax.eval_shape(first_input)
        if not hasattr(x, "shape"):
            raise ValueError(
                f"Observations are a {type(x).__name__}, but a network takes one array. "
                "Pass observe=, a function that builds it. reset_env must return the observation "
                "first, and then the state."
            )
        head, purpose = environment.action_head(self.env, self.env_params)
        self.policy = Policy(network, x.shape, x.dtype.name, head, observe).sized(purpose)
        if type(self) is GymnaxProblem:  # A subclass may draw numbers of its own.
            self.stochastic = environment.is_random(self.env, self.env_params, head)

    def init_stats(self) -> Stats:
        return self.policy.init_stats(self.normalize_obs)

    def update_stats(self, stats: Stats, observed: Any) -> Stats:
        if observed is None:
            return stats
        groups = jax.tree.map(
            lambda old, new: jnp.concatenate([old[None], new]), stats["observations"], observed
        )
        return stats | {"observations": normalizer.pool(groups)}

    def score(self, key: Array, params: Params, stats: Stats) -> Evaluation:
        def play(key: Array) -> Evaluation:
            step = functools.partial(self._step, params, stats)
            ended = rollout(lambda episode: episode.is_running, step, self._start(key))
            return Evaluation(ended.total_reward, self._behavior(ended), ended.moments)

        value, behavior, observed = jax.vmap(play)(jax.random.split(key, self.episodes))
        return Evaluation(
            value.mean(),
            None if behavior is None else behavior.mean(axis=0),
            observed and normalizer.pool(observed),
        )

    def _watch(self, key: Array, params: Params, stats: Stats) -> Iterator[tuple[Any, Any]]:
        """Yield the state and the return so far at each step of the first episode of `key`."""
        step = jax.jit(functools.partial(self._step, params, stats))
        episode = self._start(jax.random.split(key, self.episodes)[0])
        while True:
            yield jax.device_get((episode.state, episode.total_reward))
            if not episode.is_running:
                return
            episode = step(episode)

    def _start(self, key: Array) -> _Episode:
        """Step `t` of an episode uses `fold_in(key, t)`, and the reset is step 0."""
        observation, state = self.env.reset(jax.random.fold_in(key, 0), self.env_params)
        return _Episode(
            jnp.array(True),
            jnp.int32(0),
            jax.random.key_data(key)[-2:],
            observation,
            state,
            carry=self.policy.initial_carry(),
            total_reward=jnp.zeros((), jnp.float32),
            accumulated=jnp.zeros(1) if isinstance(self.behavior, OverSteps) else None,
            moments=normalizer.empty(self.policy.input_shape) if self.normalize_obs else None,
        )

    def _step(self, params: Params, stats: Stats, episode: _Episode) -> _Episode:
        x, steps = self.policy.see(episode.observation), episode.steps
        carry, action = self.policy.act(params, stats, episode.carry, x)
        key = jax.random.fold_in(as_key(episode.key), steps + 1)
        observation, state, reward, has_ended = environment.step(
            self.env, self.env_params, key, episode.state, action
        )
        environment.require_steady("observation", episode.observation, observation)
        environment.require_steady("state", episode.state, state)
        accumulated = episode.accumulated
        if accumulated is not None and isinstance(self.behavior, OverSteps):
            accumulated = self.behavior._add(accumulated, steps, state, action)
        reward = jnp.where(self.policy.head.failed(action), jnp.nan, reward)
        return _Episode(
            ~has_ended & (steps + 1 < self.max_steps),
            steps + 1,
            episode.key,
            observation,
            state,
            carry,
            episode.total_reward + reward,
            accumulated,
            episode.moments and normalizer.add(episode.moments, x),
        )

    def _behavior(self, ended: _Episode) -> Array | None:
        if isinstance(self.behavior, OverSteps):
            return self.behavior._finish(ended.accumulated, ended.steps)
        if callable(self.behavior):
            return as_vector(self.behavior(ended.state))
        return None if self.behavior is None else as_vector(ended.observation)
