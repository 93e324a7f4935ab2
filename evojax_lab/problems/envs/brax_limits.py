"""How long an episode of Brax or Playground lasts, and how often each action is repeated.

Their `episode_length` counts the simulator's steps, while our `max_steps` counts actions. It stands
in an `EpisodeWrapper`, in an attribute of the environment, or in Playground's config.
"""

import copy
import itertools
import math
import operator
from typing import Any

from evojax_lab.core import checks
from evojax_lab.problems.envs.environment import is_environment
from evojax_lab.problems.envs.problem import attributes

USUAL_LIMIT = 1000  # Brax's environments have none, and its trainers take this one.


def with_configured_repeat(env: Any) -> Any:
    """Repeat actions as Playground's config asks. Its trainers do that, not its environments."""
    from brax.envs.wrappers.training import EpisodeWrapper

    config = _config(env)
    repeat = checks.count("action_repeat", config.get("action_repeat", 1))
    if repeat == 1 or _episode_wrappers(env):
        return env
    return EpisodeWrapper(env, config.get("episode_length", USUAL_LIMIT), repeat)


def own_limit(env: Any) -> int:
    """Return the number of actions after which the environment's trainers end an episode."""
    if wrappers := _episode_wrappers(env):
        length = min(wrapper.episode_length for wrapper in wrappers)
        return math.ceil(length / _counted_per_action(wrappers))
    length = getattr(env, "episode_length", _config(env).get("episode_length", USUAL_LIMIT))
    return math.ceil(length / getattr(env, "action_repeat", 1))


def allow_steps(env: Any, max_steps: int) -> None:
    """In a copy of an environment, lengthen each limit that would end it before `max_steps`."""
    wrappers = _episode_wrappers(env)
    counted = max_steps * _counted_per_action(wrappers)
    for wrapper in wrappers:
        wrapper.episode_length = max(wrapper.episode_length, counted)

    inner = env.unwrapped
    inner_steps = max_steps * math.prod(wrapper.action_repeat for wrapper in wrappers)
    if "episode_length" in attributes(inner):
        length = inner_steps * getattr(inner, "action_repeat", 1)
        vars(inner)["episode_length"] = max(inner.episode_length, length)

    # Some of Playground's environments end themselves at the length in their config.
    if _config(env).get("episode_length", math.inf) < inner_steps:
        inner._config = copy.deepcopy(inner._config)
        inner._config["episode_length"] = inner_steps


def _episode_wrappers(env: Any) -> list[Any]:
    """Return the `EpisodeWrapper`s around an environment, from the outside in."""
    from brax.envs.wrappers.training import EpisodeWrapper

    found = []
    while is_environment(env):
        if isinstance(env, EpisodeWrapper):
            found.append(env)
        env = vars(env).get("env")
    return found


def _counted_per_action(wrappers: list[Any]) -> int:
    """Return how far one action moves `info["steps"]`, to which each of the wrappers adds."""
    repeats = [wrapper.action_repeat for wrapper in wrappers]
    return sum(itertools.accumulate(repeats, operator.mul))


def _config(env: Any) -> Any:
    config = getattr(env.unwrapped, "_config", None)
    return config if hasattr(config, "get") else {}
