"""Pictures by the renderers of Gymnasium and of MuJoCo, which need no screen."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from evojax_lab.plot import canvas

Frame = tuple[int, float, Image.Image]  # the step, the return so far, and the picture


@contextlib.contextmanager
def headless() -> Iterator[None]:
    """Without these, pygame looks for a screen and a sound card, and MuJoCo for a window."""
    settings = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy"}
    if sys.platform == "linux" and not os.getenv("DISPLAY"):
        settings["MUJOCO_GL"] = os.getenv("MUJOCO_GL", "egl")
    with mock.patch.dict(os.environ, settings):
        yield


def of_gymnasium(problem: Any, job: Any) -> list[Frame]:
    """Play a job's one episode here. Its length is not known, so frames thin out as it goes on."""
    from evojax_lab.problems.envs.gymnasium import worker

    frames: list[Frame] = []
    stride = 1

    def watch(live: worker.LiveEpisode, is_last: bool) -> None:
        nonlocal stride
        if is_last or live.steps % stride == 0:
            if len(frames) == canvas.MAX_FRAMES:
                stride *= 2
                del frames[1::2]
            frames.append((live.steps, live.total_reward, _picture(live.env)))

    simulator, _ = problem._simulator()
    with headless(), contextlib.closing(simulator):
        worker.play(job._replace(simulator=simulator), watch)
    return frames


def of_brax(env: Any, states: list[Any]) -> Iterator[Image.Image]:
    """Gymnasium's renderer, unlike MuJoCo's own, picks its OpenGL when it is used."""
    import mujoco
    from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

    model = getattr(getattr(env, "sys", env), "mj_model", None)
    if model is None:
        raise ValueError(f"{type(env).__name__} cannot be drawn, as it has no model of MuJoCo.")
    data = mujoco.MjData(model)
    camera = {"camera_id": 0} if model.ncam else {}
    with headless(), _needs_opengl():
        renderer = MujocoRenderer(model, data, width=480, height=360, **camera)
        pictures = []
        with contextlib.closing(renderer):
            for state in states:
                data.qpos[:] = state.data.qpos if hasattr(state, "data") else state.pipeline_state.q
                mujoco.mj_forward(model, data)
                pictures.append(Image.fromarray(renderer.render("rgb_array")))
    # Not yielded one by one, which would leave the environment variables changed after an error.
    return iter(pictures)


def _picture(env: Any) -> Image.Image:
    inner = env.unwrapped
    if "rgb_array" not in inner.metadata.get("render_modes", ()):
        raise ValueError(
            f"{type(inner).__name__} cannot be drawn. Give it a render() that returns an image, "
            "and list 'rgb_array' in its metadata['render_modes']."
        )
    inner.render_mode = "rgb_array"
    with _needs_opengl() if hasattr(inner, "mujoco_renderer") else contextlib.nullcontext():
        return Image.fromarray(np.asarray(inner.render(), np.uint8)).convert("RGB")


@contextlib.contextmanager
def _needs_opengl() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"MuJoCo could not draw ({error}). With no screen it needs EGL, such as Debian's "
            "libegl1 and libgl1-mesa-dri; or libosmesa6, with MUJOCO_GL=osmesa."
        ) from error
