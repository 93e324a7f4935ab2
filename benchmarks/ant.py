"""Train the recipe `ant`, which needs an accelerator: `python benchmarks/ant.py`."""

import pathlib
import time
from typing import Annotated

import machine
import typer

import evojax_lab as el


def main(
    seed: int = 0,
    data: Annotated[pathlib.Path | None, typer.Option(help="A JSON file for the figures.")] = None,
):
    print(machine.describe())
    recipe = el.experiments.get("ant")
    began = time.perf_counter()
    curve = []

    def note(result):
        point = {
            "generations": result.generations,
            "seconds, with compiling": round(time.perf_counter() - began, 1),
            "return": round(result.value, 1),
        }
        print(point, flush=True)
        curve.append(point)
        if data is not None:
            machine.write_figures(data, {"seed": seed, "rows": curve})

    el.evolve(recipe.strategy, recipe.problem, seed=seed, callback=note, **recipe.options)


if __name__ == "__main__":
    typer.run(main)
