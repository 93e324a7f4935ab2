"""Speed beside other libraries, on the same work: `python benchmarks/speed.py [NAME...]`.

`parts.py` lists the work. Each part's figures are written to figures/speed/NAME.json.
"""

import pathlib
import subprocess
import sys
from typing import Annotated

import comparisons
import machine
import turns as in_turn
import typer
from parts import LABELS, ON_A_CPU, PARTS

FOLDER = machine.FIGURES / "speed"
# These parts time themselves, and take the file for their figures.
SCRIPTS = {"waits": "waits.py", "hopper-race": "hopper.py"}


def libraries_of(part):
    left_out = "no-kernel" if machine.device_kind() == "cpu" else "sharded"
    return ["ours", *(library for library in part.others if library != left_out)]


def heats_of(part, seeds, rounds):
    """Return each `(workloads, seed)` for which all the libraries start a process."""
    names = list(part.titles)
    if in_turn.has_one_turn(names[0]):
        return [([name], seed) for seed in range(seeds) for name in names]
    return [(names, seed) for seed in range(rounds)]


def compared(part, heats, measured):
    """Return a part's comparisons, from as many of the `measured` heats as it has."""
    libraries = libraries_of(part)
    figures = {name: {LABELS[library]: [] for library in libraries} for name in part.titles}
    for names, _ in heats:
        for turn in next(measured):
            for library, own in zip(libraries, turn, strict=True):
                for name, figure in zip(names, own, strict=True):
                    figures[name][LABELS[library]].append(figure)
    return [
        comparisons.comparison(title, figures[name], part.better)
        for name, title in part.titles.items()
    ]


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: Annotated[int, typer.Option(help="For a whole training, from 0.")] = 3,
    rounds: Annotated[int, typer.Option(help="Fresh processes, for all other work.")] = 2,
    turns: Annotated[int, typer.Option(help="That each of those takes.")] = 2,
    seconds: Annotated[float, typer.Option(help="Of repeated calls, in each turn.")] = 0.2,
    together: Annotated[int, typer.Option(help="Processes that compile at once.")] = 1,
    folder: Annotated[pathlib.Path, typer.Option(help="For the figures.")] = FOLDER,
):
    """Time the named parts of the scoreboard, or all that suit a CPU."""
    known = [*PARTS, *SCRIPTS]
    if unknown := set(names or []) - set(known):
        raise typer.BadParameter(f"{sorted(unknown)}; choose from {known}")
    names = names or [*ON_A_CPU, *SCRIPTS]
    print(machine.describe(), end="\n\n", flush=True)

    heats = {name: heats_of(PARTS[name], seeds, rounds) for name in names if name in PARTS}
    groups = [
        [(workloads, library, seed) for library in libraries_of(PARTS[name])]
        for name in heats
        for workloads, seed in heats[name]
    ]
    measured = in_turn.measured(groups, turns, seconds, together)
    for name in heats:
        found = compared(PARTS[name], heats[name], measured)
        comparisons.show(found)
        machine.write_figures(folder / f"{name}.json", {"comparisons": found})

    for name in names:
        if name in SCRIPTS:
            script = pathlib.Path(__file__).with_name(SCRIPTS[name])
            subprocess.run([sys.executable, script, "--data", folder / f"{name}.json"], check=True)


if __name__ == "__main__":
    typer.run(main)
