"""A robot with rangefinders among walls, as a gymnax environment. `maze` makes one."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array

from evojax_lab.core import promotion

RADIUS = 8.0
GOAL_RADIUS = 5.0
_RAYS = np.radians([-90, -45, 0, 45, 90, 180]).astype(np.float32)


@struct.dataclass
class MazeState:
    time: Array
    position: Array  # [2]
    heading: Array  # degrees from the x axis
    speed: Array
    turn_rate: Array  # degrees a step


@struct.dataclass
class MazeParams:
    walls: Any  # [n, 4]
    start: Any
    goal: Any
    radius: float = RADIUS
    goal_radius: float = GOAL_RADIUS
    sensor_range: float = 100.0
    max_change: float = 0.5  # of the speed and the turn rate, in a step
    max_speed: float = 3.0  # for both
    max_steps_in_episode: int = 400


@promotion.relaxed
@dataclasses.dataclass(frozen=True)
class Maze(environment.Environment):
    """Observes six ranges, and in which of four sectors the goal lies; acts on speed and turn."""

    walls: tuple[tuple[float, ...], ...]
    start: tuple[float, ...]
    goal: tuple[float, ...]

    @property
    def default_params(self) -> MazeParams:
        return MazeParams(*(np.float32(x) for x in (self.walls, self.start, self.goal)))  # type: ignore[arg-type]

    def reset_env(self, key: Array, params: MazeParams) -> tuple[Array, MazeState]:
        zero = jnp.zeros((), jnp.float32)
        state = MazeState(jnp.int32(0), jnp.asarray(params.start, jnp.float32), zero, zero, zero)
        return self.get_obs(state, params), state

    def step_env(
        self, key: Array, state: MazeState, action: Array, params: MazeParams
    ) -> tuple[Array, MazeState, Array, Array, dict[str, Any]]:
        push, twist = params.max_change * jnp.clip(jnp.asarray(action, jnp.float32), -1, 1)
        speed = jnp.clip(state.speed + push, -params.max_speed, params.max_speed)
        turn_rate = jnp.clip(state.turn_rate + twist, -params.max_speed, params.max_speed)
        angle = jnp.radians(state.heading)
        moved = state.position + speed * jnp.stack([jnp.cos(angle), jnp.sin(angle)])
        is_free = clearance(jnp.asarray(params.walls, jnp.float32).T, moved) >= params.radius**2
        heading = state.heading + turn_rate
        heading -= 360 * jnp.floor(heading / 360)
        position = jnp.where(is_free, moved, state.position)
        new = MazeState(state.time + 1, position, heading, speed, turn_rate)

        first, before, after = (_left(x, params) for x in (params.start, state.position, position))
        has_arrived = self.is_terminated(new, params)
        reward = (before - after * ~has_arrived) / first + has_arrived
        return self.get_obs(new, params), new, reward, has_arrived, {}

    def get_obs(self, state: MazeState, params: MazeParams, key: Array | None = None) -> Array:
        angle = jnp.radians(state.heading)
        cos = jnp.cos(angle)
        sin = jnp.sin(angle)
        x1, y1, x2, y2 = jnp.asarray(params.walls, jnp.float32).T[:, :, None]
        dx = cos * np.cos(_RAYS) - sin * np.sin(_RAYS)
        dy = sin * np.cos(_RAYS) + cos * np.sin(_RAYS)
        # Where `position + t ray` is `first end + u wall`; a parallel ray gives no finite `u`.
        ax = x1 - state.position[0]
        ay = y1 - state.position[1]
        wx = x2 - x1
        wy = y2 - y1
        inverse = 1 / (dx * wy - dy * wx)
        t = (ax * wy - ay * wx) * inverse
        u = (ax * dy - ay * dx) * inverse
        hits = jnp.where((t >= 0) & (u >= 0) & (u <= 1), t, jnp.inf)
        ranges = jnp.minimum(hits.min(axis=0) / params.sensor_range, 1)

        gx, gy = jnp.asarray(params.goal, jnp.float32) - state.position
        ahead = gx * cos + gy * sin
        left = gy * cos - gx * sin
        a = ahead >= left
        b = ahead >= -left
        return jnp.concatenate([ranges, jnp.stack([a & b, ~a & b, ~a & ~b, a & ~b])])

    def is_terminated(self, state: MazeState, params: MazeParams) -> Array:
        return _left(state.position, params) < params.goal_radius

    @property
    def num_actions(self) -> int:
        return 2

    def action_space(self, params: MazeParams | None = None) -> Any:
        return spaces.Box(-1.0, 1.0, (2,), jnp.float32)

    def observation_space(self, params: MazeParams | None = None) -> Any:
        return spaces.Box(0.0, 1.0, (10,), jnp.float32)

    def state_space(self, params: MazeParams) -> Any:
        rate = spaces.Box(-params.max_speed, params.max_speed, (), jnp.float32)
        limit = jnp.finfo(jnp.float32).max
        return spaces.Dict(
            {
                "time": spaces.Discrete(params.max_steps_in_episode + 1),
                "position": spaces.Box(-limit, limit, (2,), jnp.float32),
                "heading": spaces.Box(0.0, 360.0, (), jnp.float32),
                "speed": rate,
                "turn_rate": rate,
            }
        )

    def render(self, state: MazeState, params: MazeParams) -> tuple[Any, Any]:
        """Return a matplotlib `(figure, axes)` of the robot in the maze."""
        from matplotlib.figure import Figure
        from matplotlib.patches import Circle

        figure = Figure(figsize=(4.5, 4.5), dpi=80)
        axes = figure.subplots()
        self.draw(axes, params)
        x, y = np.asarray(state.position)
        angle = math.radians(state.heading)
        axes.add_patch(Circle((x, y), params.radius))
        nose = x + params.radius * math.cos(angle), y + params.radius * math.sin(angle)
        axes.plot([x, nose[0]], [y, nose[1]], color="white")
        return figure, axes

    def draw(self, axes: Any, params: MazeParams) -> None:
        """Draw the walls, the start and the goal on matplotlib `axes`."""
        walls = np.asarray(params.walls)
        axes.plot(walls[:, ::2].T, walls[:, 1::2].T, color="black")
        axes.plot(*np.asarray(params.start), "o", color="white", markeredgecolor="black", zorder=4)
        axes.plot(*np.asarray(params.goal), "*", color="C3", markersize=14, zorder=4)
        axes.set(aspect="equal", xticks=[], yticks=[], frame_on=False)


def clearance(walls: Any, point: Any, xp: Any = jnp) -> Any:
    """Return the squared distance from `point` to the nearest of `walls` `[4, n]`."""
    x1, y1, x2, y2 = walls
    ax = point[0] - x1
    ay = point[1] - y1
    wx = x2 - x1
    wy = y2 - y1
    along = xp.clip((ax * wx + ay * wy) / xp.maximum(wx**2 + wy**2, 1e-12), 0, 1)
    return ((ax - along * wx) ** 2 + (ay - along * wy) ** 2).min()


def _left(position: Any, params: MazeParams) -> Array:
    offset = jnp.asarray(params.goal, jnp.float32) - jnp.asarray(position, jnp.float32)
    return jnp.sqrt(jnp.sum(offset**2))
