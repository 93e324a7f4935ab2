"""One gymnax environment with its parameters, stepped without automatic resets."""

import dataclasses
import functools
import importlib
import sys
import types
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from evojax_lab.accel.replay import equations, reads
from evojax_lab.core import checks
from evojax_lab.policy.policy import Head


def import_gymnax() -> Any:
    """Import it on first use, as that starts JAX's backend, and put off its import of seaborn.

    That is most of gymnax's import time, and only serves to draw a few environments.
    """

    def from_seaborn(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        withdraw()
        return getattr(importlib.import_module("seaborn"), name)

    def withdraw() -> None:
        if sys.modules.get("seaborn") is stand_in:
            del sys.modules["seaborn"]

    stand_in = types.ModuleType("seaborn")
    vars(stand_in)["__getattr__"] = from_seaborn
    sys.modules.setdefault("seaborn", stand_in)
    try:
        return importlib.import_module("gymnax")
    finally:
        withdraw()


def make(env: Any, overrides: Any) -> tuple[Any, Any]:
    """Return an environment and its params, from a name or an instance and their overrides."""
    gymnax = import_gymnax()
    if isinstance(env, str):
        env, params = _registered(checks.one_of("environment", env, gymnax.registered_envs))
    elif hasattr(env, "step_env") and not isinstance(env, type):
        params = env.default_params
    else:
        hint = "Only JAX runs on the device: play a Gymnasium environment in a HostProblem."
        if isinstance(env, tuple):
            hint = "gymnax.make returns a pair: pass its second item as env_params."
        elif isinstance(env, type):
            hint = f"Pass an instance: {env.__name__}()."
        raise TypeError(
            f"env must be a name, such as 'CartPole-v1', or a gymnax Environment; got {env!r}. "
            + hint
        )
    if isinstance(overrides, Mapping):
        fields = [field.name for field in dataclasses.fields(params)]
        return env, params.replace(
            **{checks.one_of("key of env_params", name, fields): x for name, x in overrides.items()}
        )
    return env, params if overrides is None else overrides


@functools.cache
def _registered(name: str) -> tuple[Any, Any]:
    """One instance for each name, so that equal problems share their compiled programs."""
    return import_gymnax().make(name)


def action_head(env: Any, params: Any) -> tuple[Head, str]:
    """Return the decoder of the environment's actions, and their space in words."""
    space = env.action_space(params)
    if hasattr(space, "n"):
        return Head("argmax", (int(space.n),)), f"the action space Discrete({space.n})"
    if not hasattr(space, "low"):
        raise ValueError(
            f"Actions must be Discrete or a Box, got {type(space).__name__}. Let the environment "
            "take one array, and split it in step_env."
        )
    shape = tuple(np.ravel(space.shape).astype(int).tolist())
    low, high = (
        tuple(np.nan_to_num(np.broadcast_to(np.asarray(side, np.float32), shape)).ravel().tolist())
        for side in (space.low, space.high)
    )
    return Head("box", shape, low, high), f"the action space Box{shape}"


def hides_final_state(env: Any) -> bool:
    """Whether `env` has a `step` of its own, as wrappers do, which resets before it returns."""
    return _is_overridden(env, "step")


def _is_overridden(env: Any, method: str) -> bool:
    from gymnax.environments.environment import Environment

    return getattr(type(env), method, None) is not getattr(Environment, method)


def is_random(env: Any, params: Any, head: Head) -> bool:
    """Whether two episodes of one policy might differ."""
    if hides_final_state(env) or _is_overridden(env, "reset"):
        return True

    def reset(key: Array) -> Any:
        return env.reset_env(key, params)

    def first_step(key: Array) -> Any:
        action = head(jnp.zeros(head.shape))
        return _step_env(env, params, key, reset(jax.random.key(0))[1], action)

    jaxprs = (jax.make_jaxpr(fn)(jax.random.key(0)).jaxpr for fn in (reset, first_step))
    return any(
        reads(jaxpr, 0) or any("callback" in eqn.primitive.name for eqn in equations(jaxpr))
        for jaxpr in jaxprs
    )


def step(env: Any, params: Any, key: Array, state: Any, action: Array) -> tuple[Any, ...]:
    """Return `(observation, state, reward, has_ended)`, as `env.step` gives on the same key."""
    if hides_final_state(env):
        _, state, reward, terminated, truncated, info = env.step(key, state, action, params)
        observation = info["final_observation"]
    else:
        # This skips the reset that `step` computes on every call.
        key, _ = jax.random.split(key)
        observation, state, reward, terminated = _step_env(env, params, key, state, action)
        truncated = env.is_truncated(state, params)
    has_ended = jnp.logical_or(terminated, truncated)
    return observation, state, jnp.reshape(reward, ()), has_ended.reshape(())


def _step_env(env: Any, params: Any, key: Array, state: Any, action: Array) -> tuple[Any, ...]:
    outputs = env.step_env(key, state, action, params)
    if len(outputs) != 5:
        raise ValueError(
            f"{type(env).__name__}.step_env must return (observation, state, reward, terminated, "
            f"info), but gave {len(outputs)} values."
        )
    return outputs[:4]


def require_steady(name: str, before: Any, after: Any) -> None:
    """Refuse a step that changes a shape, beyond broadcasting it."""
    for (path, x), y in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=False
    ):
        old, new = jnp.shape(x), jnp.shape(y)
        if not (_broadcasts(old, new) or _broadcasts(new, old)):
            raise ValueError(
                f"The environment's {name}{jax.tree_util.keystr(path)} changes from shape {old} to "
                f"{new} in a step. Shapes must stay fixed; a Box action is an array, even of one."
            )


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(a in (1, b) for a, b in pairs)
