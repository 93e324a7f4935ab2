"""A drawing of a network that NEAT grew."""

from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch

from evojax_lab.core import promotion
from evojax_lab.io.result import Result
from evojax_lab.io.solution import Solution
from evojax_lab.neat.network import NEATNetwork
from evojax_lab.neat.tables import Tables
from evojax_lab.plot import canvas
from evojax_lab.plot.canvas import Place

_MAX_NAMED = 16  # nodes in a column


@promotion.relaxed
def network(solution: Result | Solution, path: Place = None) -> Figure:
    """Draw a `NEATNetwork` from its inputs, on the left, to its outputs.

    Positive weights are blue and negative ones red, wider with size. Disabled ones are dotted.

    Args:
        solution: a `Result` or a `Solution` whose network is a `NEATNetwork`.
        path: a file to write, or matplotlib axes to draw on. Without it, a pyplot figure is made.

    >>> problem = el.experiments.get("xor-neat").problem
    >>> result = el.evolve(el.NEAT(), problem, generations=20)
    >>> figure = el.plot.network(result, "network.png")
    """
    solution = solution.solution if isinstance(solution, Result) else solution
    if not isinstance(getattr(solution, "network", None), NEATNetwork):
        raise ValueError(f"This plot needs a solution of a NEATNetwork, got {solution!r}.")
    tables: Any = Tables.of_params(jax.device_get(solution.params["params"]))
    count = np.count_nonzero(tables.innovation)
    links = np.stack([tables.source, tables.target], axis=1)[:count].astype(int)
    position = tables.position[tables.node > 0]
    column = _columns(position, links, is_output=position == len(tables.node))
    places = np.zeros((len(column), 2))
    for x in np.unique(column):
        rows = np.flatnonzero(column == x)
        places[rows] = np.stack([column[rows], 1 - (np.arange(len(rows)) + 0.5) / len(rows)], 1)

    def draw(axes: Axes) -> None:
        widest = np.abs(tables.weight * tables.enabled).max() or 1
        for (a, b), weight, is_on in zip(links, tables.weight, tables.enabled, strict=False):
            style = {"color": "0.7", "linestyle": ":", "linewidth": 0.8}
            if is_on:
                color = "C0" if weight > 0 else "C3"
                width = 0.4 + 3 * abs(weight) / widest
                style = {"color": color, "linewidth": width}
            # A link that skips a column bends, or it could pass for two through a node there.
            bend = f"arc3,rad={0.12 * (column[b] - column[a] > 1)}"
            arrow = FancyArrowPatch(places[a], places[b], arrowstyle="-", connectionstyle=bend)
            arrow.set(alpha=0.8, **style)
            axes.add_artist(arrow)
        sizes = 260 / np.maximum(np.bincount(column)[column] / _MAX_NAMED, 1) ** 2
        axes.scatter(
            places[:, 0], places[:, 1], s=sizes, color="white", edgecolor="black", zorder=3
        )
        for x, letter, side in (0, "x", -1), (column.max(), "y", 1):
            rows = np.flatnonzero(column == x)
            for i, row in enumerate(rows if len(rows) <= _MAX_NAMED else []):
                name = "bias" if x == 0 and row == rows[-1] else f"{letter}{i}"
                offset: Any = {"xytext": (24 * side, 0), "textcoords": "offset points"}
                axes.annotate(name, places[row], ha="center", va="center", **offset)
        title = f"{tables.is_hidden.sum()} hidden, {int(tables.enabled.sum())} connections"
        axes.set(xlim=canvas.padded(column), ylim=(-0.05, 1.05), title=title)
        axes.set_axis_off()

    return canvas.still(draw, path)


def _columns(position: np.ndarray, links: np.ndarray, is_output: np.ndarray) -> np.ndarray:
    """Return the longest path to each node, with all outputs in the last column."""
    column = np.zeros(len(position), int)
    for source, target in links[np.argsort(position[links[:, 1]])]:
        column[target] = max(column[target], column[source] + 1)
    return np.where(is_output, column.max(), column)
