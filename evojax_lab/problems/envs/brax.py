"""The adapter for Brax and MuJoCo Playground, which are imported on first use."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from evojax_lab.core import checks
from evojax_lab.core.errors import needs_extra
from evojax_lab.policy.spaces import Box
from evojax_lab.problems.envs.environment import Environment, is_environment, renewed
from evojax_lab.problems.envs.episodes import Behavior, merged
from evojax_lab.problems.envs.problem import EnvironmentProblem, attributes

_USUAL_LIMIT = 1000  # Brax's environments have none, and its trainers take this one.
_MODELS = "sys", "_mjx_model"  # where Brax and Playground keep theirs


class BraxProblem(EnvironmentProblem):
    """Maximises the mean return of `network` in an environment of Brax or of MuJoCo Playground.

    It needs the extra `brax`. Actions lie in [-1, 1], and a `behavior` gets their `State`.

    Args:
        env: a name of either, or an environment. Training wrappers are not needed.
        env_kwargs: for a name, the arguments of Brax's class, such as `{"backend": "spring"}`, or
            changes to Playground's config.
        max_steps: the time limit; by default the environment's, or else 1,000.
        env_params: a dict of the environment's attributes, or its model's fields, to change, such
            as `"gravity"` or `"opt.timestep"`; or a function that draws one from a key.
        network, episodes, observe, behavior, normalize_obs, one_hot, clip_actions, sample_actions,
            curriculum, reward_shaping: as in `EnvironmentProblem`.

    >>> el.BraxProblem("fast", el.MLP(), max_steps=10).network.out_features
    1
    """

    stochastic = True

    def __init__(
        self,
        env: Any,
        network: nn.Module,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        episodes: int = 1,
        max_steps: int | None = None,
        env_params: Any = None,
        observe: Callable[[Any], Array] | None = None,
        behavior: Behavior = "final_observation",
        normalize_obs: bool = False,
        one_hot: bool | None = None,
        clip_actions: bool = False,
        sample_actions: bool = False,
        curriculum: Callable[[Array, Any], Any] | None = None,
        reward_shaping: Callable[..., Any] | None = None,
    ) -> None:
        if isinstance(env, str):
            env = _load(env, dict(env_kwargs or {}))
        elif env_kwargs:
            raise ValueError("env_kwargs are for a name. Build this environment with them.")
        super().__init__(
            _for_one_episode(env),
            network,
            episodes=episodes,
            max_steps=max_steps,
            env_params=env_params,
            observe=observe,
            behavior=behavior,
            normalize_obs=normalize_obs,
            one_hot=one_hot,
            clip_actions=clip_actions,
            sample_actions=sample_actions,
            curriculum=curriculum,
            reward_shaping=reward_shaping,
        )

    def _environment(self, key: Array | None = None) -> Environment:
        env = renewed(self.env)
        for name, value in merged(self._drawn(key)).items():
            _change(env.unwrapped, name, value)
        return _Adapter(env)


@dataclasses.dataclass(eq=False)
class _Adapter(Environment):
    env: Any

    def __post_init__(self) -> None:
        self.action_space = Box(-1, 1, (self.env.action_size,))
        config = getattr(self.env.unwrapped, "_config", {})
        limit = getattr(self.env, "episode_length", config.get("episode_length", _USUAL_LIMIT))
        self.max_steps = -(-limit // getattr(self.env, "action_repeat", 1))

    def reset(self, key: Array) -> tuple[Any, Any]:
        # Environments keep the key in their state, and some expect the older kind.
        state = self.env.reset(jax.random.key_data(key)[-2:])
        return state.obs, state

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, Any, Any]:
        state = self.env.step(state, action)
        return state.obs, state, state.reward, state.done != 0


def _load(name: str, settings: dict[str, Any]) -> Any:
    with needs_extra("brax", "BraxProblem"):
        from brax import envs

        names = list(envs._envs)
        if name not in names:
            from mujoco_playground import registry

            checks.one_of("environment", name, [*names, *registry.ALL_ENVS])
            # The other implementation, Warp, keeps the contacts of all episodes in one buffer.
            return registry.load(name, config_overrides={"impl": "jax"} | settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System.*not actively being maintained")
        return envs.get_environment(name, **settings)


def _for_one_episode(env: Any) -> Any:
    """Return `env` without the training wrappers that reset it, or that make a batch of it."""
    if not (is_environment(env) and hasattr(env, "action_size") and hasattr(env, "unwrapped")):
        raise TypeError(
            "env must be a name, such as 'ant' or 'CartpoleBalance', or an environment of Brax or "
            f"Playground; got {env!r}. For others, see GymnaxProblem and GymnasiumProblem."
        )
    inner = vars(env).get("env")
    if not is_environment(inner):
        return env
    inner, kind = _for_one_episode(inner), type(env)
    is_stock = kind.__module__.startswith(("brax.", "mujoco_playground."))
    if is_stock and kind.__name__ in ("AutoResetWrapper", "BraxAutoResetWrapper", "VmapWrapper"):
        return inner
    if is_stock and "Vmap" in kind.__name__:
        raise ValueError(
            f"{kind.__name__} makes a batch of environments. Pass the one inside it, and draw its "
            "model's fields with env_params=lambda key: {...}."
        )
    if inner is not env.env:
        env = renewed(env)
        env.env = inner
    return env


def _change(env: Any, name: str, value: Any) -> None:
    if name in attributes(env):
        vars(env)[name] = value
        return
    holder = next((x for x in _MODELS if x in vars(env)), "")
    model = part = vars(env).get(holder)
    others = attributes(env)
    for word in str(name).split("."):
        fields = (
            [x.name for x in dataclasses.fields(part)] if dataclasses.is_dataclass(part) else []
        )
        part, others = getattr(part, checks.one_of("key of env_params", word, fields + others)), []
    with contextlib.suppress(AttributeError):
        value = jnp.broadcast_to(jnp.asarray(value, part.dtype), part.shape)
    vars(env)[holder] = model.tree_replace({name: value})
