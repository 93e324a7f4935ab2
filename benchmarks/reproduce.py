"""Each recipe over many seeds, beside its reference: `python benchmarks/reproduce.py [NAME...]`.

Recipes were tuned on seeds from 100 up; these are the seeds from 0. Exits with 1 if one misses.

A check takes the first seed. It returns its rows, as `tables.py` describes them, and whether it has
reached its reference. Both are written to figures/quality/NAME.json.
"""

import pathlib
from functools import partial
from typing import Annotated

import auto_bbob
import auto_control
import auto_nist
import auto_tuning
import bbob
import choosing
import constrained
import diversity
import double_pole
import dtlz
import engineering
import faults
import functions
import gradient_emitter
import kills
import language
import lasting
import late
import machine
import mixint
import neuroevolution
import noisy_archives
import rank_one
import small_networks
import tables
import tuning
import typer
import validation

import evojax_lab as el

FOLDER = machine.FIGURES / "quality"

CHECKS = {
    "validation": validation.compare,
    **small_networks.CHECKS,
    **neuroevolution.CHECKS,
    **diversity.CHECKS,
    **language.CHECKS,
    "noisy-archives": noisy_archives.compare,
    "rank-one": rank_one.compare,
    "double-pole": double_pole.compare,
    "gradient-emitter": gradient_emitter.compare,
    "rastrigin": functions.rastrigin,
    "rastrigin-global": functions.rastrigin_global,
    "pycma": functions.beside_pycma,
    "sphere-1000": functions.large_sphere,
    "bbob": bbob.many_calls,
    "bbob-few": bbob.few_calls,
    "bbob-mixint": mixint.compare,
    "bbob-constrained": constrained.compare,
    "engineering": engineering.compare,
    "dtlz": dtlz.nsga2,
    "nsga3-3": partial(dtlz.nsga3, 3),
    "nsga3-5": partial(dtlz.nsga3, 5),
    "nsga3-8": partial(dtlz.nsga3, 8),
    "tuning": tuning.compare,
    "late": late.compare,
    "choosing-small": partial(choosing.table, choosing.SMALL),
    "choosing-large": partial(choosing.table, choosing.LARGE),
    "auto-bbob": auto_bbob.compare,
    "auto-nist": auto_nist.compare,
    "auto-tuning": auto_tuning.compare,
    "auto-control": auto_control.control,
    "auto-mujoco": auto_control.mujoco,
    "faults": faults.check,
    "kills": kills.check,
    "checkpoint-cost": lasting.checkpoint_cost,
    "memory": lasting.memory_growth,
}


def main(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    first_seed: int = 0,
    folder: Annotated[pathlib.Path, typer.Option(help="For the figures.")] = FOLDER,
):
    if unknown := set(names or []) - set(CHECKS):
        raise typer.BadParameter(f"{sorted(unknown)}; choose from {list(CHECKS)}")
    el.use_all_cores()
    print(f"{machine.describe()}\nSeeds from {first_seed}.")
    missed = []
    for name in names or CHECKS:
        rows, is_reached = CHECKS[name](first_seed)
        print(f"\n{name}\n{tables.markdown(rows)}", flush=True)
        figures = {"first_seed": first_seed, "is_reached": bool(is_reached), "rows": rows}
        machine.write_figures(folder / f"{name}.json", figures)
        if not is_reached:
            missed.append(name)
    print(f"\nmissed: {', '.join(missed)}" if missed else "\nall reached")
    raise typer.Exit(bool(missed))


if __name__ == "__main__":
    typer.run(main)
