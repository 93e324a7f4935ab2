"""The history of one run or of several."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from evojax_lab.core import checks
from evojax_lab.engine.result import Result
from evojax_lab.plot import canvas
from evojax_lab.plot.canvas import Place

Runs = Result | Sequence[Result]


def history(
    results: Runs | Mapping[str, Runs], path: Place = None, *, metric: str | None = None
) -> Figure:
    """Plot the best and the mean value of each generation, or another `metric` of the history.

    Several runs are compared by their best values. In a dict, the runs under one name, such as the
    seeds of a recipe, share a colour. Positive values that span decades get a log scale.
    """
    groups: Mapping[str, Any] = (
        results if isinstance(results, Mapping) else {metric or "best": results}
    )
    groups = {str(k): list(v) if isinstance(v, Sequence) else [v] for k, v in groups.items()}
    runs = [run for group in groups.values() for run in group]
    for run in runs or [None]:
        checks.instance("Each run", run, Result, "what evolve returns")
        checks.one_of("metric", metric or "best", run.history)
    curves = [(k, [run.history[metric or "best"] for run in v]) for k, v in groups.items() if v]
    if len(runs) == 1 and metric is None:
        curves.append(("mean", [runs[0].history["mean"]]))
    labels, series = zip(*(x for curve in curves for x in _by_objective(*curve)), strict=True)

    def draw(axes: Axes) -> None:
        handles = []
        for i, group in enumerate(series):
            for values in group:
                (line,) = axes.plot(
                    np.arange(1, len(values) + 1),
                    values,
                    color=f"C{i}",
                    alpha=1 if len(group) == 1 else 0.6,
                    marker="." if len(values) < 30 else None,
                )
            handles.append(line)
        _finish(axes, [x for group in series for x in group], handles, labels, metric or "value")

    return canvas.still(draw, path)


def sweep(results: Sequence[Result], path: Place = None, *, metric: str = "best") -> Figure:
    """Plot each setting's median over the seeds, with bands for the quartiles and for the range.

    A run that ended early counts with its last value from there on.
    """
    groups: dict[str, list[np.ndarray]] = {}
    runs: Any = results if isinstance(results, Sequence) else [results]
    for run in runs or [None]:
        checks.instance("Each run", run, Result, "what sweep returns")
        name = ", ".join(f"{key}={_short(x)}" for key, x in run.settings.items()) or metric
        groups.setdefault(name, []).append(
            run.history[checks.one_of("metric", metric, run.history)]
        )
    labels, series = zip(
        *(x for group in groups.items() for x in _by_objective(*group)), strict=True
    )

    def draw(axes: Axes) -> None:
        handles = []
        for i, runs in enumerate(series):
            length = max(map(len, runs))
            rows = np.array([np.pad(x, (0, length - len(x)), "edge") for x in runs], float)
            rows[:, np.isnan(rows).all(axis=0)] = np.inf  # leaves a gap, where NaN would warn
            low, first, third, high = np.nanquantile(rows, [0, 0.25, 0.75, 1], 0, method="nearest")
            x, style = np.arange(1, length + 1), ("-", "--", ":", "-.")[i // 10 % 4]
            handles += axes.plot(x, np.nanmedian(rows, axis=0), style, color=f"C{i}")
            axes.fill_between(x, first, third, color=f"C{i}", alpha=0.25, linewidth=0)
            axes.fill_between(x, low, high, color=f"C{i}", alpha=0.08, linewidth=0)
        _finish(axes, [x for runs in series for x in runs], handles, labels, metric)

    return canvas.still(draw, path)


def _short(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else getattr(value, "__name__", str(value))


def _finish(axes: Axes, curves: list[np.ndarray], handles: Any, labels: Any, name: str) -> None:
    values = np.concatenate(curves, dtype=float)
    values = values[np.isfinite(values)]
    least = values.min(where=values > 0, initial=np.inf)
    if values.size and values.min() > 0 and values.max() / 100 > least:
        axes.set_yscale("log")
    elif values.size and values.min() == 0 and values.max() / 1e4 > least:
        axes.set_yscale("symlog", linthresh=least)  # An optimum that is hit exactly has no log.
        axes.set_ylim(bottom=0)
    axes.set_xlabel("generation")
    axes.set_ylabel(name, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    # Set afterwards, a name is neither read as mathematics nor dropped for a leading `_`.
    legend = axes.legend(handles, ["-"] * len(handles))
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def _by_objective(name: str, runs: list[np.ndarray]) -> list[tuple[str, list[np.ndarray]]]:
    if runs[0].ndim == 1:
        return [(name, runs)]
    return [(f"{name}, objective {i}", [x[:, i] for x in runs]) for i in range(runs[0].shape[1])]
