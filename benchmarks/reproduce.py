"""Each recipe over many seeds, beside its reference: `python benchmarks/reproduce.py [NAME...]`.

Recipes were tuned on seeds from 100 up; these are the seeds from 0. Exits with 1 if one misses.

A check takes the first seed. It returns its rows, as `tables.py` describes them, and whether it has
reached its reference. Both are written to figures/quality/NAME.json.
"""

import pathlib
import tempfile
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
import dtlz
import engineering
import faults
import functions
import gymnasium
import jax
import kills
import language
import lasting
import late
import machine
import mixint
import neuroevolution
import noisy_archives
import numpy as np
import rank_one
import tables
import tuning
import typer
from seeds import at_random, runs, spread

import evojax_lab as el

FOLDER = machine.FIGURES / "quality"
SOLVED = 475


def regression(first):
    recipe, seeds = el.experiments.get("regression"), range(first, first + 10)
    optimum = recipe.reference[1]
    print(f"  least squares: {optimum:.4g}")
    print("  the recipe:", spread([run.value for run in runs(recipe, seeds)]))
    values = [run.value for run in runs(recipe, seeds, el.GA(pop_size=20), generations=300)]
    excess = max(values) / optimum - 1
    print(f"  defaults, 20 members, 300 generations: {spread(values)}, at worst {excess:.3%} over")
    return excess < 0.01


def circles(first):
    recipe = el.experiments.get("circles")
    values = [run.value for run in runs(recipe, range(first, first + 10))]
    print(f"  {spread(values)}; published {recipe.reference[1]}")
    return np.median(values) < recipe.reference[1]


def in_gymnasium(solution, episodes):
    """Return the mean return of the saved agent in Gymnasium's own CartPole."""
    with tempfile.TemporaryDirectory() as folder:
        solution.save(path := pathlib.Path(folder) / "agent")
        act = jax.jit(jax.vmap(el.load(path)))
    envs = gymnasium.make_vec("CartPole-v1", episodes, vectorization_mode="sync")
    observations, _ = envs.reset(seed=0)
    returns, is_running = np.zeros(episodes), np.ones(episodes, bool)
    while is_running.any():
        observations, rewards, terminated, truncated, _ = envs.step(np.asarray(act(observations)))
        returns += rewards * is_running
        is_running &= ~(terminated | truncated)
    return returns.mean()


def cartpole(name, first):
    recipe = el.experiments.get(name)
    results = runs(recipe, range(first, first + 10))
    print("  generations:", spread([run.generations for run in results]))
    returns = {
        "gymnax": [el.evaluate(recipe.problem, r.solution, repeats=100).mean() for r in results],
        "Gymnasium": [in_gymnasium(run.solution, 100) for run in results],
    }
    for place, means in returns.items():
        solved = sum(mean >= SOLVED for mean in means)
        print(f"  100 fresh episodes in {place}: {spread(means)}; {solved} of 10 reach {SOLVED}")
    return np.min(list(returns.values())) >= SOLVED


def cartpole_novelty(first):
    recipe = el.experiments.get("cartpole-novelty")
    ga = recipe.strategy.inner
    strategies = {
        "novelty": recipe.strategy,
        "return": ga,
        "chance": ga.replace(selection=at_random),
    }
    reached = {}
    for name, strategy in strategies.items():
        results = runs(recipe, range(first, first + 50), strategy, target=None)
        reached[name] = sum(run.history["best"].max() >= SOLVED for run in results)
        held = sum(run.value >= SOLVED for run in results)
        print(
            f"  selected on {name}: some member reaches {SOLVED} in {reached[name]} of 50 seeds; "
            f"the winner does on fresh episodes in {held}"
        )
    return reached["novelty"] > 25


CHECKS = {
    "regression": regression,
    "circles": circles,
    "cartpole": partial(cartpole, "cartpole"),
    "cartpole-openes": partial(cartpole, "cartpole-openes"),
    "cartpole-novelty": cartpole_novelty,
    "cartpole-neat": partial(cartpole, "cartpole-neat"),
    **neuroevolution.CHECKS,
    **diversity.CHECKS,
    **language.CHECKS,
    "noisy-archives": noisy_archives.compare,
    "rank-one": rank_one.compare,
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
