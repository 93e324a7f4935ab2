"""Running a recipe, and writing what it made."""

import inspect
import pathlib
import time
from typing import Any

import numpy as np

from evojax_lab import plot
from evojax_lab.core import promotion
from evojax_lab.engine.evolve import evolve
from evojax_lab.experiments.recipe import Recipe
from evojax_lab.io.result import Result


@promotion.relaxed
def run_and_write(
    recipe: Recipe,
    seed: int,
    folder: pathlib.Path,
    *,
    draw: bool,
    checkpoint_dir: pathlib.Path | None = None,
) -> tuple[Result, dict[str, Any]]:
    """Run one seed, and write its files, figures only if `draw`. Return it and its summary."""
    figures = recipe.figures if draw else ()
    frames: list[Result] = []
    needs_frames = any(map(_shows_frames, figures))
    is_resumed = checkpoint_dir is not None and checkpoint_dir.exists()
    began = time.perf_counter()
    result = evolve(
        recipe.strategy,
        recipe.problem,
        seed=seed,
        checkpoint_dir=checkpoint_dir,
        callback=frames.append if needs_frames else None,
        **recipe.options,
    )
    seconds = time.perf_counter() - began

    result.save(folder / "solution.npz")
    result.to_csv(folder / "history.csv")
    if result.stop_reason == "interrupted":
        figures = ()
    for name in figures:
        if is_resumed and _shows_frames(name) and (folder / name).exists():
            continue  # A resumed run has only its last frames.
        figure = getattr(plot, name.partition(".")[0])
        problem = [recipe.problem] * ("problem" in inspect.signature(figure).parameters)
        figure(*problem, frames if _shows_frames(name) else result, folder / name)
    measure = recipe.measure and {
        "name": recipe.measure[0],
        "value": float(recipe.measure[1](result)),
    }
    return result, {
        "seed": seed,
        "value": np.asarray(result.value).tolist(),
        "measure": measure,
        "findings": recipe.findings(result.solution),
        "reference": recipe.reference
        and dict(zip(("name", "value"), recipe.reference, strict=True)),
        "generations": result.generations,
        "evaluations": result.evaluations,
        "stop_reason": result.stop_reason,
        "seconds": seconds,
        "hardware": result.hardware,
        "files": [str(folder / name) for name in ("solution.npz", "history.csv", *figures)],
    }


def _shows_frames(figure: str) -> bool:
    return figure == "maze.png" or (figure.endswith(".gif") and figure != "episode.gif")
