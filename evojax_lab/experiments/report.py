"""Running a recipe, and writing what it made."""

import csv
import io
import pathlib
import time
from typing import Any

from evojax_lab import plot
from evojax_lab.engine.evolve import evolve
from evojax_lab.engine.result import Result
from evojax_lab.engine.storage import write_atomically
from evojax_lab.experiments.recipe import Recipe


def run_and_write(
    recipe: Recipe, seed: int, folder: pathlib.Path, *, draw: bool
) -> tuple[Result, dict[str, Any]]:
    """Run one seed, and write its files, figures only if `draw`. Return it and its summary."""
    figures = recipe.figures if draw else ()
    frames: list[Result] = []
    needs_frames = any(name.endswith(".gif") and name != "episode.gif" for name in figures)
    began = time.perf_counter()
    result = evolve(
        recipe.strategy,
        recipe.problem,
        seed=seed,
        callback=frames.append if needs_frames else None,
        **recipe.options,
    )
    seconds = time.perf_counter() - began

    result.save(folder / "solution.npz")
    _write_history(result, folder / "history.csv")
    if result.stop_reason == "interrupted":
        figures = ()
    for name in figures:
        kind, suffix = name.split(".")
        shown = frames if suffix == "gif" and kind != "episode" else result
        getattr(plot, kind)(recipe.problem, shown, folder / name)
    return result, {
        "seed": seed,
        "value": result.value,
        "findings": recipe.findings(result.solution),
        "reference": recipe.reference
        and dict(zip(("name", "value"), recipe.reference, strict=True)),
        "generations": result.generations,
        "evaluations": result.evaluations,
        "stop_reason": result.stop_reason,
        "seconds": seconds,
        "files": [str(folder / name) for name in ("solution.npz", "history.csv", *figures)],
    }


def _write_history(result: Result, path: pathlib.Path) -> None:
    text = io.StringIO()
    rows = zip(range(1, result.generations + 1), *result.history.values(), strict=True)
    csv.writer(text).writerows([["generation", *result.history], *rows])
    write_atomically(path, lambda file: file.write(text.getvalue().encode()))
