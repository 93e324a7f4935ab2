"""A search over the landscape of a problem with two parameters."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evojax_lab.core import checks, promotion
from evojax_lab.core.genome import Layout
from evojax_lab.core.problem import Problem
from evojax_lab.core.random import Stream, as_key, stream_key
from evojax_lab.core.variables import Binary, Integer, Real
from evojax_lab.engine.evaluator import Evaluator
from evojax_lab.io.result import Result, next_genomes
from evojax_lab.plot import canvas
from evojax_lab.plot.canvas import Place

_LEVELS = 24
_MAX_POINTS = 2000


@promotion.relaxed
def landscape(
    problem: Problem,
    shown: Result | Sequence[Result],
    path: Place = None,
    *,
    limits: Any = None,
    resolution: int | None = None,
) -> Figure:
    """Plot a result's population and winner over the problem's values; lighter is better.

    A list of results, as `callback=frames.append` collects, shows the path of the search too. It
    makes a GIF if `path` ends in `.gif`.

    Args:
        problem: one with one objective and two parameters: plain floats, `Real` or `Integer`.
        shown: a `Result`, or a list of them.
        path: a file to write, or matplotlib axes to draw on. Without it, a pyplot figure is made.
        limits: `((x_low, x_high), (y_low, y_high))`. By default the bounds, or else what holds
            `x0` and the search.
        resolution: grid points along each axis: 200, or 30 for a `HostProblem`.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> result = el.evolve(el.GA(), problem, generations=5)
    >>> figure = el.plot.landscape(problem, result, "landscape.png", resolution=20)
    """
    results = canvas.frames(shown)
    for result in results:
        checks.instance("What is shown", result, Result, "what evolve returns")
    evaluator = Evaluator(problem, devices=jax.local_devices())
    bound = evaluator._bound
    scales = _scales(bound.layout)
    if bound.layout.dim != 2 or len(bound.signs) != 1:
        raise ValueError(
            f"plot.landscape needs 2 parameters and 1 objective, got {bound.layout.dim} and "
            f"{len(bound.signs)}. Wrap the function so that it holds the others fixed."
        )
    default = 200 if bound.facts.is_compiled else 30
    size = (
        default
        if resolution is None
        else checks.count("resolution", resolution, minimum=2, maximum=2000)
    )

    results = [results[i] for i in canvas.spaced(len(results))]
    winners = [bound.genomes(x.solution.params, "The result")[0] for x in results]
    populations = [np.asarray(bound.inside(next_genomes(x, _MAX_POINTS))) for x in results]
    centers = [np.asarray(bound.inside(np.asarray(x.strategy.recommend(x.state)))) for x in results]
    trail = np.array(centers)
    points = np.vstack([evaluator.space.x0, trail, winners, *populations])
    view = _view(limits, bound.box, points, scales)

    xs, ys = np.meshgrid(*(np.linspace(low, high, size) for low, high in view))
    grid = np.stack([xs.ravel(), ys.ravel()], axis=1)
    key = as_key(stream_key(0, Stream.EVALUATE))
    fitness = np.asarray(evaluator(key, grid, results[-1].stats).fitness, float)
    is_shown = np.isfinite(fitness)
    if bound.box is not None:
        lower, upper = np.asarray(bound.box)
        is_shown &= ((grid >= lower) & (grid <= upper)).all(axis=1)
    # Colours follow ranks, which show a narrow valley as well as a bowl.
    ranks = np.searchsorted(np.sort(fitness[is_shown]), fitness) / max(is_shown.sum(), 1)
    shades = np.ma.array(ranks, mask=~is_shown).reshape(xs.shape)

    labels = _labels(bound.layout)

    def placed(genomes: np.ndarray) -> list[np.ndarray]:
        """Return the two coordinates of `genomes` `[..., 2]`, in the user's units."""
        genes = np.moveaxis(genomes, -1, 0)
        return [x.decode(g[..., None]) if x else g for x, g in zip(scales, genes, strict=True)]

    def draw(axes: Axes, i: int) -> None:
        axes.contourf(
            *placed(np.stack([xs, ys], axis=-1)),
            shades,
            levels=np.linspace(0, 1, _LEVELS),
            cmap="Blues_r",
        )
        if len(results) > 1:
            axes.plot(*placed(trail[: i + 1]), color="C1", linewidth=1.2, label="path")
        dots: dict[str, Any] = {"edgecolors": "white", "linewidths": 0.5, "zorder": 3}
        x, y = placed(populations[i])
        best_x, best_y = placed(winners[i])
        axes.scatter(x, y, s=16, color="0.1", label="population", **dots)
        axes.scatter(best_x, best_y, s=160, marker="*", color="C3", label="winner", **dots)
        for name, scale, ends, label in zip("xy", scales, placed(view.T), labels, strict=True):
            kind = "log" if scale and scale.log else "linear"
            axes.set(**{f"{name}scale": kind, f"{name}lim": ends, f"{name}label": label})
        axes.set_title(f"generation {results[i].generations}, value {results[i].value:.4g}")
        axes.legend(loc="upper left")

    if canvas.is_gif(path):
        return canvas.moving(draw, range(len(results)), path)
    return canvas.still(lambda axes: draw(axes, len(results) - 1), path)


def _scales(layout: Layout) -> list[Real | None]:
    """Return what turns each of two genes into a coordinate; None for a plain float."""
    scales: list[Real | None] = [None, None]
    for variable, span in zip(layout.kinds, layout.spans, strict=True):
        genes = slice(*span)
        if variable is None or not variable.size:
            continue
        if isinstance(variable, Binary):
            variable = variable._searched()
        if not isinstance(variable, Real | Integer) or variable.count == 1:
            raise ValueError(
                "plot.landscape needs 2 parameters that each span an axis, as "
                f"{layout.name(genes.start)} does not. Wrap the function so that it holds it fixed."
            )
        # A discrete value's cell reaches half a step beyond it.
        rim = (variable.step or isinstance(variable, Integer)) / 2
        lower, upper = (np.broadcast_to(x, variable.shape).flat for x in variable._ends())
        scales[genes] = [
            Real(low - rim, high + rim, log=variable.log)
            for low, high in zip(lower[:2], upper[:2], strict=True)
        ]
    return scales


def _labels(layout: Layout) -> list[str]:
    if layout.variables is None or len(layout.kinds) != 2:
        return ["x[0]", "x[1]"]
    return ["x" + path.replace("$", r"\$") for path in layout.paths()]


def _view(limits: Any, box: Any, points: np.ndarray, scales: list[Real | None]) -> np.ndarray:
    """Return the limits of the two genes, `[2, 2]`."""
    if limits is not None:
        view = np.asarray(limits, float)
        if view.shape != (2, 2) or not np.isfinite(view).all() or (view[:, 0] >= view[:, 1]).any():
            raise ValueError(f"limits must be ((x_low, x_high), (y_low, y_high)), got {limits!r}.")
        ends = zip(scales, view, strict=True)
        return np.array([x.encode(y.clip(*x._ends()))[:, 0] if x else y for x, y in ends])
    view = np.array([canvas.padded(column) for column in points.T])
    if box is None:
        return view
    walls = np.asarray(box, float).T
    return np.where(np.isfinite(walls) & (walls[:, :1] < walls[:, 1:]), walls, view)
