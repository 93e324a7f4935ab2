"""An `Optimizer` in a file: its arguments, its run, and its trials."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from evojax_lab.core.bounds import box_of
from evojax_lab.core.genome import Layout
from evojax_lab.core.strategy import Strategy
from evojax_lab.engine.optimizer.search import Progress, Row, Search
from evojax_lab.engine.optimizer.trials import Ledger
from evojax_lab.io import identity, locks, migration, settings, snapshot, storage, variables
from evojax_lab.io.storage import Path

FORMAT = storage.Format("optimizer", version=2)
_STATES = "pending", "complete", "failed"


def write(path: Path, search: Search, pending: list[Row], idle: int) -> None:
    run, ledger = search.run, search.ledger
    problem: Any = run.scoring.problem
    layout, taken, (entry,) = problem._layout, run.snapshot(), run.entries
    leaves = zip(layout.treedef.flatten_up_to(problem.x0), layout.kinds, layout.dtypes, strict=True)
    trees = {
        "x0": layout.treedef.unflatten(kind or np.asarray(x, dtype) for x, kind, dtype in leaves),
        "bounds": None if problem.bounds is None else box_of(problem.bounds, layout),
        "init": run.given[0],
        "run": snapshot.to_arrays(taken.trees),
        **_trials(ledger),
        "offered": _stacked(search.offered),
        "ready": _stacked(search.ready),
        "pending": _stacked(pending),
    }
    info = {
        "direction": problem.direction,
        "seed": entry.seed,
        "strategy": settings.to_json(entry.strategy),
        "restarts": settings.to_json(run.options.restarts),
        "identity": _identity(search),
        "defaults": run.options.inherited["defaults"],
        "run": taken.info,
        "behavior_size": ledger.reader.behavior_size,
        "constraints": ledger.reader.num_constraints,
        "progress": dataclasses.asdict(search.progress),
        "idle": idle,
    }
    with locks.beside(path):
        _require_nothing_lost(path, trees)
        storage.write(path, trees, info, FORMAT.version, FORMAT)


def _trials(ledger: Ledger) -> dict[str, np.ndarray]:
    return {
        "points": np.array(ledger.points),
        "states": np.array([_STATES.index(x.state) for x in ledger.trials], np.int8),
        "outputs": np.array([row for _, row in sorted(ledger.outputs.items())]),
    }


def _require_nothing_lost(path: Path, own: dict[str, Any]) -> None:
    """Refuse to replace a file whose trials and results are not all among one's own."""
    if not storage.holds(path, FORMAT):
        return
    saved, _ = storage.read(path, FORMAT)
    states = saved["states"]
    count = len(states)
    is_told = states != _STATES.index("pending")
    has_all = count == 0 or (
        np.array_equal(saved["points"], own["points"][:count])
        and np.array_equal(states[is_told], own["states"][:count][is_told])
    )
    complete = _STATES.index("complete")
    if has_all and len(saved["outputs"]):
        own_ids = np.flatnonzero(own["states"] == complete)
        own_rows = own["outputs"][np.searchsorted(own_ids, np.flatnonzero(states == complete))]
        has_all = np.array_equal(saved["outputs"], own_rows, equal_nan=True)
    if not has_all:
        raise FileExistsError(
            f"{path} holds trials or results that this optimizer lacks, so it was left as it is. "
            "To keep both, load it again and give it this optimizer's new results, by tell or add. "
            "To start afresh, delete it or save under another name."
        )


class Saved:
    def __init__(self, path: Path) -> None:
        self._path, (self._trees, self._info) = path, storage.read(path, FORMAT)

    def arguments(self, strategy: Strategy | None, like: Any) -> dict[str, Any]:
        """Return those that make the optimizer as it began."""
        trees, info, path = self._trees, self._info, self._path
        if strategy is None and info["strategy"] is None:
            raise ValueError(
                f"The {info['identity']['strategy']} in {path} has a class or a function that a "
                "file cannot hold. Pass it as strategy=."
            )
        strategy = settings.from_json(info["strategy"]) if strategy is None else strategy
        x0 = variables.restored(trees["x0"], like, path)
        layout, direction = Layout.on_host(x0), info["direction"]
        box, init = trees["bounds"], trees["init"]
        return {
            "strategy": migration.with_defaults(strategy, info["defaults"]),
            "x0": x0,
            "direction": direction if isinstance(direction, str) else tuple(direction),
            "bounds": None if box is None else tuple(_side(x, layout) for x in box),
            "seed": info["seed"],
            "init": None if init is None else layout.unflatten(init),
            "restarts": settings.from_json(info["restarts"]),
            "defaults": info["defaults"],
        }

    def restore(self, search: Search) -> tuple[list[Row], int]:
        """Put a new search where the saved one was. Also return its pending rows and `idle`."""
        trees, info, ledger = self._trees, self._info, search.ledger
        if difference := identity.differences(info["identity"], _identity(search)):
            raise ValueError(f"{self._path} holds another search: {difference}. Undo that.")
        if info["constraints"] is not None:
            search.shape(info["behavior_size"], info["constraints"])
        ledger.reader.behavior_size = info["behavior_size"]
        ledger.reader.num_constraints = info["constraints"]
        try:
            search.run.restore(trees["run"], info["run"], search.run.carry, may_lack=False)
        except LookupError as error:
            raise ValueError(f"{self._path} holds another search: {error.args[0]}.") from None
        outputs = iter(trees["outputs"])
        for point, state in zip(trees["points"], trees["states"], strict=True):
            trial = ledger.open(point)
            if _STATES[state] != "pending":
                ledger.close(trial.id, next(outputs) if _STATES[state] == "complete" else None)
        search.offered, search.ready = _rows(trees["offered"]), _rows(trees["ready"])
        search.progress = Progress(**info["progress"])
        return _rows(trees["pending"]), info["idle"]


def _identity(search: Search) -> identity.Identity:
    run = search.run
    named = {
        "strategy": run.entries[0].strategy,
        "jax_enable_x64": jax.config.read("jax_enable_x64"),
    }
    lines = identity.describe(named, run.scoring.problem, identity.summary)
    return {name: line for name, line in lines.items() if not name.startswith("problem")}


def _stacked(rows: list[Row]) -> dict[str, np.ndarray]:
    return {name: np.array([getattr(row, name) for row in rows]) for name in Row._fields}


def _rows(columns: dict[str, np.ndarray]) -> list[Row]:
    lists = [
        columns[name] if columns[name].ndim > 1 else columns[name].tolist() for name in Row._fields
    ]
    return [Row(*fields) for fields in zip(*lists, strict=True)]


def _side(flat: np.ndarray, layout: Layout) -> Any:
    """Return a bound on the genome in the shape of `x0`, with None for each variable."""
    parts = np.split(flat, np.cumsum([math.prod(shape) for shape in layout.shapes])[:-1])
    leaves = zip(parts, layout.shapes, layout.kinds, strict=True)
    return layout.treedef.unflatten(None if kind else x.reshape(shape) for x, shape, kind in leaves)
