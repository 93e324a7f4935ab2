"""The history of one run or of several."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from evojax_lab.core import checks
from evojax_lab.core.node import Node
from evojax_lab.io.result import Result
from evojax_lab.plot import canvas
from evojax_lab.plot.canvas import Place

Runs = Result | Sequence[Result]

_LONGEST_VALUE = 24  # characters in a legend


def history(
    results: Runs | Mapping[str, Runs], path: Place = None, *, metric: str | None = None
) -> Figure:
    """Plot the best and the mean value of each generation, or another `metric` of the history.

    Several runs are compared by their best values. In a dict, the runs under one name, such as the
    seeds of a recipe, share a colour. Positive values that span decades get a log scale.

    Args:
        results: a `Result`, a list of them, or a dict of either under names for the legend.
        path: a file to write, or matplotlib axes to draw on. Without it, a pyplot figure is made.
        metric: a key of `result.history`.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> figure = el.plot.history(el.evolve(el.GA(), problem, generations=5), "history.png")
    """
    named: Mapping[str, Any] = (
        results if isinstance(results, Mapping) else {metric or "best": results}
    )
    groups = [(str(k), list(v) if isinstance(v, Sequence) else [v]) for k, v in named.items()]
    runs = [run for _, group in groups for run in group]
    _check(runs, metric or "best")
    curves = [(k, [run.history[metric or "best"] for run in v]) for k, v in groups]
    if len(runs) == 1 and metric is None:
        curves.append(("mean", [runs[0].history["mean"]]))
    labels, series = _by_objective(curves)

    def draw(axes: Axes) -> None:
        handles = []
        for i, group in enumerate(series):
            for values in group:
                (line,) = axes.plot(
                    np.arange(1, len(values) + 1),
                    values,
                    **_style(i),
                    alpha=1 if len(group) == 1 else 0.6,
                    marker="." if len(values) < 30 else None,
                )
            handles.append(line)
        _finish(axes, [x for group in series for x in group], handles, labels, metric or "value")

    return canvas.still(draw, path)


def sweep(results: Sequence[Result], path: Place = None, *, metric: str = "best") -> Figure:
    """Plot each setting's median over the seeds, with bands for the quartiles and for the range.

    Runs share a band if they have the same strategy, in all its fields, so the results of several
    sweeps can be joined. A run that ended early counts with its last value from there on.

    Args:
        results: what `sweep` returns, or any list of results on one problem.
        path: a file to write, or matplotlib axes to draw on. Without it, a pyplot figure is made.
        metric: a key of `result.history`.

    >>> problem = el.FunctionProblem(el.functions.sphere, [1, 1], direction="minimize")
    >>> results = [el.evolve(el.GA(), problem, generations=5, seed=seed) for seed in range(3)]
    >>> figure = el.plot.sweep(results, "sweep.png", metric="mean")
    """
    runs: Any = results if isinstance(results, Sequence) else [results]
    _check(runs, metric)
    groups: dict[Hashable, list[Result]] = {}
    for run in runs:
        groups.setdefault(_identity([_fields(run), run.settings]), []).append(run)
    names = [name or metric for name in _names([group[0] for group in groups.values()])]
    curves = [[run.history[metric] for run in group] for group in groups.values()]
    labels, series = _by_objective(list(zip(names, curves, strict=True)))

    def draw(axes: Axes) -> None:
        handles = []
        for i, runs in enumerate(series):
            length = max(map(len, runs))
            rows = np.array([np.pad(x, (0, length - len(x)), "edge") for x in runs], float)
            rows[:, np.isnan(rows).all(axis=0)] = np.inf  # leaves a gap, where NaN would warn
            low, first, third, high = np.nanquantile(rows, [0, 0.25, 0.75, 1], 0, method="nearest")
            x = np.arange(1, length + 1)
            handles += axes.plot(x, np.nanmedian(rows, axis=0), **_style(i))
            axes.fill_between(x, first, third, color=f"C{i}", alpha=0.25, linewidth=0)
            axes.fill_between(x, low, high, color=f"C{i}", alpha=0.08, linewidth=0)
        _finish(axes, [x for runs in series for x in runs], handles, labels, metric)

    return canvas.still(draw, path)


def _check(runs: Sequence[Any], metric: str) -> None:
    for run in runs or [None]:
        checks.instance("Each run", run, Result, "what evolve or sweep returns")
        checks.one_of("metric", metric, run.history)


def _fields(run: Result) -> dict[str, Any]:
    """Return the class and the fields of a run's strategy, and of its parts, by dotted names."""

    def walk(name: str, node: Any) -> dict[str, Any]:
        if not isinstance(node, Node):
            return {name: node}
        found = {name: type(node)}
        for field in (x.name for x in dataclasses.fields(node)):  # type: ignore[arg-type]
            value = "default" if node._is_default(field) else getattr(node, field)
            found |= walk(f"{name}.{field}".lstrip("."), value)
        return found

    fields = walk("", run.strategy)
    if "restarts" in run.history:  # Restarts change these two, in each seed to other values.
        fields = {k: x for k, x in fields.items() if k.split(".")[-1] not in ("pop_size", "sigma")}
        fields |= {"pop_size": run.history["pop_size"][:1].sum(), "restarts": True}
    return fields


def _identity(value: Any) -> Hashable:
    """Return a key that tells apart values that print alike."""
    if isinstance(value, Mapping):
        return frozenset((key, _identity(x)) for key, x in value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), _identity([getattr(value, x.name) for x in dataclasses.fields(value)])
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return tuple(map(_identity, value))
    return value if isinstance(value, Hashable) else id(value)


def _names(runs: list[Result]) -> list[str]:
    """Name each run by its settings, and by whatever else sets its strategy apart."""
    fields, names = [_fields(run) for run in runs], []
    keys = [{name: _identity(x) for name, x in own.items()} for own in fields]
    for run, own, key in zip(runs, fields, keys, strict=True):
        kin = [other for other in keys if other[""] is key[""]]
        shown = {k: x for k, x in own.items() if any(y.get(k, key[k]) != key[k] for y in kin)}
        if "restarts" in own and not all("restarts" in other for other in kin):
            shown["restarts"] = True
        words = [f"{name}={_short(x)}" for name, x in (shown | run.settings).items()]
        names.append(", ".join([own[""].__name__] * (len(kin) < len(runs)) + words))
    counts = Counter(names)
    return [x + f" ({names[: i + 1].count(x)})" * (counts[x] > 1) for i, x in enumerate(names)]


def _short(value: Any) -> str:
    value = type(value) if isinstance(value, Node) else value
    text = f"{value:g}" if isinstance(value, float) else getattr(value, "__name__", str(value))
    text = " ".join(text.split())
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 3] + "..."


def _style(i: int) -> dict[str, Any]:
    return {"color": f"C{i}", "linestyle": ("-", "--", ":", "-.")[i // 10 % 4]}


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


def _by_objective(curves: list[tuple[str, list[np.ndarray]]]) -> tuple[list[str], list[Any]]:
    """Return labels, and for each the runs' columns `[generations]`, one for each objective."""
    series: dict[tuple[int, str], list[np.ndarray]] = {}
    for i, (name, runs) in enumerate(curves):
        for run in filter(len, runs):
            for j, column in enumerate(run.reshape(len(run), -1).T):
                label = f"{name}, objective {j}" if run.ndim > 1 else name
                series.setdefault((i, label), []).append(column)
    if not series:
        raise ValueError("There is nothing to plot: no run has finished a generation.")
    return [label for _, label in series], list(series.values())
