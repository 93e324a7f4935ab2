"""Making figures and writing them, still or moving."""

import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from evojax_lab.io.storage import Path, write_atomically

T = TypeVar("T")
Place = Path | Axes | None

MAX_FRAMES = 100


def still(draw: Callable[[Axes], None], path: Place) -> Figure:
    """Draw on the user's axes, or else on new ones, and write the figure if there is a path."""
    if isinstance(path, Axes):
        draw(path)
        return cast(Figure, path.get_figure(root=True))
    if path is None:
        from matplotlib import pyplot  # It picks a GUI backend, which a file does not need.

        figure = pyplot.figure(figsize=(6.4, 4), layout="constrained")
        draw(figure.subplots())
        return figure
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    draw(figure.subplots())
    kind = pathlib.Path(path).suffix[1:] or "png"
    # Publishers refuse the Type 3 fonts that matplotlib embeds by default.
    with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
        write_atomically(path, lambda file: figure.savefig(file, format=kind, dpi=120))
    return figure


def moving(draw: Callable[[Axes, T], None], frames: Sequence[T], path: Place) -> Figure:
    """Write a GIF with a picture for each frame, and return the figure of the last."""
    path = gif_path(path)
    figure = Figure(figsize=(5.6, 4), dpi=80)
    axes = figure.subplots()

    def picture(frame: T) -> Image.Image:
        axes.clear()
        draw(axes, frame)
        return snapshot(figure)

    write_gif((picture(frames[i]) for i in spaced(len(frames))), path, milliseconds=120)
    return figure


def frames(shown: Any) -> Sequence[Any]:
    """Return what is shown as a list that is not empty."""
    if isinstance(shown, Sequence) and not shown:
        raise ValueError("There are no frames. Collect them with evolve(callback=frames.append).")
    return shown if isinstance(shown, Sequence) else [shown]


def padded(values: np.ndarray) -> tuple[float, float]:
    """Return an axis's limits, with a margin around the values."""
    low = float(values.min())
    high = float(values.max())
    margin = 0.15 * (high - low) or 1
    return low - margin, high + margin


def is_gif(path: Place) -> TypeGuard[Path]:
    return not isinstance(path, Axes | None) and pathlib.Path(path).suffix.lower() == ".gif"


def gif_path(path: Place) -> Path:
    if not is_gif(path):
        raise ValueError(f"An animation needs a path that ends in .gif, got {path!r}.")
    return path


def spaced(n: int) -> list[int]:
    """Return at most `MAX_FRAMES` indices below `n`, evenly spaced, the first and last included."""
    return np.linspace(0, n - 1, min(n, MAX_FRAMES)).round().astype(int).tolist()


def snapshot(figure: Figure) -> Image.Image:
    pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def write_gif(pictures: Iterable[Image.Image], path: Path, milliseconds: int) -> None:
    first, *rest = (picture.quantize(method=Image.Quantize.FASTOCTREE) for picture in pictures)
    write_atomically(
        path,
        lambda file: first.save(
            file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0
        ),
    )
