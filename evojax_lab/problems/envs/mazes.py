"""The deceptive mazes of Lehman and Stanley (2011), and mazes of your own."""

from typing import Any

import numpy as np

from evojax_lab.core import checks, promotion


def _boxed(right: int, top: int, *walls: tuple[int, ...]) -> list[tuple[int, ...]]:
    return [(5, 5, right, 5), (right, 5, right, top), (right, top, 5, top), (5, top, 5, 5), *walls]


# fmt: off
_MAZES = {
    "medium": (
        _boxed(
            295, 135, (241, 135, 58, 65), (114, 5, 73, 42), (130, 91, 107, 46), (196, 5, 139, 51),
            (219, 125, 182, 63), (267, 5, 214, 63), (271, 135, 237, 88),
        ),
        (30, 22),
        (270, 100),
    ),
    "hard": (
        _boxed(
            200, 200, (5, 49, 57, 53), (56, 54, 56, 157), (57, 106, 158, 162), (77, 200, 108, 164),
            (5, 80, 33, 121), (200, 146, 87, 91), (56, 55, 133, 30),
        ),
        (36, 184),
        (31, 20),
    ),
    # The paper's own, from the data of Joel Lehman's mazerobot-python. "hard" is a later redrawing.
    "hard-2011": (
        [
            (41, 5, 3, 8), (3, 8, 4, 49), (4, 49, 57, 53), (4, 49, 7, 202), (7, 202, 195, 198),
            (195, 198, 186, 8), (186, 8, 39, 5), (56, 54, 56, 157), (57, 106, 158, 162),
            (77, 201, 108, 164), (6, 80, 33, 121), (192, 146, 87, 91), (56, 55, 133, 30),
        ],
        (36, 184),
        (31, 20),
    ),
}
# fmt: on


@promotion.relaxed
def maze(walls: Any = "hard", *, start: Any = None, goal: Any = None) -> Any:
    """Return a gymnax environment in which a robot, of radius 8, must come within 5 of a goal.

    The return is the share of the distance to the goal that was made good, plus 1 for arriving, so
    `target=1` means solved. For novelty search, pass `behavior=lambda state: state.position`.

    Args:
        walls: `"medium"`, `"hard"`, `"hard-2011"`, or rows of `(x1, y1, x2, y2)`, the outer walls
            among them. `"hard-2011"` has the 13 walls that Lehman and Stanley published, and
            `"hard"` is a redrawing of it with 11.
        start, goal: `(x, y)`. A named maze has its own.

    >>> el.maze("medium").goal
    (270.0, 100.0)
    """
    # Importing gymnax starts JAX's backend, which importing this package must not.
    from evojax_lab.problems.envs.maze_robot import GOAL_RADIUS, RADIUS, Maze, clearance

    if isinstance(walls, str):
        walls, *own = _MAZES[checks.one_of("maze", walls, _MAZES)]
        start = own[0] if start is None else start
        goal = own[1] if goal is None else goal
    walls = _coordinates("walls", walls, 4, "rows of (x1, y1, x2, y2)")
    start, goal = (_coordinates(k, v, 2, "(x, y)") for k, v in (("start", start), ("goal", goal)))
    if len(start) > 1 or len(goal) > 1:
        raise ValueError(f"start and goal must each be one (x, y), got {start} and {goal}.")
    if (gap := clearance(walls.T, start[0], np) ** 0.5) < RADIUS:
        raise ValueError(
            f"start is {gap:.3g} from a wall, and the robot's radius is {RADIUS:g}. Move it, or "
            "scale the maze up: the built-in ones are 200 to 300 wide."
        )
    if np.linalg.norm(goal - start) <= GOAL_RADIUS:
        raise ValueError(f"start is within {GOAL_RADIUS:g} of goal already. Move one of them.")
    return Maze(tuple(map(tuple, walls.tolist())), *(tuple(x[0].tolist()) for x in (start, goal)))


def _coordinates(name: str, value: Any, width: int, form: str) -> np.ndarray:
    try:
        array = np.squeeze(np.asarray(value, float))
    except (TypeError, ValueError):
        array = np.empty(0)
    if (
        array.shape[-1:] != (width,)
        or array.ndim > 2
        or not array.size
        or not np.isfinite(array).all()
    ):
        raise ValueError(f"{name} must be {form}, in finite numbers; got {value!r}.")
    return array.reshape(-1, width)
