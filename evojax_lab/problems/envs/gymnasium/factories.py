"""Makes a Gymnasium environment, here or in a worker, from whatever the user has named it by."""

import contextlib
import copy
import dataclasses
import functools
import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv

from evojax_lab.core.errors import needs_extra
from evojax_lab.problems.envs.gymnasium.batch import Batch
from evojax_lab.problems.envs.gymnasium.parcel import with_class


def factory(env: Any, kwargs: dict[str, Any], max_steps: int | None) -> Callable[[], Any]:
    """Return a function that makes the environment as it is now, and that can be pickled."""
    if isinstance(env, gymnasium.Env | VectorEnv):
        if kwargs:
            raise ValueError("env_kwargs are for an id or a factory. Make this one with them.")
        if isinstance(env, VectorEnv):  # Its processes, threads or device cannot be copied.
            return functools.partial(Batch, env, is_borrowed=True)
        _refuse_single_wrapper(env)
        return _Copier(env)
    if isinstance(env, str | EnvSpec):
        limit = {} if max_steps is None else {"max_episode_steps": max_steps}
        return functools.partial(_make, env, **kwargs | limit)
    if not callable(env):
        raise TypeError(
            "env must be an id, such as 'Hopper-v5', a function that makes a Gymnasium "
            f"environment, or one such environment or VectorEnv; got {env!r}. For gymnax, "
            "use GymnaxProblem."
        )
    return functools.partial(env, **kwargs)


def made(make: Callable[[], Any]) -> Any:
    env = make()
    if isinstance(env, VectorEnv):
        return Batch(env)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(
            f"The factory must return one gymnasium.Env or VectorEnv, got {env!r}. An environment "
            "of the older gym needs shimmy's wrapper."
        )
    _refuse_single_wrapper(env)
    return env


def specs_of(env: Any) -> list[EnvSpec]:
    """Return the registration that `env` was made by, with its class in place of the name of it."""
    spec = env.unwrapped.spec and gymnasium.registry.get(env.unwrapped.spec.id)
    return [with_class(spec)] if spec else []


def layers(env: Any) -> list[Any]:
    return [env, *layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def time_limit(env: Any) -> int | None:
    limits = [x for x in layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit)]
    return min((x._max_episode_steps for x in limits), default=None)


def _refuse_single_wrapper(env: gymnasium.Env) -> None:
    """EnvPool's environments are `gymnasium.Env`s too, so Gymnasium lets any wrapper take them."""
    if isinstance(layers(env)[-1], VectorEnv):
        raise TypeError(
            f"{type(env).__name__} is a wrapper for a single environment, but it is around a "
            "vector environment. Use those of gymnasium.wrappers.vector, or a VectorWrapper."
        )


def _make(name: str | EnvSpec, **kwargs: Any) -> Any:
    try:
        return gymnasium.make(name, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        if "mujoco" not in str(error).lower():
            raise ImportError(f"{name} needs a package that is missing: {error}") from error
        with needs_extra("mujoco", getattr(name, "id", str(name))):
            raise ImportError("mujoco") from error
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise ValueError(
            f"Unknown environment {name!r}. {error} gymnasium.pprint_registry() lists the ids; for "
            "another package's, import it first. For those of gymnax, use GymnaxProblem."
        ) from error


@dataclasses.dataclass
class _Copier:
    """Copies an environment with all that was set on it, which an `EzPickle` would forget."""

    env: Any

    def __post_init__(self) -> None:
        inner = self.env.unwrapped
        self.attributes = {}
        if isinstance(inner, EzPickle):
            # A window, or a world of Box2D, cannot be pickled, and so stays as the class makes it.
            self.attributes = {name: x for name, x in vars(inner).items() if _can_pickle(x)}

    def __call__(self) -> Any:
        env, attributes = copy.deepcopy((self.env, self.attributes))
        vars(env.unwrapped).update(attributes)
        return env


def _can_pickle(x: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError, pickle.PicklingError):
        cloudpickle.dump(x, io.BytesIO())
        return True
    return False
