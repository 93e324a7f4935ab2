"""A Gymnasium `VectorEnv`, with its ways of seeding and resetting behind one interface."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper


class Step(NamedTuple):
    """What a step gave. Each field has a row for each of the sub-environments in `slots`."""

    slots: np.ndarray
    observations: Any
    rewards: list[Any]
    ended: np.ndarray
    infos: Any


class Batch(gymnasium.Env):
    """Starts and steps all the sub-environments of `vector`.

    As a `gymnasium.Env` it is the first of them. So the code that checks, measures and draws a
    single environment serves a vector environment too.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}

    def __init__(self, vector: VectorEnv, is_borrowed: bool = False) -> None:
        self.vector = vector
        self.size = vector.num_envs
        self.observation_space = vector.single_observation_space
        self.action_space = vector.single_action_space
        self._is_borrowed = is_borrowed
        inner = vector.unwrapped
        # Gymnasium writes the mode into metadata that all environments of a class share, so the
        # attribute is the one to trust.
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(inner, "autoreset_mode", declared))
        self._takes_each_seed = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._is_envpool = any(x.__name__ == "EnvPoolMixin" for x in type(inner).__mro__)
        # A simulator may remember through a reset that an episode has ended, and so reset again in
        # the next step. Gymnasium's own JAX environments do.
        is_known = self._takes_each_seed or self._is_envpool
        self.may_reset_twice = self._mode is AutoresetMode.NEXT_STEP and not is_known

    def start(self, seeds: Sequence[int]) -> tuple[Any, Any]:
        """Reset every sub-environment, with as many of the `seeds` as the simulator can take."""
        if self._is_envpool:
            return self.vector.reset()
        seed: Any = list(seeds) if self._takes_each_seed else seeds[0]
        return self.vector.reset(seed=seed)

    def advance(self, actions: Any, needed: Sequence[int]) -> Step:
        """Step the sub-environments that are `needed`. Only EnvPool can leave out the others."""
        vector: Any = self.vector
        if self._is_envpool and vector is vector.unwrapped:
            slots = np.array(needed)
            observations, rewards, terminated, truncated, infos = vector.step(
                row(actions, slots), slots
            )
            slots = infos["env_id"]
        else:
            slots = np.arange(self.size)
            observations, rewards, terminated, truncated, infos = vector.step(actions)
        ended = np.logical_or(terminated, truncated)
        return Step(slots, observations, np.asarray(rewards).tolist(), ended, infos)

    def transition(self, step: Step, i: int, with_info: bool) -> tuple[Any, ...]:
        """Return a step's row `i` as a single environment would, with nothing from a reset."""
        is_over = step.ended[i]
        if not (is_over and self._mode is AutoresetMode.SAME_STEP):
            info = info_row(step.infos, i) if with_info else {}
            return row(step.observations, i), step.rewards[i], is_over, False, info
        info = info_row(step.infos, i)
        if "final_obs" not in info:
            raise ValueError(
                f"{self.vector} resets in the same step, but its info has no 'final_obs', so the "
                "episode's last observation is lost. Add it, or correct metadata['autoreset_mode']."
            )
        return info["final_obs"], step.rewards[i], True, False, info.get("final_info", {})

    def require_final_info(self, step: Step) -> None:
        """Refuse a step whose info, for an episode that it ended, is only that of the reset."""
        if self._mode is not AutoresetMode.SAME_STEP:
            return
        ended_rows = np.flatnonzero(step.ended).tolist()
        if any("final_info" not in info_row(step.infos, i) for i in ended_rows):
            raise ValueError(
                f"{self.vector} resets in the same step, but its info has no 'final_info', so the "
                "info of an episode's last step is lost. Add it, or use no function with an "
                "argument named info."
            )

    def restart_ended(self, step: Step) -> tuple[Any, Any] | None:
        """Reset the sub-environments that have ended, if the simulator leaves that to its user."""
        if self._mode is not AutoresetMode.DISABLED or not step.ended.any():
            return None
        others = row(step.observations, ~step.ended)
        observations, infos = self.vector.reset(options={"reset_mask": step.ended.copy()})
        if not (self._takes_each_seed or _equal(others, row(observations, ~step.ended))):
            raise ValueError(
                f"{self.vector} does not reset itself, and its reset changed episodes that were "
                "under way. Have it reset only those in options['reset_mask']."
            )
        return observations, infos

    def follows_seeds(self) -> bool:
        """Whether the seed of a reset decides how the episodes start."""
        if self._takes_each_seed or self._is_envpool:
            return self._takes_each_seed
        first = jax.tree.map(np.array, self.start([0])[0])
        return _equal(first, self.start([0])[0])

    def normalizers(self) -> list[str]:
        """Return the names of the wrappers, at either level, that update running statistics."""
        layer: Any = self.vector
        names = []
        while isinstance(layer, VectorWrapper):
            if getattr(layer, "update_running_mean", False):
                names.append(type(layer).__name__)
            layer = layer.env
        if self._takes_each_seed:
            has_one = layer.call("has_wrapper_attr", "update_running_mean")
            if any(layer.get_attr("update_running_mean") if all(has_one) else has_one):
                names.append("A sub-environment's normalising wrapper")
        return names

    def require_whole_episodes(self) -> None:
        """Refuse the settings under which a reset would not start an episode in every row."""
        inner: Any = self.vector.unwrapped
        if self._is_envpool and (inner.is_async or inner.config["max_num_players"] > 1):
            raise ValueError(
                "This EnvPool does not give one row for each environment. Make it with one player, "
                "and leave out batch_size."
            )
        is_piped = isinstance(inner, AsyncVectorEnv) and not inner.shared_memory
        if is_piped and self._mode is not AutoresetMode.SAME_STEP:
            raise ValueError(
                "With shared_memory=False, an AsyncVectorEnv remembers through a reset that its "
                "last episode ended, which spoils the next one. Make it with shared_memory=True, "
                "or with autoreset_mode='SameStep'."
            )

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observations, infos = self.start([seed] * self.size)
        return row(observations, 0), info_row(infos, 0)

    def step(self, action: Any) -> Any:
        actions = jax.tree.map(lambda x: np.stack([x] * self.size), action)
        step = self.advance(actions, [0])
        transition = self.transition(step, 0, with_info=True)
        if not step.ended[0]:
            self.restart_ended(step)
        return transition

    def render(self) -> Any:
        if self.vector.render_mode != "rgb_array":
            raise ValueError("To draw a vector environment, make it with render_mode='rgb_array'.")
        frames: Any = self.vector.render()
        return frames[0]

    def close(self) -> None:
        if not self._is_borrowed:
            self.vector.close()


def row(batched: Any, index: Any) -> Any:
    """Return a row, or several, of observations or actions, which may have parts."""
    if isinstance(batched, np.ndarray):
        return batched[index]
    return jax.tree.map(lambda x: np.asarray(x)[index], batched)


def info_row(infos: Any, i: int) -> dict[str, Any]:
    """Return one sub-environment's info. Gymnasium marks under `_name` which ones have `name`."""
    if isinstance(infos, list):
        return infos[i]
    info = {}
    for name, column in infos.items():
        is_mark = str(name).startswith("_") and name[1:] in infos
        if is_mark or (f"_{name}" in infos and not infos[f"_{name}"][i]):
            continue
        if isinstance(column, dict):
            info[name] = info_row(column, i)
        else:
            has_rows = isinstance(column, list | tuple) or np.ndim(column) > 0
            info[name] = column[i] if has_rows else column
    return info


def _equal(first: Any, second: Any) -> bool:
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
    return all(np.array_equal(x, y, equal_nan=True) for x, y in pairs)
