"""A GIF of a policy playing one episode."""

import os
import pathlib
from collections.abc import Iterator
from itertools import starmap
from typing import Any
from unittest import mock

import jax
from PIL import Image, ImageDraw

from evojax_lab.core import checks
from evojax_lab.core.random import Stream, as_key, stream_key
from evojax_lab.engine.scoring import Scoring
from evojax_lab.io.storage import Path
from evojax_lab.plot import canvas
from evojax_lab.problems.envs.gymnax import GymnaxProblem
from evojax_lab.problems.envs.problem import EnvironmentProblem, Player


def episode(
    problem: EnvironmentProblem, solution: Any, path: Path, *, seed: int = 0
) -> pathlib.Path:
    """Write a GIF of one fresh episode, in at most 100 frames, and return its path.

    It draws what gymnax can draw, and any environment whose `render` returns a matplotlib
    `(figure, axes)`, or one artist: `render(state)` for an `Environment`, and
    `render(state, params)` for one of gymnax. For others it raises a ValueError.

    Args:
        problem: the problem that it was evolved on.
        solution: a `Solution`, a `Result` or params.
        path: where to write it, ending in `.gif`.
        seed: chooses the episode.

    >>> problem = el.GymnaxProblem(el.maze(), el.MLP(()), max_steps=1)
    >>> weights = {"kernel": np.zeros((10, 2)), "bias": np.ones(2)}
    >>> el.plot.episode(problem, {"params": {"Dense_0": weights}}, "maze.gif").name
    'maze.gif'
    """
    checks.instance("problem", problem, EnvironmentProblem, "the GymnaxProblem that was evolved on")
    canvas.gif_path(path)
    steps = played(problem, solution, seed)
    shown = canvas.spaced(len(steps))

    def captioned(i: int, picture: Image.Image) -> Image.Image:
        caption = f"step {i}   return {float(steps[i][1]):.4g}"
        ImageDraw.Draw(picture).text((8, 6), caption, fill="black", font_size=16)
        return picture

    states = [steps[i][0] for i in shown]
    if isinstance(problem, GymnaxProblem):
        pictures = _pictures(problem.env, problem.env_params, states)
    else:
        pictures = _rendered(problem._environment(), states)
    canvas.write_gif(starmap(captioned, zip(shown, pictures, strict=True)), path, milliseconds=80)
    return pathlib.Path(path)


def played(problem: EnvironmentProblem, solution: Any, seed: int) -> list[tuple[Any, Any]]:
    """Return the state and the return so far at each step of a fresh episode."""
    scoring = Scoring(problem, jax.local_devices())
    task, (genomes, stats) = scoring.task, scoring.given_solution(solution)
    key = jax.random.fold_in(as_key(stream_key(seed, Stream.EVALUATE)), 0)
    player = Player.of(problem, task.layout.unflatten(genomes[0]), task.stats(stats))
    return list(player.watch(jax.random.split(key, problem.episodes)[0]))


def _rendered(env: Any, states: list[Any], *params: Any) -> Iterator[Image.Image]:
    from matplotlib import pyplot

    for state in states:
        drawn = env.render(state, *params) if hasattr(env, "render") else None
        figure = getattr(drawn[0] if isinstance(drawn, tuple) else drawn, "figure", None)
        try:
            yield _picture(env, figure)
        finally:
            if figure is not None:
                pyplot.close(figure)


def _pictures(env: Any, params: Any, states: list[Any]) -> Iterator[Image.Image]:
    from gymnax.visualize import Visualizer, vis_gym
    from matplotlib import pyplot

    # A wrapper keeps the environment's state inside its own.
    while hasattr(states[0], "env_state"):
        states = [state.env_state for state in states]
    if hasattr(env, "render"):
        yield from _rendered(env, states, params)
    elif env.name in vis_gym.SUPPORTED_GYM_ENVS:
        yield from _from_gymnasium(env.name, params, states)
    else:
        visualizer = Visualizer(env, params, states)
        try:
            visualizer.init()
            for i in range(len(states)):
                visualizer.update(i)
                visualizer.ax.set_title("")
                yield _picture(env, visualizer.fig)
        finally:
            pyplot.close(visualizer.fig)


def _picture(env: Any, figure: Any) -> Image.Image:
    if figure is None or not any(axes.has_data() or axes.texts for axes in figure.axes):
        name, arguments = getattr(env, "name", type(env).__name__), "state"
        arguments += ", params" * hasattr(env, "step_env")
        raise ValueError(
            f"{name} cannot be drawn: its picture is empty. Give it a method render({arguments}) "
            "that draws the state, and returns a matplotlib (figure, axes)."
        )
    return canvas.snapshot(figure)


def _from_gymnasium(name: str, params: Any, states: list[Any]) -> list[Image.Image]:
    """Draw on one Gymnasium twin; gymnax's own helper restarts pygame for every frame."""
    import gymnasium
    from gymnax.visualize import vis_gym

    pictures = []
    # Without these, pygame looks for a screen and a sound card.
    headless = mock.patch.dict(os.environ, SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    with headless, gymnasium.make(name, render_mode="rgb_array") as env:
        twin: Any = env.unwrapped
        vis_gym.set_gym_params(twin, name, params)
        for state in states:
            twin.state = vis_gym.get_gym_state(state, name)
            twin.last_u = getattr(state, "last_u", None)
            pictures.append(Image.fromarray(twin.render()))
    return pictures
